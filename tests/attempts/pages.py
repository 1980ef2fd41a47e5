"""Make reports, and read them as a browser would."""

from html.parser import HTMLParser

from composer_ft.attempts.history import read_history
from composer_ft.storage.local import LocalBackend
from tests.curriculum.files import command, write


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.texts = []
        self.tables = {}
        """The rows of the first table under each heading. A marked cell begins with a star."""
        self._rows = []
        self._open = None
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._open = tag
        if tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._rows[-1].append("")

    def handle_endtag(self, tag):
        self._open = None

    def handle_data(self, text):
        self.texts.append(text)
        if self._open == "h2":
            self._rows = []
            self.tables.setdefault(text, self._rows)
        elif self._open in ("td", "th", "mark"):
            self._rows[-1][-1] += "*" * (self._open == "mark") + text

    def lines(self, kind):
        return [row["points"].split() for tag, row in self.tags if tag == "polyline" and row["class"] == kind]

    def count(self, kind):
        return sum(row.get("class") == kind for _, row in self.tags)

    def by_label(self, title):
        """A table's rows by their first cell."""
        return {row[0]: row[1:] for row in self.tables[title][1:]}


def file_of(place, name, *stages, **keys):
    keys = {"eval_datasets": ["held_out"], "save_folder": str(place / name), **keys}
    return write(place, *stages, **keys)


def report(place, *names):
    assert command("report", *(place / name for name in names), "-o", place / "page.html").exit_code == 0
    return Page(place / "page.html")


def history_of(folder):
    return read_history(LocalBackend(folder))

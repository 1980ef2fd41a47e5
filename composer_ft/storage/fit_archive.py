"""Write the records of a long run's finished fits once, so that a save does not grow with their number.

Each file in ``fits/`` is a ledger of one record, which names the file of the record before it. A name holds the fit's
index and the checksum of the content, so the one name in a manifest vouches for them all.
"""

import contextlib
import json
from dataclasses import replace

from composer_ft.ledger.records import FitRecord, Ledger
from composer_ft.storage.backend import Backend
from composer_ft.storage.manifest import Damaged, checksum_of

FITS = "fits"
MOST_RECORDS_INLINE = 20
"""Up to this many fits, each checkpoint holds the whole ledger and needs no other file."""


class FitArchive:
    """The ``fits/`` of one run's folder. Errors of the storage are left as ``OSError``."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._files: dict[str, tuple[str, str | None]] = {}
        """By name: the text, and the name of the file before it."""
        self._unwritten: list[str] = []
        self._last: list[tuple[FitRecord, str]] = []
        """The records that were last archived, with their names."""

    def compact(self, ledger: Ledger) -> Ledger:
        """Return the ledger for a checkpoint. ``write`` has to follow before that is committed."""
        if len(ledger.records) <= MOST_RECORDS_INLINE:
            return ledger
        earlier = ledger.records[:-1]
        same = 0
        while same < min(len(earlier), len(self._last)) and self._last[same][0] is earlier[same]:
            same += 1
        del self._last[same:]
        for index, record in enumerate(earlier[same:], start=same):
            before = self._last[-1][1] if index else None
            text = Ledger([record], archived=before).to_json()
            name = f"{index:06d}-{checksum_of(json.loads(text))}"
            self._last.append((record, name))
            self._add(name, text, before)
        return replace(ledger, records=ledger.records[-1:], archived=self._last[-1][1])

    def copy_from(self, other: "FitArchive", name: str | None) -> None:
        """Take ``name`` and the files before it from another run's archive, for ``write``."""
        for link, text, before in other.chain(name):
            self._add(link, text, before)

    def write(self) -> None:
        while self._unwritten:
            name = self._unwritten[0]
            content = self._files[name][0].encode()
            try:
                self._backend.publish(_path_of(name), content)
            except FileExistsError:
                if self._read(name) is None:
                    self._backend.delete(_path_of(name))
                    continue
            self._unwritten.pop(0)

    def whole(self, ledger: Ledger) -> Ledger:
        """Undo ``compact``, or raise ``Damaged``."""
        earlier = [Ledger.from_json(text).records[0] for _, text, _ in self.chain(ledger.archived)]
        return replace(ledger, records=earlier + ledger.records, archived=None)

    def chain(self, name: str | None) -> list[tuple[str, str, str | None]]:
        """Return the name, the text and the predecessor of each file up to ``name``, or raise ``Damaged``."""
        if name is not None and name not in self._files:
            listed = [file.removesuffix(".json") for file in self._backend.names(FITS) if file.endswith(".json")]
            new = [other for other in listed if other not in self._files]
            found = zip(new, self._backend.map(self._read, new), strict=True)
            self._files.update((other, content) for other, content in found if content is not None)
        links = []
        while name is not None:
            if name not in self._files:
                raise Damaged(f"{_path_of(name)} is missing or altered")
            links.append((name, *self._files[name]))
            name = self._files[name][1]
        return links[::-1]

    def _add(self, name: str, text: str, before: str | None) -> None:
        if name not in self._files:
            self._files[name] = (text, before)
            self._unwritten.append(name)

    def _read(self, name: str) -> tuple[str, str | None] | None:
        with contextlib.suppress(FileNotFoundError, ValueError), self._backend.read(_path_of(name)) as file:
            values = json.load(file)
            if checksum_of(values) == name.partition("-")[2]:
                return json.dumps(values), values["archived"]
        return None


def _path_of(name: str) -> str:
    return f"{FITS}/{name}.json"

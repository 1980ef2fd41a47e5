"""Know which checkpoints a folder holds, at a cost for each save that does not grow with their number."""

import re
from collections import defaultdict
from collections.abc import Collection

from composer_ft.storage.backend import PARTIAL, Backend

MANIFESTS = "manifests"
_MANIFEST_NAME = re.compile(r"(\d{6,})\.json")
_PAYLOAD_FOLDER = re.compile(r"(\d{6,})-[0-9a-f]{8}")
_NAMES_FOR_EACH_SAVE = 25


class Listing:
    """Lists the folder, and follows this process's own commits and deletions in between.

    A folder with few checkpoints is listed at each save. A large one is listed that much more rarely.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.known: set[int] = set()
        """The numbers of the checkpoints, as far as this process has seen."""
        self._folders: dict[int, list[str]] = {}
        self._commits_to_skip = 0
        self.is_due = True
        """Whether the running save is to list the folder, and not go by ``known``."""

    def numbers(self) -> list[int]:
        """List the committed checkpoints, oldest first."""
        names = self._backend.names(MANIFESTS)
        numbers = sorted(int(match[1]) for match in map(_MANIFEST_NAME.fullmatch, names) if match)
        self.known = set(numbers)
        return numbers

    def partials(self) -> dict[int, list[str]]:
        """List the manifests that have not got their real names, by number."""
        partials = defaultdict(list)
        for name in self._backend.names(MANIFESTS):
            if name.endswith(PARTIAL) and (match := _MANIFEST_NAME.match(name)):
                partials[int(match[1])].append(f"{MANIFESTS}/{name}")
        return partials

    def folders(self, also: Collection[str] = ()) -> dict[int, list[str]]:
        """List the folders of checkpoints by number. A number has several if a save of it was cut short."""
        folders = defaultdict(list)
        for match in filter(None, map(_PAYLOAD_FOLDER.fullmatch, sorted({*self._backend.names(), *also}))):
            folders[int(match[1])].append(match[0])
        self._folders = dict(folders)
        return dict(folders)

    def note_commit(self, number: int, folder: str) -> None:
        self.known.add(number)
        self._folders[number] = [folder]

    def note_deletion(self, number: int) -> list[str]:
        """Return the checkpoint's folders, as far as they are known."""
        self.known.discard(number)
        return self._folders.pop(number, [])

    def begin_save(self) -> None:
        self.is_due = self._commits_to_skip == 0
        self._commits_to_skip = len(self.known) // _NAMES_FOR_EACH_SAVE if self.is_due else self._commits_to_skip - 1


def manifest_name(number: int) -> str:
    return f"{MANIFESTS}/{number:06d}.json"

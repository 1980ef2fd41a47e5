"""Arrange the runs of a report: each branch after its trunk, with a short name and a place on the common step axis."""

import os
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from composer_ft.attempts.history import History
from composer_ft.storage.registry import is_url


@dataclass(frozen=True, eq=False)
class Member:
    """One of the runs that a report compares."""

    history: History
    index: int
    """Its place on the page, which gives it its letter and its colour."""
    name: str
    trunk: "Member | None"
    """The run that it has started from, if that is in the report."""
    offset: int
    """What puts its steps on the common axis. A ``weights_only`` branch counts from 0, but is drawn where it began."""

    @property
    def letter(self) -> str:
        lap, place = divmod(self.index, len(string.ascii_uppercase))
        return string.ascii_uppercase[place] + (str(lap + 1) if lap else "")

    @property
    def title(self) -> str:
        return f"{self.letter}: {self.name}"

    @property
    def span(self) -> tuple[int, int]:
        """Its own steps, on the common axis."""
        return self.offset + self.history.summary.first_step, self.offset + self.history.last_step

    @property
    def origin(self) -> str:
        if (branch := self.history.summary.branch) is None:
            return ""
        return str(branch if self.trunk is None else replace(branch, run=self.trunk.name))


def arrange(histories: Sequence[History]) -> list[Member]:
    """Put each trunk before its branches, and otherwise keep the order."""
    names = _short_names([history.summary.folder for history in histories])
    trunks = [_find_trunk(history, histories) for history in histories]
    members: dict[int, Member] = {}

    def add(place: int, trunk: Member | None) -> None:
        if place in members:
            return
        branch = histories[place].summary.branch
        offset = (trunk.offset if trunk else 0) + (branch.step if branch and branch.weights_only else 0)
        members[place] = Member(histories[place], len(members), names[place], trunk, offset)
        for other, its_trunk in enumerate(trunks):
            if its_trunk == place:
                add(other, members[place])

    # Runs that name each other, after folders were renamed, have no root and come last.
    for place in sorted(range(len(histories)), key=lambda place: trunks[place] is not None):
        add(place, None)
    return list(members.values())


def identity(folder: str) -> str:
    """Spell a folder in the one way that does not depend on symlinks."""
    return folder.rstrip("/") if is_url(folder) else os.path.realpath(folder)


def _find_trunk(history: History, histories: Sequence[History]) -> int | None:
    """Find a branch's trunk by its folder. If the runs were moved or copied, go by its name and what it has trained."""
    if (branch := history.summary.branch) is None:
        return None
    others = {place: other for place, other in enumerate(histories) if other is not history}
    for place, other in others.items():
        if identity(other.summary.folder) == identity(branch.run):
            return place
    alike = [
        place
        for place, other in others.items()
        if PurePosixPath(other.summary.folder).name == PurePosixPath(branch.run).name
        if any(
            fit.name == branch.stage and 0 <= branch.step - fit.first_step <= fit.steps for fit in other.summary.fits
        )
    ]
    return alike[0] if len(alike) == 1 else None


def _short_names(folders: Sequence[str]) -> list[str]:
    """Name each folder by as few of its last parts as tell it from the others."""
    paths = [(folder if is_url(folder) else os.path.normpath(folder)).split("/") for folder in folders]

    def name(parts: list[str]) -> str:
        unique = (n for n in range(1, len(parts)) if sum(other[-n:] == parts[-n:] for other in paths) == 1)
        return "/".join(parts[-next(unique, len(parts)) :])

    return list(map(name, paths))

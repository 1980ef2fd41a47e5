"""Find the files that a curriculum names."""

import glob
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import xxhash

from composer_ft.curriculum.components import BadArgument
from composer_ft.utils.parsing import closest


def matching(folder: Path, patterns: str | Sequence[str], argument: str) -> list[Path]:
    """Find the files that each pattern matches, in an order that is the same on every machine."""
    found: list[Path] = []
    listed = [patterns] if isinstance(patterns, str) else patterns
    for pattern in listed:
        if not isinstance(pattern, str):
            raise BadArgument(argument, f"takes paths, not {pattern!r}")
        files = next(filter(None, (_glob(folder, spelling) for spelling in _spellings(pattern))), None)
        if files is None:
            raise BadArgument(argument, f"{pattern!r} matches no file in {folder}.{_hint(folder, pattern)}")
        found += sorted(files, key=lambda path: composed(str(path)))
    if not found:
        raise BadArgument(argument, "names no file")
    return list(dict.fromkeys(found))


def existing(folder: Path, path: str) -> Path | None:
    return next((folder / spelling for spelling in _spellings(path) if (folder / spelling).exists()), None)


def require_folder(folder: Path, path: str, argument: str) -> Path:
    found = existing(folder, str(path))
    if found is None or not found.is_dir():
        raise BadArgument(argument, f"{path!r} is no folder in {folder}.{_hint(folder, str(path))}")
    return found


def digest_of_sizes(root: Path | None, files: Iterable[Path]) -> str:
    """Digest the names and sizes of files too large to read at each attempt. A copy elsewhere has the same."""
    rows = [(composed(str(path.relative_to(root)) if root else path.name), path.stat().st_size) for path in files]
    return xxhash.xxh3_64_hexdigest(repr(rows).encode())


def stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """What changes when a file is written to: its path, size and time."""
    return [(str(path.resolve()), (status := path.stat()).st_size, status.st_mtime_ns) for path in files]


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _spellings(path: str) -> list[str]:
    """List a path's encodings: macOS stores an accent as two characters, and a keyboard types it as one."""
    path = str(Path(path).expanduser())
    return list(dict.fromkeys([path, composed(path), unicodedata.normalize("NFD", path)]))


def _glob(folder: Path, pattern: str) -> list[Path]:
    if (folder / pattern).is_file():  # Its name may hold a bracket.
        return [folder / pattern]
    found = (folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207
    return [path for path in found if path.is_file()]


def _hint(folder: Path, pattern: str) -> str:
    """Suggest a pattern in place of one that matches nothing, by mending its first part that does not exist."""
    if "\\" in pattern:
        return f" Did you mean {pattern.replace(chr(92), '/')!r}?"
    if (folder / pattern).is_dir():
        return f" Did you mean {str(Path(pattern, '*'))!r}?"
    parts = Path(pattern).expanduser().parts
    for depth, part in enumerate(parts):
        parent = folder.joinpath(*parts[:depth])
        if not (parent / part).exists():
            choices = {f"*{path.suffix}" if "*" in part else path.name for path in parent.glob("*")}
            near = closest(part, choices, cutoff=0.3 if "*" in part else 0.6) or part
            return "" if near == part else f" Did you mean {str(Path(*parts[:depth], near, *parts[depth + 1 :]))!r}?"
    return ""

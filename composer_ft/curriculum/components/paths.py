"""Find the files that a curriculum names."""

import difflib
import glob
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

import xxhash

from composer_ft.curriculum.parts import BadArgument


def matching(folder: Path, patterns: str | Sequence[str], argument: str) -> list[Path]:
    """The files that each pattern matches, in an order that is the same on every machine."""
    found: list[Path] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise BadArgument(argument, f"takes paths, not {pattern!r}")
        files = next(filter(None, (_files(folder, each) for each in _spellings(pattern))), None)
        if files is None:
            raise BadArgument(argument, f"{pattern!r} matches no file in {folder}.{_hint(folder, pattern)}")
        found += sorted(files, key=lambda path: composed(str(path)))
    if not found:
        raise BadArgument(argument, "names no file")
    return list(dict.fromkeys(found))


def existing(folder: Path, path: str) -> Path | None:
    return next((folder / each for each in _spellings(path) if (folder / each).exists()), None)


def a_folder(folder: Path, path: str, argument: str) -> Path:
    found = existing(folder, str(path))
    if found is None or not found.is_dir():
        raise BadArgument(argument, f"{path!r} is no folder in {folder}.{_hint(folder, str(path))}")
    return found


def digest_of_sizes(root: Path | None, files: Iterable[Path]) -> str:
    """For files too large to read at each start. It is the same wherever they are copied."""
    rows = [(composed(str(path.relative_to(root)) if root else path.name), path.stat().st_size) for path in files]
    return xxhash.xxh3_64_hexdigest(repr(rows).encode())


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _spellings(path: str) -> list[str]:
    """macOS stores an accent as two characters, and a keyboard types it as one."""
    path = str(Path(path).expanduser())
    return list(dict.fromkeys([path, composed(path), unicodedata.normalize("NFD", path)]))


def _files(folder: Path, pattern: str) -> list[Path]:
    if (folder / pattern).is_file():  # Its name may hold a bracket.
        return [folder / pattern]
    found = (folder / name for name in glob.glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207
    return [path for path in found if path.is_file()]


def _hint(folder: Path, pattern: str) -> str:
    if "\\" in pattern:
        return f" Did you mean {pattern.replace(chr(92), '/')!r}?"
    if (folder / pattern).is_dir():
        return f" Did you mean {str(Path(pattern, '*'))!r}?"
    parts, mended = Path(pattern).expanduser().parts, Path()
    for place, part in enumerate(parts):
        if not (folder / mended / part).exists():
            names = [each.name for each in (folder / mended).glob("*")]
            choices = {f"*{Path(name).suffix}" for name in names} if "*" in part else names
            near = difflib.get_close_matches(part, choices, n=1, cutoff=0.3 if "*" in part else 0.6)
            return (
                f" Did you mean {str(Path(mended, near[0], *parts[place + 1 :]))!r}?" if near and near != [part] else ""
            )
        mended /= part
    return ""

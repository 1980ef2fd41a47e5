"""Turn a command, a curriculum or a function into something that a forked process can call. It needs no torch."""

import os
import re
import runpy
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from composer_ft.errors import CurriculumError
from composer_ft.testing.drilling.failure import CannotBeDrilled

JobSpec = Callable[[], object] | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_LAUNCHERS = ("torchrun", "composer", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed")


@dataclass(frozen=True)
class Task:
    """The job that is drilled."""

    run: Callable[[Path], object]
    """Takes a folder within the scratch, for a job that has to be told where to save."""
    caches: tuple[str, ...] = ()
    """Folders that it may really write to."""


def task_of(job: JobSpec) -> Task:
    """Interpret what the user has given, or raise ``CannotBeDrilled`` with what to give instead."""
    if callable(job):
        return Task(lambda folder: job())
    argv = [os.fspath(part) for part in ([job] if isinstance(job, str | os.PathLike) else job)]
    if not argv:
        raise CannotBeDrilled("Give a curriculum, or a command such as `python train.py`.")
    if argv[0].endswith((".yaml", ".yml", ".json")):
        return _curriculum(Path(argv[0]), argv[1:])
    if argv[0].endswith(".py"):
        return _script(argv)
    if re.fullmatch(r"python[\d.]*", Path(argv[0]).name):
        return _python(argv[0], argv[1:])
    _refuse_wrappers(Path(argv[0]).name)
    raise CannotBeDrilled(
        f"A drill runs the job in forks of its own process, so it cannot run `{argv[0]}`. "
        "Give a .yaml curriculum, `python SCRIPT ...` or `python -m MODULE ...`."
    )


def _python(program: str, argv: list[str]) -> Task:
    if os.sep in program and Path(shutil.which(program) or program).absolute().parent != Path(sys.executable).parent:
        raise CannotBeDrilled(
            f"Drills run in {sys.executable}, not in {program}. Use `{program} -m composer_ft drill`."
        )
    argv = argv[1:] if argv[:1] == ["-u"] else argv
    if argv[:1] == ["-m"] and argv[1:]:
        _refuse_wrappers(argv[1])
        return Task(lambda folder: _run_as_main(argv[1:], is_module=True))
    if not argv or argv[0].startswith("-"):
        raise CannotBeDrilled(
            "After `python`, give a script or `-m MODULE`. The interpreter's options cannot be applied."
        )
    return _script(argv)


def _script(argv: list[str]) -> Task:
    if not Path(argv[0]).exists():
        raise CannotBeDrilled(f"There is no {argv[0]}.")
    return Task(lambda folder: _run_as_main(argv, is_module=False))


def _run_as_main(argv: list[str], is_module: bool) -> None:
    sys.argv = list(argv)
    sys.path.insert(0, str(Path.cwd() if is_module else Path(argv[0]).resolve().parent))
    if is_module:
        runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(argv[0], run_name="__main__")


def _curriculum(file: Path, overrides: Sequence[str]) -> Task:
    from composer_ft.curriculum.config import check, source

    try:
        found = source.read(file, overrides)
        curriculum = check.validate(found)
    except CurriculumError as error:
        raise CannotBeDrilled(str(error)) from None

    def run(folder: Path) -> None:
        from composer_ft.curriculum.run import run as run_curriculum

        own: dict[str, object] = {"save_folder": str(folder), "export": None, "loggers": [], "progress_bar": False}
        run_curriculum(found, curriculum.model_copy(update=own))

    return Task(run, (curriculum.cache_dir,) if curriculum.cache_dir else ())


def _refuse_wrappers(name: str) -> None:
    if name in _LAUNCHERS:
        raise CannotBeDrilled(
            f"A drill starts the ranks itself, not through {name}: use `--nproc N -- python SCRIPT ...`."
        )
    if name in ("composer-ft", "composer_ft"):
        raise CannotBeDrilled("Give the curriculum itself: `composer-ft drill FILE [KEY=VALUE]...`.")

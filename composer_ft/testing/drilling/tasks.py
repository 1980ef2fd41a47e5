"""Turn a command, a curriculum or a function into something that a forked process can call. It needs no torch."""

import os
import re
import runpy
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from composer_ft.drill.verdict import Failure, Verdict
from composer_ft.errors import CurriculumError

Given = Callable[[], object] | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_LAUNCHERS = ("torchrun", "composer", "torch.distributed.run", "torch.distributed.launch", "accelerate", "deepspeed")
_OWN_COMMAND = ("composer-ft", "composer_ft")


@dataclass(frozen=True)
class Task:
    run: Callable[[Path], object]
    """Takes a folder within the scratch, for a job that has to be told where to save."""
    caches: tuple[str, ...] = ()
    """Folders that it may really write to."""


def task_of(job: Given) -> Task:
    if callable(job):
        return Task(lambda folder: job())
    words = [os.fspath(each) for each in ([job] if isinstance(job, str | os.PathLike) else job)]
    if not words:
        raise _refusal("Give a curriculum, or a command such as `python train.py`.")
    if words[0].endswith((".yaml", ".yml", ".json")):
        return _curriculum(Path(words[0]), words[1:])
    if words[0].endswith(".py"):
        return _script(words)
    if re.fullmatch(r"python[\d.]*", Path(words[0]).name):
        return _python(words[0], words[1:])
    _refuse_wrappers(Path(words[0]).name)
    raise _refusal(
        f"A drill runs the job in forks of its own process, so it cannot steer `{words[0]}`. "
        "Give a .yaml curriculum, `python SCRIPT ...` or `python -m MODULE ...`."
    )


def _python(program: str, words: list[str]) -> Task:
    if os.sep in program and Path(shutil.which(program) or program).absolute().parent != Path(sys.executable).parent:
        raise _refusal(f"The drill runs in {sys.executable}, not in {program}. Use `{program} -m composer_ft drill`.")
    words = words[1:] if words[:1] == ["-u"] else words
    if words[:1] == ["-m"] and words[1:]:
        _refuse_wrappers(words[1])
        return Task(lambda folder: _run_module(words[1], words[2:]))
    if not words or words[0].startswith("-"):
        raise _refusal("After `python`, give a script or `-m MODULE`. The interpreter's options cannot be applied.")
    return _script(words)


def _script(words: list[str]) -> Task:
    if not Path(words[0]).exists():
        raise _refusal(f"There is no {words[0]}.")

    def run(folder: Path) -> None:
        sys.argv = list(words)
        sys.path.insert(0, str(Path(words[0]).resolve().parent))
        runpy.run_path(words[0], run_name="__main__")

    return Task(run)


def _run_module(name: str, arguments: list[str]) -> None:
    sys.argv = [name, *arguments]
    sys.path.insert(0, str(Path.cwd()))
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def _curriculum(file: Path, overrides: Sequence[str]) -> Task:
    from composer_ft.curriculum import check, source

    try:
        found = source.read(file, overrides)
        curriculum = check.validate(found)
    except CurriculumError as error:
        raise _refusal(str(error)) from None

    def run(folder: Path) -> None:
        from composer_ft.curriculum.run import run as run_curriculum

        own: dict[str, object] = {"save_folder": str(folder), "export": None, "loggers": [], "progress_bar": False}
        run_curriculum(found, curriculum.model_copy(update=own))

    return Task(run, (curriculum.cache_dir,) if curriculum.cache_dir else ())


def _refuse_wrappers(name: str) -> None:
    if name in _LAUNCHERS:
        raise _refusal(f"A drill starts the ranks itself, not through {name}: use `--nproc N -- python SCRIPT ...`.")
    if name in _OWN_COMMAND:
        raise _refusal("Give the curriculum itself: `composer-ft drill FILE [KEY=VALUE]...`.")


def _refusal(why: str) -> Failure:
    return Failure(Verdict.CANNOT_BE_DRILLED, why)

"""Run a drill: one uninterrupted run, one that is killed again and again, and a report."""

import functools
import shutil
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from composer_ft.errors import CurriculumError, ResumeWarning
from composer_ft.testing.drilling import comparison, confinement, messages
from composer_ft.testing.drilling.comparison import Difference
from composer_ft.testing.drilling.failure import CannotBeDrilled, DrillFailure, NotDeterministic, ResumesWrongly
from composer_ft.testing.drilling.kill_plan import plan_kills
from composer_ft.testing.drilling.snapshots import RETURNED, Moment, snapshots_of
from composer_ft.testing.drilling.tasks import JobSpec, Task, task_of
from composer_ft.testing.drilling.trainer_patches import TrainerPatches
from composer_ft.testing.harness.recorder import KillPoint, Recorder
from composer_ft.testing.harness.runner import Launch, Runner

_LEAST_STEPS = 3
_OUTPUT_LINES = 25
_GUARD = 'Guard what needs the whole run, or has to write for real, with `if "COMPOSER_FT_DRILL" not in os.environ:`.'


def drill(
    job: JobSpec,
    *,
    steps: int = 6,
    nproc: int = 1,
    ignore: Collection[str] = (),
    scratch: str | Path | None = None,
    timeout: float = 600,
) -> str:
    """Check that an unchanged job resumes exactly, as ``composer-ft drill`` does, and return the report.

    Args:
        job: A function without arguments, a script's or a curriculum's path, or a command as a list.
        steps: How many steps each fit trains.
        nproc: The number of ranks.
        ignore: State that may be lost at a restart, such as ``"Printer"`` or ``"Printer.count"``.
        scratch: Where to make the scratch folder. It is kept after a failure.
        timeout: The seconds that one launch may take.

    Raises:
        AssertionError: The job resumes wrongly, is not deterministic, or cannot be drilled. It says where and why.

    Example:
        >>> drill(["python", "train.py", "--lr", "0.1"])
        >>> drill(["run.yaml", "global_train_batch_size=8"])
        >>> drill(main)
    """
    __tracebackhide__ = True
    return run_drill(task_of(job), steps, nproc, ignore, scratch, timeout)


def run_drill(
    task: Task,
    steps: int,
    nproc: int,
    ignore: Collection[str],
    scratch: str | Path | None,
    timeout: float,
    progress: Callable[[str], None] = lambda line: None,
) -> str:
    """Return the report of a pass, or raise ``DrillFailure``. ``progress`` gets a line for each good launch."""
    if steps < _LEAST_STEPS or nproc < 1:
        raise ValueError(f"A drill takes at least {_LEAST_STEPS} steps and one rank, not {steps} and {nproc}.")
    if torch.cuda.is_initialized():
        raise CannotBeDrilled("This process has used CUDA, so its forks cannot. Drill in a new one.")
    if scratch is not None:
        Path(scratch).mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="composer_ft-drill-", dir=scratch)).resolve()
    runner = Runner(nproc, timeout, connects_ranks=False, grace=2.0)
    is_kept = False
    try:
        # The job's temporary folder is not in the scratch, since the path of a worker's socket has to be short.
        with tempfile.TemporaryDirectory(prefix="drill-", ignore_cleanup_errors=True) as temporary:
            main = functools.partial(_in_rank, task, steps, temporary)
            return _Drill(runner, main, folder, ignore).run(progress)
    except DrillFailure as failure:
        is_kept = True
        raise type(failure)(*failure.args, f"The runs and their output are kept in {folder}") from None
    finally:
        if not is_kept:
            shutil.rmtree(folder, ignore_errors=True)


def _in_rank(task: Task, steps: int, temporary: str, folder: Path, saves_often: bool, recorder: Recorder) -> None:
    """Run the job in a forked rank, confined and shortened. Launches in one ``folder`` find each other's files."""

    def show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        print(f"{category.__name__}: {message}", file=sys.stderr)
        if issubclass(category, ResumeWarning) and "may not be exact" in str(message):
            recorder.write("warning", str(message))

    overlay = confinement.confine(folder, temporary, task.caches, recorder)
    TrainerPatches(steps, saves_often, overlay, recorder).install()
    warnings.simplefilter("default", ResumeWarning)  # A test run's filters are not the job's.
    warnings.showwarning = show_warning
    try:
        task.run(folder / "files" / "run")
    except confinement.Upload as upload:
        recorder.write("upload", str(upload))
    except CurriculumError as error:
        sys.exit(str(error))


class _PastKill(NamedTuple):
    point: KillPoint
    moment: Moment

    def __str__(self) -> str:
        return f"{self.point.title}, {self.moment}"


class _Drill:
    """Checks each launch of the killed run against the reference: a run that nobody interrupts."""

    def __init__(self, runner: Runner, main: Callable[..., None], scratch: Path, ignore: Collection[str]) -> None:
        self._runner = runner
        self._main = main
        self._scratch = scratch
        self._ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        self._reference = self._run_uninterrupted("straight")
        self._is_known_deterministic = False

    def run(self, progress: Callable[[str], None]) -> str:
        moments = _moments(self._reference)
        fits = moments[-1].fit
        steps = sum(moment.event == "batch_end" for moment in moments)
        extent = f"{steps} steps in {fits} {'fit' if fits == 1 else 'fits'}"
        progress(f"ran without a kill: {extent}")
        folder = self._scratch / "killed"
        kills: list[_PastKill] = []
        for launch in self._runner.run(functools.partial(self._main, folder, True), folder, plan_kills(moments)):
            self._check(launch, kills[-1] if kills else None)
            if kills:
                progress(f"resumed exactly after {kills[-1]}")
            if launch.kill is None or not any(launch.codes):
                break
            kills.append(_PastKill(launch.kill, Moment(*launch.recorded("killed")[0])))
        report = [f"Passed: after {len(kills)} restarts, {extent} are the same, bit for bit.", *self._warnings()]
        if uploads := self._reference.recorded("upload"):
            report.append(f"The job was stopped at an upload, so nothing after it was drilled: {uploads[0]}. {_GUARD}")
        if not all(self._reference.recorded("confined")):
            report.append("This system has no Landlock, so native code and subprocesses were free to write files.")
        return "\n".join(report)

    def _run_uninterrupted(self, name: str) -> Launch:
        folder = self._scratch / name
        (launch,) = self._runner.run(functools.partial(self._main, folder, False), folder)
        moments = _moments(launch)
        if refusals := launch.recorded("refusal"):
            raise ResumesWrongly(refusals[0])
        if set(launch.codes) != {0}:
            hints = [_GUARD] if moments else []
            raise CannotBeDrilled(f"Without any kill, it {self._describe_end(launch)}", *hints)
        if (uploads := launch.recorded("upload")) and (not moments or moments[-1].event != RETURNED):
            raise CannotBeDrilled(f"It was stopped at an upload: {uploads[0]}.", _GUARD)
        if not any(moment.step for moment in moments):
            raise CannotBeDrilled("It ended without training: it never calls fit() in its process.")
        return launch

    def _check(self, launch: Launch, previous: _PastKill | None) -> None:
        fault = self._lost_work(launch, previous) or self._changed_state(launch, previous) or self._bad_end(launch)
        if fault is not None:
            context = f"It was restarted after {previous}." if previous else "It saved at every step."
            raise ResumesWrongly(context, fault, *self._warnings())

    def _lost_work(self, launch: Launch, previous: _PastKill | None) -> str | None:
        """Look at where a restart began, since a run that starts over also ends on the right weights."""
        began = next((moment for moment in _moments(launch) if moment.event != RETURNED), None)
        if began is None or previous is None:
            return None
        kill, killed_at = previous
        # A SIGKILL loses one step at most, and a SIGTERM none.
        may_lose_a_step = kill.signal == signal.SIGKILL and killed_at.event != RETURNED
        saved = killed_at.step - 1 if may_lose_a_step else killed_at.step
        if (began.fit, began.step) >= (killed_at.fit, saved):
            return None
        lost = f"It began again {began}, although step {saved} of fit {killed_at.fit} was saved."
        folder = launch.recorded("folder")[-1]
        if folder not in (expected := self._reference.recorded("folder")):
            return f"{lost}\nFix: Keep save_folder the same at every launch. It was {expected[-1]}, then {folder}."
        return f"{lost}\nFix: Do not clear the save_folder when the script starts."

    def _changed_state(self, launch: Launch, previous: _PastKill | None) -> str | None:
        # Determinism is checked only after a difference: a killed run that matches has shown it too.
        if not self._is_known_deterministic and self._difference(launch, self._ignored) is not None:
            self._check_determinism()
        if (found := self._difference(launch, self._ignored)) is None:
            return None
        where, difference = found
        if previous is None:
            raise NotDeterministic(where + messages.before_any_restart(difference))
        return where + messages.after_a_restart(difference)

    def _bad_end(self, launch: Launch) -> str | None:
        expected = launch.kill.exit_code if launch.kill and launch.recorded("killed") else 0
        # Rank 0 sends the signal. After the last fit nothing holds the others back, so they may have ended by then.
        if launch.codes[0] != expected or not set(launch.codes) <= {expected, 0}:
            return f"The job {self._describe_end(launch)}"
        if expected == 0 and _moments(launch)[-1:] != _moments(self._reference)[-1:]:
            return "The job ended without reaching its last fit.\nFix: Call every fit() at every launch."
        return None

    def _check_determinism(self) -> None:
        """Compare the reference with a second uninterrupted run, and ignore the attributes in which they differ."""
        again = self._run_uninterrupted("straight-again")
        if (found := self._difference(again, ignored=["*"])) is not None:
            where, difference = found
            raise NotDeterministic(where + messages.without_any_kill(difference))
        for rank in range(self._runner.ranks):
            reference = snapshots_of(self._reference, rank)
            self._ignored |= comparison.unsteady_attributes(reference, snapshots_of(again, rank))
        self._is_known_deterministic = True

    def _difference(self, launch: Launch, ignored: Collection[str]) -> tuple[str, Difference] | None:
        """Find the earliest difference on any rank, with a prefix that names the rank."""
        order = {moment: index for index, moment in enumerate(_moments(launch))}
        found = []
        for rank in range(self._runner.ranks):
            reference = snapshots_of(self._reference, rank)
            if difference := comparison.first_difference(reference, snapshots_of(launch, rank), ignored):
                found.append((f"On rank {rank}: " if self._runner.ranks > 1 else "", difference))
        return min(found, key=lambda pair: order.get(pair[1].moment, len(order)), default=None)

    def _describe_end(self, launch: Launch) -> str:
        """Say how a launch failed, with the last output of the first rank that did."""
        rank = next((rank for rank, code in enumerate(launch.codes) if code), 0)
        code = launch.codes[rank]
        how = f"failed with exit code {code}" if code else f"did not end within {self._runner.timeout:g} s"
        lines = launch.logs[rank].read_text(errors="replace").splitlines()[-_OUTPUT_LINES:]
        return f"{how}:\n" + "\n".join(f"  | {line}" for line in lines)

    def _warnings(self) -> list[str]:
        return [f"The trainer warns: {warning}" for warning in dict.fromkeys(self._reference.recorded("warning"))]


def _moments(launch: Launch) -> list[Moment]:
    return [snapshot.moment for snapshot in snapshots_of(launch)]

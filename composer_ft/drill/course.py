"""The course of a drill: a straight run, a run that is killed again and again, and a verdict."""

import functools
import shutil
import signal
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

import torch

from composer_ft.drill import comparison, wording
from composer_ft.drill.comparison import Difference
from composer_ft.drill.jobs import Task
from composer_ft.drill.journal import RETURNED, Moment
from composer_ft.drill.launches import Launch, Launcher
from composer_ft.drill.strikes import Strike, strikes_for
from composer_ft.drill.verdict import Failure, Verdict
from composer_ft.errors import Preempted

_LEAST_STEPS = 3
_GUARD = 'Guard what needs the whole run, or has to write for real, with `if "COMPOSER_FT_DRILL" not in os.environ:`.'


def conduct(
    task: Task,
    steps: int,
    nproc: int,
    ignore: Collection[str],
    scratch: str | Path | None,
    timeout: float,
    tell: Callable[[str], None] = lambda line: None,
) -> str:
    """Return the report of a pass, or raise ``Failure``. ``tell`` hears of each launch that went well."""
    if steps < _LEAST_STEPS or nproc < 1:
        raise ValueError(f"A drill takes at least {_LEAST_STEPS} steps and one rank, not {steps} and {nproc}.")
    if torch.cuda.is_initialized():
        raise Failure(Verdict.CANNOT_BE_DRILLED, "This process has used CUDA, so its forks cannot. Drill in a new one.")
    if scratch is not None:
        Path(scratch).mkdir(parents=True, exist_ok=True)
    place = Path(tempfile.mkdtemp(prefix="composer_ft-drill-", dir=scratch)).resolve()
    is_kept = False
    try:
        with tempfile.TemporaryDirectory(prefix="drill-", ignore_cleanup_errors=True) as temporary:
            return _Drill(Launcher(task, steps, nproc, timeout, temporary), place, ignore, tell).run()
    except Failure as failure:
        is_kept = True
        raise Failure(failure.verdict, f"{failure.finding}\nThe runs and their output are kept in {place}") from None
    finally:
        if not is_kept:
            shutil.rmtree(place, ignore_errors=True)


class _Drill:
    def __init__(self, launcher: Launcher, place: Path, ignore: Collection[str], tell: Callable[[str], None]) -> None:
        self._launcher, self._place, self._tell = launcher, place, tell
        self._ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        self._straight = self._run_straight("straight")

    def run(self) -> str:
        moments = [look.moment for look in self._straight.journals[0].looks]
        fits, steps = moments[-1].fit, sum(each.event == "batch_end" for each in moments)
        self._tell(f"ran straight: {steps} steps in {_count(fits, 'fit')}")
        last: tuple[Strike, Moment] | None = None
        kills = 0
        for number, strike in enumerate([*strikes_for(moments), None], start=1):
            launch = self._launcher.launch(self._place / "killed", number, strike, saves_often=True)
            self._judge(launch, strike, last, moments[-1])
            if last is not None:
                self._tell(f"resumed exactly after {last[0].title}, {last[1]}")
            if strike is None or not any(launch.codes):
                break
            last, kills = (strike, Moment(*launch.said("struck")[0])), kills + 1
        passed = f"Passed: after {kills} restarts, {steps} steps in {_count(fits, 'fit')} are the same, bit for bit."
        return "\n".join([passed, *self._notes()])

    def _run_straight(self, name: str) -> Launch:
        launch = self._launcher.launch(self._place / name, 1)
        looks = launch.journals[0].looks
        if refusals := launch.said("refusal"):
            raise Failure(Verdict.RESUMES_WRONGLY, refusals[0])
        if set(launch.codes) != {0}:
            hint = f"\n{_GUARD}" if looks else ""
            raise Failure(Verdict.CANNOT_BE_DRILLED, f"Without any kill, it {self._ending(launch)}{hint}")
        if (uploads := launch.said("upload")) and (not looks or looks[-1].moment.event != RETURNED):
            raise Failure(Verdict.CANNOT_BE_DRILLED, f"It was stopped at an upload: {uploads[0]}.\n{_GUARD}")
        if not any(look.moment.step for look in looks):
            raise Failure(Verdict.CANNOT_BE_DRILLED, "It ended without training: it never calls fit() in its process.")
        return launch

    def _judge(self, launch: Launch, strike: Strike | None, last: tuple[Strike, Moment] | None, end: Moment) -> None:
        finding = self._lost_work(launch, last) if last else None
        if finding is None and self._difference(launch) is not None:
            self._check_determinism()
            if (found := self._difference(launch)) is not None:
                if last is None:
                    raise Failure(Verdict.NOT_DETERMINISTIC, found[0] + wording.before_any_restart(found[1]))
                finding = found[0] + wording.after_a_restart(found[1])
        looks = launch.journals[0].looks
        if finding is None and not _has_ended_well(launch, strike):
            finding = f"The job {self._ending(launch)}"
        elif finding is None and not any(launch.codes) and not (looks and looks[-1].moment == end):
            finding = "The job ended without reaching its last fit.\nCure: Call every fit() at every start."
        if finding is not None:
            after = f"It was restarted after {last[0].title}, {last[1]}." if last else "It saved at every step."
            raise Failure(Verdict.RESUMES_WRONGLY, "\n".join([after, finding, *self._doubts()]))

    def _difference(self, launch: Launch, ignored: Collection[str] = ()) -> tuple[str, Difference] | None:
        """The earliest on any rank, with words for that rank."""
        pairs, found = zip(self._straight.journals, launch.journals, strict=True), []
        order = {look.moment: index for index, look in enumerate(launch.journals[0].looks)}
        for rank, (straight, journal) in enumerate(pairs):
            if each := comparison.first_difference(straight.looks, journal.looks, ignored or self._ignored):
                found.append((f"On rank {rank}: " if self._launcher.ranks > 1 else "", each))
        return min(found, key=lambda pair: order.get(pair[1].moment, len(order)), default=None)

    @functools.cached_property
    def _second_straight(self) -> Launch:
        return self._run_straight("straight-again")

    def _check_determinism(self) -> None:
        """Only a difference calls for it: a killed run that matches has shown that too."""
        again = self._second_straight
        if (found := self._difference(again, ignored=["*"])) is not None:
            raise Failure(Verdict.NOT_DETERMINISTIC, found[0] + wording.between_straight_runs(found[1]))
        for one, other in zip(self._straight.journals, again.journals, strict=True):
            self._ignored |= comparison.unsteady(one.looks, other.looks)

    def _lost_work(self, launch: Launch, last: tuple[Strike, Moment]) -> str | None:
        """A run that starts over also ends on the right weights."""
        strike, struck = last
        began = next((each.moment for each in launch.journals[0].looks if each.moment.event != RETURNED), None)
        # A kill loses one step at most, and a stop none.
        saved = struck.step - (strike.how != "stop" and struck.event != RETURNED)
        if began is None or (began.fit, began.step) >= (struck.fit, saved):
            return None
        lost = f"It began again {began}, although step {saved} of fit {struck.fit} was saved."
        folders = launch.said("folder")[-1], self._straight.said("folder")
        if folders[0] not in folders[1]:
            return (
                f"{lost}\nCure: Keep save_folder the same at every start. It was {folders[1][-1]}, then {folders[0]}."
            )
        return f"{lost}\nCure: Do not clear the save_folder when the script starts."

    def _ending(self, launch: Launch) -> str:
        code = next(filter(None, launch.codes), None)
        how = f"failed with exit code {code}" if code else f"did not end within {self._launcher.timeout:g} s"
        return f"{how}:\n{launch.last_words()}"

    def _doubts(self) -> list[str]:
        return [f"The trainer warns: {doubt}" for doubt in dict.fromkeys(self._straight.said("doubt"))]

    def _notes(self) -> list[str]:
        notes = self._doubts()
        if uploads := self._straight.said("upload"):
            notes.append(f"The job was stopped at an upload, so nothing after it was drilled: {uploads[0]}. {_GUARD}")
        if not all(self._straight.said("confined")):
            notes.append("This system has no Landlock, so native code and subprocesses were free to write files.")
        return notes


def _has_ended_well(launch: Launch, strike: Strike | None) -> bool:
    if strike is None or not launch.said("struck"):
        return set(launch.codes) == {0}
    return set(launch.codes) == {Preempted.EXIT_CODE if strike.how == "stop" else -signal.SIGKILL}


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"

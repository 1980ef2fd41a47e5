"""What a run's earlier attempts say against beginning another."""

import itertools
from collections.abc import Sequence

from composer_ft.attempts.record import ATTEMPTS, AttemptRecord
from composer_ft.errors import CheckpointError, ResumeError


def refuse_if_checkpoints_are_gone(attempts: Sequence[AttemptRecord], folder: str) -> None:
    """Call it for a folder without checkpoints, before a run begins there from step 0."""
    had_one = [attempt for attempt in attempts if attempt.saves or attempt.resumed_from is not None]
    if had_one:
        batch = had_one[-1].saved_batch
        what = "had checkpoints" if batch is None else f"had saved batch {batch}"
        raise CheckpointError(
            f"The checkpoints of {folder} are gone: the records in {ATTEMPTS}/ show that the run {what}.\n"
            f"Restore the folder from a copy. To start over, delete {ATTEMPTS}/ too, or choose another save_folder."
        )


def refuse_without_progress(attempts: Sequence[AttemptRecord], most: int, folder: str) -> None:
    """End a loop of restarts in which ``most`` in a row have saved nothing. The refusal itself ends that row."""

    def was_futile(attempt: AttemptRecord) -> bool:
        needed_a_person = attempt.status == "failed" and not attempt.restartable
        return not (attempt.saves or needed_a_person or attempt.status == "finished")

    futile = list(itertools.takewhile(was_futile, reversed(attempts)))
    if len(futile) >= most:
        last = futile[0]
        ending = f"{last.status}: {last.reason}" if last.reason else "killed"
        raise ResumeError(
            f"The last {len(futile)} attempts of {folder} have saved nothing, which is max_attempts_without_progress. "
            f"The last one ended as {ending}.\n"
            f"See `composer-ft status`, and the stacks in {ATTEMPTS}/. The same command then tries {most} more times."
        )

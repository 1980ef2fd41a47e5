"""The drill, for a user's own tests."""

from collections.abc import Collection
from pathlib import Path

from composer_ft.drill.jobs import Given, task_of


def drill(
    job: Given,
    *,
    steps: int = 6,
    nproc: int = 1,
    ignore: Collection[str] = (),
    scratch: str | Path | None = None,
    timeout: float = 600,
) -> str:
    """Check that an unchanged job resumes exactly, as ``composer-ft drill`` does, and return the report.

    Example:
        >>> drill(["python", "train.py", "--lr", "0.1"])
        >>> drill(["run.yaml", "global_train_batch_size=8"])
        >>> drill(main)

    Args:
        job: A function without arguments, a script's or a curriculum's path, or the words of a command.
        steps: How many steps each fit trains.
        nproc: The number of ranks.
        ignore: State that may be lost at a restart, such as ``"Printer"`` or ``"Printer.count"``.
        scratch: Where to make the scratch folder. It is kept after a failure.
        timeout: The seconds that one launch may take.

    Raises:
        AssertionError: The job resumes wrongly, is not deterministic, or cannot be drilled. It says where and why.
    """
    __tracebackhide__ = True
    from composer_ft.drill.course import conduct  # It needs this package's job.py.

    return conduct(task_of(job), steps, nproc, ignore, scratch, timeout)

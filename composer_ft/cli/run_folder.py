"""The commands that work on a run's folder: ``status``, ``verify``, ``rewind`` and ``prune``."""

import functools
import sys

import click

from composer_ft.attempts.rewind import rewind as rewind_run
from composer_ft.attempts.summary import summarize
from composer_ft.attempts.text import as_text, printable
from composer_ft.attempts.verify import verify as verify_run
from composer_ft.cli.arguments import open_folder
from composer_ft.cli.messages import plain_messages
from composer_ft.storage import pruning
from composer_ft.utils.logging import first_few

_ROWS = 10


@click.command()
@click.argument("folder")
@click.option("--json", "as_json", is_flag=True, help="Print JSON: every fit and attempt, and the last 20 checkpoints.")
@plain_messages()
def status(folder: str, as_json: bool) -> None:
    """Show a run's progress, and what its interruptions have cost.

    FOLDER is a save_folder, as a path or a URL. It is only read, so the run may be training. Each table shows its
    last 10 rows.

    Example: composer-ft status runs/spirals
    """
    found = summarize(open_folder(folder))
    click.echo(found.to_json() if as_json else as_text(found, _ROWS))


@click.command()
@click.argument("folder")
@click.option("--load", is_flag=True, help="Load each checkpoint too, on the CPU. That takes a whole one's memory.")
@click.option(
    "--trust-checkpoints", is_flag=True, help="With --load, allow any object. A checkpoint can then run code."
)
@plain_messages()
def verify(folder: str, load: bool, trust_checkpoints: bool) -> None:
    """Check every checksum of every checkpoint of a run.

    FOLDER is a save_folder, as a path or a URL. It prints a line for each checkpoint. The exit code is 1 if any is
    damaged, or if a restart would load the end of a fit that is gone. --load also finds weights that are not finite.

    Example: composer-ft verify runs/spirals --load
    """
    loader = None
    if load:
        import composer_ft.composer_adapter  # noqa: F401  # A checkpoint may hold Composer's own values.
        from composer_ft.checkpoint.weights import check_whole

        loader = functools.partial(check_whole, trusted=trust_checkpoints)
    are_all_good = True
    for line, is_good in verify_run(open_folder(folder), loader):
        click.echo(printable(line))
        are_all_good &= is_good
    sys.exit(0 if are_all_good else 1)


@click.command()
@click.argument("folder")
@click.argument("new_folder")
@click.option("--checkpoint", type=int, required=True, help="The number of a kept checkpoint, as status lists them.")
@plain_messages()
def rewind(folder: str, new_folder: str, checkpoint: int) -> None:
    """Begin a new run at a checkpoint of an old one.

    It copies the checkpoint, and the ends of the fits before it, from FOLDER to NEW_FOLDER, and verifies them on the
    way. FOLDER stays as it is. Then run the same job with NEW_FOLDER as its save_folder, and with allow_changes for
    whatever is to differ. If a rewind is cut short, the same command completes it.

    Example: composer-ft rewind runs/spirals runs/retry --checkpoint 7
    """
    found = rewind_run(open_folder(folder), open_folder(new_folder), checkpoint)
    click.echo(printable(f"{new_folder} stands at step {found.step:,}, in {found.fit}."))
    click.echo("Run the job with that save_folder.")


@click.command()
@click.argument("folder")
@click.option("--keep", type=click.IntRange(min=1), required=True, help="How many of the newest checkpoints stay.")
@plain_messages()
def prune(folder: str, keep: int) -> None:
    """Delete a run's older checkpoints, to free space.

    FOLDER is a save_folder, as a path or a URL. Beside the newest, those stay that the run keeps by keep_every,
    keep_best or keep_fit_ends. The newest good one is verified first. It works on a full disk, and on a live run.

    Example: composer-ft prune runs/spirals --keep 2
    """
    deleted, kept = pruning.prune(open_folder(folder), keep)
    click.echo(f"Checkpoints deleted: {len(deleted):,}. Kept: {first_few(map(str, reversed(kept)), 20)}.")

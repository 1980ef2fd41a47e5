"""The commands that work on a curriculum file: ``run``, ``plan`` and ``schema``."""

import json
import os
import re
import sys
from pathlib import Path

import click

from composer_ft.cli import arguments, launcher, startup
from composer_ft.cli.messages import plain_messages
from composer_ft.preemption import launcher_link
from composer_ft.utils import batch_hint
from composer_ft.utils.importing import without_collections


@click.command()
@arguments.file
@arguments.overrides
@click.option("--nproc", type=click.IntRange(min=1), default=1, help="The number of ranks to start on this machine.")
@click.option(
    "--nnodes",
    metavar="MIN:MAX",
    callback=lambda context, option, text: text and _node_counts(text),
    help="Train on however many machines run this command, within these bounds. One number fixes it.",
)
@click.option("--rdzv-endpoint", metavar="HOST:PORT", help="With --nnodes: the machine at which they all meet.")
@click.option(
    "--rdzv-conf",
    metavar="KEY=VALUE,...",
    default="",
    callback=lambda context, option, text: _settings(text),
    help="With --nnodes: settings of torch's c10d rendezvous, as for torchrun.",
)
@click.option("--local-addr", metavar="HOST", help="With --nnodes: this machine's address, by default its name.")
@plain_messages()
def run(
    file: Path,
    overrides: tuple[str, ...],
    nproc: int,
    nnodes: tuple[int, int] | None,
    rdzv_endpoint: str | None,
    rdzv_conf: dict[str, str],
    local_addr: str | None,
) -> None:
    """Train the curriculum in FILE, or resume it where it stopped.

    It shows a progress bar for each stage, and the scores after it. KEY=VALUE overrides a value of the file, with
    dots between the levels and the stages numbered from 0.

    The exit code is 0 when the run has finished, 1 for a mistake or a refusal, and 75 if a restart may help, as
    after a stop, a hang or an outage of the storage: then run the same command again.

    Example: composer-ft run spirals.yaml --nproc 2 stages.0.duration=2ep
    """
    launches = nproc > 1 or nnodes is not None
    if launches and "RANK" in os.environ:
        raise click.UsageError("A launcher has started the ranks already, so leave --nproc and --nnodes out.")
    if (nnodes is None) != (rdzv_endpoint is None) or (nnodes is None and (rdzv_conf or local_addr)):
        raise click.UsageError("For several machines, give both --nnodes MIN:MAX and --rdzv-endpoint HOST:PORT.")
    with startup.exit_on_signal(), without_collections(for_good="composer" not in sys.modules):
        from composer_ft.curriculum.config.check import load

        source, curriculum = load(file, overrides)
        if nnodes is not None:
            from composer_ft.cli import elastic
        elif not launches:
            launcher_link.stop_when_orphaned()
            from composer_ft.curriculum.run import run as run_curriculum

            launcher_link.take_a_place()
    of_a_rank = ["-m", "composer_ft", "run", "--", str(file), *overrides]
    if nnodes is not None and rdzv_endpoint is not None:
        if (most := nnodes[1] * nproc) > (batch := min(map(curriculum.batch_size_of, curriculum.stages))):
            raise click.UsageError(
                f"The job may grow to {most} ranks, and a global batch of {batch} needs a sample for each. "
                "Lower --nnodes or --nproc."
            )
        meeting = elastic.Meeting(curriculum.run_name, nnodes, rdzv_endpoint, rdzv_conf, local_addr)
        try:
            elastic.launch(nproc, of_a_rank, meeting)
        except ValueError as error:
            raise click.UsageError(f"Cannot set up the rendezvous: {error}") from None
    if launches:
        sys.exit(launcher.launch(nproc, of_a_rank))
    try:
        with batch_hint.running(file, overrides):
            run_curriculum(source, curriculum)
    except KeyboardInterrupt:
        sys.exit(launcher.INTERRUPTED)


def _node_counts(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?::(\d+))?", text.strip())
    if match is None or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise click.BadParameter(f"It takes a number of machines, or the fewest and the most, as in 1:4; not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def _settings(text: str) -> dict[str, str]:
    pairs = [setting.strip().partition("=") for setting in text.split(",") if setting.strip()]
    if not all(key and value for key, _, value in pairs):
        raise click.BadParameter(f"It takes settings such as last_call_timeout=30,join_timeout=900; not {text!r}.")
    return {key.strip(): value.strip() for key, _, value in pairs}


@click.command()
@arguments.file
@arguments.overrides
@plain_messages()
def plan(file: Path, overrides: tuple[str, ...]) -> None:
    """Check the curriculum in FILE, and show what it would train.

    It makes the same checks as run. It shows each stage's steps, samples, tokens, passes over the data and learning
    rates, the learning rate's curve, all that is left out or cut, and which stages a restart would skip. It trains
    nothing and leaves the save_folder alone. Text that it tokenises is kept in the cache, for run. KEY=VALUE overrides
    a value of the file.

    Example: composer-ft plan spirals.yaml global_train_batch_size=128
    """
    from composer_ft.curriculum import branch, edits
    from composer_ft.curriculum.config.check import load

    source, curriculum = load(file, overrides)
    curriculum, ledger = branch.starting_point(source, curriculum)
    edits.check(source, curriculum, ledger)  # Before the slow imports.
    from composer_ft.curriculum.display import show
    from composer_ft.curriculum.dry_run import dry_run
    from composer_ft.curriculum.plan import Plan

    show(dry_run(Plan(source, curriculum, ledger)))


@click.command()
def schema() -> None:
    """Print the JSON Schema of a curriculum file, for an editor.

    Save it, and name it in the curriculum's first line: "# yaml-language-server: $schema=curriculum.json".

    Example: composer-ft schema > curriculum.json
    """
    from composer_ft.curriculum.config.schema import json_schema

    click.echo(json.dumps(json_schema(), indent=2))

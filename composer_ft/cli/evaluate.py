"""The ``eval`` command."""

import contextlib
import dataclasses
import json
import os
import sys
from pathlib import Path

import click

from composer_ft.cli import arguments
from composer_ft.cli.messages import plain_messages
from composer_ft.utils.logging import first_few, log_info

_ALL = "all"
_STARTED_AGAIN = "COMPOSER_FT_EVAL_STARTED_AGAIN"


def _number_or_all(text: str | None) -> int | str | None:
    if text is None or text == _ALL:
        return text
    if not text.isdecimal():
        raise click.BadParameter(f"It takes a checkpoint's number, as status lists them, or {_ALL}; not {text!r}.")
    return int(text)


@click.command("eval")
@arguments.file
@arguments.overrides
@click.option(
    "--checkpoint",
    metavar="N|all",
    callback=lambda context, option, text: _number_or_all(text),
    help="The number of a kept checkpoint, or all of them. By default, the newest intact one.",
)
@click.option("--watch", is_flag=True, help="Score all checkpoints, and each new one until the run has finished.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list. With --watch, one JSON object on each line.")
@plain_messages()
def evaluate(file: Path, overrides: tuple[str, ...], checkpoint: int | str | None, watch: bool, as_json: bool) -> None:
    """Score a run's checkpoints on the evaluation sets in FILE.

    It evaluates as the run does, also on sets that were added to the file later. The run may be training. Scores are
    kept in the save_folder, and computed again only if their data or settings change. KEY=VALUE overrides a value of
    the file. The exit code is 1 if a checkpoint is damaged; the others are still scored.

    Example: composer-ft eval spirals.yaml --checkpoint all
    """
    if watch and isinstance(checkpoint, int):
        raise click.UsageError("--watch scores all checkpoints, so leave --checkpoint out.")
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise click.UsageError("eval runs in one process. Start it without a launcher, or unset WORLD_SIZE and RANK.")
    from composer_ft.curriculum.config.check import load
    from composer_ft.curriculum.scoring import display
    from composer_ft.curriculum.scoring.own_code import CodeEditedError
    from composer_ft.curriculum.scoring.run_scores import RunScores
    from composer_ft.curriculum.scoring.watch import Watcher

    output = sys.stdout
    try:
        # What the user's own code prints must not get among the scores.
        with contextlib.redirect_stdout(sys.stderr), contextlib.closing(RunScores(*load(file, overrides))) as job:
            if watch:
                watcher = Watcher(job, lambda: load(file, overrides), _STARTED_AGAIN in os.environ)
                for score in watcher.watch():
                    click.echo(json.dumps(display.as_json(score)) if as_json else display.as_line(score), output)
                found = {number: score for number, score in watcher.scores.items() if score.values}
            elif isinstance(checkpoint, int):
                found = {score.checkpoint: score for score in job.numbered(checkpoint)}
            else:
                found = {score.checkpoint: score for score in (job.all() if checkpoint else job.newest())}
            kept = job.history()
            rises = job.rises
    except CodeEditedError:
        log_info("Your code has been edited, so the command starts again to import it.")
        os.execve(sys.executable, sys.orig_argv, {**os.environ, _STARTED_AGAIN: "1"})
    scores = [dataclasses.replace(found[number], is_kept=number in kept) for number in sorted(found)]
    if not as_json and scores:
        click.echo(display.as_table(scores, rises))
    elif as_json and not watch:
        click.echo(json.dumps(list(map(display.as_json, scores)), indent=1))
    if damaged := sorted(job.damaged.intersection(kept)):  # A restart may have replaced one since.
        raise click.ClickException(f"These checkpoints are damaged: {first_few(map(str, damaged), 20)}.")

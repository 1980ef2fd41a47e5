"""``composer-ft init``."""

import re
import shlex
from importlib import resources
from pathlib import Path

import click

_STARTER_NAME = "spirals"


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path), default=f"{_STARTER_NAME}.yaml")
def init(file: Path) -> None:
    """Write a small curriculum to FILE, by default spirals.yaml. It trains in seconds, with nothing to download."""
    if file.suffix.lower() not in (".yaml", ".yml"):
        raise click.UsageError(f"A curriculum's name ends in .yaml, such as {file.stem}.yaml.")
    # Named after the file, so that two curricula side by side do not share a folder.
    name = re.sub(r"[^\w-]+", "_", file.stem)
    starter = resources.files(__package__).joinpath("starter.yaml").read_text(encoding="utf-8")
    try:
        if not file.parent.exists():
            file.parent.mkdir(parents=True)
        with file.open("x", encoding="utf-8") as new:
            new.write(starter.replace(f"run_name: {_STARTER_NAME}", f'run_name: "{name}"'))
    except FileExistsError:
        raise click.ClickException(f"{file} exists, and stays as it is. Give another name.") from None
    except OSError as error:
        raise click.ClickException(f"Cannot write {file}: {error.strerror}.") from None
    path = shlex.quote(f"./{file}" if str(file).startswith("-") else str(file))
    steps = {
        f"run {path}": "train; kill it, and run it again",
        f"status {shlex.quote(f'runs/{name}')}": "see where it stands, and what the kills have cost",
        f"drill {path}": "check that it resumes exactly",
    }
    click.echo(f"Wrote {file}. Next:")
    for command, purpose in steps.items():
        click.echo(f"  composer-ft {command:{max(map(len, steps))}}  # {purpose}")

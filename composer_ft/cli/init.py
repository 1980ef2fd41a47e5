"""The command ``init``, which writes a curriculum to begin with."""

import re
import shlex
from importlib import resources
from pathlib import Path

import click

from composer_ft.utils.logging import escape_controls

_TEMPLATES = ("spirals", "sft", "dpo", "pretrain")
_DATA_FILE = re.compile(r"DATA/([\w.]+)")


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path), required=False)
@click.option("--template", type=click.Choice(_TEMPLATES), default=_TEMPLATES[0], help="The kind of run.")
def init(file: Path | None, template: str) -> None:
    """Write a small curriculum to FILE, by default the template's name with .yaml.

    The template spirals trains in seconds, with nothing to download. The others train a language model: sft on
    conversations, dpo on preferences too, and pretrain from new weights. They put a few rows of data into a folder
    beside FILE. An existing file is never overwritten.

    Example: composer-ft init my_run.yaml --template sft
    """
    file = file or Path(f"{template}.yaml")
    if file.suffix.lower() not in (".yaml", ".yml"):
        raise click.UsageError(escape_controls(f"A curriculum's name ends in .yaml, such as {file.stem}.yaml."))
    # Named after the file, so that two curricula side by side do not share a folder.
    name = re.sub(r"[^\w-]+", "_", file.stem)
    texts = _texts(template, file, name)
    _write_new(texts)
    path = shlex.quote(f"./{file}" if str(file).startswith("-") else str(file))
    steps = {
        f"run {path}": "train; kill it, and run it again",
        f"status {shlex.quote(f'runs/{name}')}": "see where it stands, and what the kills have cost",
        f"drill {path}": "check that it resumes exactly",
    }
    lines = [f"  composer-ft {command:{max(map(len, steps))}}  # {purpose}" for command, purpose in steps.items()]
    click.echo(escape_controls("\n".join([f"Wrote {', '.join(map(str, texts))}. Next:", *lines])))


def _texts(template: str, file: Path, name: str) -> dict[Path, str]:
    """The curriculum, and the data files that it names."""
    folder = resources.files(__package__) / "templates"
    text = (folder / f"{template}.yaml").read_text(encoding="utf-8")
    data = {
        file.parent / f"{name}_data" / own: (folder / "data" / own).read_text(encoding="utf-8")
        for own in _DATA_FILE.findall(text)
    }
    text = _DATA_FILE.sub(lambda found: f"{name}_data/{found[1]}", text)
    return {file: text.replace(f"run_name: {template}", f'run_name: "{name}"'), **data}


def _write_new(texts: dict[Path, str]) -> None:
    """Write all of the files or, if one exists, none."""
    try:
        if (taken := next(filter(Path.exists, texts), None)) is not None:
            raise click.ClickException(escape_controls(f"{taken} exists, and stays as it is. Give another name."))
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as new:
                new.write(text)
    except OSError as error:
        raise click.ClickException(escape_controls(f"Cannot write {error.filename}: {error.strerror}.")) from None

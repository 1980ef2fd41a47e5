"""``composer-ft export``."""

from pathlib import Path

import click

from composer_ft.cli import common


@click.command()
@click.argument("run")
@click.argument("destination", type=click.Path(path_type=Path))
@common.overrides
@click.option("--checkpoint", type=int, help="The number of a kept checkpoint. By default the newest good one.")
@click.option("--averaged", is_flag=True, help="Take the weights of EMA or SWA.")
def export(run: str, destination: Path, overrides: tuple[str, ...], checkpoint: int | None, averaged: bool) -> None:
    """Write the weights of RUN, which is a curriculum file or a save_folder.

    A DESTINATION that ends in .safetensors is one file. Any other is a folder that transformers loads, which
    needs the curriculum file.
    """
    is_one_file = destination.suffix == ".safetensors"
    is_folder = "://" in run or Path(run).is_dir()
    if is_folder and (overrides or not is_one_file):
        raise click.UsageError("Give the curriculum file in place of the folder, or export to a .safetensors file.")
    with common.plain_messages():
        file = None if is_folder else common.read(Path(run), overrides)
        from composer_ft.checkpoint.weights import read_weights
        from composer_ft.curriculum import edits
        from composer_ft.curriculum import export as exporting

        weights = read_weights(run if file is None else edits.folder_of(file[1]), checkpoint, averaged)
        if file is None or is_one_file:
            exporting.write_safetensors(weights, destination)
        else:
            exporting.write_huggingface(*file, weights, destination)

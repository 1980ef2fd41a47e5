"""The ``export`` command."""

from pathlib import Path

import click

from composer_ft.cli import arguments
from composer_ft.cli.messages import plain_messages
from composer_ft.storage.registry import is_url, why_not_served


@click.command()
@click.argument("run")
@click.argument("destination")
@arguments.overrides
@click.option("--checkpoint", type=int, help="The number of a kept checkpoint. By default, the newest intact one.")
@click.option("--averaged", is_flag=True, help="Export the averaged weights of EMA or SWA.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="The type to write the weights in. By default that in which they trained, and float32 with LoRA merged in.",
)
@plain_messages()
def export(
    run: str, destination: str, overrides: tuple[str, ...], checkpoint: int | None, averaged: bool, dtype: str | None
) -> None:
    """Write a run's weights for other tools.

    RUN is a curriculum file, whose values KEY=VALUE overrides, or any run's save_folder. DESTINATION is a path or a
    bucket's URL. If it ends in .safetensors, it is one file. Any other is a folder that transformers loads, with LoRA
    merged in; that needs the curriculum file.

    Example: composer-ft export runs/spirals model.safetensors --checkpoint 12
    """
    from composer_ft.curriculum.config.check import load

    if (problem := why_not_served(destination)) is not None:
        raise click.UsageError(problem)
    is_one_file = destination.endswith(".safetensors")
    is_folder = is_url(run) or Path(run).is_dir()
    if is_folder and (overrides or not is_one_file):
        raise click.UsageError("Give the curriculum file in place of the folder, or export to a .safetensors file.")
    if not is_folder:
        source, curriculum = load(Path(run), overrides)
    from composer_ft.checkpoint.weights import read_weights
    from composer_ft.curriculum.export import write_huggingface, write_safetensors

    weights = read_weights(run if is_folder else curriculum.run_folder, checkpoint, averaged)
    if is_one_file:
        write_safetensors(weights.tensors, destination, dtype)
    else:
        write_huggingface(source, curriculum, weights, destination, dtype)

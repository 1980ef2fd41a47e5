"""The ``export`` command."""

from collections import Counter
from pathlib import Path

import click

from composer_ft.cli import arguments
from composer_ft.cli.messages import plain_messages
from composer_ft.storage.registry import is_url, why_not_served


def _numbers(text: str | None) -> list[int] | None:
    if text is None:
        return None
    parts = [part.strip() for part in text.split(",")]
    if not all(map(str.isdecimal, parts)):
        raise click.BadParameter(f"It takes the numbers of checkpoints, such as 2,3,4; not {text!r}.")
    numbers = list(map(int, parts))
    if repeated := [number for number, count in Counter(numbers).items() if count > 1]:
        raise click.BadParameter(f"It names checkpoint {repeated[0]} more than once. Each counts equally.")
    return numbers


@click.command()
@click.argument("run")
@click.argument("destination")
@arguments.overrides
@click.option("--checkpoint", type=int, help="The number of a kept checkpoint. By default, the newest intact one.")
@click.option(
    "--average",
    metavar="N,N,...",
    callback=lambda context, option, text: _numbers(text),
    help="Export the mean of these checkpoints' weights.",
)
@click.option("--averaged", is_flag=True, help="Export the averaged weights of EMA or SWA.")
@click.option("--adapter", is_flag=True, help="Export LoRA's adapter alone, as a folder that peft loads.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="The type to write the weights in. By default that in which they trained, and float32 with LoRA merged in.",
)
@plain_messages()
def export(
    run: str,
    destination: str,
    overrides: tuple[str, ...],
    checkpoint: int | None,
    average: list[int] | None,
    averaged: bool,
    adapter: bool,
    dtype: str | None,
) -> None:
    """Write a run's weights for other tools.

    RUN is a curriculum file, whose values KEY=VALUE overrides, or any run's save_folder. DESTINATION is a path or a
    bucket's URL. If it ends in .safetensors, it is one file. Any other is a folder that transformers loads, with LoRA
    merged in, or with --adapter one that peft loads; both need the curriculum file.

    Example: composer-ft export runs/spirals model.safetensors --checkpoint 12
    """
    from composer_ft.curriculum.config.check import load

    if (problem := why_not_served(destination)) is not None:
        raise click.UsageError(problem)
    is_one_file = destination.endswith(".safetensors")
    if average is not None and checkpoint is not None:
        raise click.UsageError("--average names the checkpoints itself, so leave --checkpoint out.")
    if adapter and is_one_file:
        raise click.UsageError("An adapter is a folder: give a DESTINATION that does not end in .safetensors.")
    is_folder = is_url(run) or Path(run).is_dir()
    if is_folder and (overrides or not is_one_file):
        raise click.UsageError("Give the curriculum file in place of the folder, or export to a .safetensors file.")
    if not is_folder:
        source, curriculum = load(Path(run), overrides)
    from composer_ft.checkpoint.averaging import Mean, open_mean
    from composer_ft.checkpoint.weights import read_weights
    from composer_ft.curriculum.export import write_adapter, write_huggingface, write_mean, write_safetensors

    folder = run if is_folder else curriculum.run_folder
    saved = read_weights(folder, checkpoint, averaged) if average is None else open_mean(folder, average, averaged)
    if not is_one_file:
        (write_adapter if adapter else write_huggingface)(source, curriculum, saved, destination, dtype)
    elif isinstance(saved, Mean):
        write_mean(saved, destination, dtype)
    else:
        write_safetensors(saved.tensors, destination, dtype)

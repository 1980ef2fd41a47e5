"""Write a step's samples for a person, or as JSON values."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any

import click

from composer_ft.attempts.text import printable
from composer_ft.curriculum.batches.lookup import Step
from composer_ft.curriculum.batches.samples import Sample, Tokens
from composer_ft.curriculum.components.origins import Origin
from composer_ft.utils.logging import escape_controls

_SIDES = ("chosen", "rejected")


def as_json(step: Step) -> dict[str, Any]:
    return {**vars(step), "samples": list(map(_sample_as_json, step.samples))}


def _sample_as_json(sample: Sample) -> dict[str, Any]:
    drawn = sample.drawn
    values: dict[str, Any] = {
        "source": drawn.source,
        "index": drawn.index,
        "rows": [origin._asdict() for origin in drawn.origins],
    }
    if sample.sequences:
        is_flat = not isinstance(sample.columns["input_ids"][0], list)
        texts = [tokens.text(tokens.real) if tokens.tokenizer is not None else None for tokens in sample.sequences]
        masks = [tokens.loss_mask for tokens in sample.sequences]
        values |= {"text": texts[0] if is_flat else texts, "loss_mask": masks[0] if is_flat else masks}
    return (
        values
        | {key: column for key, column in sample.columns.items() if key not in values}
        | {"values": sample.values}
    )


def lines(step: Step) -> Iterator[str]:
    """They have colours, which ``click.echo`` takes out unless it writes to a terminal."""
    clock = step.step
    yield printable(
        f"The batch from {clock}ba to {clock + 1}ba, which the log calls step {clock + 1:,}, is "
        f'{step.step_in_stage}ba into stage "{step.stage}".'
    )
    if step.skipped is not None:
        yield click.style(printable(f"It is skipped, so the model learns nothing from it: {step.skipped}."), bold=True)
    for note in step.notes:
        yield printable(f"Note: {note}")
    if any(tokens.loss_mask for sample in step.samples for tokens in sample.sequences):
        yield "The loss is on the text within [[ and ]]."
    for number, sample in enumerate(step.samples, start=1):
        yield ""
        yield click.style(printable(f"Sample {number} of {len(step.samples)}: {_title(sample)}"), bold=True)
        yield from _body(sample, step.is_pairs)


def _title(sample: Sample) -> str:
    parts = [sample.drawn.source]
    if sample.drawn.index is not None:
        parts.append(f"index {sample.drawn.index}")
    if sample.sequences:
        parts.append(f"{sum(len(tokens.real) for tokens in sample.sequences):,} tokens")
    if masks := [tokens.loss_mask for tokens in sample.sequences if tokens.loss_mask]:
        parts.append(f"{sum(map(sum, masks)):,} with a loss")
    return ", ".join(parts)


def _body(sample: Sample, is_pairs: bool) -> Iterator[str]:
    origins = sample.drawn.origins
    if len(sample.sequences) == 1 and origins and all(origin.stop is not None for origin in origins):
        for origin in origins:
            positions = range(origin.start or 0, origin.stop or 0)
            yield f"  {_place(origin)}"
            yield _marked(sample.sequences[0], positions)
    else:
        yield from (f"  {_place(origin)}" for origin in origins)
        for number, tokens in enumerate(sample.sequences):
            if len(sample.sequences) > 1:
                yield f"  {_SIDES[number] if is_pairs else f'sequence {number + 1}'}:"
            yield _marked(tokens, tokens.real)
    for name, value in sample.values.items():
        yield printable(f"  {name}: {_value(value)}")


def _place(origin: Origin) -> str:
    return printable(origin.place) + (f", from its token {origin.offset:,}" if origin.offset else "")


def _marked(tokens: Tokens, positions: range) -> str:
    stretches = ((escape_controls(text), is_target) for text, is_target in tokens.stretches(positions))
    marked = "".join(click.style(f"[[{text}]]", fg="green") if is_target else text for text, is_target in stretches)
    return textwrap.indent(marked.removesuffix("\n"), "    ", lambda line: True)


def _value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if not (isinstance(value, dict) and value.keys() >= {"dtype", "shape"}):
        return json.dumps(value, ensure_ascii=False)
    parts = [f"{value['dtype']} of shape {value['shape']}"]
    if "values" in value:
        parts.append(_value(value["values"]))
    if "min" in value:
        parts.append(f"from {_value(value['min'])} to {_value(value['max'])}")
    if value.get("not_finite"):
        parts.append(f"{value['not_finite']:,} values not finite")
    return ", ".join(parts)

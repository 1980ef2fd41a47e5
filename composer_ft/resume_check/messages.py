"""The messages of a restart that differs from its first pass."""

from collections.abc import Sequence

from composer_ft.resume_check.comparison import Difference, Part
from composer_ft.utils.logging import first_few

_DRILL = "`composer-ft drill` finds such state in a short run."
_OF_THE_BATCH = (
    "a dataset, sampler or transform keeps state that is not saved, such as a closure's variable or a count of its "
    "reads, or it draws from a source that no seed controls",
    "Keep that state in an attribute of the sampler or the transform, and draw from the global RNGs",
)
_CAUSE_AND_FIX = {
    Part.RNG: (
        "some code draws random numbers only once in a process, or as often as a count that is not saved says",
        "Give that code a generator of its own, or keep its count in a callback's state_dict",
    ),
    Part.LABELS: _OF_THE_BATCH,
    Part.BATCH: _OF_THE_BATCH,
    Part.LR: (
        "a scheduler or a callback sets the learning rate from state that is not saved, such as a count in a closure",
        "Compute the learning rate from state.timestamp, or keep that state in a state_dict",
    ),
    Part.LOSS: (
        "the model, the optimizer or a callback keeps state that is not saved, such as a closure's variable, a global "
        "or a callback's attribute; or their code was edited",
        "Keep that state in an attribute of a module or of the optimizer, or in a callback's state_dict",
    ),
}


def what_differed(difference: Difference, where: str) -> str:
    """Say in one sentence what differed. ``where`` names the fit, and the rank if there are several."""
    before = difference.before
    now = difference.now
    if difference.part is Part.RNG:
        fields = {"torch": "torch_rng", "NumPy": "numpy_rng", "Python": "python_rng"}
        names = [name for name, field in fields.items() if getattr(before, field) != getattr(now, field)]
        what = f"the RNG state of {' and '.join(names)} differed"
    elif difference.part is Part.LR:
        pairs = zip(before.learning_rates.split(","), now.learning_rates.split(","), strict=False)
        old, new = next(((old, new) for old, new in pairs if old != new), (before.learning_rates, now.learning_rates))
        what = f"the learning rate was {new} instead of {old}"
    elif difference.part is Part.LOSS:
        what = f"the loss was {now.loss} instead of {before.loss}"
    else:
        what = "the batch differed"
    return f"In the step from batch {difference.step:,} to {difference.step + 1:,}, in {where}, {what}."


def warning(finding: str, part: Part, exactness_warnings: Sequence[str], suspects: Sequence[str]) -> str:
    """The whole warning, with the likely cause and the fix. ``suspects`` are attributes that change unsaved."""
    cause, fix = _CAUSE_AND_FIX[part]
    lines = [f"This restart does not repeat the run that was interrupted. {finding}", f"Likely cause: {cause}."]
    if exactness_warnings:
        lines.append(f"It may also be because {exactness_warnings[0]}.")
    if suspects:
        lines.append(f"Changed in training, but not saved: {first_few(suspects)}.")
    lines.append(f"Fix: {fix}. {_DRILL} Training continues, but will not match an uninterrupted run bitwise.")
    return "\n".join(lines)

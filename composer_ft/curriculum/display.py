"""Print a plan, for ``composer-ft plan``."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction

from rich import box
from rich.console import Console
from rich.table import Table

from composer_ft.curriculum.layout import PlannedStage
from composer_ft.curriculum.lengths import Amount
from composer_ft.curriculum.plan import Plan
from composer_ft.curriculum.schedulers import lr_factor
from composer_ft.data.identity import length_of
from composer_ft.ledger.time import Span
from composer_ft.utils.logging import first_few

_BARS = "▁▂▃▄▅▆▇█"
_POINTS_OF_A_STAGE = 9
_POINTS_OF_THE_RUN = 72


def show(plan: Plan) -> None:
    """Print a row for each stage, the learning rate's curve, and what a start would do."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in ("Stage", "Steps", "Samples", "Tokens", "Passes", "LR: first, peak, last", "At a start"):
        table.add_column(heading, justify="right" if heading in ("Steps", "Samples", "Tokens") else "left")
    passes: Counter[str] = Counter()
    for index, planned in enumerate(plan.stages):
        own = _passes(plan, planned)
        passes.update({name: count for name, count in own.items() if count is not None})
        lrs = [_lr(plan, index, Fraction(point, _POINTS_OF_A_STAGE - 1)) for point in range(_POINTS_OF_A_STAGE)]
        known = [lr for lr in lrs if lr is not None]
        shown = ", ".join(f"{lr:.2g}" for lr in (known[0], max(known), known[-1])) if known else "?"
        title = f"{index + 1} {planned.stage.name}"
        table.add_row(title, *_counts(planned.length), _listed(own), shown, _action(planned))
    table.add_section()
    table.add_row("with the trunk" if plan.ledger.inherited else "in all", *_counts(plan.total), _listed(dict(passes)))

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
    for line in (*_curve(plan), *plan.notes(), _start_line(plan)):
        console.print(line, soft_wrap=True)


def _counts(amount: Amount | None) -> list[str]:
    if amount is None:
        return ["?"] * 3
    return [f"{amount.batches:,}", f"{amount.samples:,}", f"{amount.tokens:,}" if amount.tokens else "-"]


def _passes(plan: Plan, planned: PlannedStage) -> dict[str, float | None]:
    """How often the stage goes through each of its sources. None for a stream of unknown length."""
    passes = {}
    for name, (first, last) in planned.stage.shares.items():
        if planned.is_passed and planned.record is not None:
            saved = planned.record.setup["data"]
            size = saved.get("sources", {}).get(name) or saved.get("epoch_size") or saved.get("dataset length")
        else:
            dataset = plan.data.dataset(name, planned.stage.max_seq_len)
            size = getattr(dataset, "num_samples" if planned.stage.is_mixture else "epoch_size", None)
            size = size or length_of(dataset)
        share = (first + last) / 2
        by_epochs = float(planned.duration.value) if planned.duration.unit == "ep" else None
        passes[name] = share * planned.length.samples / size if size and planned.length else by_epochs
    return passes


def _listed(passes: dict[str, float | None]) -> str:
    return first_few((f"{name} {'?' if count is None else format(count, '.3g')}" for name, count in passes.items()), 8)


def _lr(plan: Plan, index: int, done: Fraction) -> float | None:
    """The learning rate after that fraction of a stage's steps, or None for a scheduler that needs a real trainer."""
    planned = plan.stages[index]
    base = plan.base_lrs[index]
    scheduler = planned.scheduler or plan.scheduler
    length = planned.length
    if scheduler is None or length is None or base is None:
        return base
    done *= Fraction(length.batches - 1, length.batches)
    now = Amount(*(int(done * count) for count in vars(length).values()))
    end: Span | None = planned.duration
    if planned.scheduler is None:
        now = (planned.start or Amount()) + now
        end = planned.record.horizon if planned.record else plan.horizon
    try:
        epoch = (planned if planned.scheduler else plan.stages[0]).shape.epoch_batches
        return None if end is None else base * lr_factor(scheduler, now, end, epoch)
    except (AttributeError, ValueError):
        return None


def _curve(plan: Plan) -> Iterator[str]:
    if plan.total is None:
        return
    starts = [planned.start.batches for planned in plan.stages if planned.start] + [plan.total.batches]
    lrs = []
    for point in range(_POINTS_OF_THE_RUN):
        batch = starts[0] + Fraction(point * (plan.total.batches - starts[0]), _POINTS_OF_THE_RUN)
        index = bisect_right(starts, batch) - 1
        lrs.append(_lr(plan, index, (batch - starts[index]) / (starts[index + 1] - starts[index])))
    if peak := max(lr or 0 for lr in lrs):
        bars = ("?" if lr is None else _BARS[round(max(lr, 0) / peak * (len(_BARS) - 1))] for lr in lrs)
        yield f"\nLearning rate over the run, up to {peak:.2g}:\n{''.join(bars)}\n"


def _action(planned: PlannedStage) -> str:
    record = planned.record
    if record is None:
        return "trains, or stops early" if planned.stage.early_stop else "trains"
    if record.finished and (planned.is_passed or planned.duration == record.start.until(record.target)):
        return "skipped, stopped early" if record.stopped_early else "skipped"
    return f"resumes after step {record.elapsed.batch:,}"


def _start_line(plan: Plan) -> str:
    folder = plan.curriculum.save_folder
    records = [planned.record for planned in plan.stages if planned.record]
    if not records and plan.ledger.branch is not None:
        return f"A start on {folder} begins at {plan.ledger.branch}."
    if not records:
        return f"{folder} has no checkpoint, so a start begins the run."
    skipped = sum(_action(planned).startswith("skipped") for planned in plan.stages)
    rest = "trains nothing" if skipped == len(plan.stages) else f"resumes from batch {records[-1].now.batch:,}"
    return f"A start on {folder} skips {skipped} of {len(plan.stages)} stages and {rest}."

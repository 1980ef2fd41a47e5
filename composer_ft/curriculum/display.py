"""Show a plan."""

from collections import Counter
from collections.abc import Iterator
from fractions import Fraction

from rich import box
from rich.console import Console
from rich.table import Table

from composer_ft.counters import Span
from composer_ft.curriculum import curves
from composer_ft.curriculum.lengths import Amount
from composer_ft.curriculum.plan import Plan, PlannedStage
from composer_ft.data.identity import length_of
from composer_ft.notices import some

_BARS = "▁▂▃▄▅▆▇█"
_POINTS_OF_A_STAGE = 9
_POINTS_OF_THE_RUN = 72


def show(plan: Plan) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in ("Stage", "Steps", "Samples", "Tokens", "Passes", "Rate: first, peak, last", "At a start"):
        table.add_column(heading, justify="right" if heading in ("Steps", "Samples", "Tokens") else "left")
    passes: Counter[str] = Counter()
    for index, planned in enumerate(plan.stages):
        own = _passes(plan, planned)
        passes.update({name: count for name, count in own.items() if count is not None})
        rates = [_rate(plan, index, Fraction(point, _POINTS_OF_A_STAGE - 1)) for point in range(_POINTS_OF_A_STAGE)]
        known = [rate for rate in rates if rate is not None]
        shown = ", ".join(f"{rate:.2g}" for rate in (known[0], max(known), known[-1])) if known else "?"
        table.add_row(
            f"{index + 1} {planned.stage.name}", *_counts(planned.length), _listed(own), shown, _fate(planned)
        )
    table.add_section()
    table.add_row("in all", *_counts(plan.total), _listed(dict(passes)))

    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
    for line in (*_curve(plan), _start_line(plan)):
        console.print(line, soft_wrap=True)


def _counts(amount: Amount | None) -> list[str]:
    if amount is None:
        return ["?"] * 3
    return [f"{amount.batches:,}", f"{amount.samples:,}", f"{amount.tokens:,}" if amount.tokens else "-"]


def _passes(plan: Plan, planned: PlannedStage) -> dict[str, float | None]:
    """How often the stage goes through each of its sources. None for a stream of unknown length."""
    stage, passes = planned.stage, {}
    for name, (first, last) in stage.shares.items():
        if planned.is_passed and planned.record is not None:
            saved = planned.record.setup["data"]
            size = saved.get("sources", {}).get(name) or saved.get("epoch_size") or saved.get("dataset length")
        else:
            size = getattr(plan.data.dataset(name), "epoch_size", None) or length_of(plan.data.dataset(name))
        share = (first + last) / 2
        by_epochs = float(planned.duration.value) if planned.duration.unit == "ep" else None
        passes[name] = share * planned.length.samples / size if size and planned.length else by_epochs
    return passes


def _listed(passes: dict[str, float | None]) -> str:
    return some((f"{name} {'?' if count is None else format(count, '.3g')}" for name, count in passes.items()), 8)


def _rate(plan: Plan, index: int, done: Fraction) -> float | None:
    """The rate when that part of a stage's steps is done, or None for a scheduler that needs a real trainer."""
    planned, base = plan.stages[index], plan.base_rates[index]
    scheduler, length = planned.scheduler or plan.scheduler, planned.length
    if scheduler is None or length is None:
        return base
    done *= Fraction(length.batches - 1, length.batches)
    now = Amount(*(int(done * count) for count in vars(length).values()))
    end: Span | None = planned.duration
    if planned.scheduler is None:
        now, end = (planned.start or Amount()) + now, planned.record.horizon if planned.record else plan.horizon
    try:
        epoch = (planned if planned.scheduler else plan.stages[0]).shape.epoch_batches
        return None if end is None else base * curves.factor(scheduler, now, end, epoch)
    except (AttributeError, ValueError):
        return None


def _curve(plan: Plan) -> Iterator[str]:
    if plan.total is None:
        return
    rates, index = [], 0
    for point in range(_POINTS_OF_THE_RUN):
        batch = Fraction(point * plan.total.batches, _POINTS_OF_THE_RUN)
        while (length := plan.stages[index].length) and (start := plan.stages[index].start):
            if batch < start.batches + length.batches:
                rates.append(_rate(plan, index, (batch - start.batches) / length.batches))
                break
            index += 1
    if peak := max(rate or 0 for rate in rates):
        bars = ("?" if rate is None else _BARS[round(max(rate, 0) / peak * (len(_BARS) - 1))] for rate in rates)
        yield f"\nRate over the run, up to {peak:.2g}:\n{''.join(bars)}\n"


def _fate(planned: PlannedStage) -> str:
    record = planned.record
    if record is None:
        return "trains" + ", or stops early" * bool(planned.stage.early_stop)
    if record.finished and (planned.is_passed or planned.duration == record.start.until(record.target)):
        return "skipped" + ", stopped early" * record.stopped_early
    return f"resumes after step {record.elapsed.batch:,}"


def _start_line(plan: Plan) -> str:
    folder, records = plan.curriculum.save_folder, [each.record for each in plan.stages if each.record]
    if not records:
        return f"{folder} has no checkpoint, so a start begins the run."
    skipped = sum(_fate(each).startswith("skipped") for each in plan.stages)
    rest = "trains nothing" if skipped == len(plan.stages) else f"goes on from batch {records[-1].now.batch:,}"
    return f"A start on {folder} skips {skipped} of {len(plan.stages)} stages and {rest}."

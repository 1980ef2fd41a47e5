"""Place a step in its stage: by the ledger as far as the run has got, and by the file from there on."""

import sys
from dataclasses import dataclass, replace
from typing import Any

from composer_ft.curriculum import editions, edits
from composer_ft.curriculum.batches.changes import differences
from composer_ft.curriculum.layout import Layout, PlannedStage
from composer_ft.curriculum.lengths import Shape
from composer_ft.data.identity import describe_data, length_of
from composer_ft.errors import CurriculumError
from composer_ft.ledger.config_diff import Change, Config, side_by_side
from composer_ft.ledger.records import FitRecord, Ledger
from composer_ft.ledger.resume_plan import FitRequest, Rules, plan_fit
from composer_ft.ledger.time import Span, Stamp


@dataclass(frozen=True)
class Place:
    """Where a step is."""

    step: int
    batch: int
    """The same time on the trainer's clock, which differs only after a trunk that was a script."""
    index: int
    """Of its stage in the file."""
    planned: PlannedStage
    setup: Config
    """What the file and the data say of that stage now."""
    record: FitRecord
    """The ledger's record of the stage, or the one that it will begin with."""
    earlier: list[FitRecord]
    """Those of the stages before, the trunk's too, as they have ended or will."""
    uncounted: int | None
    """The first of all these records that has yet to read a stream, and so to learn how many epochs it takes."""

    @property
    def is_trained(self) -> bool:
        return self.planned.record is not None and self.batch < self.planned.record.now.batch


class Timeline:
    """The stages of a file, one after another on the run's clock."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._ledger = layout.ledger
        last = layout.ledger.records[-1:]
        self._offset = sum(record.run_start.batch - record.start.batch for record in last)
        """From the trainer's clock to the run's. No stage changes it."""
        self._described = list(edits.describe_stages(layout.curriculum))

    def place_of(self, step: int) -> Place:
        """Only the stage of the step, and those before it that have not finished, have their data built."""
        found = self._walk(step - self._offset)
        if isinstance(found, Place):
            return found
        edits.check(self._layout.source, self._layout.curriculum, self._ledger)  # It may lack stages that the run has.
        branch = self._ledger.branch
        first = 0 if branch is None or branch.weights_only else branch.step
        raise CurriculumError(f"There is no step {step:,}: the run has the steps {first:,} to {found.batch - 1:,}.")

    def end(self) -> Stamp:
        """The run's clock at its end, or at the first stage whose length only training can tell."""
        found = self._walk(sys.maxsize)
        return found if isinstance(found, Stamp) else found.record.run_start

    def _walk(self, batch: int) -> Place | Stamp:
        """Go through the stages up to that batch. If the run ends before it, return the run's clock then."""
        layout = self._layout
        earlier = self._ledger.records[: self._ledger.inherited]
        uncounted = None
        for index in range(len(layout.curriculum.stages)):
            saved = next(iter(self._ledger.own_records[index:]), None)
            is_trained = saved is not None and batch < saved.now.batch
            if saved is not None and not is_trained and self._is_over(index, saved):
                earlier.append(saved)
                continue
            planned = layout.plan_stage(index, needs_data=True)
            setup = self._setup_of(index, planned)
            record = saved or self._begun(index, planned, setup, earlier)
            if not is_trained:
                self._refuse_an_edit(index, record, setup)
                record = replace(record, target=_end_of(planned.duration, record.start))
            if not is_trained and planned.shape.epoch_samples is None and uncounted is None:
                uncounted = len(earlier)
            end = record.now if is_trained else _completed(record, planned.shape)
            if end is None or batch < end.batch:
                return Place(batch + self._offset, batch, index, planned, setup, record, earlier, uncounted)
            earlier.append(replace(record, now=end, finished=True))
        return earlier[-1].on_run_clock(earlier[-1].now)

    def _is_over(self, index: int, record: FitRecord) -> bool:
        """The last stage of a ledger can be made longer after its end."""
        is_as_long = edits.duration_of(record) == self._layout.curriculum.stages[index].duration
        return record.finished and (is_as_long or not record.can_resume(record is self._ledger.records[-1]))

    def _setup_of(self, index: int, planned: PlannedStage) -> Config:
        described = editions.with_edition(self._described[index], self._layout.edition)
        of_the_loader = describe_data(planned.loader, length_of(planned.loader))
        setup: dict[str, Any] = {
            key: of_the_loader.get(key, {}) | described.get(key, {}) for key in of_the_loader | described
        }
        del setup["data"]["train_subset_num_batches"]  # Only the trainer knows it, and the duration decides it.
        return setup

    def _begun(self, index: int, planned: PlannedStage, setup: Config, earlier: list[FitRecord]) -> FitRecord:
        clock = Stamp()
        if earlier:
            clock = _past_an_epochs_end(earlier[-1].now, earlier[-1].epoch_length)
        is_new = not self._layout.continues_epoch(index)
        shape = planned.shape
        end = _end_of(planned.duration, clock)
        call = FitRequest(planned.stage.name, clock, end, is_new, shape.epoch_batches, shape.batch_size, setup, [])
        return plan_fit(Ledger(earlier, has_budget=False), len(earlier), call, Rules()).record

    def _refuse_an_edit(self, index: int, record: FitRecord, setup: Config) -> None:
        if changes := differences(record.setup, setup):
            fix = "Give the saved values, or ask again once the run has resumed with the new ones."
            raise other_data(self._layout, index, changes, fix)


def other_data(layout: Layout, index: int, changes: list[Change], fix: str) -> CurriculumError:
    cause = f"the run has trained this stage with other values than the file has now.\n{side_by_side(changes)}\n{fix}"
    return layout.source.error(("stages", index), cause)


def moved(moment: Stamp, batches: int, shape: Shape) -> Stamp:
    """The clock that many batches later, or earlier. In a stream it stays in its epoch."""
    moment = _past_an_epochs_end(moment, shape.epoch_batches)
    amount = shape.length_of(Span(batches, "ba"), moment.batch_in_epoch)
    assert amount is not None
    position = moment.batch_in_epoch + batches
    epochs, position = divmod(position, shape.epoch_batches) if shape.epoch_batches else (0, position)
    return replace(
        moment,
        batch=moment.batch + batches,
        sample=moment.sample + amount.samples,
        token=moment.token + amount.tokens,
        epoch=moment.epoch + epochs,
        batch_in_epoch=position,
    )


def _completed(record: FitRecord, shape: Shape) -> Stamp | None:
    """The clock at the stage's end, or None if only training can tell."""
    now = _past_an_epochs_end(record.now, shape.epoch_batches)
    if now.reached(record.target):
        return now
    rest = shape.length_of(now.until(record.target), now.batch_in_epoch)
    return None if rest is None else moved(now, rest.batches, shape)


def _past_an_epochs_end(moment: Stamp, length: int | None) -> Stamp:
    """A checkpoint can lie between an epoch's last batch and its end."""
    is_over = length is not None and moment.batch_in_epoch >= length
    return moment.at_next_epoch() if is_over else moment


def _end_of(duration: Span, start: Stamp) -> Span:
    return Span(start.count(duration.unit) + duration.value, duration.unit)

"""Have a dataset continue where an earlier stage left it, whether each has it alone or in a mixture."""

from collections.abc import Iterable
from typing import NamedTuple

from composer_ft.curriculum import edits
from composer_ft.curriculum.config.schema import Stage
from composer_ft.data import tally
from composer_ft.ledger.records import FitRecord


class Use(NamedTuple):
    """The datasets of a stage, and whether it may leave them within a pass. A file tells this before any training."""

    names: list[str]
    may_leave_a_pass_open: bool

    @classmethod
    def of_stage(cls, stage: Stage) -> "Use":
        return cls(list(stage.data), stage.is_mixture or not stage.duration.endswith("ep") or bool(stage.early_stop))

    @classmethod
    def of_record(cls, record: FitRecord) -> "Use":
        """As ``of_stage`` for a stage of a trunk, which the branch may have cut short."""
        may_stop = record.stopped_early or record.setup.get("early_stop", {}).get("early_stop") is not None
        return cls(edits.datasets_of(record), was_a_mixture(record) or record.target.unit != "ep" or may_stop)


def was_a_mixture(record: FitRecord) -> bool:
    return "sources" in record.setup.get("data", {})


def finds_a_pass_open(stage: Stage, earlier: Iterable[Use]) -> bool:
    """Whether a stage on one dataset should continue an earlier pass. A duration in ep asks for whole ones."""
    if stage.duration.endswith("ep"):
        return False
    (name,) = stage.data
    uses = [use for use in earlier if name in use.names]
    return bool(uses) and uses[-1].may_leave_a_pass_open


def as_a_mixture(stage: Stage) -> Stage:
    """A mixture of one is what continues a source."""
    return stage.model_copy(update={"data": dict.fromkeys(stage.data, (1.0, 1.0))})


def plain_use(record: FitRecord) -> tally.PlainUse | None:
    """What a finished stage has read of its one dataset. None for a mixture or a stream."""
    data = record.setup.get("data", {})
    names = edits.datasets_of(record)
    if data.get("loader") != "ResumableLoader" or was_a_mixture(record) or not names:
        return None
    length = data["dataset length"]
    return tally.PlainUse(
        key=tally.key_of(names[0], length, data["sampler seed"]),
        length=length,
        began_within_an_epoch=record.start.batch_in_epoch > 0,
        epoch=record.now.epoch,
        samples_in_epoch=min(record.now.batch_in_epoch * record.setup["batch_size"]["global batch size"], length),
    )

"""How much a stage will train, worked out before it runs. It needs no torch."""

from dataclasses import dataclass

from composer_ft.ledger.time import Span, Stamp


@dataclass(frozen=True)
class Amount:
    """An amount of training, in each unit that does not depend on epochs."""

    batches: int = 0
    samples: int = 0
    tokens: int = 0

    @classmethod
    def of(cls, stamp: Stamp) -> "Amount":
        return cls(stamp.batch, stamp.sample, stamp.token)

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.batches + other.batches, self.samples + other.samples, self.tokens + other.tokens)

    def count(self, unit: str) -> int:
        return {"ba": self.batches, "sp": self.samples, "tok": self.tokens}[unit]


@dataclass(frozen=True)
class Shape:
    """How a stage's data falls into batches."""

    batch_size: int
    epoch_samples: int | None
    """None for a stream, whose batches are all full."""
    sample_tokens: int = 0

    @property
    def epoch_batches(self) -> int | None:
        return None if self.epoch_samples is None else -(-self.epoch_samples // self.batch_size)

    def length_of(self, duration: Span, position: int = 0) -> Amount | None:
        """The training in ``duration``, from batch ``position`` of an epoch. None if only training can tell."""
        size = self.batch_size
        epoch = self.epoch_samples
        per_epoch = self.epoch_batches
        wanted = -(-duration.value // (self.sample_tokens or 1)) if duration.unit == "tok" else duration.value
        if epoch is None or per_epoch is None:
            batches = wanted if duration.unit == "ba" else -(-wanted // size)
            return None if duration.unit == "ep" else self._amount(batches, batches * size)
        if duration.unit in ("sp", "tok"):
            epochs, rest = divmod(position * size + wanted, epoch)
            end = epochs * per_epoch + -(-rest // size)
        else:
            end = wanted * per_epoch if duration.unit == "ep" else position + wanted
        return self._amount(end - position, end // per_epoch * epoch + (end % per_epoch - position) * size)

    def converted(self, time: Span, unit: str) -> Span | None:
        """``time`` in another unit, by the size of a full batch."""
        in_a_batch = self._amount(1, self.batch_size)
        if time.unit == "ep":
            time = Span(time.value * (self.epoch_batches or 0), "ba")
        if not (time.value and in_a_batch.count(time.unit) and in_a_batch.count(unit)):
            return None if time.value or not in_a_batch.count(unit) else Span(0, unit)
        return Span(-(-time.value * in_a_batch.count(unit) // in_a_batch.count(time.unit)), unit)

    def _amount(self, batches: int, samples: int) -> Amount:
        return Amount(batches, samples, samples * self.sample_tokens)

"""Tell a loss or a gradient norm that lies far outside the recent ones."""

import itertools
import math
import statistics
from dataclasses import dataclass, field

WARM_UP = 10
"""The steps of a fit in which only values that are not finite count as bad."""


@dataclass
class Recent:
    """The values of the last steps that were trained. The field names are part of the storage format."""

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    first_loss: float | None = None
    """The median over the warm-up. Late in training, a hard batch is tiny by this scale and huge by the recent one."""
    first_norm: float = 0.0

    def add(self, loss: float, norm: float, window: int) -> None:
        self.losses.append(loss)
        self.norms.append(norm)
        del self.losses[:-window], self.norms[:-window]
        if self.first_loss is None and len(self.losses) == WARM_UP:
            self.first_loss = statistics.median(self.losses)
            self.first_norm = statistics.median(self.norms)

    def objection(self, loss: float, norm: float, threshold: float) -> str | None:
        """Say why a step with these values is bad, or return None."""
        for name, value in (("loss", loss), ("gradient norm", norm)):
            if not math.isfinite(value):
                return f"the {name} is {value}"
        if self.first_loss is None:
            return None
        # The first test is cheap, and spares most steps the second.
        if loss > max(self.losses) and loss > (bound := self._loss_bound(threshold, self.first_loss)):
            return f"the loss is {loss:.4g}, above {bound:.4g}"
        if norm > max(self.norms) > 0 and norm > (bound := max(threshold * _high(self.norms), 2 * self.first_norm)):
            return f"the gradient norm is {norm:.4g}, above {bound:.4g}"
        return None

    def _loss_bound(self, threshold: float, first_loss: float) -> float:
        usual = statistics.median(self.losses)
        # From step to step, so that a falling loss is not taken for a noisy one. The factor suits a normal noise.
        deviation = _high([abs(one - other) for one, other in itertools.pairwise(self.losses)]) / 2.3
        return usual + max(threshold * deviation, abs(usual) / 4, min(abs(first_loss) / 2, 1))


def _high(values: list[float]) -> float:
    """The value that nine in ten do not exceed."""
    return sorted(values)[len(values) * 9 // 10]

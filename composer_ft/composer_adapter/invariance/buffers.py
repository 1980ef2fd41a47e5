"""Treat a model's buffers as DDP would if each microbatch had a rank of its own.

Each microbatch finds them as they were when the step began, and the step leaves them as the first microbatch has.
"""

import torch

from composer_ft.objects import fields
from composer_ft.torch_utils.distributed import TorchCoordinator
from composer_ft.torch_utils.internals.modules import persistent_buffers
from composer_ft.torch_utils.internals.optim import copy_to_all

Forms = list[tuple[torch.Size, torch.dtype]]


class StepBuffers:
    """The buffers in the model's ``state_dict``, through one step."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._places = [place for place in persistent_buffers(model) if not fields.has_no_values(getattr(*place))]
        self._at_the_start = self._copies()
        self._after_the_first: list[torch.Tensor] | None = None

    @property
    def forms(self) -> Forms:
        """The shapes and types after the first microbatch, in which a buffer may have sized itself."""
        return [(value.shape, value.dtype) for value in self._after_the_first or ()]

    def after_microbatch(self, is_last: bool) -> None:
        if self._after_the_first is None:
            self._after_the_first = self._copies()
        if not is_last:
            self._fill(self._at_the_start)

    def finish(self, coordinator: TorchCoordinator, forms: Forms) -> None:
        """Give all ranks the values after rank 0's first microbatch, which have these ``forms``."""
        values = self._after_the_first or []
        if coordinator.size > 1 and forms:
            if coordinator.rank:
                values = [torch.empty(shape, dtype=dtype, device=coordinator.device) for shape, dtype in forms]
            values = _from_rank_zero(values, coordinator)
        self._fill(values)

    def _copies(self) -> list[torch.Tensor]:
        return [getattr(*place).detach().clone(memory_format=torch.contiguous_format) for place in self._places]

    def _fill(self, values: list[torch.Tensor]) -> None:
        targets = []
        sources = []
        for place, value in zip(self._places, values, strict=True):
            buffer = getattr(*place)
            if fields.form_of(buffer) == fields.form_of(value) and buffer.device == value.device:
                targets.append(buffer.detach())
                sources.append(value)
            else:
                fields.fill_tensor(buffer, value)
        copy_to_all(targets, sources)


def _from_rank_zero(values: list[torch.Tensor], coordinator: TorchCoordinator) -> list[torch.Tensor]:
    """One broadcast for each type."""
    received = list(values)
    for dtype in dict.fromkeys(value.dtype for value in values):
        places = [place for place, value in enumerate(values) if value.dtype == dtype]
        flat = torch.cat([values[place].flatten().to(coordinator.device) for place in places])
        coordinator.broadcast_bytes(flat.view(torch.uint8))
        for place, part in zip(places, flat.split([values[place].numel() for place in places]), strict=True):
            received[place] = part.view(values[place].shape)
    return received

"""Build a model without memory for its weights, and draw those one layer at a time once it is sharded."""

import contextlib
import copy
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_parameter_registration_hook

from composer_ft.torch_utils import rng


@contextlib.contextmanager
def parameters_on_meta() -> Iterator[None]:
    """Buffers stay real, as nothing could compute those again that a constructor fills, such as rotary frequencies."""

    def emptied(module: Module, name: str, parameter: Any) -> torch.nn.Parameter | None:
        if parameter is None or parameter.is_meta:
            return None
        return torch.nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(emptied):  # type: ignore[arg-type]
        yield


class FirstWeights:
    """Draws the weights of a ``model`` that is on the meta device, equally for any number of ranks.

    Each layer is drawn whole, within a twin of the model that is otherwise empty. So code that indexes a weight, or
    scales it from a module further out, works as it does without shards. ``initialise`` gets that layer, and then the
    modules around it from the inside out.
    """

    def __init__(self, model: Module, seed: int, initialise: Callable[[list[Module]], None]) -> None:
        self._paths = {module: path for path, module in model.named_modules()}
        self._twin = copy.deepcopy(model)
        self._seed = seed
        self._initialise = initialise

    @torch.no_grad()
    def fill(self, module: Module) -> None:
        """Give one of the model's layers its values."""
        path = self._paths[module]
        names = path.split(".") if path else []
        lineage = [self._twin.get_submodule(".".join(names[:depth])) for depth in range(len(names), -1, -1)]
        layer = lineage[0]
        live = dict(module.named_parameters(recurse=False))
        empty = {name: layer.get_parameter(name) for name in live}
        for name, parameter in live.items():
            unset = torch.full(parameter.shape, torch.nan, dtype=parameter.dtype, device=parameter.device)
            layer.register_parameter(name, torch.nn.Parameter(unset))
        with rng.preserved():
            torch.manual_seed(zlib.crc32(path.encode(), self._seed))
            getattr(layer, "reset_parameters", lambda: None)()
            self._initialise(lineage)
        for name, parameter in live.items():
            _copy(layer.get_parameter(name), parameter, f"{path}.{name}")
            layer.register_parameter(name, empty[name])
        for name, buffer in module.named_buffers(recurse=False):
            buffer.copy_(layer.get_buffer(name))


def _copy(whole: torch.Tensor, parameter: torch.Tensor, name: str) -> None:
    if whole.isnan().any():
        raise ValueError(f"Only the model's constructor knows the first values of {name}. Use init_device: mixed.")
    if isinstance(parameter, DTensor):
        whole = distribute_tensor(whole.detach(), parameter.device_mesh, parameter.placements, src_data_rank=None)
    parameter.copy_(whole)

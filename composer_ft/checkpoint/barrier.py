"""Keep an optimizer's state still while it is being copied."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from composer_ft import _composer


def movable_later(optimizer: Optimizer, weights: dict[str, Any]) -> dict[int, torch.Tensor]:
    """The optimizer's tensors by their storage's address, without those that are the model's memory too."""
    is_a_wrapper = any(isinstance(each, Optimizer) for each in vars(optimizer).values())
    if is_a_wrapper or not _composer.has_step_hooks(optimizer):  # Its update could pass the fence.
        return {}
    found = _by_address(
        each for state in optimizer.state.values() if isinstance(state, dict) for each in state.values()
    )
    for address in _by_address(weights.values()) if found else ():
        found.pop(address, None)
    return found


def _by_address(values: Iterable[Any]) -> dict[int, torch.Tensor]:
    """Without single numbers, which take longer to watch than to copy."""
    found = {}
    for each in values:
        if type(each) in (torch.Tensor, DTensor) and each.ndim and each.layout == torch.strided:
            found[(each if type(each) is torch.Tensor else each.to_local()).untyped_storage().data_ptr()] = each
    return found


class Fence:
    """Calls ``catch_up`` before the optimizer updates, and before anything else reaches into ``optimizer.state``.

    Code that has kept a tensor from earlier gets past both. The tensors' version counters show that afterwards.
    """

    def __init__(self, optimizer: Optimizer, tensors: list[torch.Tensor], catch_up: Callable[[], None]) -> None:
        self._optimizer, self._catch_up, self._pid = optimizer, catch_up, os.getpid()
        self._versions = [(each, _composer.version_of(each)) for each in tensors]
        self._has_held: bool | None = None
        self._judging = threading.Lock()
        self._state, self._gate = optimizer.state, _Gate(optimizer.state, self.lift)
        vars(optimizer)["state"] = self._gate
        self._hook = optimizer.register_step_pre_hook(self._before_step)

    def lift(self) -> None:
        """The hook stays until ``remove``, as the optimizer may be going through its hooks right now."""
        if self._gate.is_closed:
            if os.getpid() == self._pid:  # A fork has memory of its own, and may have inherited a held lock.
                self._catch_up()
                self.has_held()
            self._gate.is_closed, self._catch_up = False, lambda: None  # It holds the snapshot's memory.
            if self._optimizer.state is self._gate:
                self._optimizer.state = self._state

    def remove(self) -> None:
        self.lift()
        self._hook.remove()

    def has_held(self) -> bool:
        """Ask only once the copy is complete. The first answer stands, since later changes are rightful."""
        with self._judging:
            if self._has_held is None:
                self._has_held = all(_composer.version_of(each) == before for each, before in self._versions)
                self._versions = []
            return self._has_held

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Composer runs the forward and the backward pass within the step, as its closure."""
        if (closure := kwargs.get("closure")) is None:
            return self.lift()

        def then_lift(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            self.lift()
            return loss

        return args, {**kwargs, "closure": then_lift}


class _Gate(MutableMapping[Any, Any]):
    def __init__(self, state: Any, lift: Callable[[], None]) -> None:
        self._state, self._lift = state, lift
        self.is_closed = True

    def _opened(self) -> Any:
        self._lift()
        return self._state

    def __getitem__(self, key: Any) -> Any:
        return self._opened()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._opened()[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._opened()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._opened())

    def __len__(self) -> int:
        return len(self._state)

    def __contains__(self, key: Any) -> bool:
        return key in self._state

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._opened().__reduce_ex__(protocol)

    def __getattribute__(self, name: str) -> Any:
        # The mixins' get() and pop() would make entries, as the real state is a defaultdict.
        if name in vars(dict) and not name.startswith("_"):
            return getattr(self._opened(), name)
        return super().__getattribute__(name)

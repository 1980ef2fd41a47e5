"""Keep an optimizer's state from changing while a background save is still copying it."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from composer_ft.checkpoint.state.parameters import optimizers_within
from composer_ft.torch_utils.internals.state import has_step_hooks, version_of


def movable_later(optimizer: Optimizer, weights: dict[str, Any]) -> dict[int, torch.Tensor]:
    """Find the optimizer's tensors that can be copied behind a barrier, by address. The model's own memory cannot."""
    is_a_wrapper = len(optimizers_within(optimizer)) > 1
    if is_a_wrapper or not has_step_hooks(optimizer):  # Its update could pass the barrier.
        return {}
    states = (state for state in optimizer.state.values() if isinstance(state, dict))
    found = _by_address(value for state in states for value in state.values())
    if found:
        for address in _by_address(weights.values()):
            found.pop(address, None)
    return found


def _by_address(values: Iterable[Any]) -> dict[int, torch.Tensor]:
    """Index tensors by their storage's address. Scalars are left out, as they take longer to watch than to copy."""
    found = {}
    for value in values:
        if type(value) in (torch.Tensor, DTensor) and value.ndim and value.layout == torch.strided:
            found[(value if type(value) is torch.Tensor else value.to_local()).untyped_storage().data_ptr()] = value
    return found


class OptimizerBarrier:
    """Finishes the copy, by ``catch_up``, before the optimizer updates or anything reaches into ``optimizer.state``.

    Code that has kept a tensor from earlier gets past both. The tensors' version counters show that afterwards.
    """

    def __init__(self, optimizer: Optimizer, tensors: list[torch.Tensor], catch_up: Callable[[], None]) -> None:
        self._optimizer = optimizer
        self._catch_up: Callable[[], None] | None = catch_up
        """None once the barrier is lifted, as it holds the snapshot's memory."""
        self._pid = os.getpid()
        self._versions = [(tensor, version_of(tensor)) for tensor in tensors]
        self._has_held: bool | None = None
        self._lock = threading.Lock()
        self._state = optimizer.state
        self._gate = _Gate(optimizer.state, self.lift)
        vars(optimizer)["state"] = self._gate
        self._hook = optimizer.register_step_pre_hook(self._before_step)

    def lift(self) -> None:
        """Finish the copy. The step hook stays until ``remove``, as the optimizer may be running its hooks now."""
        if self._catch_up is not None:
            if os.getpid() == self._pid:  # A fork has memory of its own, and may have inherited a held lock.
                self._catch_up()
                self.has_held()
            self._catch_up = None
            if self._optimizer.state is self._gate:
                self._optimizer.state = self._state

    def remove(self) -> None:
        self.lift()
        self._hook.remove()

    def has_held(self) -> bool:
        """Say, once the copy is complete, whether no tensor changed during it. The first answer stands."""
        with self._lock:
            if self._has_held is None:
                self._has_held = all(version_of(tensor) == before for tensor, before in self._versions)
                self._versions = []
            return self._has_held

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        """Lift the barrier as late as possible: Composer runs the forward and backward pass in the step's closure."""
        if (closure := kwargs.get("closure")) is None:
            return self.lift()

        def then_lift(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            self.lift()
            return loss

        return args, {**kwargs, "closure": then_lift}


class _Gate(MutableMapping[Any, Any]):
    """Stands in for ``optimizer.state``, and lifts the barrier before any access that can reach a tensor."""

    def __init__(self, state: Any, lift: Callable[[], None]) -> None:
        self._state = state
        self._lift = lift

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

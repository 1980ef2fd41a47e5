"""Keep out of checkpoints the flags with which a model notes that it has registered its torch hooks.

No checkpoint holds such a hook. If its flag came back, a new process would never register it.
"""

import torch
from composer.core import Event

from composer_ft.objects import fields
from composer_ft.objects.graph import Node, Scope
from composer_ft.torch_utils.internals import modules

_PASSES = ((Event.BEFORE_FORWARD, Event.AFTER_BACKWARD), (Event.EVAL_BEFORE_FORWARD, Event.EVAL_AFTER_FORWARD))


class FirstPass:
    """Watches a fit's first pass through the model in training, and its first in evaluation."""

    def __init__(self, model: Scope) -> None:
        self._model = model
        # By id, as events hash in Python, which shows in a step of 3 ms.
        self._end_of = {id(beginning): end for beginning, end in _PASSES}
        self._end: Event | None = None
        self._before: dict[Node, tuple[set[int], dict[str, bool]]] = {}

    def before_event(self, event: Event) -> None:
        if id(event) in self._end_of:
            self._end = self._end_of.pop(id(event))
            layers = (node for _, node in self._model if isinstance(node.value, torch.nn.Module))
            own = (node for node in layers if fields.is_user_defined(type(node.value)))
            self._before = {node: (modules.hook_ids(node.value), _flags_of(node.value)) for node in own}
        elif event is self._end:
            self._end = None
            self._ignore_flags_beside_new_hooks()

    def _ignore_flags_beside_new_hooks(self) -> None:
        for node, (hooks, flags) in self._before.items():
            if node.value is not None and modules.hook_ids(node.value) - hooks:
                node.ignore(name for name, flag in _flags_of(node.value).items() if flag is not flags.get(name))
        self._before = {}


def _flags_of(module: torch.nn.Module) -> dict[str, bool]:
    return {name: value for name, value in vars(module).items() if isinstance(value, bool)}

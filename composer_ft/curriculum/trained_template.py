"""Keep the chat template that a run has trained with, for its export. The file that it came from may change or go."""

from collections.abc import Callable
from typing import Any

from composer.core import Callback, State
from composer.loggers import Logger


class TrainedTemplate(Callback):
    """Saves the template of the latest step that had one. ``of_this_stage`` gives the running stage's, or None."""

    def __init__(self, of_this_stage: Callable[[], Any]) -> None:
        self._of_this_stage = of_this_stage
        self._template: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {} if self._template is None else {"template": self._template}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._template = state.get("template")

    def batch_start(self, state: State, logger: Logger) -> None:
        self._template = self._of_this_stage() or self._template


def saved_template(callbacks: dict[str, Any]) -> Any:
    """Find it among the states of a checkpoint's callbacks."""
    return callbacks.get(TrainedTemplate.__name__, {}).get("template")

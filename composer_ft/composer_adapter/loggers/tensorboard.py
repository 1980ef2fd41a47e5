"""``TensorboardLogger``: a restart tells TensorBoard to purge the lost steps."""

from pathlib import Path
from typing import Any

from composer.core import State
from composer.loggers import Logger, TensorboardLogger
from composer.utils import dist
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from composer_ft._composer import loggers as insides
from composer_ft.loggers.backend import CLOCK_KEY, OrderedBackend, Setting
from composer_ft.notices import say

_DEFAULT_FOLDER = "tensorboard_logs"


class Tensorboard(OrderedBackend):
    def __init__(self, logger: TensorboardLogger, note: dict[str, Any], setting: Setting) -> None:
        super().__init__(logger, note, setting)
        root = Path(logger.log_dir or _DEFAULT_FOLDER)

        def name(number: int) -> str:
            return setting.run_name if number == 1 else f"{setting.run_name}.{number}"

        number = self.claim_number(str(root / name(1)), lambda each: bool(_event_files(root / name(each))))
        if number > 1 and not self.goes_on:
            say(f"{root / name(1)} holds another run's events, so this one's go to {root / name(number)}.")
        self._name, self._folder = name(number), root / name(number)
        self.replace("init", self._init)

    def go_back(self, step: int | None) -> None:
        # All ranks share the folder, so a second purge could come after the first rank's new values.
        if dist.get_global_rank() != 0 or self.logger.writer is None:
            return
        self.flush()
        if step is not None:
            self.expect_again(step, self._keys_at(step))
        # One of TensorBoard's readers takes the first such event for the run's beginning, and purges nothing.
        for _ in range(2):
            restart = Event(step=0 if step is None else step + 1, session_log=SessionLog(status=SessionLog.START))
            insides.add_event(self.logger.writer, restart)

    def flush(self) -> None:
        if self.logger.writer is not None:
            self.logger.writer.flush()

    def _init(self, state: State, logger: Logger) -> None:
        with insides.naming_the_folder(self.logger, self._name):
            self.stock("init")(state, logger)

    def _keys_at(self, step: int) -> list[str]:
        """Composer begins a new file at each flush, so only the last few are read."""
        keys: list[str] = []
        for path in sorted(_event_files(self._folder), key=lambda each: each.stat().st_mtime_ns, reverse=True):
            events = LegacyEventFileLoader(str(path)).Load()
            for key, at in reversed([(value.tag, event.step) for event in events for value in event.summary.value]):
                if at == step:
                    keys.insert(0, key)
                elif at < step and key == CLOCK_KEY:
                    return keys
        return keys


def _event_files(folder: Path) -> list[Path]:
    return list(folder.glob("*tfevents*"))

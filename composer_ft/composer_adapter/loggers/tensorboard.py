"""Resume a ``TensorboardLogger``."""

from collections.abc import Callable
from pathlib import Path

from composer.utils import dist
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from composer_ft.composer_adapter.internals import loggers
from composer_ft.composer_adapter.loggers.backend import CLOCK_KEY, OrderedLoggerBackend
from composer_ft.utils.logging import log_info

_DEFAULT_FOLDER = "tensorboard_logs"


class Tensorboard(OrderedLoggerBackend):
    """Writes to the same folder at each attempt, and tells TensorBoard to purge the lost steps."""

    reopens_after = (OSError,)
    """The writer's thread ends at its first error."""
    _folder: Path
    _name: str

    def claim(self) -> None:
        root = Path(self.logger.log_dir or _DEFAULT_FOLDER)
        run_name = self.context.run_name

        def name(number: int) -> str:
            return run_name if number == 1 else f"{run_name}.{number}"

        number = self.claim_number(root / name(1), lambda number: bool(_event_files(root / name(number))))
        if number > 1 and not self.resumes:
            log_info(f"{root / name(1)} holds another run's events, so this one's go to {root / name(number)}.")
        self._folder = root / name(number)
        self._name = name(number)

    def open(self, init: Callable[[], None]) -> None:
        with loggers.naming_the_folder(self.logger, self._name):
            init()

    def roll_back(self, step: int | None) -> None:
        # All ranks share the folder, so a second purge could come after the first rank's new values.
        if dist.get_global_rank() != 0 or self.logger.writer is None:
            return
        self.flush()
        if step is not None:
            self.expect_again(step, self._keys_at(step))
        # One of TensorBoard's readers takes the first such event for the run's beginning, and purges nothing.
        for _ in range(2):
            restart = Event(step=0 if step is None else step + 1, session_log=SessionLog(status=SessionLog.START))
            loggers.add_event(self.logger.writer, restart)

    def flush(self) -> None:
        if self.logger.writer is not None:
            self.logger.writer.flush()

    def _keys_at(self, step: int) -> list[str]:
        """The keys logged at ``step``, oldest first. Composer begins a file at each flush; the last few are read."""
        keys: list[str] = []
        for path in sorted(_event_files(self._folder), key=lambda file: file.stat().st_mtime_ns, reverse=True):
            events = LegacyEventFileLoader(str(path)).Load()
            for key, at in reversed([(value.tag, event.step) for event in events for value in event.summary.value]):
                if at == step:
                    keys.insert(0, key)
                elif at < step and key == CLOCK_KEY:
                    return keys
        return keys


def _event_files(folder: Path) -> list[Path]:
    return list(folder.glob("*tfevents*"))

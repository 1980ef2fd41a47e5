"""Where a restart steps into Composer's loggers, and into the libraries behind them."""

import contextlib
import functools
import importlib
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import tqdm.auto
from composer.core import State
from composer.loggers import (
    FileLogger,
    LoggerDestination,
    MLFlowLogger,
    ProgressBarLogger,
    TensorboardLogger,
    WandBLogger,
    file_logger,
)

_WANDB_BLOCK, _WANDB_FILE_HEADER = 32768, 7
_WANDB_CHUNK_HEADER = struct.Struct("<IHB")
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4


def stock(owner: Any, name: str) -> Any:
    """A method as its class defines it, whatever has replaced it on this object."""
    return functools.partial(getattr(type(owner), name), owner)


def as_given(logger: Any, name: str) -> Any:
    """An attribute as the user set it. A notebook may hand the same logger to one trainer after another."""
    return vars(logger).setdefault(f"_given_{name}", getattr(logger, name))


def is_enabled(logger: MLFlowLogger | WandBLogger) -> bool:
    return bool(logger._enabled)


def uploads_files(logger: LoggerDestination) -> bool:
    return logger._log_artifacts if isinstance(logger, WandBLogger) else logger.can_upload_files()


def build_bar(logger: ProgressBarLogger, state: State, is_train: bool, done: int) -> Any:
    """A bar that begins at ``done``. One that is moved there takes the jump for its speed."""
    with mock.patch.object(tqdm.auto, "tqdm", functools.partial(tqdm.auto.tqdm, initial=done)):
        return type(logger)._build_pbar(logger, state, is_train)


def build_bars_by(logger: ProgressBarLogger, build: Callable[[State, bool], Any]) -> None:
    vars(logger)["_build_pbar"] = build


def appending_to_files() -> contextlib.AbstractContextManager[Any]:
    """``FileLogger`` empties its file, whatever its ``overwrite`` says."""

    def append(name: str, mode: str, buffering: int) -> Any:
        return Path(name).open("a", buffering=buffering)

    return mock.patch.object(file_logger, "open", append, create=True)


def end_line(logger: FileLogger) -> None:
    """After a captured progress bar, a value would go on the bar's line and lose its step."""
    if not logger._is_newline:
        logger.write("", "\n")


def naming_the_folder(logger: TensorboardLogger, name: str) -> contextlib.AbstractContextManager[Any]:
    def initialize() -> None:
        logger.run_name = name
        type(logger)._initialize_summary_writer(logger)

    return mock.patch.object(logger, "_initialize_summary_writer", initialize)


def add_event(writer: Any, event: Any) -> None:
    writer._get_file_writer().add_event(event)


def mlflow_client(logger: MLFlowLogger) -> Any:
    return logger._mlflow_client


def mlflow_run_id(logger: MLFlowLogger) -> Any:
    return logger._run_id


def last_mlflow_steps(run: Any) -> dict[str, int]:
    return {metric.key: metric.step for metric in run.data._metric_objs}


def mend_wandb(loggers: Iterable[LoggerDestination]) -> None:
    """Composer's logger calls a method that newer versions of W&B have dropped."""
    if any(isinstance(each, WandBLogger) for each in loggers):
        run = importlib.import_module("wandb.sdk.wandb_run").Run
        if not hasattr(run, "get_url"):
            run.get_url = lambda self: None if self.offline else self.url


def wandb_arguments(logger: WandBLogger) -> dict[str, Any]:
    """What the logger will pass to ``wandb.init``: a copy of the user's, to be edited."""
    logger._init_kwargs = dict(as_given(logger, "_init_kwargs"))
    return logger._init_kwargs


def wandb_flush_setting(seconds: float) -> dict[str, float]:
    import wandb

    name = "x_transaction_log_flush_interval"
    return {name: seconds} if name in getattr(wandb.Settings, "model_fields", ()) else {}


def last_wandb_row(path: Path) -> tuple[int, set[str]] | None:
    """The step and the keys of the last row in an offline run's file. W&B has no reader for those in Python."""
    size, span = path.stat().st_size, _WANDB_BLOCK
    while True:
        start, row = max(size - span, 0) // _WANDB_BLOCK * _WANDB_BLOCK, None
        for record in wandb_records(path, start):
            if record.HasField("history"):
                row = record.history.step.num, {each.key or ".".join(each.nested_key) for each in record.history.item}
        if row is not None or start == 0:
            return row
        span *= 8


def wandb_records(path: Path, start: int = 0) -> Iterator[Any]:
    """The whole records from the block at ``start`` on. The format is that of LevelDB's log."""
    record = importlib.import_module("wandb.proto.wandb_internal_pb2").Record
    damage = importlib.import_module("google.protobuf.message").DecodeError
    pieces: list[bytes] = []
    for kind, piece in _wandb_chunks(path, start):
        if kind in (_WHOLE, _FIRST):
            pieces = [piece]
        elif pieces:
            pieces.append(piece)
        if kind in (_WHOLE, _LAST) and pieces:
            with contextlib.suppress(damage):
                yield record.FromString(b"".join(pieces))
            pieces = []


def _wandb_chunks(path: Path, start: int) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        file.seek(start)
        place = 0 if start else _WANDB_FILE_HEADER
        while block := file.read(_WANDB_BLOCK):
            while place + _WANDB_CHUNK_HEADER.size <= len(block):
                _, length, kind = _WANDB_CHUNK_HEADER.unpack_from(block, place)
                place += _WANDB_CHUNK_HEADER.size + length
                if kind in (_WHOLE, _FIRST, _MIDDLE, _LAST) and place <= len(block):
                    yield kind, block[place - length : place]
            place = 0

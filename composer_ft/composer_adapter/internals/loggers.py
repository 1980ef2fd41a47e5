"""The private names of Composer's loggers, and of the libraries behind them."""

import contextlib
import functools
import importlib
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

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
from composer.utils import dist

from composer_ft.utils.patching import replaced

_DRAW_FROM_GLOBAL_RNG = (
    "urllib3.util.retry",
    "mlflow.utils.request_utils",
    "mlflow.utils.rest_utils",
    "mlflow.telemetry.client",
)


def original(owner: Any, name: str) -> Any:
    """A method as its class defines it, whatever has replaced it on this object."""
    return functools.partial(getattr(type(owner), name), owner)


def as_given(logger: Any, name: str) -> Any:
    """An attribute as the user set it. A notebook may hand the same logger to one trainer after another."""
    return vars(logger).setdefault(f"_given_{name}", getattr(logger, name))


def is_enabled(logger: LoggerDestination) -> bool:
    """Whether the logger writes on this rank."""
    return not isinstance(logger, MLFlowLogger | WandBLogger) or bool(logger._enabled)


def uploads_files(logger: LoggerDestination) -> bool:
    return logger._log_artifacts if isinstance(logger, WandBLogger) else logger.can_upload_files()


def give_libraries_their_own_rng() -> None:
    """Keep an outage from changing what is trained: retries draw their jitter from ``random``, on any thread."""
    for name in _DRAW_FROM_GLOBAL_RNG:
        if (module := sys.modules.get(name)) is not None and vars(module).get("random") is random:
            vars(module)["random"] = random.SystemRandom()


@contextlib.contextmanager
def keeping_ranks_in_step(logger: LoggerDestination, is_first_try: bool) -> Iterator[None]:
    """Surround a logger's ``init``. MLflow's and W&B's end with a broadcast, which each rank must join exactly once."""
    if isinstance(logger, WandBLogger):
        stand_in: list[Any] = ["disabled", "disabled"]
    elif isinstance(logger, MLFlowLogger) and logger._rank_zero_only:
        stand_in = [logger._experiment_id, None]
    else:
        yield
        return
    plain = dist.broadcast_object_list
    has_joined = False

    def broadcast(*args: Any, **kwargs: Any) -> None:
        nonlocal has_joined
        has_joined = True
        if is_first_try:
            plain(*args, **kwargs)

    try:
        with replaced(dist, "broadcast_object_list", broadcast):
            yield
    except Exception:
        if not has_joined:
            broadcast(stand_in)
        raise


def start_bars_at(logger: ProgressBarLogger, done: Callable[[State], int]) -> Callable[[State, bool], Any]:
    """Have training bars begin at ``done(state)``, and return what builds them. A moved bar misjudges its speed."""

    def build(state: State, is_train: bool) -> Any:
        with replaced(tqdm.auto, "tqdm", functools.partial(tqdm.auto.tqdm, initial=done(state) if is_train else 0)):
            return type(logger)._build_pbar(logger, state, is_train)

    vars(logger)["_build_pbar"] = build
    return build


def appending_to_files() -> AbstractContextManager[None]:
    """Make ``FileLogger`` append within the block. It would empty its file, whatever its ``overwrite`` says."""

    def append(name: str, mode: str, buffering: int) -> Any:
        return Path(name).open("a", buffering=buffering)

    return replaced(file_logger, "open", append)


def end_line(logger: FileLogger) -> None:
    """End the current line. After a captured progress bar, a value would join the bar's line and lose its step."""
    if not logger._is_newline:
        logger.write("", "\n")


def naming_the_folder(logger: TensorboardLogger, name: str) -> AbstractContextManager[None]:
    """Within the block, the logger writes to the folder ``name``, and not to that of the run's name."""

    def initialize() -> None:
        logger.run_name = name
        type(logger)._initialize_summary_writer(logger)

    return replaced(logger, "_initialize_summary_writer", initialize)


def add_event(writer: Any, event: Any) -> None:
    writer._get_file_writer().add_event(event)


def mlflow_client(logger: MLFlowLogger) -> Any:
    return logger._mlflow_client


def mlflow_run_id(logger: MLFlowLogger) -> Any:
    return logger._run_id


def last_mlflow_steps(run: Any) -> dict[str, int]:
    return {metric.key: metric.step for metric in run.data._metric_objs}


def mlflow_refusal(key: str) -> str | None:
    """Why MLflow takes no metric or parameter of this name, or None if it does."""
    validation = importlib.import_module("mlflow.utils.validation")
    try:
        validation._validate_metric(key, 0.0, 0, 0)
    except (validation.MlflowException, TypeError) as error:
        return str(error)
    return None


def patch_wandb(loggers: Iterable[LoggerDestination]) -> None:
    """Put back a method that Composer's logger calls, and that newer versions of W&B have dropped."""
    if any(isinstance(logger, WandBLogger) for logger in loggers):
        run = importlib.import_module("wandb.sdk.wandb_run").Run
        if not hasattr(run, "get_url"):
            run.get_url = lambda self: None if self.offline else self.url


def free_wandb_id(run_id: str) -> None:
    """After a failed ``wandb.init``, W&B's own process still holds the id, and would refuse the next try."""
    with contextlib.suppress(Exception):  # That process may never have started.
        importlib.import_module("wandb.sdk.wandb_setup").singleton().assert_service().inform_finish(run_id=run_id)


def wandb_arguments(logger: WandBLogger) -> dict[str, Any]:
    """What the logger will pass to ``wandb.init``: a copy of the user's, to be edited."""
    logger._init_kwargs = dict(as_given(logger, "_init_kwargs"))
    return logger._init_kwargs

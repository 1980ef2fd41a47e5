"""Every touch of a private name of Composer, torch or torchmetrics. After an upgrade, look here first."""

import contextlib
import functools
import io
import pickle
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import composer
import torch
from composer.core import Event, State, Time, Timestamp, TrainerMode
from composer.loggers import Logger
from composer.optim import scheduler as composer_schedulers
from composer.trainer._scaler import ClosureGradScaler
from composer.utils import checkpoint as composer_checkpoint
from composer.utils import collect_env
from torch import _weights_only_unpickler
from torch.amp.grad_scaler import GradScaler
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.data import DataLoader
from torchmetrics import Metric

convert_time = composer_schedulers._convert_time

# Composer scans the package metadata for this constant at every save.
collect_env.get_composer_commit_hash = functools.cache(collect_env.get_composer_commit_hash)


class SeamedTrainer(composer.Trainer):
    """Composer's trainer, with hooks at the places where a resume has to step in."""

    def _run_fit(self, train: Callable[[], None]) -> None:
        """Called when ``fit()`` has processed its arguments. ``train`` is Composer's loop."""
        raise NotImplementedError

    def _open_loader(self, training: bool) -> Iterator[Any]:
        """Called in place of ``iter(state.dataloader)``."""
        raise NotImplementedError

    def _train_loop(self) -> None:
        self._run_fit(super()._train_loop)

    def _iter_dataloader(self, trainer_mode: TrainerMode) -> Iterator[Any]:
        batches = self._open_loader(trainer_mode == TrainerMode.TRAIN)
        _StandIn(self.state, batches).step_in()
        yield from super()._iter_dataloader(trainer_mode)

    def _take_loaded_rng(self) -> list[dict[str, Any]] | None:
        """The RNG from ``load_path``. Composer would restore it mid-epoch only while it spins the loader."""
        loaded, self._rng_state = self._rng_state, None
        return loaded

    def _match_scaler_to_optimizer(self) -> None:
        if self._use_closures() != isinstance(self.state.scaler, ClosureGradScaler):
            self.state.scaler = ClosureGradScaler() if self._use_closures() else GradScaler()

    def _steps_schedulers_every_batch(self) -> bool:
        return self._scheduler_step_frequency == composer.TimeUnit.BATCH


class _StandIn:
    """Takes the loader's place until Composer iterates it, so that no hook ever sees it."""

    def __init__(self, state: Any, batches: Iterator[Any]) -> None:
        self.state, self.loader, self.batches = state, state.dataloader, batches

    def step_in(self) -> None:
        self.state._dataloader = self

    def __iter__(self) -> Iterator[Any]:
        self.state._dataloader = self.loader
        return self.batches


@contextlib.contextmanager
def around_events(
    trainer: composer.Trainer, before: Callable[[Event], None], after: Callable[[Event], None]
) -> Iterator[None]:
    """Run ``before`` and ``after`` around all hooks of each event."""
    run_event = trainer.engine.run_event

    def run(event: Event | str) -> Any:
        before(Event(event))
        traces = run_event(event)
        after(Event(event))
        return traces

    with mock.patch.object(trainer.engine, "run_event", run):
        yield


@contextlib.contextmanager
def weightless_batches(trainer: composer.Trainer, is_weightless: Callable[[], bool]) -> Iterator[None]:
    """Count no samples and no tokens in some batches. Composer weighs a rank's loss by that count."""
    spec = trainer._train_data_spec

    def patched(name: str) -> Any:
        count = getattr(spec, name)
        return mock.patch.object(spec, name, lambda *args, **kwargs: 0 if is_weightless() else count(*args, **kwargs))

    with patched("get_num_samples_in_batch"), patched("get_num_tokens_in_batch"):
        yield


def expect_no_batch(state: State) -> None:
    """A resume at an epoch's last batch rightly trains none in that epoch, and then steps the schedulers."""
    warnings.filterwarnings("ignore", "No batches were trained")
    for optimizer in state.optimizers:
        optimizer._opt_called = True


def mute_loggers(trainer: composer.Trainer, muted: bool) -> None:
    """Keep both data and events from the trainer's loggers, or stop doing so."""
    methods = [(trainer.logger, name) for name in vars(Logger) if name.startswith(("log_", "upload_"))]
    for owner, name in [*methods, (trainer.engine, "_run_loggers")]:
        if muted:
            vars(owner)[name] = lambda *args, **kwargs: None
        else:
            vars(owner).pop(name, None)


@contextlib.contextmanager
def other_clock(state: Any, timestamp: Timestamp, end: Time | None, epoch_length: int | None) -> Iterator[None]:
    real = state.timestamp, state._max_duration, state._dataloader_len
    state.timestamp, state._max_duration = timestamp, end
    state._dataloader_len = None if epoch_length is None else Time.from_batch(epoch_length)
    try:
        yield
    finally:
        state.timestamp, state._max_duration, state._dataloader_len = real


def iteration_length(state: State) -> Time | None:
    return state._iteration_length


def _closure_cell(function: Any, name: str) -> types.CellType | None:
    """A variable that one of Composer's own closures keeps."""
    if not isinstance(function, types.FunctionType) or not function.__module__.startswith("composer."):
        return None
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)).get(name)


def scheduler_function(scheduler: LRScheduler) -> Callable[..., float] | None:
    """The Composer scheduler that ``scheduler`` was compiled from, or None for a native one."""
    cell = _closure_cell(scheduler.lr_lambdas[0], "scheduler") if isinstance(scheduler, LambdaLR) else None
    return None if cell is None else cell.cell_contents


def scheduler_parts(scheduler: LRScheduler) -> dict[str, Any]:
    """What a ``SequentialLR`` or ``ChainedScheduler`` was built from."""
    return {
        name: getattr(scheduler, f"_{name}") for name in ("schedulers", "milestones") if hasattr(scheduler, f"_{name}")
    }


def refresh_last_lr(scheduler: LRScheduler) -> None:
    scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]


def interval_of(is_due: Any) -> Time | None:
    """The interval behind a function that Composer made from a time string."""
    cell = _closure_cell(is_due, "time_interval")
    return None if cell is None else cell.cell_contents


def last_batch_due(is_due: Any) -> types.CellType | None:
    """Where such a function remembers its last batch, so as not to evaluate it again at the fit's end."""
    return _closure_cell(is_due, "last_batch_seen")


def metric_state(metric: Metric) -> dict[str, dict[str, Any]]:
    return {
        path: {name: getattr(part, name) for name in (*part._defaults, "_update_count", "_computed")}
        for path, part in metric.named_modules()
        if isinstance(part, Metric)
    }


def has_live_workers(loader: DataLoader) -> bool:
    return loader._iterator is not None


def stop_workers(loader: DataLoader) -> None:
    """Drop the iterator that a loader keeps, with its workers. Composer refuses a loader that has one."""
    getattr(loader._iterator, "_shutdown_workers", lambda: None)()
    loader._iterator = None


def replace_indices(batches: Any, replace: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
    """Swap the indices of a new ``DataLoader`` iterator without workers."""
    batches._sampler_iter = replace(batches._sampler_iter)


@contextlib.contextmanager
def load_path_read_by(read: Callable[[str], Any]) -> Iterator[None]:
    """Make Composer read ``load_path`` with ``read`` in place of an unrestricted ``torch.load``."""
    with mock.patch.object(composer_checkpoint, "_torch_load_with_validation", lambda path, map_location: read(path)):
        yield


class _WithoutTensors(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (OrderedDict, ()) if isinstance(value, torch.Tensor) else NotImplemented


def rehearse_restricted_load(value: Any) -> None:
    """Raise what ``torch.load(weights_only=True)`` would raise for ``value``, without copying any tensor."""
    buffer = io.BytesIO()
    _WithoutTensors(buffer, protocol=torch.serialization.DEFAULT_PROTOCOL).dump(value)
    buffer.seek(0)
    _weights_only_unpickler.load(buffer, encoding="utf-8")

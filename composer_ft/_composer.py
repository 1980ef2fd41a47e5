"""Every touch of a private name of Composer, torch or torchmetrics. After an upgrade, look here first."""

import contextlib
import functools
import io
import multiprocessing.util
import pickle
import signal
import types
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from multiprocessing.process import BaseProcess
from typing import Any
from unittest import mock

import composer
import torch
from composer.callbacks import CheckpointSaver
from composer.core import Event, State, Time, Timestamp, TrainerMode
from composer.loggers import Logger
from composer.optim import scheduler as composer_schedulers
from composer.trainer import trainer as composer_trainer
from composer.trainer._scaler import ClosureGradScaler
from composer.utils import checkpoint as composer_checkpoint
from composer.utils import collect_env
from torch import _weights_only_unpickler
from torch.amp.grad_scaler import GradScaler
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint import default_planner as dcp_planner
from torch.distributed.checkpoint import filesystem as dcp_files
from torch.distributed.checkpoint import metadata as dcp_metadata
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.data import DataLoader
from torchmetrics import Metric

convert_time = composer_schedulers._convert_time
generate_run_name = composer_trainer._generate_run_name
ShardedTensor = sharded_tensor.ShardedTensor
_Hook = Callable[[composer.Trainer, Event], None]

# Composer scans the package metadata and the processors for these constants at every save.
collect_env.get_cpu_count = functools.cache(collect_env.get_cpu_count)
collect_env.get_composer_commit_hash = functools.cache(collect_env.get_composer_commit_hash)


class SeamedTrainer(composer.Trainer):
    """Composer's trainer, with hooks at the places where a resume has to step in."""

    def _run_fit(self, train: Callable[[], None]) -> None:
        """Called when ``fit()`` has processed its arguments. ``train`` is Composer's loop."""
        raise NotImplementedError

    def _open_loader(self, training: bool) -> Iterator[Any]:
        """Called in place of ``iter(state.dataloader)``."""
        raise NotImplementedError

    def _loader_ended(self, training: bool) -> None:
        """Called on all ranks once the loader has ended on any."""
        raise NotImplementedError

    def _before_evaluators(self, event: Event, due: list[bool]) -> None:
        """Called after the hooks of ``event``, if any evaluator is ``due``."""
        raise NotImplementedError

    def _train_loop(self) -> None:
        self._run_fit(super()._train_loop)

    def _iter_dataloader(self, trainer_mode: TrainerMode) -> Iterator[Any]:
        batches = self._open_loader(trainer_mode == TrainerMode.TRAIN)
        _StandIn(self.state, batches).step_in()
        yield from super()._iter_dataloader(trainer_mode)
        self._loader_ended(trainer_mode == TrainerMode.TRAIN)

    def _run_evaluators(self, event: Event) -> None:
        due = [bool(evaluator.eval_interval(self.state, event)) for evaluator in self.state.evaluators]
        if any(due):
            self._before_evaluators(event, due)
            run_evaluators(self, event, due)

    def _take_loaded_rng(self) -> list[dict[str, Any]] | None:
        """The RNG from ``load_path``. Composer would restore it mid-epoch only while it spins the loader."""
        loaded, self._rng_state = self._rng_state, None
        return loaded

    def _match_scaler_to_optimizer(self) -> None:
        if self._use_closures() != isinstance(self.state.scaler, ClosureGradScaler):
            self.state.scaler = ClosureGradScaler() if self._use_closures() else GradScaler()

    def _steps_schedulers_every_batch(self) -> bool:
        return self._scheduler_step_frequency == composer.TimeUnit.BATCH


def run_evaluators(trainer: composer.Trainer, event: Event, due: list[bool]) -> None:
    """Run those that are ``due``. Their intervals have a memory, and must not be asked a second time."""

    def answer_once(evaluator: Any, answer: bool) -> None:
        interval = evaluator._eval_interval

        def is_due(state: State, event: Event) -> bool:
            evaluator._eval_interval = interval
            return answer

        evaluator._eval_interval = is_due

    for evaluator, answer in zip(trainer.state.evaluators, due, strict=True):
        answer_once(evaluator, answer)
    composer.Trainer._run_evaluators(trainer, event)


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
def around_events(trainer: composer.Trainer, before: _Hook, after: _Hook, events: Collection[Event]) -> Iterator[None]:
    """Run ``before`` ahead of all hooks of each event, and ``after`` behind those of ``events``."""
    run_event = trainer.engine.run_event
    followed = set(map(id, events))  # Events compare and hash in Python, which shows in a step of 3 ms.

    def run(event: Event | str) -> Any:
        event = event if type(event) is Event else Event(event)
        before(trainer, event)
        traces = run_event(event)
        if id(event) in followed:
            after(trainer, event)
        return traces

    with mock.patch.object(trainer.engine, "run_event", run):
        yield


@contextlib.contextmanager
def without_idle_work(trainer: composer.Trainer, own_kinds: Collection[type]) -> Iterator[None]:
    """Win back what our hooks add to a step.

    The engine sorts the algorithms at each event though there are none, and calls callbacks that do nothing at it.
    Those of exactly ``own_kinds`` are called only at the events that their class has a method for.
    """
    engine, state = trainer.engine, trainer.state
    run_algorithms, run_callbacks = engine._run_algorithms, engine._run_callbacks
    idle_at = {id(event): {kind for kind in own_kinds if event.value not in vars(kind)} for event in Event}

    def algorithms(event: Event) -> Any:
        return run_algorithms(event) if state.algorithms else OrderedDict()

    def callbacks(event: Event, given: Any = None) -> None:
        idle = idle_at.get(id(event), ())
        if busy := [each for each in (state.callbacks if given is None else given) if type(each) not in idle]:
            run_callbacks(event, busy)

    with mock.patch.multiple(engine, _run_algorithms=algorithms, _run_callbacks=callbacks):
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


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each change in place."""
    return tensor._version


def has_live_workers(loader: DataLoader) -> bool:
    return loader._iterator is not None


def stop_workers(loader: DataLoader) -> None:
    """Drop the iterator that a loader keeps, with its workers. Composer refuses a loader that has one."""
    getattr(loader._iterator, "_shutdown_workers", lambda: None)()
    loader._iterator = None


_start_process = BaseProcess.start


def shield_workers(signals: Callable[[], Collection[signal.Signals]]) -> None:
    """From now on, start every loader's workers with ``signals()`` blocked.

    Launchers and terminals signal a whole process group. A worker that died of it would make its parent raise at
    once, even within the save. A mask is inherited, so unlike a handler it covers the worker's first instant.
    """

    def start(process: Any) -> None:
        if getattr(getattr(process, "_target", None), "__name__", "") != "_worker_loop" or not signals():
            return _start_process(process)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signals())
        try:
            _start_process(process)
            process._popen.terminate = functools.partial(_kill_worker, weakref.ref(process._popen))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    BaseProcess.start = start  # type: ignore[method-assign, assignment]


def _kill_worker(reference: Any) -> None:
    if multiprocessing.util.is_exiting():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Or torch would report the death as an error.
    reference().kill()


def fix_buckets(ddp: Any) -> None:
    """Have DDP average the parameters that are trainable now, in buckets that depend on nothing else.

    By itself it uses one bucket for a process's first step and others from then on. On three or more ranks that
    changes the order of the additions, and so the bits after each restart. Last to first is about the order in
    which gradients come, so they are still sent while the backward pass runs.
    """
    ddp._remove_autograd_hooks()
    parameters, are_sparse = ddp._build_params_for_reducer()
    if not ddp.find_unused_parameters:  # With that, DDP keeps its first buckets.
        parameters, are_sparse = parameters[::-1], are_sparse[::-1]
    ddp._ddp_init_helper(parameters, are_sparse, ddp._build_debug_param_to_name_mapping(parameters), ddp.static_graph)
    ddp.reducer._push_all_rebuilt_params()
    ddp.reducer._rebuild_buckets()
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, hook_state in hooks:
        ddp.register_comm_hook(hook_state, hook)


def shared_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def save_with(saver: CheckpointSaver, state: State, logger: Logger) -> None:
    saver._save_checkpoint(state, logger)


def shard_place(file: str, start: int, length: int) -> Any:
    return dcp_files._StorageInfo(file, start, length)


def is_part_of_a_shard_index(module: str, name: str) -> bool:
    if module == "torch":
        return name == "Size" or isinstance(getattr(torch, name, None), torch.dtype)
    if module == dcp_metadata.__name__:
        found = vars(dcp_metadata).get(name)
        return isinstance(found, type) and found.__module__ == module
    return (module, name) in (
        (dcp_files.__name__, "_StorageInfo"),
        ("torch.serialization", "_get_layout"),
        ("pathlib", "PosixPath"),
        ("collections", "OrderedDict"),
    )


@contextlib.contextmanager
def shards_read_by(load_index: Callable[[Any], Any], load_bytes: Callable[[Any], Any]) -> Iterator[None]:
    """Make ``torch.distributed.checkpoint`` use these in place of its two unrestricted unpicklers."""

    class Torch:
        def __getattr__(self, name: str) -> Any:
            return (lambda file, **options: load_bytes(file)) if name == "load" else getattr(torch, name)

    with (
        mock.patch.object(dcp_files, "pickle", types.SimpleNamespace(load=load_index)),
        mock.patch.object(dcp_planner, "torch", Torch()),
    ):
        yield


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

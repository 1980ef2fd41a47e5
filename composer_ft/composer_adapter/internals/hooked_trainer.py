"""Override the private methods of Composer's trainer, at the places where a resume has to step in."""

from collections.abc import Iterator, Sequence
from typing import Any

from composer.core import Event, TimeUnit, TrainerMode
from composer.trainer._scaler import ClosureGradScaler
from composer.utils import ensure_tuple
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from composer_ft.composer_adapter.fit_runner import FitRunner
from composer_ft.composer_adapter.internals.timing import scheduler_function
from composer_ft.composer_adapter.internals.trainer import ComposerTrainer, run_evaluators
from composer_ft.ledger.config_diff import BITWISE, RANK_INVARIANT, Config


class HookedTrainer(ComposerTrainer):
    """Composer's trainer, with its loop, its loaders and its evaluations in the hands of a ``FitRunner``."""

    _runner: FitRunner
    _fit_name: str | None = None

    def _train_loop(self) -> None:
        """Composer calls this once ``fit()`` has processed its arguments."""
        self._runner.fit(self, self._fit_name, self._more_setup(), super()._train_loop)

    def _more_setup(self) -> Config:
        """The part of a fit's configuration that ``State`` does not show."""
        return self._scheduler_setup() | {BITWISE: {RANK_INVARIANT: self._runner.how_invariant()}}

    def _scheduler_setup(self) -> Config:
        unit = "batch" if self._scheduler_step_frequency == TimeUnit.BATCH else "epoch"
        return {"scheduler": {"schedulers step every": unit} if self.state.schedulers else {}}

    def _iter_dataloader(self, trainer_mode: TrainerMode) -> Iterator[Any]:
        is_training = trainer_mode == TrainerMode.TRAIN
        vars(self.state)["_dataloader"] = _StandIn(self.state, self._runner.open_loader(is_training))
        yield from super()._iter_dataloader(trainer_mode)
        self._runner.end_loader(is_training)

    def _train_microbatch(self, use_grad_scaling: bool, current_batch_size: float, is_final_microbatch: bool) -> Any:
        """Where the loss is weighed by its tokens, a step may have none, and Composer would divide by 0."""
        return super()._train_microbatch(use_grad_scaling, current_batch_size or 1, is_final_microbatch)

    def _run_evaluators(self, event: Event) -> None:
        due = [bool(evaluator.eval_interval(self.state, event)) for evaluator in self.state.evaluators]
        if event is Event.BATCH_END:
            self._runner.end_step(due)
        if any(due):
            self._runner.before_evaluators(event, due)
            run_evaluators(self, event, due)

    def _take_loaded_rng(self) -> list[dict[str, Any]] | None:
        """Take the RNG state from ``load_path``, which Composer restores mid-epoch only if it spins the loader."""
        loaded = self._rng_state
        self._rng_state = None
        return loaded

    def _replace_optimizer(self, optimizers: Optimizer | Sequence[Optimizer], kwargs: dict[str, Any]) -> None:
        """Switch to another optimizer, and complete the ``kwargs`` of ``fit()`` with schedulers for it."""
        state = self.state
        given = ensure_tuple(optimizers)
        if len(given) != 1 or not isinstance(given[0], Optimizer):
            raise TypeError(f"optimizers takes one torch optimizer, not {optimizers!r}.")
        optimizer = given[0]
        if state.optimizers == [optimizer]:
            return
        if kwargs.get("schedulers") is None and state.schedulers:
            kwargs["schedulers"] = [scheduler_function(scheduler) for scheduler in state.schedulers]
            kwargs.setdefault("step_schedulers_every_batch", self._scheduler_step_frequency == TimeUnit.BATCH)
        for scheduler in ensure_tuple(kwargs.get("schedulers")):
            if scheduler is None or getattr(scheduler, "optimizer", optimizer) is not optimizer:
                raise ValueError(
                    "A torch scheduler is bound to another optimizer than this fit's. "
                    "Pass schedulers= with one built on the new optimizer, or schedulers=[] for none."
                )
        state.optimizers = state.device.optimizer_to_device(optimizer)
        if self._use_closures() != isinstance(state.scaler, ClosureGradScaler):
            state.scaler = ClosureGradScaler() if self._use_closures() else GradScaler()


class _StandIn:
    """Takes the loader's place until Composer iterates it, so that no hook ever sees it."""

    def __init__(self, state: Any, batches: Iterator[Any]) -> None:
        self.state = state
        self.loader = state.dataloader
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        self.state._dataloader = self.loader
        return self.batches

"""How the ranks work together within a step: through DDP, through FSDP, or rank-invariantly."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import composer
from composer.core import Event, State

from composer_ft.composer_adapter import even_passes, parallel
from composer_ft.composer_adapter.fit_state import ComposerFitState
from composer_ft.composer_adapter.internals.steps import with_totals_known_early
from composer_ft.composer_adapter.internals.trainer import train_data_spec
from composer_ft.composer_adapter.invariance.batches import counts_of
from composer_ft.composer_adapter.invariance.fit import Invariance
from composer_ft.composer_adapter.step_totals import StepTotals
from composer_ft.data.microbatches import Cut
from composer_ft.session import NullSession, Session
from composer_ft.utils.patching import replaced


class Steps:
    """Fits the ranks' teamwork into one trainer's steps. It leaves a single rank alone, unless that is invariant."""

    def __init__(self, state: State, session: Session | NullSession, fit: ComposerFitState, is_invariant: bool) -> None:
        self._state = state
        self._session = session
        self._fit = fit
        self._invariance = Invariance(state, fit.objects, session.coordinator) if is_invariant else None
        self._gradients = None if is_invariant else parallel.GradientSync(state)
        self._totals: StepTotals | None = None
        self._spec: composer.DataSpec | None = None
        self._is_training = False
        self.follows_events = False
        """Whether ``before_event`` has anything to do. A call at each event would show in a step of 3 ms."""

    @property
    def losses(self) -> list[float] | None:
        """Those of the step's microbatches over all ranks, if each rank knows them."""
        return None if self._invariance is None else self._invariance.losses

    def see_fit(self) -> None:
        """Follow what the script has done to the model."""
        if self._invariance is not None:
            self._invariance.share_new_tensors()
        elif self._gradients is not None:
            self._gradients.follow(self._state)

    def before_passes(self) -> None:
        """Follow what the hooks have done to the model."""
        if self._invariance is not None:
            self._invariance.share_new_tensors(with_buffers=False)
        elif self._gradients is not None:
            self._gradients.follow(self._state)

    def forget(self) -> None:
        """Call it before a fit that has raised is called again."""
        if self._gradients is not None:
            self._gradients.forget()

    @contextlib.contextmanager
    def training(self, trainer: composer.Trainer, offset: int) -> Iterator[None]:
        """Surround Composer's loop. ``offset`` leads from the trainer's clock to the run's."""
        with (
            replaced(self, "_is_training", True),
            even_passes.in_training(trainer),
            even_passes.in_evaluations(trainer),
            self._stepping(trainer, offset),
        ):
            yield

    @contextlib.contextmanager
    def _stepping(self, trainer: composer.Trainer, offset: int) -> Iterator[None]:
        invariance = self._invariance
        has_survivors = isinstance(self._session, Session) and self._session.coordinator.size > 1
        if invariance is None and not (has_survivors and self._fit.can_be_saved_by_one_rank):
            yield
            return
        self._totals = StepTotals(self._state, self._session, has_whole_losses=invariance is not None)
        self._spec = train_data_spec(trainer)
        self.follows_events = True
        try:
            with (
                contextlib.nullcontext() if invariance is None else invariance.training(trainer, offset),
                with_totals_known_early(trainer, self._totals.before_update, self._totals.take),
            ):
                yield
        finally:
            self._totals = None
            self._spec = None
            self.follows_events = False

    def evaluating(self, trainer: composer.Trainer) -> contextlib.AbstractContextManager[None]:
        """Surround a call of ``eval()``. One that a hook makes is within ``training``, which has seen to it."""
        if self._is_training:
            return contextlib.nullcontext()
        return even_passes.in_evaluations(trainer) if self._invariance is None else self._invariance.evaluating(trainer)

    def batches(self, open_loader: Callable[[Cut | None], Iterator[Any]], is_training: bool) -> Iterator[Any]:
        """Open the loader that the trainer is about to read."""
        invariance = self._invariance
        if invariance is None or not (is_training or invariance.is_evaluating):
            return open_loader(None)
        return invariance.dealer.follow(open_loader(invariance.dealer.cut))

    def batch_to_fingerprint(self) -> Any:
        """The batch, or a part of it that rank 0 has on any number of ranks."""
        part = None if self._invariance is None else self._invariance.dealer.first_part
        return self._state.batch if part is None else part

    def before_event(self, event: Event) -> None:
        assert self._totals is not None and self._spec is not None
        invariance = self._invariance
        if event is Event.BEFORE_DATALOADER and invariance is not None:
            invariance.begin_step()
        elif event is Event.AFTER_DATALOADER:
            batch = self._state.batch
            counts = counts_of(self._spec, [batch]) if invariance is None else invariance.dealer.counts(batch)
            self._totals.see_batch(*counts)
        elif event is Event.EVAL_BEFORE_ALL:
            self._totals.count_time(is_training=True)

    def leave_out_the_time(self) -> None:
        """Call it after an evaluation or a restore, which Composer's clock does not count."""
        if self._totals is not None:
            self._totals.count_time(is_training=False)

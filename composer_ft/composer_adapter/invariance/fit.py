"""Put the rank-invariant step and evaluation into Composer's loop, and seed each part of a step by its place."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import composer
import torch
from composer.core import DataSpec, Evaluator, State
from torchmetrics import Metric

from composer_ft.checkpoint.state.parameters import named_parameters
from composer_ft.composer_adapter.internals import steps
from composer_ft.composer_adapter.internals.steps import Losses
from composer_ft.composer_adapter.internals.trainer import train_data_spec
from composer_ft.composer_adapter.invariance import causes
from composer_ft.composer_adapter.invariance.batches import Dealer
from composer_ft.composer_adapter.invariance.step import Passes
from composer_ft.composer_adapter.state.trainer_objects import TrainerObjects
from composer_ft.data.loader import ResumableLoader
from composer_ft.data.microbatches import Cut
from composer_ft.data.order import derive
from composer_ft.data.own_generators import branched
from composer_ft.objects import fields
from composer_ft.torch_utils import rng
from composer_ft.torch_utils.distributed import TorchCoordinator
from composer_ft.torch_utils.exchange import Exchange
from composer_ft.torch_utils.internals.metrics import MetricStates, MetricSum, let_sync
from composer_ft.torch_utils.tree_sum import Scratch
from composer_ft.utils.logging import first_few, log_info


class Invariance:
    """One trainer's rank-invariant training. The model is not wrapped in DDP, as this does the averaging."""

    def __init__(self, state: State, objects: TrainerObjects, coordinator: TorchCoordinator) -> None:
        self._state = state
        self._objects = objects
        self._coordinator = coordinator
        self._shared: dict[int, torch.Tensor] = {}
        """The tensors that are the same on all ranks. Holding them keeps their ids from being used again."""
        self._named: set[str] = set()
        self._found: list[str] = []
        """The causes that this rank has seen, and has yet to tell the others."""
        self._generators: list[Any] = []
        """The model's and the hooks' own."""
        self._microbatch = contextlib.ExitStack()
        """What surrounds the running microbatch, from before its transforms."""
        self._offset = 0
        """From the trainer's clock to the run's."""
        self._training: Dealer | None = None
        self._evaluating: Dealer | None = None
        self._passes: Passes | None = None
        self._rounds = 0
        """How often the optimizer has asked for this step's gradients."""
        self._microbatches = 0
        """How many this rank has run in the fit."""
        self.losses: list[float] = []
        """Those of the step's microbatches, over all ranks."""
        self.share_new_tensors()
        self._seed("start")

    @property
    def dealer(self) -> Dealer:
        """That of the loader which is being read."""
        dealer = self._evaluating or self._training
        assert dealer is not None
        return dealer

    @property
    def is_evaluating(self) -> bool:
        return self._evaluating is not None

    def share_new_tensors(self, with_buffers: bool = True) -> None:
        """Give all ranks rank 0's values of the parameters that are new. Each may have drawn its own."""
        if self._coordinator.size == 1:
            return
        state = self._state
        tensors = list(named_parameters(state.model, state.optimizers).values())
        tensors += state.model.buffers() if with_buffers else ()
        tensors = [tensor for tensor in tensors if not fields.has_no_values(tensor)]
        for tensor in tensors:
            if id(tensor) not in self._shared:
                values = tensor.detach().contiguous()
                self._coordinator.broadcast_bytes(values.view(-1).view(torch.uint8))
                if not tensor.is_contiguous():
                    fields.fill_tensor(tensor, values)
        self._shared = ({} if with_buffers else self._shared) | {id(tensor): tensor for tensor in tensors}

    @contextlib.contextmanager
    def training(self, trainer: composer.Trainer, offset: int) -> Iterator[None]:
        """Surround Composer's loop. ``offset`` leads from the trainer's clock to the run's."""
        state = self._state
        for cause in causes.of_the_setup(state):
            self._name(cause)
        self._offset = offset
        self._microbatches = 0
        spec = train_data_spec(trainer)
        self._generators = causes.own_generators(state, self._objects, spec)
        self._training = self._dealer_for(spec, causes.batch_editors(state))
        run = functools.partial(self._run_microbatch, Exchange(self._coordinator), Scratch())
        self._seed("fit")
        try:
            with (
                steps.around_passes(trainer, lambda: self.dealer.dealing(None, self._begin_microbatch)),
                steps.around_microbatch(trainer, run),
                self.evaluating(trainer),
                self._microbatch,
            ):
                yield
        finally:
            self._training = None
            self._passes = None

    def evaluating(self, trainer: composer.Trainer) -> contextlib.AbstractContextManager[None]:
        """Surround code that may run evaluators."""
        return steps.around_evaluator(trainer, functools.partial(self._evaluate, trainer))

    def begin_step(self) -> None:
        """Call it before the step's first hook. Whatever a rank has drawn by itself is then forgotten."""
        self._rounds = 0
        self._seed("step")

    def _dealer_for(self, spec: DataSpec, editors: list[str]) -> Dealer:
        size = self._state.device_train_microbatch_size
        cut = None
        if isinstance(spec.dataloader, ResumableLoader) and isinstance(size, int):
            editors = editors + ["batch_transforms"] * steps.has_batch_transforms(spec)
            cut = Cut(size, reads_all=bool(editors))
            if editors and self._coordinator.size > 1 and (note := first_few(editors)) not in self._named:
                self._named.add(note)
                log_info(f"Each rank reads the whole global batch, so that {note} can work on the same one everywhere.")
        return Dealer(spec, cut, self._coordinator, lambda: self._found.append(causes.CHANGED_BATCH))

    def _begin_microbatch(self) -> None:
        if self._passes is None:
            self.dealer.check_the_batch()
            self._passes = Passes(self._state, self.dealer, self._coordinator)
        self._microbatches += 1
        if self._microbatches > 1:  # The first may fill caches.
            self._microbatch.enter_context(causes.watching_the_buffers(self._state.model, self._found))
            if self._microbatches.bit_count() == 1:  # Ever more rarely, as it reads all the state.
                self._microbatch.enter_context(causes.watching_a_microbatch(self._state, self._objects, self._found))
        key = self._seed("microbatch", self._rounds, *_place_of(self.dealer.leaves, self._passes.done))
        self._microbatch.enter_context(branched(self._generators, key))

    def _run_microbatch(self, exchange: Exchange, scratch: Scratch, train: Callable[[], Losses]) -> Losses:
        passes = self._passes
        assert passes is not None
        with self._microbatch:
            passes.run(train)
        if not passes.is_complete:
            return {}
        self._passes = None
        self._seed("metrics", self._rounds)
        losses, found = passes.finish(exchange, scratch, self._found)
        self._found.clear()
        for cause in found:
            self._name(cause)
        self.losses = passes.losses
        self._rounds += 1
        self._seed("update", self._rounds)
        return losses

    @contextlib.contextmanager
    def _evaluate(
        self, trainer: composer.Trainer, evaluator: Evaluator, metrics: Mapping[str, Metric]
    ) -> Iterator[None]:
        dealer = self._dealer_for(evaluator.dataloader, [])
        self._evaluating = dealer
        let_sync(metrics)
        try:
            with rng.preserved(), contextlib.ExitStack() as patches:
                if dealer.cut is not None:
                    generators = causes.own_generators(self._state, self._objects, evaluator.dataloader)
                    around = patches.enter_context(contextlib.ExitStack())
                    seed = functools.partial(self._seed_for_scores, around, generators)
                    scoring = _Scoring(dealer, metrics, Exchange(self._coordinator), seed)
                    patches.enter_context(scoring.sum.recording())
                    patches.enter_context(steps.without_padding(evaluator.dataloader))
                    patches.enter_context(dealer.dealing(dealer.cut.size, scoring.begin_microbatch))
                    patches.enter_context(steps.within_an_evaluation(trainer, scoring.end_batch, scoring.sum.finish))
                yield
        finally:
            self._evaluating = None

    def _seed_for_scores(self, around: contextlib.ExitStack, generators: list[Any], *place: int | str) -> None:
        around.close()
        around.enter_context(branched(generators, self._seed(*place)))

    def _seed(self, *place: int | str) -> int:
        state = self._state
        key = derive(state.rank_zero_seed, state.timestamp.batch.value + self._offset, *place)
        rng.seed_cpu_generators(key)
        if state.device.name == "gpu":
            torch.cuda.manual_seed(key)
        return key

    def _name(self, cause: str) -> None:
        if cause not in self._named:
            self._named.add(cause)
            causes.warn_of(cause)


class _Scoring:
    """Adds up one evaluator's metrics, microbatch by microbatch in the order of the data."""

    def __init__(
        self, dealer: Dealer, metrics: Mapping[str, Metric], exchange: Exchange, seed: Callable[..., None]
    ) -> None:
        self.sum = MetricSum(metrics)
        self._dealer = dealer
        self._exchange = exchange
        self._seed = seed
        self._earlier = 0
        """The microbatches of the earlier batches."""
        self._states: list[MetricStates] = []
        self._is_within_a_microbatch = False

    def begin_microbatch(self) -> None:
        if self._is_within_a_microbatch:
            self._states.append(self.sum.take())
        self._is_within_a_microbatch = True
        leaf, turn = _place_of(self._dealer.leaves, len(self._states))
        self._seed("evaluation", self._earlier + leaf, turn)

    def end_batch(self) -> tuple[float, int]:
        dealer = self._dealer
        states = zip(dealer.leaves, [*self._states, self.sum.take()], strict=True)
        by_rank = self._exchange([of_microbatch for leaf, of_microbatch in states if leaf is not None])
        self._seed("metrics", self._earlier)
        self.sum.add(of_microbatch for of_rank in by_rank for of_microbatch in of_rank)
        self._states = []
        self._is_within_a_microbatch = False
        self._earlier += dealer.total
        return dealer.counts_of_the_dealt()


def _place_of(leaves: list[int | None], index: int) -> tuple[int, int]:
    """A microbatch's leaf, and its turn among the microbatches of that leaf."""
    leaf = leaves[index]
    return (-1, 0) if leaf is None else (leaf, index - leaves.index(leaf))

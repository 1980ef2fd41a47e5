"""Run one step's microbatches, and leave every rank with what a single rank would have."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from composer.core import State

from composer_ft.checkpoint.state.parameters import named_parameters
from composer_ft.composer_adapter.guarding import total_loss
from composer_ft.composer_adapter.internals.steps import Losses
from composer_ft.composer_adapter.invariance.batches import Dealer
from composer_ft.composer_adapter.invariance.buffers import Forms, StepBuffers
from composer_ft.torch_utils.distributed import TorchCoordinator
from composer_ft.torch_utils.exchange import Exchange
from composer_ft.torch_utils.internals.metrics import MetricStates, MetricSum
from composer_ft.torch_utils.tree_sum import Gradients, Scratch, TreeSum
from composer_ft.utils import tree


class _Result(NamedTuple):
    """Of one microbatch."""

    losses: Losses
    """Weighed by its share of the batch."""
    loss: torch.Tensor
    metrics: MetricStates


class _Report(NamedTuple):
    """What a rank tells the others before they add up the gradients."""

    results: list[_Result]
    used: set[int]
    sparse: dict[int, int]
    """The sparse dimensions of the gradients that have any, by the parameter's place."""
    buffers: Forms
    last_loss: Any
    """``state.loss`` after the global batch's last microbatch, on the rank that has that."""
    causes: list[str]


class Passes:
    """One pass forward and backward through each microbatch. An optimizer may ask for several in a step.

    Args:
        state: The trainer's.
        dealer: It has dealt the step's microbatches.
        coordinator: The ranks.
    """

    def __init__(self, state: State, dealer: Dealer, coordinator: TorchCoordinator) -> None:
        self.done = 0
        """The number of this rank's microbatches that have run."""
        self.losses: list[float] = []
        """Each microbatch's, over all ranks, once they have finished."""
        self._state = state
        self._dealer = dealer
        self._coordinator = coordinator
        self._parameters = [p for p in named_parameters(state.model, state.optimizers).values() if p.requires_grad]
        self._sparse: dict[int, int] = {}
        self._earlier = self._take_gradients()
        """Those that the optimizer has not cleared."""
        self._sum = TreeSum(dealer.total)
        self._run = dealer.runs[coordinator.rank]
        self._next_leaf = self._run.start
        self._buffers = StepBuffers(state.model)
        self._metrics = MetricSum(state.train_metrics or {})
        self._metrics.take()  # Every rank has the result of an earlier round of passes.
        self._results: list[_Result] = []
        self._last_loss: Any = None

    @property
    def is_complete(self) -> bool:
        return self.done == len(self._dealer.leaves)

    def run(self, train: Callable[[], Losses]) -> None:
        """Run the next microbatch by ``train``, and take what it has left in the model."""
        leaves = self._dealer.leaves
        leaf = leaves[self.done]
        with self._metrics.recording():
            losses = train()
        self.done += 1
        metrics = self._metrics.take()
        self._buffers.after_microbatch(self.is_complete)
        if leaf is None:
            self._take_gradients()
            return
        self._results.append(_Result(losses, total_loss(self._state.loss), metrics))
        if leaf == self._dealer.total - 1:
            self._last_loss = tree.mapped(self._state.loss, lambda path, loss: loss.detach())
        if self.is_complete or leaves[self.done] != leaf:
            self._add(self._take_gradients())

    def finish(self, exchange: Exchange, scratch: Scratch, causes: list[str]) -> tuple[Losses, list[str]]:
        """Combine the ranks' work. Return the step's losses, and the ``causes`` that any rank has found."""
        state = self._state
        coordinator = self._coordinator
        while self._next_leaf < self._run.stop:  # A hook has dropped samples.
            self._add([None] * len(self._parameters))
        own = _Report(self._results, self._sum.used(), self._sparse, self._buffers.forms, self._last_loss, causes)
        reports = exchange(own)
        if coordinator.size == 1:
            sums = self._sum.result()
        else:
            used = set().union(*(report.used for report in reports))
            sums = self._sum.over_ranks(self._parameters, used, self._dealer.runs, scratch)
        self._set_gradients(sums, {place: dims for report in reports for place, dims in report.sparse.items()})
        self._buffers.finish(coordinator, reports[0].buffers)

        results = [result for report in reports for result in report.results]
        self._metrics.add(result.metrics for result in results)
        self._metrics.finish()
        self.losses = [float(result.loss) for result in results]
        to_device = state.device.tensor_to_device
        for report in reports:
            if report.last_loss is not None:
                state.loss = tree.mapped(report.last_loss, lambda path, loss: to_device(loss))
        names = dict.fromkeys(name for result in results for name in result.losses)
        losses = {name: to_device(torch.tensor(_sum_of(name, results))) for name in names}
        return losses, [cause for report in reports for cause in report.causes]

    def _add(self, gradients: Gradients) -> None:
        self._sum.add(range(self._next_leaf, self._next_leaf + 1), gradients)
        self._next_leaf += 1

    def _take_gradients(self) -> Gradients:
        gradients: Gradients = []
        for place, parameter in enumerate(self._parameters):
            gradient = parameter.grad
            parameter.grad = None
            if gradient is not None and gradient.is_sparse:
                self._sparse[place] = gradient.sparse_dim()
                gradient = gradient.to_dense()
            gradients.append(gradient.detach() if gradient is not None and gradient.requires_grad else gradient)
        return gradients

    def _set_gradients(self, sums: Gradients, sparse: dict[int, int]) -> None:
        for place, (parameter, earlier, new) in enumerate(zip(self._parameters, self._earlier, sums, strict=True)):
            gradient = new if earlier is None else earlier if new is None else earlier + new
            parameter.grad = gradient.to_sparse(sparse[place]) if gradient is not None and place in sparse else gradient


def _sum_of(name: str, results: list[_Result]) -> float:
    values = [float(result.losses[name]) for result in results if name in result.losses]
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)

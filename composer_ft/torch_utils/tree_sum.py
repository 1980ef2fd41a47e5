"""Add up the gradients of a step's microbatches in an order that does not depend on the number of ranks.

The order is a binary tree over the microbatches' indices, in which each range is halved. A rank adds up the whole
subtrees within its own run. Then each rank finishes the tree for one slice of the values, and hands that to all.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import distributed as dist

from composer_ft.torch_utils.internals.optim import add_to_all, copy_to_all

Gradients = list[torch.Tensor | None]
_BUCKET_BYTES = 25 << 20


class TreeSum:
    """The sum over ``total`` microbatches, of which this process adds a run, in order."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._subtrees: list[tuple[range, Gradients]] = []

    def add(self, indices: range, gradients: Gradients) -> None:
        """Take over the sum of a whole subtree. None stands for a parameter that it has not used."""
        while self._subtrees and _is_a_subtree(joined := range(self._subtrees[-1][0].start, indices.stop), self._total):
            gradients = _added(self._subtrees.pop()[1], gradients)
            indices = joined
        self._subtrees.append((indices, gradients))

    def used(self) -> set[int]:
        """The places of the parameters that have a gradient so far."""
        return {place for _, sums in self._subtrees for place, gradient in enumerate(sums) if gradient is not None}

    def result(self) -> Gradients:
        """The whole sum, if this process has added all of it."""
        ((_, gradients),) = self._subtrees
        return gradients

    def over_ranks(
        self, parameters: Sequence[torch.Tensor], used: set[int], runs: Sequence[range], scratch: "Scratch"
    ) -> Gradients:
        """The whole sum, on every rank. ``runs`` has each rank's indices, and ``used`` what any of them has used."""
        sums: Gradients = self._subtrees[0][1] if self._subtrees else [None] * len(parameters)
        subtrees = [list(_subtrees_in(run, range(self._total))) for run in runs]
        for bucket in _buckets(parameters, sorted(used), len(runs)):
            flat = scratch.tensor("sent", bucket.like, bucket.slice_length * len(runs))
            received = scratch.tensor("received", bucket.like, bucket.slice_length * sum(map(len, subtrees)))
            _gather_into(flat, self._sum_of_own_slice(bucket, subtrees, flat, received), len(runs))
            bucket.unpack(flat, sums)
        return sums

    def _sum_of_own_slice(
        self, bucket: "_Bucket", subtrees: list[list[range]], flat: torch.Tensor, room: torch.Tensor
    ) -> torch.Tensor | None:
        """At each turn, each rank that has another subtree sends every rank its slice of that."""
        ranks = len(subtrees)
        slices: list[tuple[range, torch.Tensor]] = []
        for turn in range(max(map(len, subtrees))):
            sends = turn < len(self._subtrees)
            if sends:
                bucket.pack(flat, self._subtrees[turn][1])
            senders = [of_rank[turn] for of_rank in subtrees if turn < len(of_rank)]
            received = room.narrow(0, bucket.slice_length * len(slices), bucket.slice_length * len(senders))
            lengths = [bucket.slice_length * (turn < len(of_rank)) for of_rank in subtrees]
            sent = flat if sends else flat[:0]
            dist.all_to_all_single(received, sent, lengths, [len(sent) // ranks] * ranks)
            slices += zip(senders, received.chunk(len(senders)), strict=True)
        rest = TreeSum(self._total)
        for indices, values in sorted(slices, key=lambda item: item[0].start):
            rest.add(indices, [values])
        return rest.result()[0]


class Scratch:
    """Host memory that the steps use in turn. The page faults of new memory would add half to an exchange's time."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[str, torch.dtype], torch.Tensor] = {}

    def tensor(self, purpose: str, like: torch.Tensor, length: int) -> torch.Tensor:
        """A flat tensor, whose values last until the next call for the same ``purpose``."""
        if not like.is_cpu:  # torch keeps a GPU's memory itself, and lends it to the passes meanwhile.
            return like.new_empty(length)
        key = purpose, like.dtype
        if len(self._tensors.get(key, ())) < length:
            self._tensors[key] = like.new_empty(length)
        return self._tensors[key][:length]


class _Bucket:
    """Where the gradients of some parameters lie in one flat tensor, which is cut into a slice for each rank."""

    def __init__(self, parameters: dict[int, torch.Tensor], ranks: int) -> None:
        self.like = next(iter(parameters.values())).detach()
        self._layout = {}
        length = 0
        for place, parameter in parameters.items():
            # The strides that autograd gives a gradient.
            strides = parameter.stride() if parameter.is_contiguous() else torch.empty_like(parameter).stride()
            self._layout[place] = parameter.shape, strides, length
            length += parameter.numel()
        self.slice_length = max(-(-length // ranks), 1)

    def pack(self, flat: torch.Tensor, gradients: Gradients) -> None:
        """Copy this bucket's ``gradients`` into ``flat``."""
        views, present, missing = self._match(flat, gradients)
        copy_to_all(views, present)
        for view in missing.values():
            view.zero_().neg_()  # Adding -0.0 changes no bit, but adding 0.0 would change a -0.0.

    def unpack(self, flat: torch.Tensor, gradients: Gradients) -> None:
        """Copy ``flat`` into this bucket's ``gradients``, and make those that are missing."""
        views, present, missing = self._match(flat, gradients)
        copy_to_all(present, views)
        for place, view in missing.items():
            gradients[place] = view.clone()

    def _match(
        self, flat: torch.Tensor, gradients: Gradients
    ) -> tuple[list[torch.Tensor], list[torch.Tensor], dict[int, torch.Tensor]]:
        """The views of ``flat`` that have a gradient, those gradients, and the other views by their place."""
        views = {place: flat.as_strided(*layout) for place, layout in self._layout.items()}
        present = {place: gradient for place in views if (gradient := gradients[place]) is not None}
        return [views.pop(place) for place in present], list(present.values()), views


def _gather_into(flat: torch.Tensor, own: Any, ranks: int) -> None:
    if not flat.is_cpu:
        dist.all_gather_into_tensor(flat, own)
        return
    # gloo's own gather copies all values twice more, and takes half as long again.
    slices = flat.chunk(ranks)
    slices[dist.get_rank()].copy_(own)
    for work in [dist.broadcast(values, rank, async_op=True) for rank, values in enumerate(slices)]:
        work.wait()


def _buckets(parameters: Sequence[torch.Tensor], places: list[int], ranks: int) -> Iterator[_Bucket]:
    waiting: dict[object, dict[int, torch.Tensor]] = defaultdict(dict)
    sizes: dict[object, int] = defaultdict(int)
    for place in places:
        parameter = parameters[place]
        kind = parameter.dtype, parameter.device
        waiting[kind][place] = parameter
        sizes[kind] += parameter.numel() * parameter.element_size()
        if sizes[kind] >= _BUCKET_BYTES:
            del sizes[kind]
            yield _Bucket(waiting.pop(kind), ranks)
    for rest in waiting.values():
        yield _Bucket(rest, ranks)


def _added(first: Gradients, second: Gradients) -> Gradients:
    """The sum, in the memory of ``first``."""
    pairs = [(one, other) for one, other in zip(first, second, strict=True) if one is not None and other is not None]
    add_to_all([one for one, _ in pairs], [other for _, other in pairs])
    return [other if one is None else one for one, other in zip(first, second, strict=True)]


def _halves(indices: range) -> tuple[range, range]:
    middle = (len(indices) + 1) // 2
    return indices[:middle], indices[middle:]


def _is_a_subtree(indices: range, total: int) -> bool:
    return next(_subtrees_in(indices, range(total))) == indices


def _subtrees_in(run: range, tree: range) -> Iterator[range]:
    """The largest subtrees of ``tree`` that lie within ``run``, in order."""
    if run.start <= tree.start and tree.stop <= run.stop:
        yield tree
    elif max(run.start, tree.start) < min(run.stop, tree.stop):
        for half in _halves(tree):
            yield from _subtrees_in(run, half)

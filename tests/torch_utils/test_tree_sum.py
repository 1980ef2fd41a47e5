import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from composer_ft.data.microbatches import dealt_to
from composer_ft.torch_utils.tree_sum import Scratch, TreeSum
from tests import parts
from tests.ranks import on_ranks

PARAMETERS = [
    torch.empty(3, 2, 2, 5).to(memory_format=torch.channels_last),
    torch.empty(700).bfloat16(),
    torch.empty(()),
]


def gradients_of(index):
    """Every third microbatch leaves the last parameter unused, whose other gradients are -0.0."""
    generator = torch.Generator().manual_seed(index)
    drawn = [torch.empty_like(parameter).normal_(generator=generator) for parameter in PARAMETERS[:2]]
    return [*drawn, torch.tensor(-0.0) if index % 3 == 0 else None]


def by_halves(indices):
    """The order that begun runs depend on."""
    if len(indices) == 1:
        return gradients_of(indices[0])
    middle = (len(indices) + 1) // 2
    pairs = zip(by_halves(indices[:middle]), by_halves(indices[middle:]), strict=True)
    return [other if one is None else one if other is None else one + other for one, other in pairs]


def added(total, run):
    sums = TreeSum(total)
    for index in run:
        sums.add(range(index, index + 1), gradients_of(index))
    return sums


@settings(max_examples=25)
@given(st.integers(1, 70))
def test_one_rank_adds_by_halves(total):
    parts.assert_same(added(total, range(total)).result(), by_halves(range(total)))


def test_three_ranks_give_the_same_bits_and_strides():
    scratch = Scratch()

    def over_ranks(total):
        runs = [dealt_to(rank, 3, total) for rank in range(3)]
        return added(total, runs[torch.distributed.get_rank()]).over_ranks(PARAMETERS, {0, 1, 2}, runs, scratch)

    for sums in on_ranks(3, lambda: [over_ranks(total) for total in range(1, 20)]):
        parts.assert_same(sums, [by_halves(range(total)) for total in range(1, 20)])
        assert sums[-1][0].stride() == PARAMETERS[0].stride()

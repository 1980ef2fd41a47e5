from collections import Counter
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from composer_ft.data.order import Blend, derive, permuted


def shuffle(length, key):
    return [permuted(position, length, key) for position in range(length)]


def shares(weights):
    return [Fraction(weight, sum(weights)) for weight in weights]


@given(st.integers(1, 300), st.integers(0, 2**64 - 1))
def test_a_shuffle_holds_each_index_once(length, key):
    assert sorted(shuffle(length, key)) == list(range(length))


def test_the_order_never_changes_as_saved_runs_depend_on_it():
    assert shuffle(10, derive("order", 17, 0)) == [5, 8, 9, 6, 2, 0, 1, 3, 7, 4]
    assert permuted(10**9 - 1, 10**9, derive("order", 17, 0)) == 641_204_303


def test_all_shuffles_of_four_are_about_equally_likely():
    counts = Counter(tuple(shuffle(4, derive(seed))) for seed in range(2400))
    # Chi-squared with 23 degrees of freedom passes 50 once in a thousand times.
    assert len(counts) == 24
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 50


def test_neighbours_are_scattered():
    order = shuffle(10_000, derive(0))
    gaps = [abs(one - other) for one, other in zip(order, order[1:], strict=False)]  # noqa: RUF007
    assert 3200 < sum(gaps) / len(gaps) < 3466  # A third of the length, for independent draws.


weights = st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any)


@given(weights, st.integers(0, 10**12))
def test_every_block_of_a_blend_is_exact_wherever_it_starts(ratios, start):
    blend = Blend(shares(ratios), shares(ratios), 1)
    found = Counter(blend.locate(position)[0] for position in range(start, start + sum(ratios)))
    assert [found[source] for source in range(len(ratios))] == ratios


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=2, max_size=4), st.integers(1, 150))
def test_a_ramp_follows_its_line_and_numbers_each_sources_draws_in_turn(ends, ramp):
    first, last = (
        shares([weight + (source == 0) for source, weight in enumerate(end)]) for end in zip(*ends, strict=True)
    )
    blend = Blend(first, last, ramp)
    drawn = [0] * len(ends)
    for position in range(ramp + 20):
        source, draw = blend.locate(position)
        assert draw == drawn[source]
        drawn[source] += 1
        inside = min(position + 1, ramp)
        for count, one, other in zip(drawn, first, last, strict=True):
            due = inside * (one + (other - one) * Fraction(inside, 2 * ramp)) + (position + 1 - inside) * other
            assert abs(count - due) < len(ends)


def test_a_long_ramp_ends_on_its_exact_counts():
    assert Blend(shares([9, 1]), shares([1, 4]), 10**9).counts(10**9) == [550_000_000, 450_000_000]

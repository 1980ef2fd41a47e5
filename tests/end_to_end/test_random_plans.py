"""Whatever the fits, units, save interval and kills, a run never trains a step too many or too few."""

import os
import tempfile

import pytest
from composer.optim import LinearScheduler
from hypothesis import given, settings
from hypothesis import strategies as st

from composer_ft.schedulers import over_fit
from composer_ft.testing import Kill, KillTest
from tests import parts

BATCH = 4

durations = st.one_of(
    st.tuples(st.integers(1, 2), st.just("ep")),
    st.tuples(st.integers(1, 6), st.just("ba")),
    st.tuples(st.integers(1, 20), st.just("sp")),
    st.tuples(st.integers(1, 140), st.just("tok")),
)
# Each fit has a duration, the length of a new dataset (or None to keep the loader), and reset_time.
plans = st.lists(st.tuples(durations, st.none() | st.integers(3, 14), st.booleans()), min_size=1, max_size=4)
intervals = st.sampled_from(["1ba", "2ba", "3ba", "1ep", "2ep", "10sp", "50tok"])
kills = st.lists(
    st.tuples(st.sampled_from(["batch_start", "batch_end", "batch_checkpoint"]), st.integers(1, 7)),
    min_size=1,
    max_size=3,
)


def expected_steps(plan):
    """Count the steps sample by sample, with none of the package's arithmetic."""
    steps, length, position = 0, 10, 0
    for (amount, unit), new_length, reset in plan:
        length, position = new_length or length, 0 if new_length or reset else position
        while amount > 0:
            samples = min(BATCH, length - position)
            position = (position + samples) % length
            amount -= {"ep": position == 0, "ba": 1, "sp": samples, "tok": samples * parts.Numbered.max_seq_len}[unit]
            steps += 1
    return steps


@pytest.mark.parametrize("kind", ["ours", pytest.param("stock", marks=pytest.mark.slow)])
@settings(max_examples=25 if os.environ.get("FULL_SWEEP") else 12)
@given(plan=plans, interval=intervals, kills=kills)
def test_a_random_plan_trains_exactly_its_steps(kind, plan, interval, kills):
    def script(folder, probe):
        trainer = parts.trainer(
            folder, probe, kind=kind, train_dataloader=parts.loader(10), save_interval=interval, save_overwrite=True
        )
        for (amount, unit), length, reset in plan:
            trainer.fit(
                train_dataloader=length and parts.loader(length, first=100),
                duration=f"{amount}{unit}",
                reset_time=reset,
                schedulers=over_fit(LinearScheduler()),
            )

    steps = left = expected_steps(plan)
    reachable = []
    for event, count in kills:
        if count := min(count, left):
            reachable.append(Kill(event, count))
            left -= count
    with tempfile.TemporaryDirectory() as scratch:
        test = KillTest(script, scratch) if kind == "ours" else KillTest(script, scratch, compare=["steps", "rates"])
        assert test.check(*reachable).steps == steps

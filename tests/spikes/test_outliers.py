import math
import random

import pytest

from composer_ft.spikes.outliers import Recent

HEALTHY = {
    "a language model": lambda step, draw: (2 + 8 / (1 + step / 50) + draw.gauss(0, 0.1), draw.lognormvariate(0, 0.3)),
    "small batches": lambda step, draw: (draw.lognormvariate(0, 0.3), draw.lognormvariate(0, 0.5)),
    "a negative loss": lambda step, draw: (-step / 100 + draw.gauss(0, 0.2), 1 + draw.random()),
    "a solved task with a hard batch now and then": lambda step, draw: (
        2.3 * 0.98**step + (0.8 if draw.random() < 0.01 else 0.001),
        3 * 0.98**step + (2 if draw.random() < 0.01 else 0.01),
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_no_outlier_but_a_spike_in_it_is_one(name):
    draw = random.Random(0)
    recent = Recent()
    for step in range(5000):
        loss, norm = HEALTHY[name](step, draw)
        assert recent.objection(loss, norm, 8) is None
        recent.add(loss, norm, 64)
    assert "the loss is" in recent.objection(loss + max(5, abs(loss) / 2), norm, 8)
    assert "the gradient norm is" in recent.objection(loss, 100, 8)


def test_in_the_warm_up_only_what_is_not_finite_counts():
    recent = Recent()
    recent.add(1, 1, 64)
    assert [recent.objection(*values, 8) for values in ((1e9, 1e9), (math.nan, 1), (1, math.inf))] == [
        None,
        "the loss is nan",
        "the gradient norm is inf",
    ]

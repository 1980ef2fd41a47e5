import pytest

from tests.soak import soak


@pytest.mark.parametrize(("signals", "ranks"), [(16, 1), (4, 3)])
def test_a_short_soak(tmp_path, signals, ranks):
    counts = soak(tmp_path, signals, ranks, seed=1)
    assert 0 < counts["SIGKILL"] < sum(count for name, count in counts.items() if name.startswith("SIG")) == signals

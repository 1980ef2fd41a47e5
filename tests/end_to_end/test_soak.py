import pytest

from tests.chaos import FAULTS, chaos
from tests.elastic_soak import elastic_soak
from tests.soak import soak


@pytest.mark.parametrize(("signals", "ranks"), [(16, 1), pytest.param(4, 3, marks=pytest.mark.slow)])
def test_a_short_soak(tmp_path, signals, ranks):
    counts = soak(tmp_path, signals, ranks, seed=1)
    assert 0 < counts["SIGKILL"] < sum(count for name, count in counts.items() if name.startswith("SIG")) == signals


@pytest.mark.parametrize(
    ("faults", "ranks", "is_in_a_bucket"),
    [
        (7, 1, False),
        pytest.param(6, 3, False, marks=pytest.mark.slow),
        pytest.param(6, 1, True, marks=pytest.mark.slow),
    ],
)
def test_a_short_chaos(tmp_path, request, faults, ranks, is_in_a_bucket):
    bucket = request.getfixturevalue("bucket") if is_in_a_bucket else None
    counts = chaos(tmp_path, faults, ranks, url=bucket and bucket.url, proxy=bucket and bucket.proxy)
    assert all(counts[kind] for kind in (*FAULTS, "skip", "rewind"))


@pytest.mark.slow
def test_a_short_elastic_soak(tmp_path):
    assert elastic_soak(tmp_path, 12, ranks=3)["one killed"]

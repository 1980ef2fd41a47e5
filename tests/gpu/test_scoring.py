"""``composer-ft eval`` evaluates in the run's precision."""

import pytest

from tests.curriculum.files import stage, write
from tests.curriculum.test_scoring import EMA, EVALUATED, by_step, scored, trained
from tests.gpu.parts import needs_gpus, on_gpus

pytestmark = needs_gpus(1)


@pytest.mark.parametrize("precision", ["amp_bf16", pytest.param(None, marks=pytest.mark.slow)])
def test_the_scores_are_those_that_the_run_has_logged(tmp_path, precision):
    file = write(tmp_path, stage("a", "4ba"), algorithms=EMA, precision=precision, deterministic_mode=True, **EVALUATED)

    def script():
        return trained(file), by_step(scored(file, "--checkpoint", "all")), by_step(scored(file, "precision=fp32"))

    ((expected, found, in_32_bits),) = on_gpus(1, script)
    assert found == expected
    assert in_32_bits[4] != found[4]

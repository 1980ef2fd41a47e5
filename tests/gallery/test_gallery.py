"""Parts of other libraries, used as their users use them, killed and compared bit for bit."""

import json
import re
import signal
from functools import partial
from pathlib import Path

import peft
import pytest
from composer.utils import dist

from composer_ft import ResumeWarning, SetupChangedError
from composer_ft.testing import Kill, KillTest
from tests import causal_models, parts
from tests.composer_adapter.builtins import hook_parts
from tests.gallery import of_augmentation, of_hugging_face, of_optimizer_packages, of_timm, of_torch  # noqa: F401
from tests.gallery.bench import CASES
from tests.objects.scenarios import at_batch
from tests.ranks import on_ranks

# Epochs have six batches, and every second one is saved. The restarts begin:
KILLS = (
    Kill("batch_end", 8),  # at the edge of the first epoch, with a step to redo,
    Kill("batch_end", 6),  # within the second, with a step to redo,
    Kill("exit"),  # and after the end.
)
STOPS = [Kill("after_backward", step, signal.SIGTERM) for step in (6, 9)]
DECLARED = [name for name, case in CASES.items() if case.warning]


@pytest.mark.parametrize("name", [name for name in CASES if name not in DECLARED], ids=" ".join)
def test_a_part_acts_and_resumes_exactly(tmp_path, name, full_sweep):
    case = CASES[name]
    without = run_without_the_part(case, tmp_path)  # First, as it also imports what each fork would.

    def script(folder, probe):
        result = case.script(folder, probe)
        if dist.get_global_rank() == 0:
            checks.write_text(json.dumps([record["resume_check"] for record in parts.records(folder)]))
        return result

    checks = tmp_path / "checks"
    test = KillTest(script, tmp_path, ranks=case.ranks)
    assert parts.first_difference(test.reference.returned, without) is not None
    test.check(*KILLS)
    assert json.loads(checks.read_text()) == [None, "matched", "matched", None]
    if full_sweep:
        test.sweep([*parts.after_each_save(test), *STOPS])


@pytest.mark.parametrize("name", DECLARED, ids=" ".join)
def test_a_part_that_cannot_be_saved_is_named_and_the_restart_refused(folder, name):
    case = CASES[name]
    crashes = at_batch(7, crash)
    with pytest.warns(ResumeWarning, match=case.warning), pytest.raises(parts.Crash):
        case.script(folder, crashes)
    with pytest.raises(SetupChangedError, match="a checkpoint cannot hold"):
        case.script(folder, crashes)


def test_composer_takes_the_same_models_for_causal_as_the_tests_shortcut():
    adapted = peft.get_peft_model(of_hugging_face.llama(), of_hugging_face.lora())
    models = [of_hugging_face.llama(), adapted, hook_parts.gpt2()[0].model, hook_parts.bert()[0].model]
    # In a fork, as all that it imports would make each later fork slower.
    (composers,) = on_ranks(1, lambda: list(map(causal_models.composers_check, models)), timeout=300)
    assert composers == list(map(causal_models.is_causal_by_name, models)) == [True, True, True, False]


def crash(state):
    raise parts.Crash


def run_without_the_part(case, tmp_path):
    script = partial(case.script, is_used=False)
    return script(None, None) if case.ranks == 1 else KillTest(script, tmp_path, ranks=case.ranks).reference.returned


def test_the_table_lists_exactly_the_cases():
    page = Path(__file__).parents[2].joinpath("docs/reference/compatibility.md").read_text()
    rows = re.findall(r"^\| (\S+) \| `(.+?)` \| .+ \| (.+) \|$", page, re.MULTILINE)
    assert sorted(rows) == sorted((*name, "declared" if name in DECLARED else "exact") for name in CASES)

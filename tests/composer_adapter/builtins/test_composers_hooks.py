"""Every algorithm and callback that Composer ships, killed and compared bit for bit."""

import re
import signal
from functools import partial
from pathlib import Path

import composer.algorithms
import composer.callbacks
import pytest
import transformers
from composer.core import Algorithm, Callback

from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.composer_adapter.builtins.hook_cases import CASES

pytestmark = pytest.mark.filterwarnings(r"ignore::UserWarning:composer\.")

# A fit has eight batches, and every second one is saved. The restarts begin:
KILLS = (
    Kill("batch_end", 5),  # at the edge of the first epoch,
    Kill("batch_end", 3),  # within the second,
    Kill("batch_end", 3),  # between the fits,
    Kill("batch_end", 3),  # and within the second fit.
)
NOT_RUN = {"CheckpointSaver", "MemoryMonitor", "MemorySnapshot", "MLPerfCallback", "OOMObserver"}
# Strict, so that the compatibility page changes when Composer's surgery fits the layers again.
HAS_NO_ALIBI = not transformers.__version__.startswith("4.")
ALIBI_MARKS = [
    pytest.mark.older_transformers,
    pytest.mark.xfail(HAS_NO_ALIBI, reason="Composer's Alibi needs transformers 4", raises=AttributeError, strict=True),
]


@pytest.mark.parametrize("name", [pytest.param(name, marks=ALIBI_MARKS if name == "alibi" else ()) for name in CASES])
def test_hooks_act_and_resume_exactly(tmp_path, name, full_sweep):
    case = CASES[name]
    assert_each_acts(case, tmp_path)  # First, as it also imports what each fork would.
    test = KillTest(partial(case.script, tmp_path), tmp_path)
    test.check(*KILLS)
    if full_sweep:
        test.sweep([*parts.after_each_save(test), Kill("after_backward", 5, signal.SIGTERM)])
    if full_sweep and len(case.hooks) > 1:
        for hook in case.hooks:
            KillTest(partial(case.only(hook).script, tmp_path), tmp_path).check(*KILLS)


def assert_each_acts(case, tmp_path):
    whole = case.script(tmp_path, None)
    for label, hook in case.hooks.items():
        if prefix := hook.logs or hook.times:
            assert any(entry[1].startswith(prefix) for entry in whole["logged"]), label
        elif hook.leaves:
            assert whole["left"][label], label
        else:
            without = case.only(*(other for other in case.hooks if other != label)).script(tmp_path, None)
            assert parts.first_difference(whole["weights"], without["weights"]) is not None, label


def test_the_table_and_the_cases_have_all_that_composer_ships():
    members = (*vars(composer.algorithms).values(), *vars(composer.callbacks).values())
    built_in = {kind.__name__ for kind in members if isinstance(kind, type) and issubclass(kind, Algorithm | Callback)}
    page = Path(__file__).parents[3].joinpath("docs/reference/compatibility.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", page, re.MULTILINE))
    swept = {label.split()[0] for case in CASES.values() for label in case.hooks}
    assert rows.keys() == built_in
    assert swept == built_in - NOT_RUN == {name for name, verdict in rows.items() if verdict.startswith("exact")}

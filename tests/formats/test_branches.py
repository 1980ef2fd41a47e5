"""A branch keeps resuming without its trunk.

``branch-3/`` is ``branch-3.yaml`` stopped after its third step, from the trunk that ``train_trunk`` makes. Never
regenerate it.
"""

import shutil
from pathlib import Path

import pytest
from composer.core import Callback

from tests.curriculum.files import train

HERE = Path(__file__).parent
FILE = HERE / "branch-3.yaml"


class Steps(Callback):
    def __init__(self):
        self.seen = []

    def batch_start(self, state, logger):
        self.seen.append((state.batch[0].tolist(), state.optimizers[0].param_groups[0]["lr"]))


def train_trunk():
    train(
        FILE, overrides=["start_from=null", "save_folder=trunk", "stages=[{name: first, data: inner, duration: 4ba}]"]
    )


@pytest.mark.quick
@pytest.mark.filterwarnings("ignore:.*differ bitwise", "ignore:The run's length went")
def test_a_committed_branch_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HERE / "branch-3", "branch-3")
    train(FILE, resumed := Steps(), overrides=["start_from=null"])
    train_trunk()
    train(FILE, whole := Steps(), overrides=["save_folder=whole"])
    assert resumed.seen == whole.seen[2:]

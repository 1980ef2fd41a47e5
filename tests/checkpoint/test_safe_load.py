import pathlib

import numpy as np
import pytest
import torch
from composer.core import Callback, Time

from composer_ft import CheckpointError
from tests import parts
from tests.parts import Log, crash


class Touches:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


class Custom:
    pass


class Keeps(Callback):
    def __init__(self, value, from_batch=0):
        self.value, self.from_batch, self.batch, self.loaded = value, from_batch, 0, None

    def batch_end(self, state, logger):
        self.batch = int(state.timestamp.batch)

    def state_dict(self):
        return {"value": self.value if self.batch >= self.from_batch else None}

    def load_state_dict(self, state):
        self.loaded = state["value"]


def script(folder, callback, log, **options):
    parts.trainer(folder, callback, log, **options).fit(train_dataloader=parts.loader(), duration="1ep")


def test_common_state_loads(folder):
    value = [np.arange(3), np.float32(1.5), Time.from_batch(2), {1: (None, "é")}, {3}, torch.ones(2), 2**70]
    crash(script, folder, Keeps(value), after=3)
    script(folder, callback := Keeps(None), Log())
    parts.assert_same(callback.loaded, value)


def test_state_that_a_restart_would_refuse_is_reported_before_training(folder):
    log = Log()
    with pytest.raises(CheckpointError, match=r"(?s)callback Keeps.*Custom.*trust_checkpoints=True"):
        script(folder, Keeps(Custom()), log)
    assert log.steps == []


def test_such_state_that_appears_later_is_reported_at_its_first_save_and_loses_nothing(folder):
    with pytest.raises(CheckpointError, match="Checkpoint 2 is saved, but"):
        script(folder, Keeps(Custom(), from_batch=3), Log())
    with pytest.raises(CheckpointError, match="could run code"):
        script(folder, Keeps(None), Log())
    with torch.serialization.safe_globals([Custom]):
        crash(script, folder, Keeps(None), after=1)
    script(folder, callback := Keeps(None), log := Log(), trust_checkpoints=True)
    assert (type(callback.loaded), log.steps) == (Custom, [4])


def test_load_path_runs_no_pickled_code(tmp_path):
    torch.save({"state": {"model": Touches(tmp_path / "ran")}}, tmp_path / "bad.pt")
    with pytest.raises(CheckpointError, match="could run code"):
        parts.trainer(None, load_path=str(tmp_path / "bad.pt"))
    assert not (tmp_path / "ran").exists()


def test_load_path_evaluates_no_text_from_the_checkpoint(tmp_path):
    code = f"BlurPool(open({str(tmp_path / 'ran')!r}, 'w'))"
    state = {"model": parts.model().state_dict(), "algorithms": [("BlurPool", {"repr": code})]}
    torch.save({"state": state}, tmp_path / "bad.pt")
    with pytest.warns(UserWarning, match="required_on_load"):
        parts.trainer(None, load_path=str(tmp_path / "bad.pt"), load_weights_only=True)
    assert not (tmp_path / "ran").exists()

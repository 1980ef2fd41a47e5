"""The record of an attempt, as the recorder writes it and as older releases did."""

import json
import time
from dataclasses import replace

import pytest

from composer_ft.attempts.record import AttemptRecord, read_attempts
from composer_ft.attempts.recorder import AttemptRecorder
from composer_ft.storage.local import LocalBackend

WITHOUT_TIMED_STEPS = {
    "host": "node",
    "started": "2025-01-01T00:00:00+00:00",
    "updated": "2025-01-01T00:01:40+00:00",
    "status": "stopped",
    "reason": "SIGTERM",
    "fit": "fit 1",
    "first_batch": 7,
    "steps": 40,
    "saves": 4,
    "save_seconds": 20,
}


def test_what_the_recorder_writes_is_read_back(tmp_path):
    recorder = AttemptRecorder(LocalBackend(tmp_path), "one", rank=0, world_size=2, began=time.time())
    recorder.begin_fit("fit 1", batch=3, step=13, setup={"seed": {"seed": 1}})
    recorder.count_step(4, loss=1.0)
    recorder.count_save(4, seconds=0.5, least=0.4, waited=0.25, cost=0.3)
    recorder.end(None)
    (record,) = read_attempts(LocalBackend(tmp_path))
    assert (record.name, record.status, record.first_step, record.last_batch) == ("one", "finished", 13, 4)
    assert (record.steps, record.saves, record.longest_save, record.save_seconds) == (1, 1, 0.5, 0.25)
    saved = json.loads((tmp_path / recorder.path).read_text())
    assert record.to_dict() == saved
    assert not {"name", "kept", "refused", "replaces_run"} & saved.keys()


def test_missing_keys_are_worked_out_and_unknown_ones_ignored():
    record = AttemptRecord.from_dict("old", WITHOUT_TIMED_STEPS | {"of a later release": 1})
    assert (record.allocated_seconds, record.first_step, record.step_seconds, record.longest_save) == (100, 7, 80, 5)


def test_the_goodput_counts_earlier_attempts(tmp_path):
    recorder = AttemptRecorder(LocalBackend(tmp_path), "new", rank=0, world_size=1, began=time.time() - 100)
    recorder.continue_after([replace(AttemptRecord.from_dict("old", WITHOUT_TIMED_STEPS), kept=20)])
    assert recorder.goodput == pytest.approx(40 / 200, rel=0.05)

"""Saves that run beside the training. The writing thread is held back, so that the steps always get ahead of it."""

import copy
import datetime
import errno
import gc
import os
import shutil
import signal
import threading
import time
import warnings
from unittest import mock

import psutil
import pytest
import torch
from composer.core import Callback
from composer.utils import dist

from composer_ft import CheckpointError, Preempted, ResumeWarning
from composer_ft.attempts.record import read_attempts
from composer_ft.checkpoint import safe_load
from composer_ft.checkpoint.staging import Arena, Staged
from composer_ft.data import ResumableLoader
from composer_ft.storage import background
from composer_ft.storage.commit import Commit
from composer_ft.storage.local import LocalBackend
from composer_ft.storage.store import Store
from tests import parts
from tests.parts import Log, assert_same
from tests.ranks import exit_codes, on_ranks


class HoldsTheWriter(Callback):
    """The first save's thread does nothing until ``steps`` more steps have ended, or the run waits for it."""

    def __init__(self, monkeypatch, steps=2):
        self.go, self.steps, self.is_holding, self.steps_beside_it = threading.Event(), steps, False, 0
        stage, value, wait = Staged.__init__, Staged.value, background.SaveFuture.wait

        def held(staged):
            self.go.wait()
            return value(staged)

        monkeypatch.setattr(Staged, "value", held)
        monkeypatch.setattr(Staged, "__init__", lambda *given: vars(self).update(is_holding=True) or stage(*given))
        monkeypatch.setattr(background.SaveFuture, "wait", lambda *given: self.go.set() or wait(*given))

    def batch_end(self, state, logger):
        self.steps_beside_it += self.is_holding and not self.go.is_set()
        if self.steps_beside_it == self.steps and not self.go.is_set():
            self.go.set()
            background.wait_for_all()


class Meddles(Callback):
    """Changes all that it can reach, right after each save and in place."""

    def __init__(self):
        self.seen = {"tensor": torch.zeros(3), "list": []}

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state

    def before_dataloader(self, state, logger):
        self.seen["tensor"] += 1
        self.seen["list"].append(1)
        with torch.no_grad():
            for parameter in state.model.parameters():
                parameter.mul_(0.9)
                if moments := state.optimizers[0].state.get(parameter):
                    moments["exp_avg"].mul_(0.5)


class KeepsAMoment(Callback):
    moment = None

    def batch_end(self, state, logger):
        self.moment = next(iter(state.optimizers[0].state.values()))["exp_avg"]

    def batch_start(self, state, logger):
        if self.moment is not None:
            self.moment.mul_(0.5)


def train(folder, *callbacks, sharded=False, **options):
    options = {"save_interval": "3ba", **(parts.fsdp2() if sharded else {}), **options}
    trainer = parts.trainer(folder, *callbacks, net=parts.model(norm=torch.nn.BatchNorm1d), **options)
    trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(40), 4), duration="8ba")
    return trainer


def saved(path):
    state = safe_load.load(path, trusted=False)["state"]
    return state["model"], state["optimizers"], state["callbacks"].get("Meddles")


@pytest.mark.parametrize("meddlers", [(), (Meddles,)])
def test_the_steps_that_follow_cannot_tear_a_snapshot(tmp_path, monkeypatch, meddlers):
    train(tmp_path / "foreground", *(each() for each in meddlers), save_in_background=False)
    holder = HoldsTheWriter(monkeypatch)
    train(tmp_path / "background", holder, *(each() for each in meddlers))
    assert holder.steps_beside_it == 2
    expected, found = (list(map(saved, parts.payloads(tmp_path / name))) for name in ("foreground", "background"))
    assert len(found) == 3
    assert_same(expected, found)


def test_nor_a_sharded_one(tmp_path, monkeypatch):
    def script():
        expected = parts.weights(train(None, Meddles(), sharded=True))
        holder = HoldsTheWriter(monkeypatch)
        with pytest.raises(parts.Crash):
            train(tmp_path, holder, Meddles(), Log(crash_at=6), sharded=True)
        torch.distributed.barrier()
        return (
            holder.steps_beside_it,
            expected,
            parts.weights(train(tmp_path, Meddles(), log := Log(), sharded=True)),
            log.steps[0],
        )

    for steps_beside_it, expected, found, first_step in on_ranks(2, script):
        assert (steps_beside_it, first_step) == (2, 3)
        assert_same(expected, found)


class Wrapper(torch.optim.Optimizer):
    """As some libraries write one. Neither a hook nor a version counter sees a fused update."""

    def __init__(self, parameters, lr):
        self.base = torch.optim.AdamW(parameters, lr, fused=True)
        self.state, self.param_groups, self.defaults = self.base.state, self.base.param_groups, self.base.defaults

    def step(self, closure=None):
        return self.base.step(closure)

    def zero_grad(self, set_to_none=True):
        self.base.zero_grad()

    def state_dict(self):
        return self.base.state_dict()


def test_nor_through_an_optimizer_that_wraps_another(tmp_path, monkeypatch):
    train(tmp_path / "foreground", optimizer=Wrapper, save_in_background=False)
    train(tmp_path / "background", HoldsTheWriter(monkeypatch), optimizer=Wrapper)
    assert_same(*(list(map(saved, parts.payloads(tmp_path / name))) for name in ("foreground", "background")))


def test_without_the_memory_for_a_copy_training_waits_for_its_saves(folder, monkeypatch):
    monkeypatch.setattr(Arena, "reserve", mock.Mock(side_effect=MemoryError("no room")))
    with pytest.warns(ResumeWarning, match="waits for each save from now on.*no room"):
        train(folder)
    assert len(parts.payloads(folder)) == 3


def test_an_old_checkpoint_that_cannot_be_deleted_stops_no_save(folder, monkeypatch):
    monkeypatch.setattr(shutil, "rmtree", mock.Mock(side_effect=OSError(errno.EBUSY, "busy")))
    with pytest.warns(ResumeWarning, match="Cannot delete old checkpoints"):
        train(folder, save_interval="2ba", save_num_checkpoints_to_keep=1, keep_fit_ends=False)
    assert [path.name for path in folder.glob("manifests/*")] == ["000004.json"]


@pytest.mark.parametrize("dies", [False, True])
def test_a_slow_save_outlasts_the_ranks_timeout_but_not_a_dead_rank(folder, monkeypatch, dies):
    def slow(*given):
        if dist.get_global_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL) if dies else time.sleep(2.5)
        return write(*given)

    class Impatient(Callback):
        def fit_end(self, state, logger):
            torch.distributed.barrier()
            torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))  # noqa: SLF001

    write = Commit._write  # noqa: SLF001
    monkeypatch.setattr(Commit, "_write", slow)
    codes = exit_codes(2, lambda: train(folder, Impatient(), sharded=True, save_interval="100ba"))
    assert codes == ([75, -signal.SIGKILL] if dies else [0, 0])


def test_a_change_through_a_kept_reference_is_seen_and_the_save_is_taken_again(tmp_path, monkeypatch):
    train(tmp_path / "foreground", KeepsAMoment(), save_interval="1ba", save_in_background=False)
    with pytest.warns(ResumeWarning, match="Checkpoint 1 is taken again") as caught:
        train(tmp_path / "background", HoldsTheWriter(monkeypatch), KeepsAMoment())
    assert len([each for each in caught if each.category is ResumeWarning]) == 1
    expected = {path.name: saved(path) for path in parts.payloads(tmp_path / "foreground")}
    found = {path.name: saved(path) for path in parts.payloads(tmp_path / "background")}
    assert list(found) == [f"ep0-ba{batch}-rank0.pt" for batch in (5, 6, 8)]
    assert_same({name: expected[name] for name in found}, found)


def test_the_optimizers_state_is_copied_after_the_backward_pass_at_the_latest(folder, monkeypatch):
    class Notes(Callback):
        def after_backward(self, state, logger):
            order.append(int(state.timestamp.batch))

    order, catch_up = [], Staged.catch_up
    monkeypatch.setattr(Staged, "catch_up", lambda staged: order.append("copy") or catch_up(staged))
    train(folder, HoldsTheWriter(monkeypatch), Notes())
    assert order[:6] == [0, 1, 2, 3, "copy", 4]


def test_the_optimizer_is_an_ordinary_one_meanwhile(folder, monkeypatch):
    class Looks(Callback):
        def batch_start(self, state, logger):
            optimizer = state.optimizers[0]
            assert optimizer.state.get("absent") is None and "absent" not in optimizer.state
            assert isinstance(copy.deepcopy(optimizer).state, dict)

    assert isinstance(train(folder, HoldsTheWriter(monkeypatch), Looks()).state.optimizers[0].state, dict)


def test_a_failed_save_stops_the_run_at_the_next_safe_point(folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    class FillsTheDisk(Callback):
        def batch_start(self, state, logger):
            monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(CheckpointError, match=r"Cannot write checkpoint 1 .*No space left"):
        train(folder, HoldsTheWriter(monkeypatch, steps=1), FillsTheDisk(), log := Log())
    assert log.steps == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("ender", "error", "batches"),
    [
        (lambda: Log(crash_at=4), parts.Crash, [3]),
        (lambda: parts.Sends(signal.SIGTERM, "batch_end", 4), Preempted, [3, 4]),
    ],
)
def test_no_save_outlives_its_fit(folder, monkeypatch, ender, error, batches):
    with pytest.raises(error):
        train(folder, HoldsTheWriter(monkeypatch, steps=99), ender())
    assert len(list(folder.glob("manifests/*"))) == len(batches)
    assert [path.name for path in parts.payloads(folder)] == [f"ep0-ba{batch}-rank0.pt" for batch in batches]


def test_a_keyboard_interrupt_cancels_the_save(folder, monkeypatch):
    class Interrupts(Callback):
        def batch_end(self, state, logger):
            if state.timestamp.batch == 4:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(folder, HoldsTheWriter(monkeypatch, steps=99), Interrupts())
    assert parts.files_in(folder) == {}


def test_a_save_counts_from_its_commit_even_if_the_pruning_is_interrupted(folder, monkeypatch):
    monkeypatch.setattr(Store, "prune", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train(folder, save_in_background=False)
    (attempt,) = read_attempts(LocalBackend(folder))
    assert (attempt.saves, attempt.saved_batch) == (1, 3)


def test_every_kind_of_tensor_is_copied_as_torch_would_save_it():
    flat, marked = torch.arange(12.0), torch.ones(2)
    marked.note = "kept"
    with warnings.catch_warnings(action="ignore"):
        quantized = torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8)
    value = {
        "views": [flat, flat[3:9].view(2, 3).T, flat[:1].expand(4)],
        "others": [torch.eye(3).to_sparse(), torch.nn.Parameter(torch.ones(2)), torch.empty(0, 3), marked],
        "types": [torch.ones(3, dtype=torch.bfloat16), torch.tensor(True), torch.tensor([1j]).conj().imag],
    }
    before, staged = copy.deepcopy(value), Staged([value, quantized], Arena(), later={flat.data_ptr()})
    staged.catch_up()
    for tensor in (each for group in value.values() for each in group):
        (tensor.values() if tensor.is_sparse else tensor).untyped_storage().fill_(7)
    found, found_quantized = staged.value()
    assert found["types"].pop().tolist() == before["types"].pop().tolist()
    assert_same(before, found)
    assert found_quantized.equal(quantized) and found["others"][3].note == "kept"
    assert isinstance(found["others"][1], torch.nn.Parameter) and found["views"][1].stride() == (1, 3)
    assert len({each.untyped_storage().data_ptr() for each in found["views"]}) == 1


def test_saves_use_one_snapshot_of_memory_and_closing_frees_it(folder):
    class Measures(Callback):
        def batch_end(self, state, logger):
            background.wait_for_all()
            sizes.append(psutil.Process().memory_info().rss)

    def script():
        net = parts.model()
        net.register_buffer("ballast", torch.ones(snapshot // 4))
        trainer = parts.trainer(folder, Measures(), net=net, save_num_checkpoints_to_keep=1)
        gc.disable()  # It must not take a collection.
        trainer.fit(train_dataloader=parts.loader(), duration="12ba")
        trainer.close()
        return [round((size - sizes[1]) / snapshot) for size in (*sizes[2:], psutil.Process().memory_info().rss)]

    snapshot, sizes = 40 << 20, []
    assert on_ranks(1, script) == [[1] * 10 + [0]]

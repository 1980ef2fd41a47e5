"""A rank dies or freezes, the others save the last finished step, and the restart ends as if nothing had happened."""

import functools
import logging
import os
import shutil
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
import transformers
from composer.algorithms import EMA
from composer.core import Callback, Event
from composer.metrics import LanguagePerplexity
from composer.models import HuggingFaceModel
from composer.optim import CosineAnnealingScheduler
from composer.utils import dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

from composer_ft.attempts.record import read_attempts
from composer_ft.data import ResumableLoader
from composer_ft.schedulers import over_fit
from composer_ft.storage.registry import backend_for
from composer_ft.storage.store import Store
from composer_ft.survivors import rescue
from composer_ft.testing.harness.job import Job
from tests import language, parts
from tests.ranks import on_ranks, wait_until

OF_A_STEP = [
    *("before_dataloader", "after_dataloader", "batch_start", "before_train_batch", "before_forward", "after_forward"),
    *("before_loss", "after_loss", "before_backward", "after_backward", "after_train_batch"),
    *("batch_end", "batch_checkpoint"),
]
NEVER = {"save_interval": "1000ba"}


class Fault(Callback):
    """Strikes ``rank`` at the first ``event`` at which ``batch`` steps have finished."""

    def __init__(self, rank=None, event=None, batch=None, number=signal.SIGKILL):
        self.moment = rank, event, batch
        self.number = number

    def run_event(self, event, state, logger):
        if self.moment == (dist.get_global_rank(), event.value, int(state.timestamp.batch)):
            os.kill(os.getpid(), self.number)


def lose(ranks, script, victims, code=75):
    """Run ``script`` until the ranks that are no ``victims`` have exited, and return their output."""

    def in_rank(rank):
        logging.getLogger().handlers.clear()
        script()

    with tempfile.TemporaryDirectory() as place:
        logs = [Path(place, str(rank)) for rank in range(ranks)]
        with Job(in_rank, ranks, logs, None) as job:
            others = [process for rank, process in enumerate(job.processes) if rank not in victims]
            wait_until(lambda: all(process.exitcode is not None for process in others), "the survivors")
        output = "".join(log.read_text() for log in logs)
        assert [process.exitcode for process in others] == [code] * len(others), output
        return output


def newest(folder):
    """The batch of the newest checkpoint. A fork reads it, as a bucket's client does not survive one."""
    return on_ranks(1, lambda: (manifest := Store(backend_for(str(folder))).open_newest()) and manifest.batch)[0]


def attempts(folder):
    return on_ranks(1, lambda: read_attempts(backend_for(str(folder))))[0]


@functools.cache
def uninterrupted(steps):
    return on_ranks(1, lambda: language.train(None, steps=steps))[0]


def strike_at_every_event(folder, victims, ranks=(2,), **options):
    """One run, in which each step meets a loss at another event."""
    faults = [(victim, event) for event in OF_A_STEP for victim in victims(event)]
    steps = len(faults) + 1
    for batch, (victim, event) in enumerate(faults, start=1):
        count = ranks[batch % len(ranks)]
        fault = Fault(victim % count, event, batch, **options)
        timeout = {"dist_timeout": 6} if options else {}
        lose(count, lambda: language.train(folder, fault, steps=steps, **NEVER, **timeout), [victim % count])  # noqa: B023
        assert newest(folder) == batch, (victim, event)
    (ending, _) = on_ranks(2, lambda: language.train(folder, Fault(), steps=steps))
    parts.assert_same(ending, uninterrupted(steps))


def test_a_kill_at_any_event_loses_no_finished_step(folder):
    strike_at_every_event(folder, lambda event: [OF_A_STEP.index(event)])
    records = attempts(folder)
    assert {(record.status, record.steps, record.saves) for record in records[:-1]} == {("stopped", 1, 1)}
    assert {record.reason for record in records[:-1]} == {"the loss of rank 0", "the loss of rank 1"}
    assert {path.name.rpartition("-")[2] for path in Path(folder).rglob("*.pt")} == {"rank0.pt"}


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("where", ["disk", "bucket"])
def test_any_rank_at_any_event(request, folder, where, number):
    place = folder if where == "disk" else request.getfixturevalue("bucket").url
    options = {} if number == signal.SIGKILL else {"number": number}
    strike_at_every_event(place, lambda event: range(3), ranks=(3,), **options)


def test_frozen_and_killed_ranks_in_a_bucket(bucket):
    faults = [Fault(0, "after_train_batch", 1, signal.SIGSTOP), Fault(2, "batch_end", 2), Fault(0, "batch_end", 6)]
    for fault in faults:
        victim, _, batch = fault.moment
        output = lose(3, lambda: language.train(bucket.url, fault, dist_timeout=8, **NEVER), [victim])  # noqa: B023
        how = "has died" if fault.number == signal.SIGKILL else "has not answered for 4 s"
        assert output.count(f"Rank {victim} {how}. Batch {batch} is saved.") == 1
        assert newest(bucket.url) == batch
    parts.assert_same(on_ranks(1, lambda: language.train(bucket.url, Fault()))[0], uninterrupted(6))


@pytest.mark.quick
def test_killed_on_four_three_and_one_ranks_and_finished_on_two(folder):
    def script(batch):
        kills_all = parts.At(batch, lambda: os.killpg(0, signal.SIGKILL))
        return language.train(folder, kills_all, steps=12, save_interval="3ba", save_in_background=False)

    for ranks, batch in ((4, 5), (3, 8), (1, 11)):
        with Job(lambda rank: script(batch), ranks, None, None) as job:  # noqa: B023
            assert job.wait(60) == [-signal.SIGKILL] * ranks
    for ending in on_ranks(2, lambda: script(0)):
        parts.assert_same(ending, uninterrupted(12))
    assert [record.resume_check for record in attempts(folder)] == [None, "matched", "matched", "matched"]


def test_the_restart_check_sees_a_difference_across_rank_counts(folder):
    class Drifts(Callback):
        factor = 1

        def before_loss(self, state, logger):
            state.outputs = state.outputs * self.factor

    def script(factor, batch):
        Drifts.factor = factor
        language.train(folder, Drifts(), parts.At(batch + 1, lambda: os.killpg(0, signal.SIGKILL)), save_interval="3ba")

    with Job(lambda rank: script(1, 4), 1, None, None) as job:
        job.wait(60)
    on_ranks(2, lambda: parts.warned(script, 1.001, 99))
    assert "from batch 3 to 4" in attempts(folder)[-1].resume_difference


def dies_within_its_save(rank):
    def audit(event, arguments):
        if event == "open" and str(arguments[0]).endswith("resume.state") and arguments[2] & os.O_WRONLY:
            os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_global_rank() == rank:
        sys.addaudithook(audit)


@pytest.mark.parametrize(("ranks", "saved"), [(3, 3), (2, 2)])
def test_a_second_death_within_the_save_loses_nothing_older(folder, ranks, saved):
    def script():
        arm = parts.At(3, lambda: dies_within_its_save(0))
        language.train(folder, arm, Fault(1, "before_loss", 3), save_in_background=False)

    with Job(lambda rank: script(), ranks, None, None) as job:
        assert job.wait(60) == [-signal.SIGKILL, -signal.SIGKILL, 75][:ranks]
    assert newest(folder) == saved
    parts.assert_same(on_ranks(1, lambda: language.train(folder, parts.At(0, None), Fault()))[0], uninterrupted(6))


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_loss_beside_saves_in_the_background(folder, victim):
    lose(2, lambda: language.train(folder, Fault(victim, "batch_end", 19), steps=20, save_interval="1ba"), [victim])
    assert newest(folder) == 19
    parts.assert_same(on_ranks(1, lambda: language.train(folder, Fault(), steps=20))[0], uninterrupted(20))


def test_survivors_that_cannot_reach_each_other_commit_once(folder):
    lose(4, lambda: language.train(folder, Fault(0, "after_loss", 2), Fault(2, "after_loss", 2), **NEVER), [0, 2])
    assert parts.saved_steps(folder) == [2]


class Drifting(torch.nn.LayerNorm):
    """It changes an attribute in each forward pass."""

    calls = 0

    def forward(self, inputs):
        self.calls += self.training
        return super().forward(inputs) * (1 + self.calls / 50)


class Anneals(Callback):
    def __init__(self):
        self.factor = torch.ones(())

    def batch_start(self, state, logger):
        self.factor *= 0.9
        state.optimizers[0].param_groups[0]["weight_decay"] *= float(self.factor)

    def state_dict(self):
        return {"factor": self.factor}

    def load_state_dict(self, state):
        self.factor = state["factor"]


def plain(folder, *callbacks, norm=torch.nn.BatchNorm1d, **options):
    data = parts.Numbered(24, augment=True)
    loader = DataLoader(data, 3, sampler=dist.get_sampler(data, shuffle=True))
    evaluation = {"eval_dataloader": DataLoader(data, 6, sampler=dist.get_sampler(data)), "eval_interval": "3ba"}
    trainer = parts.trainer(folder, Anneals(), *callbacks, net=parts.model(norm=norm), **NEVER | evaluation | options)
    trainer.fit(train_dataloader=loader, duration="10ba", schedulers=over_fit(CosineAnnealingScheduler()))
    return language.ending(trainer), torch.get_rng_state()


@pytest.mark.parametrize(
    "options", [dict, lambda: {"norm": Drifting, "algorithms": [EMA(half_life="2ba")]}], ids=["batch norm", "EMA"]
)
def test_plain_ddp_is_saved_exactly_too(folder, options):
    faults = [(0, "batch_end", 1), (1, "eval_batch_end", 3), (0, "after_backward", 8), (0, "eval_after_forward", 9)]
    for victim, event, batch in faults:
        lose(2, lambda: plain(folder, Fault(victim, event, batch), **options()), [victim])  # noqa: B023
        assert newest(folder) == batch
    parts.assert_same(
        on_ranks(2, lambda: plain(folder, Fault(), **options())), on_ranks(2, lambda: plain(None, **options()))
    )


class Phased(torch.nn.LayerNorm):
    def __init__(self, width):
        super().__init__(width)
        self.phase = {"is_on": False, "in_a_tensor": torch.tensor(False)}

    def forward(self, inputs):
        return super().forward(inputs) * (1 + self.phase["is_on"] + self.phase["in_a_tensor"])


class Toggles(Callback):
    """When the eleventh step begins, the layer is as it was in the first."""

    def __init__(self, key):
        self.key = key

    def batch_start(self, state, logger):
        if int(state.timestamp.batch) in (5, 10):
            for layer in state.model.modules():
                if isinstance(layer, Phased):
                    layer.phase[self.key] ^= True


@pytest.mark.parametrize("key", ["is_on", "in_a_tensor"])
def test_a_setting_is_saved_as_it_was_after_the_step(folder, key):
    def script(place, fault):
        loader = ResumableLoader(parts.Numbered(24), 4)
        trainer = language.trainer(place, Toggles(key), fault, net=parts.model(norm=Phased), **NEVER)
        trainer.fit(train_dataloader=loader, duration="12ba")
        return language.ending(trainer)

    lose(2, lambda: script(folder, Fault(1, "after_loss", 8)), [1])
    assert newest(folder) == 8
    shutil.rmtree(folder)
    lose(2, lambda: script(folder, Fault(1, "after_loss", 10)), [1])
    parts.assert_same(on_ranks(1, lambda: script(folder, Fault())), on_ranks(1, lambda: script(None, Fault())))


def test_a_hugging_face_model_with_metrics_is_saved_after_an_evaluation(folder):
    def script():
        config = transformers.GPT2Config(vocab_size=language.WORDS, n_positions=16, n_embd=8, n_layer=1, n_head=1)
        net = HuggingFaceModel(transformers.GPT2LMHeadModel(config), use_logits=True, metrics=[LanguagePerplexity()])
        evaluation = {"eval_dataloader": language.loader(), "eval_interval": "4ba", "rank_invariant": False}
        language.train(folder, Fault(1, "after_loss", 5), net=net, **evaluation, **NEVER)

    assert "Batch 5 is saved" in lose(2, script, [1])


class Own(Callback):
    total = 0.0

    def after_loss(self, state, logger):
        self.total += state.loss.item()

    def state_dict(self):
        return {"total": self.total}


class DrawsLate(Callback):
    def batch_end(self, state, logger):
        torch.rand(())


class Shrinks(Callback):
    def batch_start(self, state, logger):
        next(state.model.parameters()).data.mul_(0.99)


class Switches(Callback):
    def batch_start(self, state, logger):
        if state.timestamp.batch == 5:
            state.model.module.module[3].p = 0.1


def zero(parameters, lr):
    dist.initialize_dist("cpu")
    return ZeroRedundancyOptimizer(parameters, torch.optim.AdamW, lr=lr)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (lambda folder, fault: plain(folder, fault, Own()), "the ranks differ in the state of Own"),
        (lambda folder, fault: plain(folder, fault, DrawsLate()), "changes the RNG state"),
        (lambda folder, fault: plain(folder, fault, Shrinks()), "has changed since the last finished step"),
        (lambda folder, fault: plain(folder, fault, Switches()), "has changed since the last finished step"),
        (lambda folder, fault: language.train(folder, fault, optimizer=zero, **NEVER), "the optimizer's state"),
        (lambda folder, fault: plain(folder, fault, **parts.fsdp2()), "each rank holds only its own part"),
    ],
    ids=["own state", "late draws", "edited weights", "edited attribute", "ZeRO", "FSDP"],
)
def test_a_step_that_would_not_be_exact_is_not_saved(folder, script, cause):
    output = lose(2, lambda: script(folder, Fault(1, "after_loss", 5)), [1])
    assert cause in output.rpartition("Rank 1 has died. The others cannot save")[2]
    assert (parts.saved_steps(folder), parts.records(folder)[0]["status"]) == ([], "killed")


def test_an_error_on_one_rank_is_saved_and_exits_with_1(folder):
    class Fails(Callback):
        def run_event(self, event, state, logger):
            if event is Event.AFTER_LOSS and (dist.get_global_rank(), state.timestamp.batch.value) == (0, 2):
                raise parts.Crash

    assert "Rank 0 has failed" in lose(3, lambda: language.train(folder, Fails(), **NEVER), [], code=1)
    assert parts.saved_steps(folder) == [2]


def test_a_hang_saves_the_last_step(folder):
    hangs = parts.At(3, lambda: dist.get_global_rank() and time.sleep(99))
    assert "Batch 3 is saved" in lose(2, lambda: language.train(folder, hangs, hang_timeout=2, **NEVER), [])
    assert (parts.saved_steps(folder), parts.records(folder)[0]["status"]) == ([3], "stalled")


def test_a_job_that_is_suspended_as_a_whole_goes_on(folder):
    def script(rank):
        language.train(folder, parts.At(2, lambda: rank or os.killpg(0, signal.SIGSTOP)), hang_timeout=None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rescue, "_LONGEST_SILENCE", 2)
        with Job(script, 2, None, None) as job:
            wait_until(lambda: "(stopped)" in Path(f"/proc/{job.group}/status").read_text(), "the suspension")
            time.sleep(3)
            os.killpg(job.group, signal.SIGCONT)
            assert job.wait(60) == [0, 0]


@pytest.mark.parametrize("when", ["connecting", "starting"])
def test_a_rank_zero_that_freezes_before_the_steps_keeps_no_other_waiting(folder, when):
    """torch's store, which it holds, then never answers."""

    def script():
        if when == "connecting" and dist.get_global_rank() == 0:
            with socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))):
                time.sleep(99)
        language.train(folder, Fault(0, "init", 0, signal.SIGSTOP), dist_timeout=2)

    output = lose(2, script, [0], code=75 if when == "connecting" else 1)
    assert ("Rank 0 has not answered" if when == "connecting" else "Timed out") in output

"""What an error leaves behind: a record, one error on all ranks, and on request the last completed step."""

import contextlib
import os
import resource
import signal
import socket

import pytest
import torch
from composer.algorithms import EMA, SAM
from composer.core import Callback
from composer.utils import dist

from composer_ft import CheckpointError, ResumeError
from composer_ft.data import ResumableLoader
from tests import parts
from tests.parts import Crash, Log, Sends
from tests.ranks import exit_codes, on_ranks


class Fails(Callback):
    """Counts in its state, and raises at ``event`` of the step after ``batch``."""

    def __init__(self, event=None, batch=3, ranks=(0, 1)):
        self.event, self.batch, self.ranks, self.counts = event, batch, ranks, [torch.zeros(1)]

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]

    def run_event(self, event, state, logger):
        if event.value == "before_forward":
            self.counts[0] += 1 + dist.get_global_rank()
        if (event.value, int(state.timestamp.batch)) == (
            self.event,
            self.batch,
        ) and dist.get_global_rank() in self.ranks:
            raise Crash(f"on rank {dist.get_global_rank()}")


class BadSample(parts.Numbered):
    bad = None

    def __getitem__(self, index):
        if index == self.bad:
            raise Crash("in the loader")
        return super().__getitem__(index)


def train(folder, fails=None, bad=None, sharded=False, **options):
    """The end state and the steps, or the error."""
    fails, log, data = fails or Fails(), Log(), BadSample(40, augment=True)
    data.bad = bad
    options = {"save_interval": "100ba", "save_on_exception": True, "device_train_microbatch_size": 2, **options}
    net = parts.model(norm=torch.nn.BatchNorm1d)
    trainer = parts.trainer(folder, fails, log, net=net, **(parts.fsdp2() if sharded else {}), **options)
    try:
        trainer.fit(train_dataloader=ResumableLoader(data, 8), duration="1ep")
    except (Crash, RuntimeError) as error:
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    trainer.close()
    return (parts.weights(trainer), fails.counts, torch.get_rng_state()), log.steps


@pytest.mark.parametrize("event", ["loader", "batch_start", "after_forward", "after_backward", "after_train_batch"])
def test_the_last_completed_step_is_saved_exactly(tmp_path, event):
    def options():
        return {"algorithms": EMA("2ba", update_interval="1ba")}

    reference, _ = train(tmp_path / "reference", save_on_exception=False, **options())
    assert "saved batch 3" in train(tmp_path / "run", Fails(event), 25 if event == "loader" else None, **options())
    parts.assert_same(train(tmp_path / "run", **options()), (reference, [3, 4]))


@pytest.mark.parametrize(
    ("fails", "options", "outcome"),
    [
        (Fails("batch_end"), {}, "saved nothing, as the weights or the optimizer had changed"),
        (Fails("after_forward", batch=0), {}, "found no completed step"),
        (Fails("after_forward"), {"save_on_exception": False}, "on rank 0"),
    ],
)
def test_what_cannot_be_exact_is_not_saved(folder, fails, options, outcome):
    assert outcome in train(folder, fails, **options).splitlines()[-1]
    assert parts.payloads(folder) == []


def test_weights_that_sam_has_moved_within_the_step_are_not_saved(folder):
    class FailsInTheSecondPass(Fails):
        def run_event(self, event, state, logger):
            self.counts[0] += event.value == "before_train_batch"
            if self.counts[0] == 4:
                raise Crash

    assert "saved nothing" in train(folder, FailsInTheSecondPass(), algorithms=SAM())


@pytest.mark.parametrize("sharded", [False, True])
def test_two_ranks_save_after_one_loader_or_all_steps_have_failed(tmp_path, sharded):
    def script():
        reference, _ = train(tmp_path / "reference", sharded=sharded)
        assert "saved batch 2" in train(tmp_path / "run", bad=22, sharded=sharded)
        assert "saved batch 3" in train(tmp_path / "run", Fails("after_forward"), sharded=sharded)
        parts.assert_same(train(tmp_path / "run", sharded=sharded), (reference, [3, 4]))

    on_ranks(2, script)
    first = sorted(tmp_path.glob("run/attempts/*.txt"))[:2]
    assert [path.read_text().splitlines()[-2] for path in first] == [
        "RuntimeError: The training loader has failed on rank 1.",
        "tests.parts.Crash: in the loader",
    ]


def test_a_rank_that_fails_alone_within_a_step_saves_nothing_and_nobody_hangs(folder, monkeypatch):
    def script():
        assert "saved nothing: other ranks were still within the step" in train(
            folder, Fails("after_forward", ranks=[1])
        )

    monkeypatch.setattr("composer_ft.torch_utils.distributed._WAIT_FOR_FAILURES", parts.A_MOMENT)
    assert None not in exit_codes(2, script)
    assert parts.payloads(folder) == []
    assert "other ranks were still within the step" in next(folder.glob("attempts/*.rank1.txt")).read_text()


def test_a_save_that_fails_on_one_rank_is_one_error_on_all_and_all_resume_from_the_same_step(folder):
    class FillsTheDisk(Fails):
        def run_event(self, event, state, logger):
            if (event.value, int(state.timestamp.batch), dist.get_global_rank()) == (self.event, 4, 1):
                resource.setrlimit(resource.RLIMIT_FSIZE, (4000, resource.RLIM_INFINITY))

    def script():
        error = train(folder, FillsTheDisk("batch_end"), sharded=True, save_interval="2ba")
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        return (
            error,
            sorted(path.name[:6] for path in folder.glob("0*")),
            train(folder, FillsTheDisk(), sharded=True)[1],
        )

    (error, folders, steps), other = on_ranks(2, script)
    assert (
        error.startswith("Saving checkpoint 2 failed on rank 1. Cannot write") and "--- rank 1 ---\nTraceback" in error
    )
    assert (folders, steps, other[0], other[2]) == (["000001"], [2, 3, 4], error, steps)


def test_a_load_that_fails_carries_each_ranks_traceback(folder):
    class CannotLoad(Fails):
        def load_state_dict(self, state):
            if dist.get_global_rank():
                raise KeyError(f"broken on {dist.get_global_rank()}")

    def script():
        trainer = parts.trainer(folder, CannotLoad())
        try:
            trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(), 4), duration="1ba")
        except CheckpointError as error:
            return str(error)
        trainer.close()

    errors = on_ranks(3, lambda: script() or script())
    assert len(set(errors)) == 1
    assert all(f"--- rank {rank} ---\nTraceback" in errors[0] and f"broken on {rank}" in errors[0] for rank in (1, 2))


def test_every_start_leaves_a_record(folder):
    def script(*callbacks):
        trainer = parts.trainer(folder, *callbacks, save_in_background=False)
        trainer.fit(name="web", train_dataloader=parts.loader(), duration="2ep")
        trainer.close()

    for callback in (Sends(signal.SIGKILL, "batch_end", 3), Sends(signal.SIGUSR1, "batch_end", 3), Log(crash_at=2)):
        exit_codes(1, lambda callback=callback: script(callback))
    script()
    parts.trainer(folder).load_latest()
    found = parts.records(folder)
    assert [(each["status"], each["reason"], each["first_batch"], each["steps"]) for each in found] == [
        ("killed", None, 0, 2),
        ("stopped", "SIGUSR1", 2, 3),
        ("failed", "Crash: ", 5, 1),
        ("finished", None, 6, 4),
        ("read", None, None, 0),
    ]
    assert (found[3]["host"], found[3]["pid"], found[3]["fit"]) == (socket.gethostname(), os.getpid(), 'fit 1 ("web")')
    assert found[3]["setup"]["duration"]["duration"] == "2ep"
    assert "in batch_end\n    raise Crash" in next(folder.glob("attempts/*.rank0.txt")).read_text()


def test_a_record_that_cannot_be_written_does_not_stop_the_run(folder):
    folder.mkdir()
    (folder / "attempts").touch()
    assert train(folder)[1] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("sharded", [False, True])
def test_a_fit_called_again_after_an_error_within_a_step_is_exact_or_refused(tmp_path, sharded):
    def script(folder, fails):
        options = {
            "net": parts.model(hidden=33),
            "device_train_microbatch_size": 4,
            **(parts.fsdp2() if sharded else {}),
        }
        trainer, data = parts.trainer(folder, fails, **options), ResumableLoader(parts.Numbered(60), 12)
        with contextlib.suppress(Crash):
            trainer.fit(train_dataloader=data, duration="1ep")
        if fails.event is not None:
            fails.event = None
            trainer.fit(train_dataloader=data, duration="1ep", device_train_microbatch_size=4)
        return parts.weights(trainer)

    def both():
        with pytest.raises(ResumeError, match="Start the script again") if sharded else contextlib.nullcontext():
            retried = script(tmp_path / "run", Fails("after_forward", ranks=range(3)))
            parts.assert_same(retried, script(tmp_path / "reference", Fails()))

    on_ranks(3, both)

"""A restart compares the steps that it redoes, says what differed first, and never cries wolf."""

import itertools
import json
import os
import random
import signal
import time
import warnings

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from composer.core import Callback, DataSpec
from composer.optim import CosineAnnealingScheduler
from composer.utils import dist
from torch.utils.data import DataLoader

from composer_ft import Preempted, ResumeWarning
from composer_ft.cli import main
from composer_ft.data import ResumableLoader
from composer_ft.resume_check import fingerprint, record
from composer_ft.resume_check.comparison import EVERYTHING, Comparison, Outcome, Step
from composer_ft.resume_check.record import Origin, StepRecord, read_steps
from composer_ft.storage.registry import backend_for
from tests import parts
from tests.objects.scenarios import on
from tests.ranks import exit_codes, on_ranks


def nothing():
    return {}


def in_the_data():
    reads = itertools.count()
    return {"collate_fn": lambda rows: torch.utils.data.default_collate([(x + next(reads), y) for x, y in rows])}


def in_the_loss():
    steps = itertools.count(1)
    return {"callbacks": [on("after_loss", lambda state: state.loss.mul_(next(steps)))]}


def in_the_gradients():
    steps = itertools.count(1)
    return {"callbacks": [on("after_backward", lambda state: state.model.module[0].weight.grad.add_(next(steps)))]}


def in_the_rate():
    steps = itertools.count(1)
    return {
        "callbacks": [on("batch_start", lambda state: state.optimizers[0].param_groups[0].update(lr=1 / next(steps)))]
    }


def draws_once(draw):
    steps = itertools.count()
    return {"callbacks": [on("before_dataloader", lambda state: next(steps) or draw())]}


def script(folder, hidden=nothing, end=None, duration="12ba", net=None, **options):
    """Returns the ResumeWarnings of the check. ``end`` is a signal, with the step of this process that it follows."""
    planted = hidden()
    callbacks = [*planted.get("callbacks", ()), *([parts.Sends(end[0], "batch_end", end[1])] if end else [])]
    data = ResumableLoader(parts.Numbered(30, augment=True), 6, shuffle=True, collate_fn=planted.get("collate_fn"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = parts.trainer(folder, *callbacks, net=net, **{"save_interval": "4ba", **options})
        trainer.fit(train_dataloader=data, duration=duration, schedulers=planted.get("schedulers"))
        trainer.close()
    return [str(warning.message) for warning in caught if "does not repeat" in str(warning.message)]


def kill(folder, after=7, ranks=1, **options):
    codes = exit_codes(ranks, lambda: script(folder, end=(signal.SIGKILL, after), **options))
    assert -signal.SIGKILL in codes


def status(folder, *options):
    result = CliRunner().invoke(main, ["status", str(folder), *options])
    assert result.exit_code == 0, result.output
    return result.output


def checks(folder):
    return [start["resume_check"] for start in json.loads(status(folder, "--json"))["starts"]]


@pytest.mark.quick
def test_sound_restarts_match_and_a_finished_run_keeps_no_record(folder):
    kill(folder)
    kill(folder, after=2)
    kill(folder, after=6)
    assert script(folder) == []
    assert checks(folder) == [None, "matched", "matched", "matched"]
    assert "matched  finished" in status(folder)
    assert not list(folder.glob("attempts/*.steps"))


@pytest.mark.parametrize(
    ("hidden", "finding"),
    [
        (in_the_data, "from batch 4 to 5, in fit 1, the batch differed"),
        (in_the_loss, "from batch 4 to 5, in fit 1, the loss was"),
        (in_the_gradients, "from batch 5 to 6, in fit 1, the loss was"),
        (in_the_rate, "from batch 4 to 5, in fit 1, the learning rate was 1.0 instead of 0.2"),
        (lambda: draws_once(lambda: torch.rand(1)), "from batch 4 to 5, in fit 1, the RNG state of torch differed"),
        (lambda: draws_once(np.random.rand), "the RNG state of NumPy differed"),
        (lambda: draws_once(random.random), "the RNG state of Python differed"),
    ],
)
@pytest.mark.quick
def test_state_in_a_closure_is_found_and_named_once(folder, hidden, finding):
    kill(folder, hidden=hidden)
    (message,) = script(folder, hidden)
    assert finding in message
    assert "Likely cause: " in message and "Fix: " in message
    assert checks(folder) == [None, "differed"]
    assert "Warning: Attempt 2 differed from the run that it resumed." in status(folder)
    assert finding in status(folder)


def test_a_callbacks_unsaved_attribute_is_named_as_a_suspect(folder):
    class Ramp(Callback):
        scale = 1.0

        def after_loss(self, state, logger):
            self.scale *= 0.9
            state.loss *= self.scale

    kill(folder, hidden=lambda: {"callbacks": [Ramp()]})
    assert (
        "not saved: test_a_callbacks_unsaved_attribute_is_named_as_a_suspect.<locals>.Ramp.scale"
        in script(folder, lambda: {"callbacks": [Ramp()]})[0]
    )


def test_the_warning_can_be_an_error_and_is_recorded_all_the_same(folder):
    def run(*callbacks):
        trainer = parts.trainer(folder, *in_the_loss()["callbacks"], *callbacks, save_interval="4ba")
        trainer.fit(train_dataloader=parts.loader(), duration="12ba")

    with pytest.raises(parts.Crash):
        run(parts.Log(crash_at=7))
    with pytest.raises(ResumeWarning, match="does not repeat"):
        run()
    assert checks(folder) == [None, "differed"]


def test_after_a_clean_stop_no_step_is_compared(folder):
    assert exit_codes(1, lambda: script(folder, end=(signal.SIGTERM, 6))) == [Preempted.EXIT_CODE]
    assert script(folder) == []
    assert checks(folder) == [None, None]


def test_after_a_clean_stop_what_cannot_be_put_back_is_named(folder):
    class Switches(Callback):
        def __init__(self, net, later):
            self.net, self.later = net, later

        def batch_end(self, state, logger):
            self.net.module[2].function = self.later

    def hidden(net, has_function):
        return lambda: {"callbacks": [Switches(net, (lambda x: x) if has_function else None)]}

    net = parts.model()
    assert exit_codes(1, lambda: script(folder, hidden(net, True), (signal.SIGTERM, 6), net=net)) == [75]
    with pytest.warns(ResumeWarning, match=r"could not put back all that was saved: Noise.function"):
        trainer = parts.trainer(folder, *hidden(net, False)()["callbacks"], net=net)
        trainer.fit(
            train_dataloader=ResumableLoader(parts.Numbered(30, augment=True), 6, shuffle=True), duration="12ba"
        )
    assert checks(folder) == [None, "differed"]


def test_steps_of_the_next_fit_are_compared_too(folder):
    def run(hidden, *callbacks):
        trainer = parts.trainer(folder, *hidden()["callbacks"], *callbacks, save_interval="100ba")
        for first in (0, 100):
            trainer.fit(train_dataloader=parts.loader(first=first), duration="1ep", reset_time=bool(first))

    with pytest.raises(parts.Crash):
        run(in_the_rate, parts.Log(crash_at=8))
    with pytest.warns(ResumeWarning, match="from batch 5 to 6, in fit 2, the learning rate"):
        run(in_the_rate)


def cosine():
    return {"schedulers": CosineAnnealingScheduler()}


def follows_the_loss():
    return {
        "callbacks": [
            on("batch_end", lambda state: state.optimizers[0].param_groups[0].update(lr=float(state.loss) / 9))
        ]
    }


@pytest.mark.parametrize(
    ("hidden", "edit"),
    [
        (nothing, {"lr": 0.5, "allow_changes": ["lr"]}),
        (cosine, {"duration": "20ba", "allow_changes": ["duration"]}),
        (cosine, {"total_duration": "10ba", "allow_changes": ["total_duration"]}),
        (nothing, {"seed": 2, "allow_changes": ["seed"]}),
        (nothing, {"optimizer": torch.optim.SGD, "allow_changes": ["optimizer"]}),
        (follows_the_loss, {"device_train_microbatch_size": 2}),
        (nothing, {"eval_dataloader": parts.loader(), "eval_interval": "1ba"}),
    ],
)
@pytest.mark.quick
def test_an_accepted_change_raises_no_alarm(folder, hidden, edit):
    kill(folder, hidden=hidden)
    assert script(folder, hidden, **edit) == []
    assert checks(folder) == [None, "matched"]


def test_under_an_accepted_lr_the_batches_must_still_be_equal(folder):
    kill(folder, hidden=in_the_data)
    assert "the batch differed" in script(folder, in_the_data, lr=0.5, allow_changes=["lr"])[0]


def test_a_restart_compares_with_the_attempt_that_made_the_change(folder):
    kill(folder)
    kill(folder, after=3, lr=0.5, allow_changes=["lr"])
    assert script(folder, lr=0.5) == []
    assert checks(folder) == [None, "matched", "matched"]


@pytest.mark.parametrize(
    ("hidden", "result"), [(cosine, "matched"), (follows_the_loss, "matched"), (in_the_rate, "differed")]
)
def test_on_other_ranks_only_the_lr_must_be_equal(folder, hidden, result):
    kill(folder, ranks=2, hidden=hidden)
    assert len(script(folder, hidden)) == (result == "differed")
    assert checks(folder) == [None, result]


def test_a_difference_on_one_rank_is_known_to_all(folder):
    def hidden():
        return in_the_data() if dist.get_global_rank() == 1 else {}

    kill(folder, ranks=2, hidden=hidden)
    first, second = on_ranks(2, lambda: script(folder, hidden))
    assert first == second
    assert "in fit 1 on rank 1, the batch differed" in first[0]
    assert checks(folder) == [None, "differed"]


def test_other_kernels_raise_no_alarm(folder):
    def other_kernels():
        torch.set_float32_matmul_precision("medium")
        return script(folder, lambda: {"callbacks": [on("after_loss", lambda state: state.loss.mul_(1.001))]})

    kill(folder)
    assert on_ranks(1, other_kernels) == [[]]


@pytest.mark.parametrize(
    ("loss", "outcome"), [("1.000001", Outcome.EQUAL_FOR_THE_LAST_TIME), ("1.1", Outcome.DIFFERENT)]
)
def test_nondeterministic_kernels_may_round_the_loss_but_not_move_it(loss, outcome):
    before = Step("b", "l", "t", "n", "p", "0.1", "1.0")
    assert Comparison().add(0, before, before._replace(loss=loss), EVERYTHING, rounding=1e-5) is outcome


def test_what_has_no_effect_on_training_raises_no_alarm(folder):
    def run(*callbacks):
        def collate(rows):
            return {"rows": torch.utils.data.default_collate(rows), "read_at": torch.tensor(time.time_ns())}

        net = parts.model()
        del net.module[2]
        retries = on("batch_end", lambda state: [random.random() for _ in range(os.urandom(1)[0] + 1)])
        unwraps = on("after_dataloader", lambda state: setattr(state, "batch", state.batch["rows"]))
        spec = DataSpec(DataLoader(parts.Numbered(), 4, collate_fn=collate), get_num_samples_in_batch=lambda _: 4)
        trainer = parts.trainer(folder, retries, unwraps, *callbacks, net=net, save_interval="4ba")
        trainer.fit(train_dataloader=spec, duration="12ba")

    with pytest.raises(parts.Crash):
        run(parts.Log(crash_at=7))
    run()
    assert checks(folder) == [None, "matched"]


def test_a_run_that_had_not_saved_may_begin_with_other_weights(folder):
    kill(folder, after=3)
    assert script(folder, net=parts.model(seed=1)) == []
    assert checks(folder) == [None, None]


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-9], lambda text: b"\xff" + text, lambda text: b"{}\n", lambda text: b""]
)
def test_a_torn_or_damaged_record_costs_only_the_check(folder, damage):
    kill(folder)
    (path,) = folder.glob("attempts/*.steps")
    path.write_bytes(damage(path.read_bytes()))
    assert script(folder) == []
    assert "differed" not in checks(folder)


def test_in_a_bucket_the_record_is_written_within_seconds(bucket):
    def waits():
        return {
            "callbacks": [
                *in_the_rate()["callbacks"],
                on("batch_end", lambda state: time.sleep(1.6 * (state.timestamp.batch == 6))),
            ]
        }

    kill(bucket.url, hidden=waits)
    assert "the learning rate" in on_ranks(1, lambda: script(bucket.url, in_the_rate))[0][0]


@pytest.mark.parametrize("interval", [10, 3000, None])
def test_the_record_stays_bounded(tmp_path, monkeypatch, interval):
    monkeypatch.setattr(record, "STEPS_AFTER_A_SAVE", 100)
    files, step = backend_for(tmp_path), Step("b", "l", "t", "n", "p", "0.1", "1.0")
    steps = StepRecord(files, "start", 0)
    steps.begin_fit(0, Origin(None, 0), {})
    saved = 0
    for number in range(10_005):
        if steps.wants(number):
            steps.add(number, step)
        if interval and not (number + 1) % interval:
            saved = number + 1
            steps.save_began(saved)
            steps.saved(saved)
    steps.end_fit()
    assert len((tmp_path / "attempts/start.rank0.steps").read_text().splitlines()) <= 201
    assert list(read_steps(files, Origin("start", saved), 0, but="")) == list(range(saved, min(saved + 100, 10_005)))


def test_a_fingerprint_sees_into_any_batch_and_ignores_what_a_process_decides():
    image = torch.rand(8, 3, 64, 64)
    batch = {"image": image.permute(0, 2, 3, 1), "ids": [np.arange(3), "/mnt/a/cat.png"], "half": image.bfloat16()}
    moved = {"half": image.bfloat16(), "image": batch["image"].contiguous(), "ids": [np.arange(3), "/data/cat.png"]}
    whole, labels = fingerprint.batch_digests(batch)
    assert fingerprint.batch_digests(moved) == (whole, labels)
    assert [digest == labels for digest in fingerprint.batch_digests({**batch, "image": batch["image"] + 1})] == [0, 1]
    assert fingerprint.batch_digests({**batch, "image": batch["image"] + 1})[0] != whole
    assert fingerprint.batch_digests({**batch, "ids": [np.arange(3) + 1, "cat.png"]})[1] != labels
    assert fingerprint.batch_digests([torch.eye(2).to_sparse(), torch.empty(2, device="meta"), object(), None])

"""Composer's hooks on several ranks, without fit ends, and where they cannot be exact."""

import signal
from functools import partial

import pytest
import torch
from composer.algorithms import EMA, SWA, GyroDropout
from composer.callbacks import EarlyStopper, Generate, LoadCheckpoint, MemorySnapshot, MLPerfCallback, OOMObserver
from composer.core import Callback
from torchmetrics import MeanMetric

from composer_ft import ResumeWarning
from composer_ft.composer_adapter.state import hook_state
from composer_ft.data import ResumableLoader
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.composer_adapter.builtins.hook_parts import Diary, gpt2
from tests.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings(r"ignore::UserWarning:composer\.")


@pytest.fixture(autouse=True, scope="module")
def warm():
    """A first fit imports much, which each fork would do again."""
    parts.trainer(None).fit(train_dataloader=parts.loader(), duration="1ba")


def numbered(first=0):
    return ResumableLoader(parts.Numbered(32, first, augment=True), 8)


def averaging(folder, *callbacks, sharded=False):
    ema = EMA("2ba")
    swa = SWA("0.2dur", "0.9dur", "1ba")
    options = {"algorithms": [ema], **parts.fsdp2()} if sharded else {"algorithms": [ema, swa]}
    held_out = ResumableLoader(parts.Numbered(8, 200), 8)
    return parts.trainer(folder, *callbacks, eval_dataloader=held_out, eval_interval="3ba", **options)


def score(trainer):
    trainer.eval()
    return float(trainer.state.eval_metric_values["CrossEntropy"])


def averaged_run(folder, *callbacks, sharded=False):
    trainer = averaging(folder, *callbacks, sharded=sharded)
    trainer.fit(train_dataloader=numbered(), duration="5ba")
    before = parts.weights(trainer)
    averaged = score(trainer)
    parts.assert_same(parts.weights(trainer), before)
    trainer.fit(train_dataloader=numbered(100), duration="3ba")
    return averaged, score(trainer)


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_averages_resume_exactly_on_two_ranks(tmp_path, sharded, full_sweep):
    test = KillTest(partial(averaged_run, sharded=sharded), tmp_path, ranks=2)
    test.check(Kill("batch_end", 3), *([Kill("batch_end", 5)] if full_sweep else []))


def test_one_rank_evaluates_the_average_that_two_have_saved(folder):
    (_, expected), _ = on_ranks(2, partial(averaged_run, folder))
    trainer = averaging(folder)
    trainer.load_latest()
    assert score(trainer) == pytest.approx(expected, rel=1e-5)
    trainer.state.algorithms = []
    assert score(trainer) != pytest.approx(expected, rel=1e-3)


def test_what_began_in_a_fit_whose_end_is_dropped_goes_on(tmp_path):
    def script(folder, probe):
        net = parts.model()
        swa = SWA("1ep", "3ep", "1ba")
        algorithms = [GyroDropout(sigma=4, tau=2), swa]
        trainer = parts.trainer(folder, probe, net=net, algorithms=algorithms, keep_fit_ends=False)
        net.module.append(torch.nn.Linear(parts.CLASSES, parts.CLASSES))  # After SWA has made its first copy.
        for first, samples in [(0, 16), (100, 12)]:
            trainer.fit(train_dataloader=parts.loader(samples, first), duration="2ep")
        assert swa.swa_completed

    KillTest(script, tmp_path).check(Kill("batch_end", 11), Kill("batch_end", 3))


def test_a_whole_checkpoint_that_a_callback_loads_begins_the_run_only_once(tmp_path):
    source = parts.trainer(None, kind="without a tracker", net=parts.model(seed=5))
    source.fit(train_dataloader=parts.loader(), duration="1ep")
    source.save_checkpoint(path := str(tmp_path / "source.pt"))

    def script(folder, probe):
        trainer = parts.trainer(folder, probe, LoadCheckpoint(path, event="after_load"))
        trainer.fit(train_dataloader=parts.loader(), duration="6ba")
        assert trainer.state.timestamp.batch == 11

    KillTest(script, tmp_path).check(Kill("batch_end", 4))


def test_a_stop_in_the_last_evaluation_does_not_generate_twice(tmp_path):
    def script(folder, probe):
        net, (data, held_out) = gpt2()
        diary = Diary(["generations"])
        net.get_metrics = lambda is_train: {} if is_train else {"Nothing": MeanMetric()}
        net.update_metric = lambda batch, outputs, metric: metric.update(0)
        generate = Generate(["w2"], "4ba", do_sample=True, max_new_tokens=2)
        trainer = parts.trainer(folder, generate, probe, net=net, loggers=diary, eval_dataloader=held_out)
        trainer.fit(train_dataloader=data, duration="1ep")
        assert len(diary.entries) == 1

    gpt2()  # It imports what each fork would.
    KillTest(script, tmp_path).check(Kill("eval_batch_start", 1, signal.SIGTERM))


def test_an_early_stopper_loads_what_older_checkpoints_hold():
    stopper = EarlyStopper("CrossEntropy", "eval")
    hook_state.restore([(stopper, {"best": 0.5, "best_occurred": 3})])
    assert (stopper.best, stopper.best_occurred) == (0.5, 3)


def idle(kind, **attributes):
    """Without its events, for which it would need a GPU, a package or a file."""
    methods = {"run_event": lambda *args: None, "close": Callback.close}
    if kind is MLPerfCallback:
        methods |= {"__init__": lambda self: None, "state_dict": Callback.state_dict}
    return type(kind.__name__, (kind,), methods | attributes)


def on_a_gpu(callback):
    callback.folder_name = "traces"
    return callback


@pytest.mark.parametrize(
    ("inexact", "fix", "fixed"),
    [
        (partial(idle(Generate), [""], "9sec"), "do_sample=False", {"do_sample": False}),
        (partial(idle(LoadCheckpoint), "a.pt", event="fit_start"), "load_weights_only", {"load_weights_only": True}),
        (lambda **more: on_a_gpu(idle(MemorySnapshot)(**more)), "overwrite=True", {"overwrite": True}),
        (lambda **more: on_a_gpu(idle(OOMObserver)(**more)), "overwrite=True", {"overwrite": True}),
        (idle(MLPerfCallback), "another index", None),
    ],
)
def test_what_a_restart_cannot_repeat_warns_until_it_is_fixed(tmp_path, inexact, fix, fixed):
    log = parts.Log()
    with pytest.raises(ResumeWarning, match=fix):
        parts.trainer(tmp_path / "one", inexact(), log).fit(train_dataloader=parts.loader(), duration="1ba")
    assert not log.steps
    if fixed is not None:
        parts.trainer(tmp_path / "other", inexact(**fixed)).fit(train_dataloader=parts.loader(), duration="1ba")

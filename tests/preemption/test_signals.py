"""Real signals to real processes. After each, the harness demands exit code 75 and that no step is trained twice."""

import multiprocessing
import os
import signal
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from composer.algorithms import EMA
from composer.core import Callback, Evaluator
from composer.optim import LinearScheduler
from composer.utils import dist
from torch.utils.data import DataLoader

from composer_ft import Preempted
from composer_ft.callbacks import Preemption
from composer_ft.data import ResumableLoader
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.parts import Log, Sends
from tests.ranks import exit_codes, on_ranks

term = partial(Kill, signal=signal.SIGTERM)


class Scores(Callback):
    """Keeps every evaluation's result, and counts its batches."""

    def __init__(self):
        self.seen = []

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]

    def eval_batch_end(self, state, logger):
        self.seen.append(float(torch.rand(1)))

    def eval_end(self, state, logger):
        self.seen.append(float(state.eval_metric_values["CrossEntropy"]))


def with_evaluations(folder, probe):
    scores, held_out = Scores(), parts.Numbered(8, augment=True)
    evaluators = [
        Evaluator(label="often", dataloader=ResumableLoader(held_out, 4), eval_interval="2ba"),
        Evaluator(label="epochs", dataloader=ResumableLoader(held_out, 8), eval_interval="1ep"),
    ]
    options = {"save_interval": "100ba", "algorithms": EMA("2ba", update_interval="1ba"), "eval_dataloader": evaluators}
    trainer = parts.trainer(folder, probe, scores, net=parts.model(norm=torch.nn.BatchNorm1d), **options)
    for first, duration in ((0, "2ep"), (100, "1ba")):
        data = ResumableLoader(parts.Numbered(18, first, augment=True), 9, shuffle=True)
        trainer.fit(train_dataloader=data, duration=duration, schedulers=LinearScheduler(alpha_f=0.5))
    return scores.seen


def test_sigterm_at_every_step_evaluation_and_save(tmp_path):
    test = KillTest(with_evaluations, tmp_path)
    moments = ("init", "fit_start", "after_backward", "batch_end", "epoch_end", "eval_batch_end", "fit_end")
    points = [kill for kill in test.points() if kill.at in moments or (kill.at == "file" and kill.count % 6 == 1)]
    assert test.sweep(term(kill.at, kill.count) for kill in points) > 25


def test_sigterm_at_every_step_on_three_ranks(tmp_path):
    test = KillTest(with_evaluations, tmp_path, ranks=3)
    one_rank = [term("before_forward", rank=rank) for rank in (2, 0, 1)]
    test.check(term("fit_start"), *one_rank, term("eval_batch_end", rank=1), term("after_backward"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
@pytest.mark.parametrize("kind", parts.BOTH)
def test_a_signal_to_the_group_spares_the_workers(tmp_path, kind, number):
    def script(folder, probe):
        held_out = DataLoader(parts.Numbered(8), 4, num_workers=1, persistent_workers=True)
        trainer = parts.trainer(folder, probe, kind=kind, save_interval="100ba", eval_dataloader=held_out)
        trainer.fit(train_dataloader=parts.loader(12, num_workers=1), duration="3ep", schedulers=LinearScheduler())

    test = KillTest(script, tmp_path, timeout=30, **({"compare": ["steps", "rates"]} if kind == "stock" else {}))
    test.check(Kill("after_backward", 5, number), Kill("batch_end", 4, number))


@pytest.mark.quick
def test_an_evaluation_is_left_at_once_and_run_whole_later(folder):
    class Counts(Callback):
        batches = 0

        def eval_batch_end(self, state, logger):
            self.batches += 1

    def script(*callbacks):
        counts = Counts()
        trainer = parts.trainer(folder, counts, *callbacks, eval_dataloader=parts.loader(200), eval_interval="3ba")
        try:
            trainer.fit(train_dataloader=parts.loader(), duration="3ba")
        except Preempted as stop:
            return stop.reason, counts.batches
        return None, counts.batches

    assert on_ranks(1, lambda: script(Sends(signal.SIGTERM, "eval_batch_start", 2))) == [("SIGTERM", 2)]
    log = Log()
    assert (script(log), log.steps) == ((None, 50), [])


@pytest.mark.quick
def test_a_flood_of_signals_changes_neither_the_save_nor_the_exit_code(folder):
    class Floods(Callback):
        def batch_end(self, state, logger):
            parent = os.getpid()
            if state.timestamp.batch == 3 and os.fork() == 0:
                while os.getppid() == parent:
                    os.kill(parent, signal.SIGTERM)
                    time.sleep(0.0005)
                os._exit(0)
            time.sleep(0.05)

    def script(*callbacks):
        parts.trainer(folder, *callbacks, save_interval="100ba").fit(train_dataloader=parts.loader(), duration="1ep")

    assert exit_codes(1, lambda: script(Floods())) == [75]
    script(log := Log())
    assert log.steps == [3, 4]


def test_a_signal_during_a_save_needs_no_further_step_or_save(folder):
    class SignalsWhenSaved(Log):
        def state_dict(self):
            if self.steps:
                os.kill(os.getpid(), signal.SIGTERM)
            return {}

    def script():
        with pytest.raises(Preempted):
            parts.trainer(folder, log := SignalsWhenSaved()).fit(train_dataloader=parts.loader(), duration="1ep")
        return log.steps

    assert (on_ranks(1, script), len(parts.payloads(folder))) == ([[0, 1]], 1)


def test_a_second_ctrl_c_stops_at_once(folder):
    class Impatient(Callback):
        def after_backward(self, state, logger):
            for _ in range(2):
                os.kill(os.getpid(), signal.SIGINT)
                time.sleep(0.1)

    def script():
        with pytest.raises(KeyboardInterrupt):
            parts.trainer(folder, Impatient()).fit(train_dataloader=parts.loader(), duration="1ep")

    on_ranks(1, script)
    assert parts.payloads(folder) == []


def test_a_notebook_gets_its_interrupt_after_the_save_and_the_cell_goes_on(folder):
    def notebook():
        sys.modules["IPython"] = SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=None))
        log = Log()
        trainer, data = parts.trainer(folder, log, Sends(signal.SIGINT, "after_backward", 3)), parts.loader()
        signal.signal(signal.SIGINT, signal.default_int_handler)  # As the kernel does before each cell.
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(train_dataloader=data, duration="1ep")
        saved = parts.payloads(folder)[-1].name
        trainer.fit(train_dataloader=data, duration="1ep")
        return saved, log.steps

    assert on_ranks(1, notebook) == [("ep0-ba3-rank0.pt", [0, 1, 2, 3, 4])]


@pytest.mark.parametrize("kind", parts.BOTH)
@pytest.mark.parametrize("moment", [("batch_end", 5), ("fit_end", 1)])
def test_a_fit_that_is_called_again_after_a_stop_at_its_end_does_not_train_twice(folder, kind, moment):
    def script():
        log, data = Log(), parts.loader()
        trainer = parts.trainer(folder, Sends(signal.SIGTERM, *moment), log, kind=kind)
        with pytest.raises(Preempted):
            trainer.fit(train_dataloader=data, duration="1ep")
        stood_at = int(trainer.state.timestamp.batch)
        trainer.fit(train_dataloader=data, duration="1ep")
        trainer.fit(train_dataloader=data, duration="2ba")
        return stood_at, log.steps

    assert on_ranks(1, script) == [(5, list(range(7)))]


def test_a_hook_can_end_the_processes_that_it_starts(folder):
    class StartsOne(Callback):
        def batch_end(self, state, logger):
            process = multiprocessing.get_context("fork").Process(target=time.sleep, args=(50,))
            process.start()
            time.sleep(0.2)
            process.terminate()
            process.join(5)
            assert process.exitcode is not None

    on_ranks(1, lambda: parts.trainer(folder, StartsOne()).fit(train_dataloader=parts.loader(), duration="1ba"))


@pytest.mark.parametrize("kind", parts.BOTH)
def test_a_signal_ends_a_script_that_has_caught_an_error(folder, kind):
    def script():
        trainer = parts.trainer(folder, Log(crash_at=2), kind=kind)
        with pytest.raises(parts.Crash):
            trainer.fit(train_dataloader=parts.loader(), duration="1ep")
        os.kill(os.getpid(), signal.SIGTERM)

    assert exit_codes(1, script) == [75]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_to_one_rank_between_fits_stops_all_even_if_a_finaliser_swallows_it(folder, ranks):
    class Swallows:
        def __del__(self):
            os.kill(os.getpid(), signal.SIGTERM)

    def script():
        trainer = parts.trainer(folder)
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(), 4), duration="1ba")
        if dist.get_global_rank() == ranks - 1:
            Swallows()
        trainer.fit(duration="9ba")

    assert exit_codes(ranks, script) == [75] * ranks
    assert [path.name for path in parts.payloads(folder)] == ["ep0-ba1-rank0.pt"]


def test_ranks_with_no_fit_left_exit_on_a_signal(folder, monkeypatch):
    def script():
        trainer = parts.trainer(folder)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(20)
        trainer.close()

    monkeypatch.setattr("composer_ft.preemption.signals._WAIT_FOR_THE_NEXT_FIT", 0.5)
    assert exit_codes(2, script) == [75, 75]


def test_signals_that_are_not_named_or_no_longer_needed_keep_their_handlers(folder):
    def script():
        heard = []
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, frame: heard.append(number))
        trainer = parts.trainer(folder, Preemption(signals=["SIGTERM"]), Sends(signal.SIGUSR1, "batch_end", 1))
        trainer.fit(train_dataloader=parts.loader(), duration="1ep")
        trainer.close()
        os.kill(os.getpid(), signal.SIGTERM)
        return heard

    assert on_ranks(1, script) == [[signal.SIGUSR1, signal.SIGTERM]]

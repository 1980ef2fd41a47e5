"""``Trainer(start_from=...)``: what a script's branch takes over from its trunk."""

import json
import re
import shutil
from itertools import islice
from pathlib import Path

import datasets
import pytest
import streaming
import torch
from composer.algorithms import EMA
from composer.callbacks import CheckpointSaver
from composer.core import Callback
from composer.loggers import InMemoryLogger
from composer.optim import CosineAnnealingScheduler, LinearScheduler
from torch.optim.lr_scheduler import LambdaLR, StepLR
from torch.utils.data import DataLoader, default_collate

from composer_ft.algorithms import SpikeGuard
from composer_ft.data import Mixture, ResumableLoader
from composer_ft.data.stream_files import digest_of_files
from composer_ft.errors import CheckpointError, StaleWeightsError
from composer_ft.schedulers import over_fit, over_run
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.formats import test_formats
from tests.ranks import exit_codes, on_ranks, streaming_lock


class Counting(torch.utils.data.IterableDataset):
    def __init__(self):
        self.next = 0

    def __iter__(self):
        while True:
            self.next += 1
            yield parts.Numbered(999)[self.next]

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def mixture():
    sources = {"a": parts.Numbered(9, augment=True), "b": parts.Numbered(11, 100)}
    return ResumableLoader(Mixture(sources, {"a": 2, "b": 1}), 4)


LOADERS = {
    "shuffled": lambda: parts.loader(augment=True),
    "own generator": lambda: parts.loader(generator=torch.Generator().manual_seed(5)),
    "resumable": lambda: ResumableLoader(parts.Numbered(augment=True), 4, shuffle=True),
    "mixture": mixture,
    "stream": lambda: DataLoader(Counting(), batch_size=4),
}


def ended(trainer):
    trainer.close()
    return parts.weights(trainer)


@pytest.mark.parametrize("kind", LOADERS)
def test_a_branch_that_trains_the_rest_has_the_trunks_batches_and_bits(tmp_path, kind):
    def script(name, duration, *callbacks, **options):
        options |= {"total_duration": "12ba", "algorithms": EMA(half_life="2ba"), "save_interval": "1ba"}
        trainer = parts.trainer(tmp_path / name, *callbacks, schedulers=over_run(LinearScheduler()), **options)
        trainer.fit(train_dataloader=LOADERS[kind](), duration=duration)
        return ended(trainer)

    wanted = script("trunk", "12ba", whole := parts.Log())
    for step in (5, 7):
        branch = (f"from{step}", f"{12 - step}ba")
        start_from = {"run": tmp_path / "trunk", "step": step}
        before = parts.crash(script, *branch, after=3, start_from=start_from)
        parts.assert_same(script(*branch, after := parts.Log(), start_from=start_from), wanted)
        assert before.batches[:2] + after.batches == whole.batches[step:]


@pytest.mark.parametrize("kind", ["own generator", "mixture", "stream"])
@pytest.mark.filterwarnings("ignore:Fit 4 .* begins (a new pass|its data)")
def test_a_loader_of_an_earlier_fit_goes_on_where_the_trunk_left_it(tmp_path, kind):
    def script(name, first, *callbacks, **options):
        trainer = parts.trainer(tmp_path / name, *callbacks, **options)
        again = LOADERS[kind]()
        fits = [again, parts.loader(first=300), parts.loader(first=400), again]
        for number, loader in list(enumerate(fits))[first:]:
            trainer.fit(name=f"fit{number}", train_dataloader=loader, duration="3ba")
        return ended(trainer)

    wanted = script("trunk", 0)
    start_from = {"run": tmp_path / "trunk", "stage": "fit1"}
    parts.crash(script, "branch", 2, after=3, start_from=start_from)
    parts.crash(script, "branch", 2, after=3, start_from=start_from)
    parts.assert_same(script("branch", 2, start_from=start_from), wanted)


@pytest.mark.parametrize("length", [{"max_duration": "3ep"}, {"duration": "2ep"}], ids=["max_duration", "duration"])
def test_an_epoch_that_the_trunks_checkpoint_had_not_ended_counts_for_a_scheduler(tmp_path, length):
    def script(name, duration=None, **options):
        net = parts.model()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        options |= {"optimizers": optimizer, "schedulers": StepLR(optimizer, 1), "save_interval": "5ba"}
        trainer = parts.trainer(tmp_path / name, net=net, **options)
        trainer.fit(train_dataloader=parts.loader(), duration=duration)
        return ended(trainer)

    wanted = script("trunk", max_duration="3ep")
    parts.assert_same(script("branch", start_from={"run": tmp_path / "trunk", "step": 5}, **length), wanted)


def test_the_trunks_own_script_resumes_its_fit_with_the_evaluation_and_the_curve(tmp_path):
    def script(folder, probe, **options):
        options |= {"eval_dataloader": parts.loader(8), "eval_interval": "3ba", "max_duration": "9ba"}
        trainer = parts.trainer(folder, probe, schedulers=over_fit(CosineAnnealingScheduler()), **options)
        trainer.fit(train_dataloader=parts.loader(augment=True))
        return trainer

    wanted = ended(script(tmp_path / "trunk", parts.Log()))
    start_from = {"run": tmp_path / "trunk", "step": 4}
    test = KillTest(lambda folder, probe: script(folder, probe, start_from=start_from).close(), tmp_path)
    outcome = test.check(Kill("batch_end", 1), Kill("batch_end", 3))
    parts.assert_same(dict(outcome.weights), wanted)


@pytest.fixture
def trunk(tmp_path):
    trainer = parts.trainer(tmp_path / "trunk", schedulers=LinearScheduler(alpha_f=0.5), max_duration="4ba")
    trainer.fit(train_dataloader=parts.loader())
    return ended(trainer)


@pytest.mark.parametrize("where", ["constructor", "fit"])
def test_a_new_scheduler_begins_at_the_scripts_learning_rate(tmp_path, trunk, where):
    def script(log):
        net = parts.model()
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.02)
        options = {"constructor": {}, "fit": {}}
        halving = (
            StepLR(optimizer, 1, 0.5)
            if where == "constructor"
            else over_fit(lambda state: 0.5 ** int(state.timestamp.batch))
        )
        options[where] = {"schedulers": halving, "step_schedulers_every_batch": True}
        given = {"net": net, "optimizers": optimizer, "start_from": tmp_path / "trunk", **options["constructor"]}
        parts.trainer(tmp_path / "branch", log, **given).fit(
            train_dataloader=mixture(), duration="4ba", **options["fit"]
        )

    before = parts.crash(script, after=3)
    script(after := parts.Log())
    wanted = [0.02, 0.01, 0.005, 0.0025] if where == "constructor" else [0.02, 0.02, 0.01, 0.005]
    assert before.rates[:2] + after.rates == wanted


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("keep_fit_ends", [False, True])
def test_the_code_before_the_first_fit_sees_the_trunks_weights_or_is_refused(
    tmp_path, trunk, weights_only, keep_fit_ends
):
    def build(*callbacks):
        options = {"keep_fit_ends": keep_fit_ends, "save_num_checkpoints_to_keep": 1, "net": parts.model(seed=9)}
        start_from = {"run": tmp_path / "trunk", "weights_only": weights_only}
        return parts.trainer(tmp_path / "branch", *callbacks, start_from=start_from, **options)

    def script(log):
        trainer = build(log)
        parts.assert_same(parts.weights(trainer), trunk)
        trainer.eval(eval_dataloader=parts.loader())
        trainer.fit(train_dataloader=parts.loader(first=100), duration="7ba")

    assert parts.crash(script, after=5).steps[0] == (0 if weights_only else 4)
    shutil.rmtree(tmp_path / "trunk")
    if keep_fit_ends:
        script(log := parts.Log())
        assert len(log.steps) == 3
    else:
        with pytest.raises(StaleWeightsError):
            (trainer := build()).eval(eval_dataloader=parts.loader())
        trainer.fit(train_dataloader=parts.loader(first=100), duration="7ba")


def test_what_training_changed_in_a_layer_of_a_later_fit_is_taken_over(tmp_path):
    class Thinning(Callback):
        def batch_end(self, state, logger):
            state.model.module[-1].p /= 2

    def script(name, *callbacks, **options):
        net = parts.model()
        if options:
            net.module.append(torch.nn.Dropout(0.5))
        trainer = parts.trainer(tmp_path / name, *callbacks, net=net, **options)
        if not options:
            trainer.fit(train_dataloader=parts.loader(), duration="1ep")
            net.module.append(torch.nn.Dropout(0.5))
            trainer.state.callbacks.append(Thinning())
        trainer.fit(train_dataloader=parts.loader(), duration="3ba")
        return net.module[-1].p

    assert script("trunk") == 0.5 / 8
    parts.crash(script, "branch", after=3, start_from=tmp_path / "trunk")
    assert script("branch", start_from=tmp_path / "trunk") == 0.5 / 8


@pytest.mark.parametrize(
    ("loader", "repeats"),
    [
        (lambda: ResumableLoader(parts.Numbered(), 4, shuffle=True), False),
        (lambda: ResumableLoader(parts.Numbered(first=100), 6, shuffle=True), False),
        (lambda: ResumableLoader(parts.Numbered(), 6, shuffle=True), True),
        (lambda: ResumableLoader(Mixture({"a": parts.Numbered()}, {"a": 1}), 4), True),
        (parts.loader, True),
    ],
)
def test_data_that_cannot_continue_gets_a_warning(tmp_path, loader, repeats):
    def script(name, loader, **options):
        parts.trainer(tmp_path / name, **options).fit(train_dataloader=loader, duration="2ba")

    script("trunk", ResumableLoader(parts.Numbered(), 4, shuffle=True))
    _, warnings = parts.warned(lambda: script("branch", loader(), start_from=tmp_path / "trunk"))
    assert ["may repeat samples" in text for text in warnings] == [True] * repeats


class Lines(torch.utils.data.IterableDataset):
    def __init__(self, files, language="en"):
        self._files = files
        self.language = language
        self.done = 0

    def __iter__(self):
        for line in Path(self._files[0]).read_text().splitlines():
            yield sample_of(json.loads(line))


class LinesWithState(Lines):
    def __iter__(self):
        for sample in islice(super().__iter__(), self.done, None):
            self.done += 1
            yield sample

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def sample_of(row):
    return parts.Numbered(999)[row["number"]]


def streamed(kind, folder, size=4):
    files = [f"{folder}/train.jsonl"]
    if kind != "datasets":
        return DataLoader({"plain": Lines, "state": LinesWithState}[kind](files), size)
    rows = datasets.load_dataset("json", data_files=files, split="train", streaming=True)
    return DataLoader(rows, size, collate_fn=lambda rows: default_collate([sample_of(row) for row in rows]))


@pytest.mark.parametrize("kind", ["plain", "state", "datasets"])
def test_a_stream_continues_if_it_is_the_trunks_and_else_gets_a_warning(tmp_path, monkeypatch, notices, kind):
    def script(name, *loaders, subset=None, **options):
        trainer = parts.trainer(name, log := parts.Log(), **options)
        for loader in loaders:
            trainer.fit(train_dataloader=loader, duration="2ba", train_subset_num_batches=subset)
        return log.batches[-2][0]

    def branch(name, *loaders, **options):
        first, warnings = parts.warned(lambda: script(name, *loaders, start_from="trunk", **options))
        return first, [re.search(r"at the start \(([^:)]*)", text)[1] for text in warnings]

    monkeypatch.chdir(tmp_path)
    for folder, first in (("web", 100), ("moved", 100), ("code", 200)):
        Path(folder).mkdir()
        Path(folder, "train.jsonl").write_text("".join(f'{{"number": {first + row}}}\n' for row in range(40)))
    script("trunk", streamed(kind, "web"))
    assert branch("same", streamed(kind, "moved"), subset=5) == (108, [])
    assert "so it continues after batch 2 of its epoch" in "".join(notices())
    assert branch("other", streamed(kind, "code")) == (200, ["files' fingerprint"])
    assert branch("larger", streamed(kind, "web", 6)) == (100, ["global batch size"])
    assert branch("later", parts.loader(), streamed(kind, "web")) == (100, ["another fit has come between"])
    if kind == "plain":
        assert branch("german", DataLoader(Lines(["web/train.jsonl"], "de"), 4)) == (100, ["dataset.language"])


@pytest.mark.parametrize("held", [Path, lambda name: {"train": f"{name}/shard.00000.mds"}, None])
def test_streams_differ_by_their_folders_and_by_the_contents_of_their_shards(tmp_path, monkeypatch, held):
    def digest(name):
        return digest_of_files(Lines(held(name)) if held else streaming.StreamingDataset(local=name, batch_size=1))

    monkeypatch.chdir(tmp_path)
    for name, first in (("web", 100), ("math", 200)):
        with streaming.MDSWriter(out=name, columns={"number": "int"}) as writer:
            for number in range(first, first + 2000):
                writer.write({"number": number})
    with streaming_lock():
        web, again, math = (on_ranks(1, lambda name=name: digest(name))[0] for name in ("web", "web", "math"))
    assert web == again != math


def test_a_streams_cache_and_settings_do_not_count_as_its_files(tmp_path, monkeypatch):
    def digest():
        settings = {"log": "train.log", "seed": 1}
        return digest_of_files(Lines(["cache", settings | {"parent": [settings]}]))

    monkeypatch.chdir(tmp_path)
    before = digest()
    Path("cache").mkdir()
    Path("train.log").write_text("step 1")
    assert digest() == before


def test_the_trunks_own_script_is_told_what_it_repeats_and_that_its_schedule_is_spent(tmp_path):
    def script(name, **options):
        net = parts.model()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        decay = LambdaLR(optimizer, lambda step: max(1 - step / 5, 0))
        options |= {"optimizers": optimizer, "schedulers": decay, "step_schedulers_every_batch": True}
        parts.trainer(tmp_path / name, net=net, **options).fit(
            name="main", train_dataloader=parts.loader(), duration="1ep"
        )

    script("trunk")
    _, (again, spent) = parts.warned(lambda: script("branch", start_from=tmp_path / "trunk"))
    assert ("calls only the fits that follow" in again, "learning rate of 0" in spent) == (True, True)


def test_the_trunks_logs_and_files_stay_its_own(tmp_path):
    class Named(InMemoryLogger):
        name = None

        def state_dict(self):
            return {"name": self.name}

        def load_state_dict(self, state):
            self.name = state["name"]

    def script(name, **options):
        saver = CheckpointSaver(str(tmp_path / name / "more"), save_interval="1ba", num_checkpoints_to_keep=1)
        logger = Named()
        logger.name = name
        trainer = parts.trainer(tmp_path / name, saver, loggers=logger, **options)
        trainer.fit(train_dataloader=parts.loader(), duration="3ba")
        trainer.close()
        return logger.name, [step for step, _ in logger.data["loss/train/total"]], saver

    script("trunk")
    before = parts.files_in(tmp_path / "trunk")
    name, steps, saver = script("branch", start_from=tmp_path / "trunk")
    assert (name, [int(step.batch) for step in steps]) == ("branch", [3, 4, 5])
    assert not any("trunk/more" in path for path in saver.all_saved_checkpoints_to_timestamp)
    assert parts.files_in(tmp_path / "trunk") == before


def test_a_guard_rewinds_no_further_than_to_where_the_branch_began(tmp_path):
    def script(name, *callbacks, **options):
        guard = SpikeGuard(rewind_interval=4, patience=2)
        trainer = parts.trainer(tmp_path / name, *callbacks, algorithms=guard, max_duration="16ba", **options)
        trainer.fit(train_dataloader=parts.loader())
        trainer.close()

    script("trunk")
    script("branch", parts.Spoils({11, 12}), log := parts.Log(), start_from={"run": tmp_path / "trunk", "step": 10})
    assert log.steps == [10, 11, *range(10, 16)]


@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP2"])
def test_on_two_ranks(tmp_path, sharded):
    def script(name, duration, **options):
        trainer = parts.trainer(tmp_path / name, **options, **(parts.fsdp2() if sharded else {}))
        trainer.fit(train_dataloader=mixture(), duration=duration)
        return ended(trainer)

    def both():
        return script("trunk", "6ba"), script("branch", "4ba", start_from={"run": tmp_path / "trunk", "step": 2})

    for wanted, got in on_ranks(2, both):
        parts.assert_same(got, wanted)
    alone = parts.trainer(tmp_path / "alone", log := parts.Log(), start_from=tmp_path / "trunk")
    alone.fit(train_dataloader=mixture(), duration="1ba")
    loader = mixture()
    assert log.batches == [parts.ids_in([*loader, *loader][6])]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.filterwarnings("ignore:.*differ bitwise")
def test_a_trunk_of_an_older_format(tmp_path, version):
    trunk = shutil.copytree(test_formats.HERE / f"format-{version}", tmp_path / "trunk")
    test_formats.script(shutil.copytree(trunk, tmp_path / "resumed"), wanted := test_formats.History())
    model = parts.ComposerClassifier(torch.nn.Linear(2, 2), num_classes=2)
    history = test_formats.History()
    options = {"net": model, "optimizer": torch.optim.Adam, "lr": 0.01, "total_duration": "15ba", "seed": None}
    trainer = parts.trainer(tmp_path / "branch", history, start_from=trunk, **options)
    trainer.fit(train_dataloader=test_formats.loader(10), duration="7ba", schedulers=over_run(LinearScheduler()))
    assert history.steps == wanted.steps


def test_a_second_copy_of_the_job_does_not_begin_from_zero(tmp_path, trunk):
    first = parts.trainer(tmp_path / "branch")
    assert exit_codes(1, lambda: parts.trainer(tmp_path / "branch", start_from=tmp_path / "trunk")) == [75]
    first.close()


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"start_from": {"run": "trunk", "setp": 2}}, ValueError, "Did you mean 'step'"),
        ({"start_from": {"step": 2}}, ValueError, "str for run, not None"),
        ({"start_from": {"run": "trunk", "step": 2.0}}, ValueError, "int for step"),
        ({"start_from": {"run": "trunk", "step": 2, "checkpoint": 1}}, ValueError, "but has step and checkpoint"),
        ({"start_from": "trunk", "autoresume": False}, ValueError, "autoresume=True"),
        ({"start_from": "trunk", "load_path": "x.pt"}, ValueError, "Give one of them"),
        ({"start_from": "."}, ValueError, "apart from its trunk"),
        ({"start_from": {"run": "trunk", "step": 3}}, CheckpointError, "checkpoint 1: step 2\n  checkpoint 2: step 4"),
    ],
)
def test_mistakes(tmp_path, monkeypatch, trunk, options, error, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=cause):
        parts.trainer("branch", **options)

"""What stages train, and that a kill changes none of it."""

import re
import signal
from collections import Counter

import pytest
import torch
from composer.core import Callback
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics import MeanMetric

from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.curriculum.files import as_script, command, line_of, logged, stage, train, write

DECAY = {"name": "linear_decay"}
jumps = pytest.mark.filterwarnings("ignore:The run's length went")


def sources_of(batches):
    return Counter(sample // 100 for batch in batches for sample in batch)


def test_one_curve_spans_stages_in_different_units(tmp_path):
    stages = stage("a", "1ep"), stage("b", "3ba"), stage({"a": 1, "c": 1}, "8sp"), stage("c", "50 tok")
    whole = logged(write(tmp_path, stage("a", "12ba"), scheduler=DECAY), f"save_folder={tmp_path / 'one'}")
    assert logged(write(tmp_path, *stages, scheduler=DECAY)).rates == whole.rates


def test_a_curve_in_tokens_follows_the_batch_size(tmp_path):
    warmup = {"name": "constant_with_warmup", "t_warmup": "112 tok"}
    log = logged(write(tmp_path, stage("a", "2ba", global_train_batch_size=2), stage("b", "5ba"), scheduler=warmup))
    assert [len(batch) for batch in log.batches] == [2, 2, 4, 4, 4, 4, 4]
    assert log.rates == [0.1 * (tokens / 112) for tokens in (0, 0, 14, 28, 56, 84, 112)]


def test_a_stages_rate_and_scheduler_are_its_own_and_its_optimizer_stays(tmp_path):
    class Optimizers(Callback):
        kinds = ()

        def fit_start(self, state, logger):
            self.kinds += (type(state.optimizers[0]).__name__,)

    warmup = {"name": "constant_with_warmup", "t_warmup": "1ba"}
    stages = [stage("a", "1ba", lr=0.5), stage("a", "1ba"), stage("a", "1ba", optimizer={"name": "sgd", "lr": 0.2})]
    log, optimizers = parts.Log(), Optimizers()
    train(write(tmp_path, *stages, stage("b", "84tok", scheduler=warmup), stage("a", "1ba")), log, optimizers)
    assert (log.rates, optimizers.kinds) == ([0.5, 0.1, 0.2, 0, 0, 0.2, 0.2], ("AdamW", "AdamW", "SGD", "SGD", "SGD"))


def test_weights_ramp_over_the_stage(tmp_path):
    log = logged(write(tmp_path, stage({"a": [100, 0], "b": [0, "100%"]}, "20ba")))
    assert (sources_of(log.batches[:10]), sources_of(log.batches[10:])) == ({0: 30, 1: 10}, {0: 10, 1: 30})


def test_a_stream_lasts_an_epoch_but_cannot_be_under_one_curve(tmp_path):
    file = write(tmp_path, stage("stream", "2ep"), stage("a", "1ba"))
    refused = command("run", file, "scheduler=cosine").output
    assert "one curve needs the length of the run, but 's0' lasts 2ep of a stream" in refused
    assert "needs the length of the run" in command("run", file, "algorithms={ema: {}}").output
    assert sources_of(logged(file).batches) == {9: 24, 0: 4}


STAGES = st.tuples(
    st.sampled_from(["a", "a", "b", {"a": 1, "b": 3}, {"a": [1, 3], "b": [1, 1]}]),
    st.sampled_from(["1ep", "2ba", "9sp", "23sp", "50tok"]),
    st.sampled_from([6, 6, 16]),
)


@settings(max_examples=12)
@given(st.lists(STAGES, min_size=2, max_size=4))
def test_the_plan_counts_what_is_trained(tmp_path_factory, stages):
    place = tmp_path_factory.mktemp("plan")
    stages = [stage(data, duration, global_train_batch_size=size) for data, duration, size in stages]
    file = write(place, *stages, save_interval="99ba")
    planned = re.search(r"in all +(\d+) +(\d+) +([\d,]+)", command("plan", file).output).groups()
    assert [path.name for path in place.iterdir()] == ["a.yaml"]
    log = logged(file)
    assert planned == (str(len(log.steps)), str(len(log.samples)), f"{7 * len(log.samples):,}")


def scripted(scores):
    """A model whose evaluations give ``scores``, one for each step that it has trained."""

    class Scripted(type(parts.model())):
        def get_metrics(self, is_train=False):
            return {} if is_train else {"Error": MeanMetric()}

        def loss(self, outputs, batch):
            self.steps += 1
            return super().loss(outputs, batch)

        def update_metric(self, batch, outputs, metric):
            metric.update(scores[int(self.steps) - 1])

    net = Scripted(parts.model().module, num_classes=parts.CLASSES)
    net.register_buffer("steps", torch.zeros(()))
    return net


def stopping(place, scores, **rule):
    watched = {"early_stop": {"monitor": "Error", **rule}}
    keys = {"eval_datasets": "held_out", "eval_interval": "1ba", "save_interval": "1ba", "scheduler": DECAY}
    stages = stage("a", "9ba", **watched), stage("a", "9ba", **watched), stage("b", "2ba")
    return write(place, *stages, model={"name": f"{__name__}.scripted", "scores": scores + [0] * 20}, **keys)


@jumps
@pytest.mark.parametrize(
    ("scores", "rule", "ends"),
    [
        ([5, 4, 4, 6, 9, 8, 8, 8], {"patience": "2ba"}, [4, 8, 10]),
        ([5, 4.9, 4.8, 3, 3, 3], {"patience": "8sp", "min_delta": 0.5}, [3, 6, 8]),
        ([5, 3, 9, 9, 1], {"target": 3}, [2, 5, 7]),
        ([1, 2, 1, 5, 4], {"patience": "1ba", "mode": "max"}, [3, 5, 7]),
    ],
)
def test_a_stage_ends_when_its_metric_stalls_or_is_good_enough(tmp_path, scores, rule, ends):
    output = command("run", stopping(tmp_path, scores, **rule)).output
    assert list(map(int, re.findall(r"finished at batch (\d+)", output))) == ends


@jumps
def test_patience_survives_a_kill_at_every_step_and_the_curve_still_reaches_its_end(tmp_path):
    test = KillTest(as_script(stopping(tmp_path, [5, 4, 4, 6, 9, 8, 8, 8], patience="2ba")), tmp_path)
    outcome = test.check(*[Kill("batch_end", 2)] * 9)
    assert (outcome.steps, outcome.rates[-1]) == (10, [pytest.approx(0.1 * (1 - 8 / 10))])


@jumps
def test_the_evaluation_that_a_running_stage_stops_by_cannot_change_unnoticed(tmp_path):
    logged(file := stopping(tmp_path, [5, 4, 3, 2], patience="2ba"), crash_at=3)
    for override in ("eval_interval=5ba", "datasets.held_out.length=4"):
        assert 'allow_changes=["early_stop"]' in command("run", file, override).output


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["algorithms=[ema]", "stages.0.algorithms=[squeeze_excite]"], "changes layers that the run's average holds"),
        (["export={safetensors: x, averaged: true}"], "needs ema or swa"),
        (["export.huggingface=x"], "needs a Hugging Face model"),
        ([f"export.safetensors={__file__}/x"], "cannot be written"),
        (["datasets.a=digits"], "the data has 10 classes"),
    ],
)
def test_parts_that_do_not_go_together_are_refused_at_the_start(tmp_path, overrides, cause):
    assert cause in command("run", write(tmp_path, stage("a", "1ba")), *overrides).output
    assert not (tmp_path / "run").exists()


def a_bit_of_everything(place, **keys):
    return write(
        place,
        stage("own", "2ba", freeze={"*.0.*": "0.5dur"}, algorithms={"ema": {"half_life": "1ba"}}),
        stage(
            {"a": [1, 3], "b": 1}, "3ba", lr=0.05, algorithms=["reset_optimizer", "mixup"], global_train_batch_size=6
        ),
        stage({"a": 1, "c": 1}, "1ba", optimizer={"name": "sgd", "momentum": 0.9}, eval_datasets=["c"]),
        stage("own", "1ba", scheduler="cosine"),
        stage("own", "1ep", algorithms={"skip_batches": {"start": "1ba", "end": "2ba"}}),
        scheduler=DECAY,
        eval_datasets=["held_out"],
        **keys,
    )


def test_killed_in_each_stage_and_at_each_edge(tmp_path):
    keys = {"algorithms": {"ema": {"ema_start": "0.5dur"}}, "callbacks": {"lr_monitor": None}, "save_interval": "1ba"}
    test = KillTest(as_script(a_bit_of_everything(tmp_path, **keys)), tmp_path)
    assert test.sweep(kill for kill in test.points() if kill.at == "fit_start") == 5
    assert test.check(*[Kill("batch_end", 2)] * 8, Kill("exit")).steps == 9


@pytest.mark.parametrize("parallelism", [pytest.param(None, marks=pytest.mark.slow), {"fsdp2": {}}])
def test_on_two_ranks(tmp_path, parallelism):
    file = a_bit_of_everything(tmp_path, parallelism_config=parallelism, precision="fp32")
    test = KillTest(as_script(file, "stages.0.algorithms=[]"), tmp_path, ranks=2, timeout=60)
    test.check(Kill("batch_end", 3, signal.SIGTERM), Kill("fit_start", 3), Kill("batch_end", 3))


def test_every_set_is_scored_after_every_stage_and_a_restart_shows_all_again(tmp_path):
    file = write(tmp_path, stage("a", "1ba", eval_datasets="a"), stage("b", "1ba"), eval_datasets="held_out")
    first = command("run", file).stdout
    assert [re.findall(r"(\w+) CrossEntropy", line) for line in first.splitlines()] == [["held_out", "a"]] * 2
    assert command("run", file).stdout == first


@pytest.mark.parametrize(
    ("keys", "at", "cause"),
    [
        ({"freeze": ["*.wieght"]}, "freeze", "Did you mean"),
        ({"algorithms": {"ema": {"halflife": "1ba"}}}, "halflife", "Did you mean 'half_life'"),
        ({"algorithms": {"gradient_clipping": {"clipping_type": "norm"}}}, "gradient_clipping", "clipping_threshold"),
        ({"algorithms": {"sam": {}}}, "sam", "top of the file"),
        ({"algorithms": {"layer_freezing": {}}}, "layer_freezing", "top of the file"),
        ({"algorithms": {"gradient_clipping": {"clipping_type": "nrom", "clipping_threshold": 1}}}, "nrom", "'norm'"),
        ({"algorithms": {"skip_batches": {"start": "7ba", "end": "9ba"}}}, "algorithms", "past its end"),
        ({"algorithms": {"swa": {"schedule_swa_lr": True}}}, "schedule_swa_lr", "scheduler sets the learning rate"),
        ({"scheduler": {"name": "cosine", "alpha_f": "10%"}}, "alpha_f", "must be a number"),
        ({"optimizer": {"name": "adam", "betas": "(0.9, 0.99)"}}, "betas", r"Did you mean \[0.9, 0.99\]"),
        ({"data": "stream", "freeze": {"*.0.*": "100tok"}}, "freeze", "counts tokens"),
        ({"algorithms": {"ema": {"clock": "stages"}}}, "clock", "Did you mean 'stage'"),
        ({"scheduler": {"name": "cosine_with_warmup", "t_warmup": 5}}, "t_warmup", "needs a unit, such as 5ba"),
        ({"optimizer": {"name": "sgd", "nesterov": "maybe"}}, "nesterov", "true or false"),
        ({"data": {"a": 1, "stream": 1}}, "stream: 1", "a mixture picks samples by index"),
        ({"data": "stream", "duration": "9tok"}, "9tok", "has no tokens"),
        (
            {"early_stop": {"monitor": "Accuracy", "dataset": "a", "target": 1}, "eval_interval": "1ba"},
            "monitor",
            "Did you mean 'MulticlassAccuracy'",
        ),
    ],
)
def test_a_mistake_in_the_last_stage_shows_at_the_start_with_its_line(tmp_path, keys, at, cause):
    file = write(tmp_path, stage("a", "1ba"), {**stage("b", "1ba"), **keys})
    result = command("run", file)
    assert (result.exit_code, (tmp_path / "run").exists()) == (1, False)
    assert re.search(rf"a\.yaml:{line_of(file, at)}: .*{cause}", result.output)

"""A curriculum that begins at another run's checkpoint."""

import shutil
import signal
from pathlib import Path

import pytest
from composer.core import Callback
from torch.utils.data import IterableDataset

from composer_ft.checkpoint.weights import read_weights
from composer_ft.errors import ResumeWarning, SetupChangedError
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.curriculum.files import BASE, as_script, command, line_of, logged, stage, train, write
from tests.ranks import on_ranks

DECAY = {"name": "linear_decay"}
MIXED = {"a": 2, "b": 1}


class Counting(IterableDataset):
    def __init__(self):
        self.done = 0

    def __iter__(self):
        while self.done < 12:
            self.done += 1
            yield parts.Numbered(12)[self.done - 1]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def read(file):
    rows = parts.Numbered(20, int(Path(file).read_text()))
    return [rows[index] for index in range(20)]


def place(tmp_path, name):
    (tmp_path / name).mkdir(exist_ok=True)
    return tmp_path / name


def trunk_of(tmp_path, *stages, **keys):
    return logged(write(place(tmp_path, "trunk"), *stages, **keys))


def branch_of(tmp_path, point, *stages, name="branch", **keys):
    named = [{"name": f"{name}{number}", **given} for number, given in enumerate(stages)]
    return write(place(tmp_path, name), *named, start_from={"run": str(tmp_path / "trunk/run"), **point}, **keys)


def weights_of(tmp_path, name, number=None):
    return read_weights(str(tmp_path / name / "run"), number, averaged=False).tensors


def everything_in(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}


STAGES = [
    stage("own", "2ba", freeze={"*.0.*": "0.5dur"}),
    stage({"a": [1, 3], "b": 1}, "3ba", lr=0.05, algorithms=["mixup"], global_train_batch_size=6),
    stage("c", "2ba"),
    stage("c", "2ba"),
    stage({"a": 1, "c": 1}, "2ba", scheduler="cosine"),
    stage("stream", "2ba"),
    stage("own", "2ba"),
    stage("b", "2ba"),
]


def test_a_branch_from_any_stages_end_that_changes_nothing_ends_on_the_trunks_bits(tmp_path):
    keys = {"scheduler": DECAY, "algorithms": {"ema": {"ema_start": "0.3dur"}}, "eval_datasets": "held_out"}
    whole = trunk_of(tmp_path, *STAGES, seed=3, **keys)
    before = everything_in(tmp_path / "trunk")
    for ended in range(1, len(STAGES)):
        log = logged(branch_of(tmp_path, {"stage": f"s{ended - 1}"}, *STAGES[ended:], name=f"from{ended}", **keys))
        first = log.steps[0]
        assert (log.steps, log.batches, log.rates) == (whole.steps[first:], whole.batches[first:], whole.rates[first:])
        parts.assert_same(weights_of(tmp_path, f"from{ended}"), weights_of(tmp_path, "trunk"))
    assert everything_in(tmp_path / "trunk") == before


@pytest.mark.parametrize("data", ["a", MIXED, "stream"], ids=["one dataset", "mixture", "stream"])
def test_a_branch_from_any_step_that_trains_the_rest_ends_on_the_trunks_bits(tmp_path, data):
    keys = {"scheduler": DECAY, "save_interval": "1ba"}
    whole = trunk_of(tmp_path, stage(data, "7ba"), stage({"a": 1, "c": 1}, "2ba"), **keys)
    for step in (2, 3, 5):
        stages = stage(data, f"{7 - step}ba"), stage({"a": 1, "c": 1}, "2ba")
        log = logged(branch_of(tmp_path, {"step": step}, *stages, name=f"from{step}", **keys))
        assert (log.batches, log.rates) == (whole.batches[step:], whole.rates[step:])
        parts.assert_same(weights_of(tmp_path, f"from{step}"), weights_of(tmp_path, "trunk"))


@pytest.mark.parametrize("data", ["stream", "counting"])
@pytest.mark.parametrize("durations", [("2ba", "1ep"), ("1ep", "2ba")])
def test_a_stream_continues_whatever_unit_the_durations_have(tmp_path, data, durations):
    keys = {"datasets": BASE["datasets"] | {"counting": {"name": f"{__name__}.Counting"}}, "save_interval": "1ba"}
    whole = trunk_of(tmp_path, stage(data, "1ba"), stage(data, durations[0]), **keys)
    for step in (1, 2):
        log = logged(branch_of(tmp_path, {"step": step}, stage(data, durations[1]), name=f"from{step}", **keys))
        assert log.batches[: 3 - step] == whole.batches[step:]


@pytest.mark.parametrize("data", ["stream", "counting"])
@pytest.mark.parametrize(("before", "now"), [(0, 2), (2, 0)])
def test_a_stream_under_other_workers_begins_anew_with_a_warning(tmp_path, data, before, now):
    keys = {"datasets": BASE["datasets"] | {"counting": {"name": f"{__name__}.Counting"}}}
    whole = trunk_of(tmp_path, stage(data, "1ba"), num_workers=before, **keys)
    log, (warning,) = parts.warned(logged, branch_of(tmp_path, {}, stage(data, "1ba"), num_workers=now, **keys))
    assert (log.batches, "may repeat samples" in warning, "workers" in warning) == (whole.batches, True, True)


def test_a_stream_on_another_number_of_ranks_gets_a_warning(tmp_path):
    trunk = write(place(tmp_path, "trunk"), stage("stream", "1ba"))
    on_ranks(2, lambda: train(trunk))
    _, warnings = parts.warned(train, branch_of(tmp_path, {}, stage("stream", "1ba")))
    assert any("at the start (world size: 2 then, 1 now)" in text for text in warnings)


def test_a_dataset_whose_rows_were_edited_gets_a_warning(tmp_path):
    def with_first(value):
        (tmp_path / "first").write_text(value)
        return {"datasets": {"a": {"name": f"{__name__}.read", "file": str(tmp_path / "first")}}}

    trunk_of(tmp_path, stage("a", "1ba"), **with_first("0"))
    with pytest.warns(ResumeWarning, match=r"begins its data at the start \(fingerprint"):
        train(branch_of(tmp_path, {}, stage("a", "1ba"), **with_first("5")))


def test_a_stage_with_the_name_and_duration_of_the_one_under_way_is_that_stage(tmp_path):
    own = {"scheduler": "cosine", "algorithms": {"ema": {"half_life": "1ba"}}, "optimizer": {"name": "sgd", "lr": 0.1}}
    ramp = stage({"a": [1, 3], "b": 1}, "6ba", name="ramp", **own)
    trunk_of(tmp_path, stage("a", "2ba"), ramp)
    file = branch_of(tmp_path, {"step": "4ba"}, ramp)
    with pytest.raises(SetupChangedError, match="give it another name"):
        train(file, overrides=["stages.0.lr=0.5"])
    outcome = KillTest(as_script(file), tmp_path).check(Kill("batch_end", 1), Kill("batch_end", 3))
    assert outcome.steps == 4
    parts.assert_same(dict(outcome.weights), weights_of(tmp_path, "trunk"))


@pytest.mark.quick
def test_killed_anywhere_before_its_first_save_or_after_a_branch_ends_on_the_trunks_bits(tmp_path):
    trunk_of(tmp_path, *STAGES[:5], scheduler=DECAY)
    before = everything_in(tmp_path / "trunk")
    test = KillTest(as_script(branch_of(tmp_path, {"stage": "s2"}, *STAGES[3:5], scheduler=DECAY)), tmp_path)
    points = test.points()
    assert test.sweep(points[: points.index(Kill("fit_start", 1)) : 3]) > 2
    outcome = test.check(Kill("batch_end", 1), Kill("batch_end", 2, signal.SIGTERM), Kill("batch_end", 1), Kill("exit"))
    parts.assert_same(dict(outcome.weights), weights_of(tmp_path, "trunk"))
    assert everything_in(tmp_path / "trunk") == before


@pytest.mark.parametrize("first", ["a", MIXED], ids=["alone", "mixed"])
@pytest.mark.parametrize("then", ["a", {"a": 1, "c": 1}], ids=["alone", "mixed"])
def test_no_sample_comes_again_before_its_dataset_is_through(tmp_path, first, then):
    whole = trunk_of(tmp_path, stage(first, "3ba"), stage("b", "1ba"))
    log = logged(branch_of(tmp_path, {"stage": "s1"}, stage(then, "7ba", global_train_batch_size=6)))
    drawn = [sample for sample in whole.samples + log.samples if sample < 100]
    assert sorted(drawn[:20]) == list(range(20))


def test_a_stage_in_epochs_ends_the_epoch_of_a_continued_dataset_and_changes_nothing_before_it(tmp_path):
    stages = stage(MIXED, "3ba"), stage("a", "3ba"), stage("a", "1ep"), stage({"a": 1, "c": 1}, "5ba")
    whole = logged(write(place(tmp_path, "whole"), *stages))
    drawn = [sample for sample in whole.samples if sample < 100]
    assert (len(whole.steps), sorted(drawn[:20]), len(set(drawn[20:]))) == (13, list(range(20)), 18)
    trunk = trunk_of(tmp_path, *stages[:2])
    assert trunk.batches + logged(branch_of(tmp_path, {}, *stages[2:])).batches == whole.batches
    test = KillTest(as_script(tmp_path / "whole/a.yaml"), tmp_path)
    parts.assert_same(
        dict(test.check(Kill("fit_start", 3), Kill("batch_end", 2)).weights), weights_of(tmp_path, "branch")
    )


def test_start_from_can_be_corrected_until_the_branch_has_saved(tmp_path):
    trunk_of(tmp_path, stage("a", "4ba"))
    file = branch_of(tmp_path, {"step": 4}, stage("b", "3ba"))
    assert logged(file, crash_at=1).steps == [4]
    assert command("run", file, "start_from.step=3").exit_code == 1
    assert parts.saved_steps(tmp_path / "branch/run") == [4]
    assert logged(file, "start_from.step=2").steps == [2, 3, 4]
    assert (parts.saved_steps(tmp_path / "branch/run"), len(parts.payloads(tmp_path / "branch/run"))) == ([2, 4, 5], 3)


def test_a_stages_optimizer_that_the_branch_lacks_gets_a_warning(tmp_path):
    own = {"name": "adamw", "lr": 0.001}
    trunk_of(tmp_path, stage("a", "1ba", optimizer=own), stage("a", "1ba"))
    with pytest.warns(ResumeWarning, match="the optimizer of its stage s0"):
        command("plan", branch_of(tmp_path, {}, stage("a", "1ba")))
    assert logged(branch_of(tmp_path, {}, stage("a", "1ba"), optimizer=own)).rates == [0.001]


def test_a_schedule_that_runs_down_within_the_branch_gets_a_warning(tmp_path):
    decay = DECAY | {"t_max": "4ba"}
    trunk_of(tmp_path, stage("a", "2ba"), scheduler=decay)
    with pytest.warns(ResumeWarning, match="at a learning rate of 0"):
        train(branch_of(tmp_path, {}, stage("a", "8ba"), scheduler=decay))
    train(branch_of(tmp_path, {}, stage("a", "8ba", scheduler=DECAY), name="anew", scheduler=decay))


@pytest.mark.parametrize(
    ("trunks", "branchs"),
    [
        (stage("stream", "1ba"), [stage("stream", "1ba", global_train_batch_size=2)]),
        (stage(MIXED, "1ba"), [stage("a", "1ep")]),
        (stage("a", "1ba"), [stage(MIXED, "1ba"), stage("a", "1ep")]),
        (stage("a", "1ba"), [stage("a", "1ba"), stage("b", "1ba"), stage("a", "1ep")]),
    ],
)
def test_a_new_pass_over_what_the_trunk_left_within_one_gets_a_warning(tmp_path, trunks, branchs):
    trunk_of(tmp_path, trunks)
    with pytest.warns(ResumeWarning, match="begins a new pass over dataset"):
        command("plan", branch_of(tmp_path, {}, *branchs))


def test_but_not_after_the_branch_has_ended_the_trunks_pass(tmp_path):
    trunk_of(tmp_path, stage("a", "1ba"))
    stages = stage("a", "1ba"), stage("a", "1ep"), stage("b", "1ba"), stage("a", "1ep")
    assert command("plan", branch_of(tmp_path, {}, *stages)).exit_code == 0


def test_the_origin_is_fixed_at_the_first_start_and_the_trunk_is_then_not_needed(tmp_path):
    trunk = write(place(tmp_path, "trunk"), stage("a", "8ba"), save_num_checkpoints_to_keep=1)
    file = branch_of(tmp_path, {}, stage("b", "3ba"))
    logged(trunk, crash_at=5)
    logged(file, f"save_folder={tmp_path / 'calm/run'}")
    assert logged(file, crash_at=1).steps == [4]
    train(trunk)
    assert logged(file, crash_at=1).steps == [4]
    shutil.rmtree(tmp_path / "trunk")
    assert "begins at checkpoint 2 (step 4, in 's0') of" in command("plan", file).output
    assert logged(file).steps == [4, 5, 6]
    parts.assert_same(weights_of(tmp_path, "branch"), weights_of(tmp_path, "calm"))
    assert logged(file, "start_from=null").steps == []
    with pytest.raises(
        SetupChangedError, match=r"began at the newest checkpoint of .*, and start_from now says step 2"
    ):
        train(file, overrides=["start_from.step=2"])


def test_a_branch_begins_beside_its_live_trunk(tmp_path):
    file = branch_of(tmp_path, {"step": 2}, stage("a", "4ba"))
    branching = parts.At(4, lambda: KillTest(as_script(file), tmp_path).reference)
    train(write(place(tmp_path, "trunk"), stage("a", "6ba"), save_in_background=False), branching)
    parts.assert_same(dict(branching.result.weights), weights_of(tmp_path, "trunk"))


def test_weights_only_is_a_new_run_from_those_weights(tmp_path):
    class First(Callback):
        def fit_start(self, state, logger):
            self.weights = {name: value.clone() for name, value in state.model.state_dict().items()}
            self.moments = len(state.optimizers[0].state)

    whole = trunk_of(tmp_path, stage("a", "4ba"), scheduler=DECAY)
    file = branch_of(tmp_path, {"checkpoint": 1, "weights_only": True}, stage("a", "4ba"), scheduler=DECAY)
    train(file, first := First(), log := parts.Log())
    parts.assert_same(first.weights, weights_of(tmp_path, "trunk", 1))
    assert (first.moments, log.steps, log.batches, log.rates) == (0, whole.steps, whole.batches, whole.rates)
    outcome = KillTest(as_script(file), tmp_path).check(Kill("batch_end", 1), Kill("batch_end", 3))
    parts.assert_same(dict(outcome.weights), weights_of(tmp_path, "branch"))


def test_the_files_settings_count_and_the_optimizers_state_is_the_trunks(tmp_path):
    class Optimizer(Callback):
        def fit_start(self, state, logger):
            (optimizer,) = state.optimizers
            self.groups = [(group["lr"], group["weight_decay"]) for group in optimizer.param_groups]
            self.steps = {int(entry["step"]) for entry in optimizer.state.values()}

    trunk_of(tmp_path, stage("a", "3ba", lr=0.3), scheduler=DECAY)
    optimizer = {"name": "adamw", "lr": 0.02, "weight_decay": 0.5, "param_groups": [{"match": "*.bias", "lr": 0.01}]}
    file = branch_of(tmp_path, {"stage": "s0"}, stage("b", "4ba", scheduler=DECAY), optimizer=optimizer)
    train(file, seen := Optimizer())
    assert (seen.groups, seen.steps) == ([(0.02, 0.5), (0.01, 0.5)], {3})
    KillTest(as_script(file), tmp_path).check(Kill("batch_end", 3))


def test_a_branch_of_a_branch_is_the_run_with_all_their_stages(tmp_path):
    stages = stage(MIXED, "3ba"), stage("b", "2ba"), stage(MIXED, "3ba")
    whole = logged(write(place(tmp_path, "whole"), *stages))
    trunk_of(tmp_path, stages[0])
    train(branch_of(tmp_path, {}, stages[1]))
    log = logged(branch_of(tmp_path, {"run": str(tmp_path / "branch/run")}, stages[2], name="twig"))
    assert log.batches == whole.batches[5:]
    parts.assert_same(weights_of(tmp_path, "twig"), weights_of(tmp_path, "whole"))


def test_a_trunk_and_a_branch_in_a_bucket(tmp_path, bucket):
    def both():
        train(write(place(tmp_path, "trunk"), stage("a", "4ba"), save_folder=f"{bucket.url}/trunk"))
        file = branch_of(tmp_path, {"run": f"{bucket.url}/trunk/", "step": 2}, stage("a", "2ba"))
        train(file, overrides=[f"save_folder={bucket.url}/branch"])
        return [read_weights(f"{bucket.url}/{name}", None, False).tensors for name in ("trunk", "branch")]

    parts.assert_same(*on_ranks(1, both)[0])


def test_scores_and_early_stops_are_the_branchs_own(tmp_path):
    keys = {"eval_datasets": "held_out", "eval_first": True, "eval_interval": "1ba"}
    trunks = command("run", write(place(tmp_path, "trunk"), stage("a", "2ba"), **keys)).output
    stopping = stage("b", "9ba", early_stop={"monitor": "CrossEntropy", "target": 99})
    file = branch_of(tmp_path, {}, stopping, **keys)
    shown = command("run", file).stdout
    assert f"Before training, {trunks.split('finished at batch 2, ')[1]}Stage 1/1 branch0 finished at batch 3," in shown
    assert command("run", file).stdout == shown


class TestMistakes:
    @pytest.fixture(scope="class")
    def folder(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("mistakes")
        trunk_of(folder, stage("a", "3ba"), stage("b", "5ba"), save_num_checkpoints_to_keep=3)
        return folder

    @pytest.mark.parametrize("point", [{"stage": "s0"}, {"stage": "typo"}, {"step": 5}, {"checkpoint": 1}])
    def test_a_point_that_was_not_kept_gets_a_list_of_those_that_were(self, folder, point):
        file = branch_of(folder, point, stage("a", "1ba"))
        result = command("run", file)
        assert result.exit_code == 1
        assert f"a.yaml:{line_of(file, 'start_from')}" in result.output
        kept = "checkpoint 3: step 4, in stage 's1'", "checkpoint 4: step 6, in stage 's1'", "step 8, end of stage 's1'"
        assert all(line in result.output for line in kept)
        assert not (folder / "branch/run").exists()

    @pytest.mark.parametrize(
        ("override", "cause"),
        [
            ("start_from={run: x, stage: s1, step: 8}", "takes one of stage, step and checkpoint"),
            ("start_from.stpe=8", "Did you mean 'step'"),
            ("start_from.step=2ep", "Did you mean 2ba"),
            ("start_from.run=nowhere", "is no folder"),
            ("start_from.run=ftp://host/run", "Cannot keep files at ftp://"),
            ("save_folder=${start_from.run}", "apart from its trunk"),
            ("save_folder=${start_from.run}/branch", "apart from its trunk"),
            ("model.hidden=6", "of another shape"),
        ],
    )
    def test_a_mistake_is_named_and_leaves_the_trunk_alone(self, folder, override, cause):
        before = everything_in(folder / "trunk")
        result = command("run", branch_of(folder, {}, stage("a", "1ba"), name="wrong"), override)
        assert (result.exit_code, cause in result.output) == (1, True), result.output
        assert everything_in(folder / "trunk") == before

    @pytest.mark.parametrize(
        ("given", "keys", "warning"),
        [
            (stage("a", "1ba"), {"seed": 5}, "The trunk's seed is 17"),
            (stage("x", "1ba"), {"datasets": {"x": BASE["datasets"]["a"]}}, "name it a"),
            (stage("a", "1ba"), {"datasets": {"a": BASE["datasets"]["c"]}}, "other arguments than in the trunk"),
            (stage("b", "4ba", name="s1"), {}, "is a new one"),
            (stage("b", "5ba", name="s1"), {}, "trains it a second time"),
        ],
    )
    def test_what_may_repeat_by_accident_gets_a_warning(self, folder, given, keys, warning):
        with pytest.warns(ResumeWarning, match=warning):
            command("plan", branch_of(folder, {}, given, name="warning", **keys))

    def test_a_run_that_began_by_itself_cannot_become_a_branch(self, folder):
        train(write(place(folder, "own"), stage("a", "1ba", name="own0")))
        with pytest.raises(SetupChangedError, match="began without start_from"):
            train(branch_of(folder, {}, stage("a", "1ba"), name="own"))


def test_a_damaged_checkpoint_is_never_begun_from(tmp_path):
    trunk_of(tmp_path, stage("a", "4ba"))
    parts.payloads(tmp_path / "trunk/run")[-1].write_bytes(b"torn")
    result = command("run", branch_of(tmp_path, {"step": 4}, stage("b", "1ba")))
    assert (result.exit_code, "Checkpoint 2 is damaged" in result.output) == (1, True)
    with pytest.warns(ResumeWarning, match="begins at checkpoint 1 of .*, as checkpoint 2 is damaged"):
        assert logged(branch_of(tmp_path, {}, stage("b", "1ba"))).steps == [2]

"""Programs written for Composer, with only the import changed."""

import gc
import shutil
import signal
import warnings
from multiprocessing.process import BaseProcess
from pathlib import Path

import composer
import pytest
import torch
from composer.algorithms import EMA
from composer.callbacks import CheckpointSaver
from composer.core import Timestamp
from composer.loggers import InMemoryLogger
from composer.optim import LinearScheduler
from torch.nn.utils import prune
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader

import composer_ft
from composer_ft import CheckpointError, Preempted, ResumeError, ResumeWarning
from composer_ft.attempts.rewind import rewind
from composer_ft.attempts.verify import verify
from composer_ft.callbacks import Preemption
from composer_ft.checkpoint import loading
from composer_ft.data import ResumableLoader
from composer_ft.schedulers import over_fit
from composer_ft.storage.registry import backend_for
from composer_ft.testing import KillTest
from composer_ft.torch_utils.equality import first_difference
from tests import parts
from tests.parts import Crash, Log, assert_same, crash, weights
from tests.ranks import on_ranks

KINDS = ("ours", "plain")
"""Our trainer, and Composer's without any part of this package."""


def train(folder, *callbacks, length="3ep", data=None, **options):
    options = {"save_interval": "1ep", "schedulers": LinearScheduler(t_max="4ep"), "max_duration": length, **options}
    trainer = parts.trainer(folder, *callbacks, train_dataloader=data or parts.loader(augment=True), **options)
    trainer.fit()
    return trainer


def weights_in(path):
    return dict(torch.load(path, weights_only=False)["state"]["model"])


def names_in(folder, pattern="ep*"):
    return sorted(str(path.relative_to(folder)) for path in folder.glob(pattern))


def dangling(folder):
    return [path for path in folder.rglob("*") if not path.exists()]


# save_folder/<save_filename>


@pytest.mark.parametrize("filename", ["ep{epoch}-ba{batch}-rank{rank}.pt", "steps/{batch}/model.pt", "model.pt"])
@pytest.mark.parametrize("keep", [-1, 2])
def test_checkpoints_are_found_under_composers_names(tmp_path, filename, keep):
    keep = -1 if filename == "model.pt" else keep  # Composer would delete the one file.
    found = []
    for kind in KINDS:
        options = {"save_filename": filename, "save_num_checkpoints_to_keep": keep, "keep_fit_ends": False}
        if kind == "plain":
            del options["keep_fit_ends"]
        train(tmp_path / kind, kind=kind, **options)
        names = names_in(tmp_path / kind, "steps/*/*.pt") + names_in(tmp_path / kind, "*.pt")
        found.append({name: weights_in(tmp_path / kind / name) for name in names})
    assert_same(*found)
    assert len(found[0]) == (2 if filename == "model.pt" else 4 if keep < 0 else 3)


@pytest.mark.slow
def test_links_are_right_after_a_kill_at_any_file_operation(tmp_path):
    def script(folder, probe):
        train(folder, probe, length="4ep", save_num_checkpoints_to_keep=1)
        return {name: Path(folder, name).resolve().name for name in names_in(folder, "*.pt*")}

    test = KillTest(script, tmp_path)
    assert test.sweep([kill for kill in test.points() if kill.at == "file"][-30:-14]) == 16
    outcome = test.check()
    names = {"ep3-ba15-rank0.pt": "ep3-ba15-rank0.pt", "ep4-ba20-rank0.pt": "ep4-ba20-rank0.pt"}
    assert outcome.returned == names | {"latest-rank0.pt": "ep4-ba20-rank0.pt"}


def test_a_restart_mends_the_links_and_a_replaced_run_loses_them(folder):
    train(folder)
    (folder / "ep1-ba5-rank0.pt").unlink()
    shutil.rmtree((folder / "ep2-ba10-rank0.pt").resolve().parent)
    (folder / "manifests/000002.json").unlink()
    train(folder)
    assert (names_in(folder), dangling(folder)) == (["ep1-ba5-rank0.pt", "ep3-ba15-rank0.pt"], [])
    train(folder, length="2ba", autoresume=False, save_overwrite=True)
    assert (names_in(folder), dangling(folder)) == (["ep0-ba2-rank0.pt"], [])


def test_a_repeated_name_goes_back_to_the_older_checkpoint_when_the_newer_is_pruned(folder):
    trainer = train(folder, length="1ep", save_num_checkpoints_to_keep=1)
    first_end = weights(trainer)
    trainer.fit(duration="3ep", reset_time=True)
    assert_same(weights_in(folder / "ep1-ba5-rank0.pt"), first_end)


def test_real_files_stay_and_nothing_is_written_through_a_link(folder, notices):
    folder.mkdir()
    (folder / "ep1-ba5-rank0.pt").write_bytes(b"mine")
    trainer = train(folder, autoresume=False, save_overwrite=True)
    assert (folder / "ep1-ba5-rank0.pt").read_bytes() == b"mine"
    assert any("was not written by this run" in line for line in notices())
    trainer.save_checkpoint(str(folder / "ep3-ba15-rank0.pt"), weights_only=True)
    trainer.close()
    train(folder, autoresume=False, save_overwrite=True, save_weights_only=True)
    assert [
        finding.is_good
        for finding in verify(backend_for(folder), lambda store, manifest: loading.whole(store, manifest, False, {}))
    ] == [True] * 4


def test_links_are_not_taken_for_composers_checkpoints(folder, tmp_path):
    final = weights(train(folder, save_latest_filename=None))
    rewind(backend_for(folder), backend_for(tmp_path / "rewound"), 2)
    assert_same(weights(train(tmp_path / "rewound")), final)
    assert names_in(tmp_path / "rewound") == ["ep2-ba10-rank0.pt", "ep3-ba15-rank0.pt"]
    for path in (folder / "manifests", *folder.glob("0*")):
        shutil.rmtree(path)
    assert_same(weights(train(folder, autoresume=False, save_latest_filename=None)), final)


def test_shards_get_composers_folder_name_and_can_be_resumed_and_saved_by_hand(folder, tmp_path):
    def run(folder, *callbacks, **options):
        data = ResumableLoader(parts.Numbered(40, augment=True), 4)
        return train(folder, *callbacks, data=data, save_interval="4ba", **parts.fsdp2(), **options)

    def script():
        run(folder, length="8ba", autoresume=False).close()
        trainer = run(folder, length="12ba", autoresume=False, load_path=str(folder / "ep0-ba8"))
        assert_same(weights(trainer), weights(run(tmp_path / "reference", length="12ba")))
        with torch.no_grad():
            next(trainer.state.model.parameters()).zero_()
        trainer.save_checkpoint_to_save_folder()
        loaded = parts.trainer(None, load_path=str(folder / "latest-rank0.pt"), load_weights_only=True, **parts.fsdp2())
        assert_same(weights(loaded), weights(trainer))

    on_ranks(2, script)
    assert names_in(folder, "ep*/.metadata") == ["ep0-ba4/.metadata", "ep0-ba8/.metadata", "ep1-ba12/.metadata"]


# Resuming by hand


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("steps", "name"), [(7, "latest-rank0.pt"), (8, "ep1-ba7-rank{rank}.pt"), (11, "0*/ep2-ba10-rank0.pt")]
)
def test_resuming_by_hand_ends_on_the_same_bits_and_deletes_nothing(folder, steps, name, overwrite):
    options = {"autoresume": False, "save_interval": "1ba" if steps < 10 else "1ep"}
    crash(train, folder, after=steps, **options)
    earlier = {path: path.read_bytes() for path in parts.payloads(folder)}
    options |= {"load_path": str(next(folder.glob(name), folder / name)), "save_overwrite": overwrite}
    options |= {"length": "4ep", "save_num_checkpoints_to_keep": 1}
    log = Log()
    reference = weights(train(None, length="4ep"))
    assert_same(weights(train(folder, log, **options)), reference)
    assert log.steps == list(range(steps - 1, 20))
    assert {path: path.read_bytes() for path in parts.payloads(folder)[:-2]} == earlier


@pytest.mark.parametrize("keeps_load_path", [False, True])
@pytest.mark.parametrize("scheduler", ["composer", "torch", "over_fit"])
def test_a_run_resumed_by_hand_goes_on_under_autoresume(folder, keeps_load_path, scheduler):
    def script(folder, log, **options):
        net = parts.model()
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.1)
        schedulers = {"composer": LinearScheduler(), "over_fit": over_fit(LinearScheduler())}.get(scheduler)
        options |= {"net": net, "optimizers": optimizer, "schedulers": schedulers or StepLR(optimizer, 1, 0.5)}
        return weights(train(folder, log, length="4ep", save_interval="1ba", **options))

    by_hand = {"load_path": str(folder / "latest-rank0.pt")}
    crash(script, folder, after=6, autoresume=False)  # At an epoch's last batch, before that epoch has ended.
    crash(script, folder, after=8, autoresume=False, **by_hand)
    log = Log()
    assert_same(script(folder, log, **(by_hand if keeps_load_path else {})), script(None, Log()))
    assert log.steps == list(range(12, 20))


def test_by_hand_a_duration_is_added_and_the_scripts_edits_stay_as_on_composer(tmp_path):
    def script(kind, log):
        folder = tmp_path / kind
        trainer = parts.trainer(folder, log, kind=kind, autoresume=False, load_path=str(folder / "latest-rank0.pt"))
        assert trainer.state.timestamp.batch == 10
        trainer.state.optimizers[0].param_groups[0]["lr"] = 0.01
        trainer.state.model.module[0].bias.data.zero_()
        trainer.fit(train_dataloader=parts.loader(augment=True), duration="1ep")
        return weights(trainer), log.steps, log.rates

    for kind in KINDS:
        train(tmp_path / kind, kind=kind, length="2ep", schedulers=None)
    assert_same(*(script(kind, Log()) for kind in KINDS))


def test_a_stop_within_an_evaluation_is_resumed_by_hand_with_that_evaluation(folder):
    options = {"eval_dataloader": parts.loader(8, augment=True), "eval_interval": "3ba", "autoresume": False}
    with pytest.raises(Preempted):
        train(folder, parts.Sends(signal.SIGTERM, "eval_batch_end", 1), **options)
    resumed = train(folder, load_path=str(folder / "latest-rank0.pt"), **options)
    assert_same(weights(resumed), weights(train(None, **options)))


@pytest.mark.parametrize("first", KINDS)
def test_later_checkpoints_are_in_the_way_as_on_composer_and_are_never_deleted(folder, first):
    final = weights(train(folder, kind=first))
    files = parts.files_in(folder)
    options = {"autoresume": False, "load_path": str(folder / "ep1-ba5-rank0.pt")}
    for kind in KINDS:
        with pytest.raises(FileExistsError):
            train(folder, kind=kind, **options)
    assert parts.files_in(folder) == files

    earlier = {path.resolve(): path.read_bytes() for path in folder.glob("ep*")}
    train(folder, length="2ep", save_overwrite=True, **options)
    assert {path: path.read_bytes() for path in earlier} == earlier
    with pytest.warns(ResumeWarning, match="allowed changes"):
        assert_same(weights(train(folder, allow_changes=["duration"])), final)


@pytest.mark.parametrize("steps", [6, 8])
def test_a_load_path_from_another_run_goes_on_in_its_data(folder, tmp_path, steps):
    crash(train, folder, after=steps, save_interval="1ba")
    options = {"load_path": str(folder / "latest-rank0.pt"), "save_interval": "1ba"}
    crash(train, tmp_path / "other", after=4, **options)
    assert_same(weights(train(tmp_path / "other", **options)), weights(train(None)))


def test_a_used_folder_is_refused_with_composers_error_and_ours(folder):
    train(folder, length="1ep")
    for kind in (FileExistsError, ResumeError):
        with pytest.raises(kind, match=r"save_overwrite=True .* deletes the old run's checkpoints"):
            train(folder, autoresume=False)


# save_checkpoint_to_save_folder() outside a fit


def edits_between_fits(folder, log, kind="ours", **options):
    """Halving would show if it were done twice, and pruning changes the model's keys."""
    trainer = parts.trainer(folder, log, kind=kind, save_interval="1ep", **options)
    seen = []

    def save():
        trainer.save_checkpoint_to_save_folder()
        assert_same(weights_in(trainer.saved_checkpoints[-1]), weights(trainer))
        seen.append(weights(trainer))

    layers = trainer.state.model.module
    if kind == "ours":  # Composer's save takes a dummy step on a new optimizer.
        save()
    trainer.fit(train_dataloader=parts.loader(), duration="1ep")
    layers[0].weight.data /= 2
    prune.l1_unstructured(layers[0], "weight", 0.5)
    save()
    trainer.fit(duration="2ep")
    prune.remove(layers[0], "weight")
    layers[4].weight.data /= 2
    save()
    for name in ("latest-rank0.pt", "ep3-ba15-rank0.pt"):
        assert_same(weights_in(folder / name), weights(trainer))
    return seen, len(trainer.saved_checkpoints), len(parts.files_in(folder)), dangling(folder)


def test_a_save_outside_a_fit_holds_the_present_weights_as_on_composer(tmp_path):
    ours, theirs = (edits_between_fits(tmp_path / kind, Log(), kind) for kind in KINDS)
    assert_same(ours[0][1], theirs[0][0])
    assert ours[1] == 1 + theirs[1]


@pytest.mark.slow
def test_saves_outside_a_fit_replay_exactly_wherever_a_kill_comes(tmp_path, full_sweep):
    test = KillTest(edits_between_fits, tmp_path)
    kills = [kill for kill in test.points() if kill.at in ("file", "write", "exit")]
    assert test.sweep(kills if full_sweep else kills[::-8]) > 10


def test_saves_outside_a_fit_are_pruned_and_go_with_their_run(folder):
    trainer = train(folder, length="1ep", save_num_checkpoints_to_keep=1)
    for _ in range(3):
        trainer.save_checkpoint_to_save_folder()
    assert (names_in(folder, "extra/*"), len(trainer.saved_checkpoints)) == (["extra/after-000001-ba5-3"], 2)
    trainer.close()
    train(folder, length="2ba", autoresume=False, save_overwrite=True)
    assert (names_in(folder, "extra/*"), dangling(folder)) == ([], [])


def test_a_save_after_a_failed_fit_is_written_and_does_not_disturb_the_restart(folder):
    trainer = parts.trainer(folder, Log(crash_at=3), train_dataloader=parts.loader(augment=True), max_duration="1ep")
    with pytest.raises(Crash):
        trainer.fit()
    trainer.save_checkpoint_to_save_folder()
    assert_same(weights_in(folder / "ep0-ba3-rank0.pt"), weights(trainer))
    trainer.close()
    options = {"length": "1ep", "schedulers": None}
    assert_same(weights(train(folder, **options)), weights(train(None, **options)))


def test_a_model_with_a_new_layer_is_saved_and_resumed_by_hand_on_two_ranks(folder):
    def script():
        saver = CheckpointSaver(folder / "weights", weights_only=True)
        trainer = train(folder, saver, length="1ep", data=ResumableLoader(parts.Numbered(), 4), autoresume=False)
        trainer.state.model.module.module[0].weight.data.fill_(7)
        trainer.state.model.module.module.append(torch.nn.LayerNorm(parts.CLASSES))
        trainer.save_checkpoint_to_save_folder()
        saved, path = weights(trainer), trainer.saved_checkpoints[-1]
        trainer.close()

        net = parts.model()
        net.module.append(torch.nn.LayerNorm(parts.CLASSES))
        options = {"load_path": str(folder / "latest-rank0.pt"), "autoresume": False, "save_num_checkpoints_to_keep": 1}
        optimizer = torch.optim.AdamW(net.module[:-1].parameters())
        trainer = parts.trainer(folder, net=net, optimizers=optimizer, **options)
        assert_same(weights(trainer), saved)
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(), 4), duration="1ep")
        assert_same(weights_in(path), saved)

    on_ranks(2, script)
    assert (names_in(folder / "weights"), dangling(folder)) == (["ep1-ba5-rank0.pt"], [])


def test_a_bucket_takes_extra_saves_and_is_said_to_be_pruned(bucket, notices):
    def script():
        for _ in range(2):
            trainer = train(bucket.url, length="1ep", save_num_checkpoints_to_keep=2)
            trainer.save_checkpoint_to_save_folder()
            paths = trainer.saved_checkpoints
            trainer.close()
        train(f"{bucket.url}/keeps-all", length="1ba")
        return paths, [line for line in notices() if f"deletes older checkpoints from {bucket.url}" in line]

    ((paths, lines),) = on_ranks(1, script)
    assert (len(paths), len(lines)) == (2, 2)
    assert [key for key in bucket.keys("extra") if key.endswith(".pt")] == [paths[1].removeprefix(f"{bucket.url}/")]


# Composer's own saver


@pytest.mark.parametrize("update_interval", ["1ba", "1ep"])
@pytest.mark.parametrize("place", ["weights", "."])
def test_a_second_saver_writes_beside_a_run_that_stays_exact(tmp_path, update_interval, place):
    def script(folder, log, kind="ours", has_saver=True):
        saver = CheckpointSaver(folder / place, "w{batch}.pt", save_interval="1ba", weights_only=True)
        algorithm = EMA(half_life=None, smoothing=0.5, update_interval=update_interval)
        trainer = train(folder, log, *[saver][:has_saver], kind=kind, algorithms=algorithm, save_interval="4ba")
        return weights(trainer), algorithm.state_dict()["ema_model"]

    for steps in (3, 7, 2):  # The first comes before the trainer's first checkpoint.
        crash(script, tmp_path / "run", after=steps)
    result = script(tmp_path / "run", Log())
    assert_same(result, script(tmp_path / "without", Log(), has_saver=False))
    assert len(names_in(tmp_path / "run" / place, "w*.pt")) == 15
    if update_interval == "1ba":
        script(tmp_path / "plain", Log(), kind="plain")
        for batch in range(1, 16):
            assert_same(*(weights_in(tmp_path / run / place / f"w{batch}.pt") for run in ("run", "plain")))


@pytest.mark.parametrize(
    ("place", "of_the_trainer", "target"),
    [
        (".", "latest-rank{rank}.pt", "ep0-ba2-rank0.pt"),
        (".", "latest-rank0.pt", "ep0-ba2-rank0.pt"),
        ("../{run_name}", "latest-rank{rank}.pt", "ep0-ba2-rank0.pt"),
        (".", None, "w3.pt"),
        (".", "newest.pt", "w3.pt"),
        ("weights", "latest-rank{rank}.pt", "w3.pt"),
    ],
)
def test_a_second_saver_leaves_the_trainer_its_link_to_the_latest(folder, place, of_the_trainer, target):
    saver = CheckpointSaver(folder / place, "w{batch}.pt", save_interval="1ba", weights_only=True)
    options = {"save_interval": "2ba", "save_latest_filename": of_the_trainer, "save_in_background": False}
    with pytest.raises(Crash):
        train(folder, saver, Log(crash_at=4), run_name=folder.name, **options)
    assert (folder / place.format(run_name=folder.name) / "latest-rank0.pt").readlink().name == target


def test_a_saver_stands_for_the_save_arguments_however_its_folder_is_spelled(tmp_path, monkeypatch):
    monkeypatch.setenv("RUN_NAME", "named")
    saver = CheckpointSaver(tmp_path / "{run_name}", save_interval="3ba")
    train(tmp_path / "named", saver, run_name=None)
    assert Path(saver.saved_checkpoints[0]).name == "ep0-ba3-rank0.pt"


def test_a_kill_test_passes_with_a_second_saver(tmp_path):
    def script(folder, probe):
        saver = CheckpointSaver(folder / "more", save_interval="1ba", num_checkpoints_to_keep=2)
        train(folder, probe, saver, length="1ep", save_interval="3ba")

    test = KillTest(script, tmp_path)
    assert test.sweep([kill for kill in test.points() if kill.at == "batch_end"]) == 5


def test_a_second_saver_still_refuses_another_runs_files(folder, tmp_path):
    train(None, CheckpointSaver(tmp_path / "weights"), length="1ep")
    for _ in range(2):
        with pytest.raises(FileExistsError):
            train(folder, CheckpointSaver(tmp_path / "weights"))


def test_a_second_saver_rotates_its_files_through_a_retry(folder):
    saver = CheckpointSaver(folder / "more", save_interval="1ba", num_checkpoints_to_keep=2)
    trainer = parts.trainer(folder, Log(crash_at=5), saver, save_interval="3ba", max_duration="7ba")
    with pytest.raises(Crash):
        trainer.fit(train_dataloader=parts.loader())
    trainer.fit()
    assert names_in(folder / "more") == ["ep1-ba6-rank0.pt", "ep1-ba7-rank0.pt"]


@pytest.mark.parametrize("names_the_folder", [False, True])
def test_a_saver_stands_for_the_save_arguments(folder, names_the_folder):
    def script(log):
        saver = CheckpointSaver(folder, "{batch}.pt", save_interval="3ba")
        trainer = train(folder if names_the_folder else None, log, saver, length="2ep", autoresume=True)
        return weights(trainer), [Path(path).name for path in saver.saved_checkpoints]

    crash(script, after=8)
    log = Log()
    assert_same(script(log), (weights(train(None, length="2ep")), ["3.pt", "6.pt", "9.pt", "10.pt"]))
    assert log.steps == [6, 7, 8, 9]


@pytest.mark.parametrize(
    "options",
    [
        {"save_weights_only": True},
        {"save_ignore_keys": ["state/optimizers", "rng"]},
        {"save_filename": "ep{epoch}.tar.gz", "save_latest_filename": "latest.tar.gz"},
        {"save_filename": "ep{epoch}.pt.gz", "save_latest_filename": None},
        {"save_num_checkpoints_to_keep": 0},
    ],
)
def test_what_only_composers_saver_can_write_is_left_to_it_unless_the_run_is_to_resume(tmp_path, notices, options):
    found = []
    for kind in KINDS:
        paths = train(tmp_path / kind, kind=kind, autoresume=False, **options).saved_checkpoints
        loaded = [weights(parts.trainer(None, kind=kind, load_path=path, load_weights_only=True)) for path in paths]
        found.append((names_in(tmp_path / kind, "*"), loaded))
    assert_same(*found)
    assert len([line for line in notices() if "cannot be resumed exactly" in line]) == 1
    with pytest.raises(ValueError, match=r"restart needs|nothing to resume"):
        train(tmp_path / "refused", **options)


# The rest


def test_composers_trainer_can_be_replaced_by_ours(folder, monkeypatch):
    options = {"eval_dataloader": parts.loader(4), "length": "2ep"}
    reference = weights(train(None, **options))
    for module in (composer, composer.trainer, composer.trainer.trainer):
        monkeypatch.setattr(module, "Trainer", composer_ft.Trainer)
    crash(train, folder, after=7, kind="plain", **options)
    assert_same(weights(train(folder, kind="plain", **options)), reference)


def test_auto_log_hparams_logs_what_was_given(folder):
    options = {"save_overwrite": True, "save_num_checkpoints_to_keep": 3, "save_filename": "{batch}.pt"}
    logged = {}
    for kind, own in [("ours", {"total_duration": "9ep", "allow_changes": {"lr"}}), ("plain", {})]:
        logger = InMemoryLogger()
        parts.trainer(folder, Log(), kind=kind, loggers=logger, auto_log_hparams=True, **options, **own).close()
        logged[kind] = logger.hyperparameters
    ours, theirs = logged.values()
    assert {name: ours[name] for name in ours if name in theirs} == {
        name: theirs[name] for name in theirs if name in ours
    }
    assert (ours["save_folder"], ours["autoresume"], ours["callbacks"]) == (str(folder), True, ["Log"])
    assert (ours["total_duration"], ours["allow_changes"], ours["keep_fit_ends"]) == ("9ep", ["lr"], True)


@pytest.mark.parametrize("writer", ["ours", "stock", "plain"])
@pytest.mark.parametrize("reader", ["ours", "stock", "plain"])
def test_loading_warns_of_no_callback_of_ours(folder, tmp_path, writer, reader):
    train(folder, kind=writer, length="1ep", loggers=InMemoryLogger())
    with warnings.catch_warnings(record=True, action="always") as caught:
        options = {"load_path": str(folder / "latest-rank0.pt"), "loggers": InMemoryLogger()}
        parts.trainer(tmp_path / "new", Log(), kind=reader, **options)
    missing = {str(warning.message).split()[0] for warning in caught if "state_dict" in str(warning.message)}
    # The script has asked Composer's trainer for a ledger, and that checkpoint has none.
    assert missing == ({"Log", "FitTracker"} if (writer, reader) == ("plain", "stock") else {"Log"})


def test_a_clock_in_mid_epoch_without_a_checkpoint_warns_of_none():
    logs = [Log(), Log()]
    for kind, log in zip(KINDS, logs, strict=True):
        trainer = parts.trainer(None, log, kind=kind, train_dataloader=parts.loader(shuffle=False))
        trainer.state.timestamp = Timestamp(batch=2, batch_in_epoch=2)
        trainer.fit(duration="1ba")
        trainer.fit(duration="3ba")
    assert logs[0].batches == logs[1].batches


def test_composers_checkpoint_in_mid_epoch_still_warns_of_the_order(folder):
    crash(train, folder, after=3, kind="plain", save_interval="2ba")
    with pytest.warns(ResumeWarning, match="does not hold this epoch's order"):
        train(None, load_path=str(folder / "latest-rank0.pt"))


@pytest.mark.parametrize("has_own_generator", [False, True])
def test_the_bits_differ_from_composers_only_by_its_first_look_at_an_evaluator(has_own_generator):
    ends = []
    for kind in KINDS:
        generator = torch.Generator() if has_own_generator else None
        ends.append(weights(train(None, kind=kind, eval_dataloader=DataLoader(parts.Numbered(4), generator=generator))))
    assert (first_difference(*ends) is None) == has_own_generator


def in_the_process():
    handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)]
    return BaseProcess.start, {*warnings.filters}, handlers, composer.trainer.trainer.extract_hparams


@pytest.mark.parametrize("kind", parts.BOTH)
@pytest.mark.parametrize("ending", ["closed", "dropped", "refused"])
def test_no_patch_outlives_the_trainers(tmp_path, kind, ending):
    def script():
        gc.unfreeze()
        for left_open in [value for value in gc.get_objects() if type(value) is Preemption]:  # By other tests.
            left_open.close(None, None)
        train(tmp_path / "warm", kind="plain", length="1ba").close()  # Composer sets filters of its own.
        before = in_the_process()
        crash(train, tmp_path / "run", after=7, kind=kind)
        gc.collect()
        trainers = [train(tmp_path / name, kind=kind, length="3ep") for name in ("run", "other")]
        trainers.pop().close()
        assert BaseProcess.start is not before[0]
        if ending == "closed":
            trainers[0].close()
        else:
            trainers.clear()
        if ending == "refused":
            with pytest.raises((FileNotFoundError, CheckpointError)):
                parts.trainer(tmp_path / "new", kind=kind, load_path=str(tmp_path / "missing.pt"))
        gc.collect()
        assert in_the_process() == before

    on_ranks(1, script)

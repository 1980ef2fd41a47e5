"""What stays of many checkpoints and many fits, and what a save then costs."""

import json
import shutil
import signal

import pytest

from composer_ft import CheckpointError, ResumeWarning
from composer_ft.storage import fit_archive, listing
from composer_ft.storage.local import LocalBackend
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.curriculum.files import command
from tests.parts import Log, assert_same, crash


def script(folder, *callbacks, fits=("12ba",), **options):
    trainer = parts.trainer(folder, *callbacks, **options)
    for duration in fits:
        trainer.fit(train_dataloader=parts.loader(), duration=duration)
    trainer.close()
    return parts.weights(trainer)


@pytest.mark.parametrize(("every", "kept"), [("5ba", [5, 10, 12]), ("1 epoch", [5, 10, 12]), ("14sp", [4, 7, 11, 12])])
def test_keep_every_keeps_the_same_steps_whenever_the_saves_come(tmp_path, every, kept):
    def listed(folder, probe):
        script(folder, probe, keep_every=every, save_num_checkpoints_to_keep=1, keep_fit_ends=False)
        return parts.saved_steps(folder)

    assert KillTest(listed, tmp_path).check(Kill("batch_end", 3, signal.SIGTERM), Kill("write", 5)).returned == kept


@pytest.mark.parametrize("every", ["10min", "0ba", "0.5ep", 2.5])
def test_keep_every_refuses_what_it_cannot_keep(folder, every):
    with pytest.raises(ValueError, match="keep_every takes"):
        parts.trainer(folder, keep_every=every, save_num_checkpoints_to_keep=1)


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({"save_interval": "auto"}, "thousands a day"),
        ({"save_interval": "10min"}, "144 a day"),
        ({"save_interval": "2ba"}, "2,500 in this fit"),
        ({"save_interval": "100ba"}, None),
        ({"save_interval": "auto", "save_num_checkpoints_to_keep": 2}, None),
    ],
)
def test_a_default_that_keeps_a_great_many_says_so_at_the_start(folder, notices, options, count):
    crash(script, folder, after=1, fits=["1000ep"], **options)
    said = [line for line in notices() if line.startswith("All checkpoints are kept")]
    assert [count in line for line in said] == ([True] if count else [])


def test_prune_frees_space_and_spares_what_a_restart_needs(folder):
    crash(script, folder, after=11, fits=("4ba", "8ba"))
    result = command("prune", folder, "--keep", 2)
    assert (result.output, parts.saved_steps(folder)) == ("Checkpoints deleted: 2. Kept: 5, 4, 2.\n", [4, 8, 10])
    assert len(parts.payloads(folder)) == 3 and all(path.exists() for path in folder.iterdir())
    assert_same(script(folder, fits=("4ba", "8ba")), script(None, fits=("4ba", "8ba")))


@pytest.mark.filterwarnings("ignore:Falling back")
def test_prune_keeps_the_newest_good_checkpoint(folder):
    crash(script, folder, after=7)
    parts.payloads(folder)[-1].write_bytes(b"")
    command("prune", folder, "--keep", 1)
    assert parts.saved_steps(folder) == [4, 6]


def test_checkpoints_that_are_gone_are_never_a_fresh_start(folder):
    crash(script, folder, after=5)
    for path in (*folder.glob("0*"), folder / "manifests"):
        shutil.rmtree(path)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"are gone.*had saved batch 4"):
            script(folder, log := Log())
    shutil.rmtree(folder / "attempts")
    script(folder, log)
    assert log.steps[0] == 0


def test_a_save_lists_no_more_names_as_checkpoints_pile_up(folder, monkeypatch):
    def counting(backend, name=""):
        found = names(backend, name)
        listed[len(log.steps) > 30] += len(found)
        return found

    names = LocalBackend.names
    listed = [0, 0]
    log = Log()
    monkeypatch.setattr(listing, "_NAMES_FOR_EACH_SAVE", 2)
    monkeypatch.setattr(LocalBackend, "names", counting)
    script(folder, log, fits=["60ba"], save_interval="1ba", keep_every=2, save_num_checkpoints_to_keep=1)
    assert listed[1] < 1.5 * listed[0]
    assert len(parts.saved_steps(folder)) == len(parts.payloads(folder)) == 31


@pytest.fixture
def few_inline(monkeypatch):
    monkeypatch.setattr(fit_archive, "MOST_RECORDS_INLINE", 2)


def many_fits(folder, *callbacks, **options):
    return script(folder, *callbacks, fits=["2ba"] * 7, save_interval="1ba", **options)


def test_a_checkpoint_does_not_grow_with_the_fits_before_it(folder, few_inline):
    many_fits(folder)
    for pattern in ("manifests/*.json", "0*/*.pt"):
        sizes = [path.stat().st_size for path in sorted(folder.glob(pattern))]
        assert sizes[-1] < 1.02 * sizes[5]
    assert len(list(folder.glob("fits/*"))) == 6
    found = json.loads(command("status", "--json", folder).output)
    assert (len(found["fits"]), found["checkpoints"][-1]["fit"]) == (7, "fit 7")


def test_such_a_run_is_exact_under_kills(tmp_path, few_inline, full_sweep):
    test = KillTest(many_fits, tmp_path)
    # The third write of the fifth save is that of the first archived record.
    test.check(Kill("batch_end", 5), Kill("write", 3), Kill("batch_end", 4))
    if full_sweep:
        test.sweep(kill for kill in test.points() if kill.at in ("file", "write"))


def test_it_can_be_rewound_and_resumed_by_composers_trainer(folder, tmp_path, few_inline):
    crash(many_fits, folder, after=12)
    command("rewind", folder, tmp_path / "new", "--checkpoint", 9)
    assert_same(many_fits(tmp_path / "new"), many_fits(None))
    many_fits(folder, log := Log(), kind="stock", save_overwrite=True)
    assert log.steps == [11, 12, 13]


def test_an_altered_record_is_damage(folder, few_inline):
    crash(many_fits, folder, after=12)
    path = sorted(folder.glob("fits/*"))[-1]
    path.write_text(path.read_text().replace('"finished": true', '"finished": false'))
    with pytest.warns(ResumeWarning, match=r"(?s)Falling back to checkpoint 10 .*missing or altered"):
        assert_same(many_fits(folder), many_fits(None))
    assert command("verify", folder).exit_code == 0

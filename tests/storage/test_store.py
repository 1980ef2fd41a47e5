"""Damage, a full disk and retention, on real folders."""

import errno
import json
import os
import resource
import shutil
from pathlib import Path

import pytest

from composer_ft import CheckpointError, ResumeWarning
from composer_ft.storage import manifest
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.parts import Log, assert_same, crash


def script(folder, log, fits=1, **options):
    trainer = parts.trainer(folder, log, **options)
    for first in range(fits):
        trainer.fit(train_dataloader=parts.loader(first=first), duration="2ep")
    return parts.weights(trainer)


def manifests(folder):
    return sorted((folder / "manifests").iterdir())


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        *(
            (pattern, damage)
            for pattern in ("000003-*/*.pt", "000003-*/*.state")
            for damage in (truncate, flip_a_bit, Path.unlink)
        ),
        ("manifests/000003.json", truncate),
        ("manifests/000003.json", flip_a_bit),
    ],
)
@pytest.mark.quick
def test_the_newest_good_checkpoint_is_used_and_named(folder, pattern, damage):
    crash(script, folder, after=7)
    damage(*folder.glob(pattern))
    log = Log()
    with pytest.warns(ResumeWarning, match=r"(?s)Falling back to checkpoint 2 .*ba4-rank0.pt.*checkpoint 3: "):
        assert_same(script(folder, log), script(None, Log()))
    assert log.steps[0] == 4
    assert not list(folder.glob("000003-*"))


def test_a_damaged_checkpoint_does_not_count_as_one_that_is_kept(folder):
    crash(script, folder, after=7, save_num_checkpoints_to_keep=2)
    flip_a_bit(parts.payloads(folder)[-1])
    with pytest.warns(ResumeWarning, match="Falling back"):
        crash(script, folder, after=3, save_num_checkpoints_to_keep=2)
    assert [path.name for path in manifests(folder)] == ["000002.json", "000004.json"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: [truncate(path) for path in parts.payloads(folder)],
        lambda folder: shutil.rmtree(folder / "manifests"),
    ],
)
@pytest.mark.quick
def test_without_a_good_checkpoint_the_run_stops_and_never_starts_over(folder, damage):
    crash(script, folder, after=7)
    damage(folder)
    files = parts.files_in(folder)
    with pytest.raises(CheckpointError, match=r"No checkpoint in .* is good"):
        script(folder, Log())
    assert parts.files_in(folder) == files


def test_a_folder_that_cannot_be_read_is_not_a_fresh_run(folder):
    folder.mkdir()
    (folder / "manifests").symlink_to("manifests")
    with pytest.raises(CheckpointError, match="Cannot read the run"):
        script(folder, Log())


def test_a_newer_format_is_refused_and_not_taken_for_damage(folder, monkeypatch):
    crash(script, folder, after=3)
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", manifest.FORMAT_VERSION + 1)
        crash(script, folder, after=3)
    with pytest.raises(CheckpointError, match="Upgrade composer_ft"):
        script(folder, Log())


def test_a_damaged_fit_end_stops_the_run_and_names_the_fix(folder):
    crash(script, folder, after=13, fits=2)
    flip_a_bit(*folder.glob("*/ep2-ba10-*.pt"))
    with pytest.raises(CheckpointError, match="keep_fit_ends=False"):
        script(folder, Log(), fits=2)
    assert_same(script(folder, Log(), fits=2, keep_fit_ends=False), script(None, Log(), fits=2))


def test_a_write_that_the_disk_refuses_leaves_the_last_checkpoint_whole(folder):
    crash(script, folder, after=5)
    files = parts.files_in(folder)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"Cannot write checkpoint 3 .*Checkpoint 2 is intact"):
            script(folder, Log())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert parts.files_in(folder) == files
    assert_same(script(folder, Log()), script(None, Log()))


def test_a_full_disk_that_shows_only_at_the_sync_is_named(folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CheckpointError, match=r"No space left on device.*Free some space"):
        script(folder, Log())
    assert parts.files_in(folder) == {}


@pytest.mark.parametrize(("keep_fit_ends", "kept"), [(True, [10, 16, 18, 20]), (False, [18, 20])])
def test_retention_holds_across_restarts_and_torn_writes_go(tmp_path, keep_fit_ends, kept):
    def listing(folder, probe):
        (folder / "notes").mkdir(parents=True, exist_ok=True)
        script(folder, probe, fits=2, save_num_checkpoints_to_keep=2, keep_fit_ends=keep_fit_ends)
        batches = [int(path.name.split("-")[1][2:]) for path in parts.payloads(folder)]
        return batches, len(manifests(folder)), len(list(folder.iterdir())), (folder / "latest-rank0.pt").resolve().name

    outcome = KillTest(listing, tmp_path).check(*(Kill("write", count) for count in (1, 4, 5, 6, 9)))
    assert outcome.returned == (kept, len(kept), 2 * len(kept) + 5, "ep4-ba20-rank0.pt")


def test_a_folder_can_be_moved_and_its_link_is_never_trusted(tmp_path):
    crash(script, tmp_path / "old", after=7)
    folder = (tmp_path / "old").rename(tmp_path / "new place é")
    (folder / "latest-rank0.pt").unlink()
    (folder / "latest-rank0.pt").symlink_to(parts.payloads(folder)[0])
    for path in manifests(folder):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True))
    log = Log()
    assert_same(script(folder, log), script(None, Log()))
    assert log.steps[0] == 6


def test_of_two_writers_the_one_that_comes_second_stops(folder):
    late = parts.trainer(folder)
    crash(script, folder, after=5)
    files = parts.files_in(folder)
    with pytest.raises(CheckpointError, match="Another process"):
        late.fit(train_dataloader=parts.loader(), duration="2ep")
    assert parts.files_in(folder) == files


def test_fit_ends_that_pile_up_are_pointed_out(folder):
    trainer = parts.trainer(folder, train_dataloader=parts.loader())
    with pytest.warns(ResumeWarning, match="end checkpoints of 20 fits") as caught:
        for _ in range(22):
            trainer.fit(duration="1ba")
    assert len([warning for warning in caught if warning.category is ResumeWarning]) == 1

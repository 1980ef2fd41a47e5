"""What a restart reads, and the memory that it takes."""

import io
import re
from collections import Counter
from pathlib import Path

import pytest
import xxhash

from composer_ft import CheckpointError
from composer_ft.data import ResumableLoader
from composer_ft.storage import verified_read
from composer_ft.storage.local import LocalBackend
from composer_ft.storage.manifest import FileEntry
from tests import parts
from tests.parts import Log, crash
from tests.ranks import on_ranks


def script(folder, log, fits=1, net=None, **options):
    trainer = parts.trainer(folder, log, net=net and net(), **options)
    for first in range(fits):
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(first=first), 4), duration="4ba")


@pytest.mark.parametrize("is_sharded", [False, True])
def test_each_file_is_opened_once_by_each_rank_that_needs_it(folder, monkeypatch, is_sharded):
    def restart():
        options, opened, read = parts.fsdp2() if is_sharded else {}, Counter(), LocalBackend.read
        crash(script, folder, after=3, save_in_background=False, **options)
        monkeypatch.setattr(LocalBackend, "read", lambda files, name: opened.update([name]) or read(files, name))
        script(folder, Log(), **options)
        return {name.split("/")[1]: count for name, count in opened.items() if name.startswith("0")}

    for rank, opened in enumerate(on_ranks(2, restart)):
        own = ["outline.state", ".metadata", f"__{rank}_0.distcp"] if is_sharded else ["ep0-ba2-rank0.pt"][rank:]
        assert opened == dict.fromkeys([*own, "resume.state"], 1)


@pytest.mark.parametrize(("fits", "in_background"), [(1, True), (2, False)])
def test_a_restart_peaks_no_higher_than_a_fresh_start(tmp_path, fits, in_background):
    def large():
        return parts.large_model(width=1024)

    def growth(folder, crash_at):
        def kilobytes(name):
            return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

        def measure():
            Path("/proc/self/clear_refs").write_text("5")
            before = kilobytes("VmRSS")
            crash(script, folder, after=crash_at, fits=fits, net=large, save_in_background=in_background)
            return kilobytes("VmHWM") - before

        return on_ranks(1, measure)[0]

    def ratio(folder):
        fresh = growth(folder, 4 * fits - 1)
        return growth(folder, 2) / fresh

    # What malloc holds back moves each peak by a tenth. A checkpoint that stayed in memory would add a half each time.
    assert any(ratio(tmp_path / str(trial)) < 1.1 for trial in range(3))


def test_a_checkpoint_that_changes_after_it_was_verified_is_not_loaded(folder):
    crash(script, folder, after=7, fits=2)
    trainer, newest = parts.trainer(folder), parts.payloads(folder)[-1]
    trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(), 4), duration="4ba")
    newest.write_bytes(newest.read_bytes().replace(b"exp_avg_sq", b"exp_avg_SQ"))
    with pytest.raises(CheckpointError, match="changed since it was verified"):
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(first=1), 4), duration="4ba")


def test_bytes_that_were_freed_are_never_read_as_zeros():
    content = bytes(range(256)) * 2048
    entry = FileEntry("payload", "file", len(content), xxhash.xxh3_128_hexdigest(content))
    file = verified_read.verified(io.BytesIO(content), entry, verified_read.Keep.IN_MEMORY)
    assert file.read(10) + file.read(300_000) + file.read(10**6) == content
    file.seek(100_000)
    with pytest.raises(RuntimeError, match="twice"):
        file.read(1)

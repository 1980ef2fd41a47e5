import psutil
import pytest

from composer_ft import ResumeWarning
from composer_ft.utils import host_memory
from tests import parts

VERSION_2 = {
    "own": "0::/job/step\n",
    "job/step/memory.max": "max\n",
    "job/step/memory.current": "100\n",
    "job/step/memory.stat": "active_file 0\ninactive_file 0\n",
    "job/memory.max": "9000\n",
    "job/memory.current": "8000\n",
    "job/memory.stat": "anon 5000\nactive_file 1000\ninactive_file 2000\n",
}
VERSION_1_IN_A_CONTAINER = {
    "own": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n1:name=systemd:/docker/abc\n",
    "memory/memory.limit_in_bytes": "9000\n",
    "memory/memory.usage_in_bytes": "8000\n",
    "memory/memory.stat": "active_file 1\ntotal_active_file 1000\ntotal_inactive_file 2000\n",
}


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
        monkeypatch.setattr(host_memory, "_OWN_CGROUPS", tmp_path / "own")

    return write


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1_IN_A_CONTAINER])
def test_a_limit_on_any_level_counts_and_the_files_cache_does_not(cgroups, files):
    cgroups(files)
    assert host_memory.available() == 4000


def test_without_a_limit_the_machine_decides(cgroups):
    cgroups({"own": "0::/\n"})
    assert 10**8 < host_memory.available() <= psutil.virtual_memory().total


def test_a_copy_that_would_pass_the_limit_is_not_made(folder, cgroups):
    cgroups(VERSION_2)
    with pytest.warns(ResumeWarning, match="waits for each save .* MB of host memory"):
        parts.trainer(folder).fit(train_dataloader=parts.loader(), duration="5ba")
    assert parts.saved_steps(folder) == [2, 4, 5]

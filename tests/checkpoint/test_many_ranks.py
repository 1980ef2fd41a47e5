"""What keeps a save and a restart from costing more, or from failing, as the ranks and the state grow."""

import contextlib
import time
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from composer.algorithms import GradientClipping
from composer.utils import dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from composer_ft import CheckpointError
from composer_ft.checkpoint import shard_writing, staging
from composer_ft.data import ResumableLoader
from composer_ft.storage.local import LocalBackend
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.ranks import on_ranks

TIMEOUT = 3


def two_fits(folder, *callbacks, **options):
    trainer = parts.trainer(folder, *callbacks, **options)
    for first in (0, 100):
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(first=first), 4), duration="3ba")
    return trainer


def slow_once(monkeypatch, name, is_wanted):
    method = getattr(LocalBackend, name)

    def slowly(backend, path, *more):
        if is_wanted(path):
            monkeypatch.setattr(LocalBackend, name, method)
            time.sleep(TIMEOUT + 1)
        return method(backend, path, *more)

    monkeypatch.setattr(LocalBackend, name, slowly)


def test_neither_a_slow_write_without_a_copy_nor_a_slow_read_trips_the_timeout(folder, monkeypatch):
    def no_memory(*given):
        raise MemoryError

    def first():
        warnings.simplefilter("ignore")
        monkeypatch.setattr(staging.Arena, "reserve", no_memory)
        slow_once(monkeypatch, "create", lambda path: path.endswith(".pt"))
        return parts.crash(two_fits, folder, after=6, dist_timeout=TIMEOUT).steps

    def second():
        slow_once(monkeypatch, "read", lambda path: path.endswith(".pt"))
        two_fits(folder, log := parts.Log(), dist_timeout=TIMEOUT)
        return log.steps

    assert on_ranks(2, first, connected=False)[1] == list(range(6))
    assert on_ranks(2, second, connected=False) == [[4, 5]] * 2


def test_gradients_outside_the_optimizer_are_saved_once(tmp_path):
    def script(folder, probe):
        net = parts.large_model()
        head = list(net.module[-1].parameters())
        options = {"optimizer": lambda _, lr: torch.optim.SGD(head, lr), "algorithms": GradientClipping("norm", 0.1)}
        two_fits(folder, probe, net=net, **options)
        size = sum(path.stat().st_size for path in max(folder.glob("0*")).iterdir())
        return size < 2.2 * sum(parameter.nbytes for parameter in net.parameters())

    assert KillTest(script, tmp_path, ranks=2).check(Kill("batch_end", 3)).returned


def test_torch_reads_a_sharded_checkpoint(folder):
    def script():
        return parts.weights(two_fits(folder, **parts.fsdp2()), whole=True)

    weights = on_ranks(2, script)[0]
    clock = {"batch": 0}
    loaded = {name: torch.empty_like(value) for name, value in weights.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load({"state": {"model": loaded, "timestamp": {"Timestamp": clock}}}, checkpoint_id=max(folder.glob("0*")))
    parts.assert_same(loaded, dict(weights))
    assert clock == {"batch": 6}


def test_the_index_of_the_shards_is_made_once(folder):
    def script():
        trainer = parts.trainer(folder, **parts.fsdp2())
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(augment=True), 4), duration="13ba")
        return shard_writing._index.cache_info()[:2]  # noqa: SLF001

    (hits, misses), _ = on_ranks(2, script)
    assert hits + misses == 7
    assert misses <= 2  # The end of the fit may differ.


@contextlib.contextmanager
def as_rank(rank, size):
    torch.distributed.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    yield
    torch.distributed.destroy_process_group()


def test_each_shard_has_one_writer_among_its_replicas_and_is_planned_once(monkeypatch):
    def shares():
        found = []
        for rank in range(6):
            with as_rank(rank, 6):
                mesh = init_device_mesh("cpu", (3, 2))
                placed = distribute_tensor(torch.ones(5), mesh, [Replicate(), Shard(0)], src_data_rank=None)
                payload = {"state": {"model": {f"weight {number}": placed for number in range(60)}}}
                planner = shard_writing.ShardPlanner()
                planner.split(payload, {})
                with monkeypatch.context() as patch:
                    patch.delattr(shard_writing, "shard_offsets")
                    found.append([(item.name, item.offsets) for item in planner.split(payload, {})[2]])
        return found

    (found,) = on_ranks(1, shares)
    written = sorted(item for share in found for item in share)
    assert written == sorted((f"state.model.weight {number}", (start,)) for number in range(60) for start in (0, 3))
    assert max(map(len, found)) <= 30


def test_shards_that_leave_a_gap_are_not_committed(folder, monkeypatch):
    def script():
        if dist.get_global_rank():
            monkeypatch.setattr(shard_writing, "_is_this_ranks_to_write", lambda *given: False)
        with pytest.raises(CheckpointError, match=r"shards of .* have"):
            two_fits(folder, **parts.fsdp2())

    on_ranks(2, script)
    assert parts.saved_steps(folder) == []


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"tp": {"tensor_parallel_degree": 2}}, "tensor parallelism"), ({"fsdp": {"use_orig_params": False}}, "use_orig")],
)
def test_parallelism_that_a_restart_cannot_restore_is_refused_at_the_first_start(folder, config, cause):
    with pytest.raises(ValueError, match=f"autoresume cannot go with .*{cause}"):
        parts.trainer(folder, parallelism_config=config)
    assert not folder.exists()


def test_a_model_that_the_script_has_sharded_is_refused(folder):
    def script():
        net = parts.model()
        fully_shard(net.module, mesh=init_device_mesh("cpu", (2,)))
        with pytest.raises(ValueError, match="sharded already"):
            parts.trainer(folder, net=net)

    on_ranks(2, script)

"""DDP and FSDP on real ranks."""

import pickle
import signal
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from composer.algorithms import EMA, GradientClipping
from composer.core import Callback
from composer.optim import LinearScheduler
from composer.utils import dist
from torch.utils.data import DataLoader, DistributedSampler

from composer_ft import CheckpointError, ResumeWarning, SetupChangedError
from composer_ft.data import ResumableLoader
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.parts import Log
from tests.ranks import on_ranks


class Unfreezes(Callback):
    """Within a fit. It also keeps a count that differs between the ranks."""

    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]

    def batch_start(self, state, logger):
        self.count += dist.get_global_rank()
        if state.timestamp.batch == 2:
            for name, parameter in state.model.named_parameters():
                parameter.requires_grad_(parameter.requires_grad or ".1." in name)


def two_fits(folder, probe, sharded):
    net, unfreezes = parts.model(hidden=41, norm=torch.nn.BatchNorm1d), Unfreezes()
    net.module[:2].requires_grad_(False)
    options = parts.fsdp2() if sharded else {"algorithms": [EMA("2ba"), GradientClipping("norm", 0.5)]}
    held_out = ResumableLoader(parts.Numbered(12), 6)
    trainer = parts.trainer(folder, probe, unfreezes, net=net, eval_dataloader=held_out, **options)
    data = parts.Numbered(24, augment=True)
    trainer.fit(train_dataloader=DataLoader(data, 4, sampler=DistributedSampler(data)), duration="4ba")
    net.requires_grad_(True)
    before = parts.weights(trainer, whole=True)["module.0.weight"]
    data = ResumableLoader(parts.Numbered(24, 100, augment=True), 12)
    trainer.fit(train_dataloader=data, duration="5ba", optimizers=torch.optim.Adam(net.parameters(), 0.1))

    after = {name: value for name, value in parts.weights(trainer, whole=True).items() if "running" not in name}
    assert not torch.equal(before, after["module.0.weight"])
    for theirs in dist.all_gather_object(after):
        parts.assert_same(theirs, after)
    return unfreezes.count, float(trainer.state.eval_metric_values["CrossEntropy"])


@pytest.mark.parametrize(("ranks", "sharded"), [pytest.param(3, False, marks=pytest.mark.quick), (2, True)])
def test_one_rank_or_all_are_killed(tmp_path, ranks, sharded):
    test = KillTest(partial(two_fits, sharded=sharded), tmp_path, ranks=ranks, timeout=60)
    in_the_first_fit = Kill("after_backward", 3, rank=1), Kill("file", 3), Kill("write", 1)
    in_the_second = Kill("batch_start", 3), Kill("after_forward", 2, signal.SIGTERM), Kill("batch_end", 2, rank=0)
    test.check(*in_the_first_fit, *in_the_second, Kill("eval_batch_end", 1, signal.SIGTERM, rank=1), Kill("exit"))


def test_a_head_that_is_swapped_between_fits_is_the_same_on_all_ranks(folder):
    def script():
        net = parts.model()
        trainer, data = parts.trainer(folder, net=net), ResumableLoader(parts.Numbered(), 4)
        trainer.fit(train_dataloader=data, duration="1ba")
        net.module[-1] = torch.nn.Linear(5, parts.CLASSES)
        trainer.fit(duration="2ba", optimizers=torch.optim.SGD(net.parameters(), 0.1))
        return parts.weights(trainer)

    parts.assert_same(*on_ranks(2, script))


def test_a_step_has_one_collective_fewer_than_composers(tmp_path):
    def collectives(kind, steps):
        folder = tmp_path / str(steps) if kind == "ours" else None
        trainer = parts.trainer(folder, kind=kind, **({"save_interval": "1000ba"} if folder else {}))
        group = torch.distributed.group.WORLD
        before = group._get_sequence_number_for_group()  # noqa: SLF001
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(), 4), duration=f"{steps}ba")
        return group._get_sequence_number_for_group() - before  # noqa: SLF001

    def script():
        ours, composers = (collectives(kind, 13) - collectives(kind, 3) for kind in ("ours", "plain"))
        return ours - composers

    assert on_ranks(2, script) == [-10, -10]


def plain_model():
    torch.manual_seed(0)
    layers = torch.nn.Linear(parts.FEATURES, 7), torch.nn.Tanh(), torch.nn.Linear(7, parts.CLASSES)
    return parts.ComposerClassifier(torch.nn.Sequential(*layers), num_classes=parts.CLASSES)


def elastic(folder, loader, sharded=False, crash_at=None, **options):
    """Each step's global batch and rate, and the weights."""
    log = Log(crash_at)
    options |= parts.fsdp2() if sharded else {}
    trainer = parts.trainer(folder, log, net=plain_model(), lr=0.01, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResumeWarning)
        try:
            trainer.fit(train_dataloader=loader(), duration="2ep", schedulers=LinearScheduler())
        except parts.Crash:
            return None
    batches = [sorted(sum(shares, [])) for shares in zip(*dist.all_gather_object(log.batches), strict=True)]  # noqa: RUF017
    remarks = "".join(str(each.message) for each in caught if each.category is ResumeWarning)
    return batches, log.rates, parts.weights(trainer, whole=True), remarks


def resumable():
    return ResumableLoader(parts.Numbered(28, augment=True), 8, shuffle=True)


def assert_goes_on(resumed, reference):
    assert resumed[:2] == (reference[0][2:], reference[1][2:])
    assert "world size" in resumed[3]
    torch.testing.assert_close(resumed[2], reference[2])  # Other ranks add the same gradients in another order.


@pytest.mark.parametrize(
    ("saved_sharded", "ranks", "sharded"), [(False, 1, False), (False, 4, True), (True, 1, False), (True, 4, True)]
)
def test_a_run_of_two_ranks_goes_on_with_another_number(tmp_path, saved_sharded, ranks, sharded):
    reference = elastic(tmp_path / "reference", resumable)
    on_ranks(2, lambda: elastic(tmp_path / "run", resumable, saved_sharded, crash_at=3))
    assert_goes_on(on_ranks(ranks, lambda: elastic(tmp_path / "run", resumable, sharded))[0], reference)


def test_another_loader_is_refused_on_another_number_of_ranks(folder):
    def loader():
        data, ranks = parts.Numbered(32), dist.get_world_size()
        return DataLoader(data, 8 // ranks, sampler=DistributedSampler(data, ranks, dist.get_global_rank()))

    on_ranks(2, lambda: elastic(folder, loader, crash_at=3))
    with pytest.raises(SetupChangedError, match=r"(?s)world size +saved 2 +now 1.*ResumableLoader"):
        elastic(folder, loader)


def test_each_rank_writes_its_own_shards_and_composer_loads_them(tmp_path):
    def script():
        whole = elastic(tmp_path / "run", resumable, sharded=True)[2]
        latest = str(tmp_path / "run" / "latest-rank0.pt")
        for kind in ("plain", "ours"):
            options = {"load_path": latest, **parts.fsdp2()}
            loaded = parts.trainer(None, net=plain_model(), kind=kind, **options)
            parts.assert_same(parts.weights(loaded, whole=True), whole)

    on_ranks(2, script)
    index = torch.distributed.checkpoint.FileSystemReader(tmp_path / "run" / "latest-rank0.pt").read_metadata()
    weight = index.state_dict_metadata["state.model.module.0.weight"]
    assert (weight.size, [chunk.sizes for chunk in weight.chunks]) == ((7, 4), [(4, 4), (3, 4)])


def test_shards_that_would_run_code_are_refused(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    def script():
        elastic(tmp_path / "run", resumable, sharded=True)
        (tmp_path / "run" / "latest-rank0.pt" / ".metadata").write_bytes(pickle.dumps(Touches()))
        with pytest.raises(CheckpointError, match="could run code"):
            parts.trainer(None, net=plain_model(), load_path=str(tmp_path / "run" / "latest-rank0.pt"), **parts.fsdp2())

    on_ranks(1, script)
    assert not (tmp_path / "touched").exists()


def test_a_damaged_shard_sends_all_ranks_to_the_older_checkpoint(folder):
    def script():
        elastic(folder, resumable, sharded=True, crash_at=5)
        if dist.get_global_rank() == 0:
            next(folder.glob("000002-*/__1_0.distcp")).write_bytes(b"torn")
        dist.barrier()
        with pytest.warns(ResumeWarning, match="Falling back to checkpoint 1"):
            return len(elastic(folder, resumable, sharded=True)[0])

    assert on_ranks(2, script) == [6, 6]


def test_fsdp1_takes_the_same_path(tmp_path):
    def script(folder, probe):
        # Composer asks CUDA for FSDP1's device, which torch can also run on the CPU.
        with mock.patch("torch.cuda.current_device", lambda: torch.device("cpu")):
            options = {"parallelism_config": {"fsdp": {"mixed_precision": "FULL"}}, "precision": "fp32"}
            trainer = parts.trainer(folder, probe, net=plain_model(), **options)
        trainer.fit(train_dataloader=resumable(), duration="2ep")

    KillTest(script, tmp_path, ranks=2, timeout=60).check(Kill("batch_end", 3), Kill("batch_end", 1, signal.SIGTERM))

"""Each kind of parallelism resumes exactly, or is refused at the first start."""

import signal

import composer
import pytest
import torch
from composer.devices import DeviceGPU
from composer.utils import dist
from composer.utils.parallelism import FSDP2Config
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel
from torch.utils.data import DistributedSampler

from composer_ft import ResumeWarning, SetupChangedError
from composer_ft.testing import Kill
from tests import parts
from tests.gpu.parts import STRATEGIES, check, data, needs_gpus, on_gpu, on_gpus
from tests.objects.scenarios import at_batch

pytestmark = pytest.mark.gpu
TWO = needs_gpus(2)
WRAPPERS = {"ddp": nn.parallel.DistributedDataParallel, "fsdp1": FullyShardedDataParallel, "fsdp2": FSDPModule}


def two_fits(folder, probe, **options):
    trainer = on_gpu(folder, probe, net=parts.model(hidden=41), eval_dataloader=data(700), **options)
    trainer.fit(train_dataloader=data(), duration="3ba")
    trainer.fit(train_dataloader=data(100), duration="4ba")
    return trainer


def fsdp1(**config):
    return {"parallelism_config": {"fsdp": config}, "precision": "amp_bf16"}


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [
        *(pytest.param(name, 1, marks=pytest.mark.slow) for name in ("fsdp1", "fsdp2")),
        *(pytest.param(name, 2, marks=TWO) for name in WRAPPERS),
    ],
)
def test_over_nccl(tmp_path, strategy, ranks):
    def script(folder, probe):
        state = two_fits(folder, probe, **STRATEGIES[strategy]()).state
        assert any(isinstance(module, WRAPPERS[strategy]) for module in state.model.modules())
        assert torch.distributed.get_backend() == "nccl"
        return state.eval_metric_values

    kills = Kill("write", 2 if strategy == "ddp" else 6), Kill("batch_end", 3, signal.SIGTERM)
    check(script, tmp_path, *kills, ranks=ranks)


class SharedGPU(DeviceGPU):
    """NCCL refuses two ranks on one card."""

    dist_backend = "gloo"


@pytest.mark.parametrize("device", [lambda: SharedGPU(0), lambda: "cpu"], ids=["one GPU", "the CPU"])
def test_two_ranks_over_gloo_where_a_gpu_is_visible(tmp_path, device):
    check(lambda *given: two_fits(*given, device=device()) and None, tmp_path, Kill("batch_end", 6), ranks=2)


@needs_gpus(4)
def test_hybrid_sharding_writes_each_shard_once_and_resumes(tmp_path):
    def script(folder, probe):
        dist.initialize_dist("gpu")
        mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard"))
        two_fits(folder, probe, parallelism_config={"fsdp": FSDP2Config(mesh)})
        return [path.stat().st_size > 0 for path in sorted(max(folder.glob("0*")).glob("*.distcp"))]

    assert check(script, tmp_path, Kill("batch_end", 6), ranks=4).returned == [True] * 4


@TWO
@pytest.mark.parametrize(
    "config",
    [{"process_group": "node"}, {"data_parallel_shard_degree": 1, "data_parallel_replicate_degree": 2}],
    ids=["a process group", "replicas"],
)
def test_other_settings_of_fsdp1(tmp_path, config):
    check(lambda *given: two_fits(*given, **fsdp1(**config)) and None, tmp_path, Kill("batch_end", 6), ranks=2)


@TWO
def test_fsdp1_keeps_the_types_of_the_optimizers_state_and_goes_on_with_fewer_ranks(folder):
    def train(*callbacks):
        net = parts.model(hidden=41).bfloat16()
        trainer = on_gpu(folder, *callbacks, net=net, optimizer=torch.optim.NAdam, **fsdp1())
        trainer.fit(train_dataloader=data(), duration="8ba")

    def states(steps):
        def read(state):
            found = [value for entry in state.optimizers[0].state.values() for _, value in sorted(entry.items())]
            seen.append([(value.dtype, value.device, value.flatten().tolist()) for value in found])

        seen = []
        parts.crash(train, at_batch(3, read), after=steps)
        return seen

    def on_one_rank():
        with pytest.warns(ResumeWarning, match="world size"):
            train(log := parts.Log())
        return log.steps

    def frozen_and_unsharded():
        net = parts.model(hidden=41).bfloat16()
        next(net.parameters()).requires_grad = False
        trainer = on_gpu(folder, net=net, optimizer=torch.optim.NAdam, precision="amp_bf16")
        with pytest.raises(SetupChangedError, match="trainable parameters"):
            trainer.fit(train_dataloader=data(), duration="8ba")

    first = on_gpus(2, lambda: states(4))
    on_gpus(1, frozen_and_unsharded)
    assert first[0]
    assert on_gpus(2, lambda: states(2)) == first
    assert on_gpus(1, on_one_rank)[0][-1] == 7


@TWO
def test_fsdp1_with_a_load_path_that_only_rank_zero_reads(tmp_path):
    def save():
        composer.Trainer(model=parts.model(3, hidden=41), device="gpu").save_checkpoint(str(tmp_path / "first.pt"))

    def script(folder, probe):
        options = fsdp1(load_monolith_rank0_only=True, sync_module_states=True, use_orig_params=True)
        two_fits(folder, probe, load_path=str(tmp_path / "first.pt"), load_weights_only=True, **options)

    on_gpus(1, save)
    check(script, tmp_path, Kill("batch_end", 6), ranks=2)


@needs_gpus(4)
def test_tensor_parallelism_trains_unless_a_resume_or_our_loader_is_asked_for(tmp_path):
    def script():
        plan = {"module.0": ColwiseParallel(), "module.1": RowwiseParallel()}
        config = {"fsdp": {}, "tp": {"tensor_parallel_degree": 2, "layer_plan": plan}}

        def trainer(folder):
            net = composer.models.ComposerClassifier(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3)), num_classes=3)
            return on_gpu(folder, net=net, parallelism_config=config)

        with pytest.raises(ValueError, match="autoresume cannot go with tensor parallelism"):
            trainer(tmp_path)
        with pytest.raises(ValueError, match="ResumableLoader gives each rank other samples"):
            trainer(None).fit(train_dataloader=data(), duration="2ba")
        trained = trainer(None)
        by_group = DistributedSampler(parts.Numbered(), num_replicas=2, rank=dist.get_global_rank() // 2)
        trained.fit(train_dataloader=parts.loader(shuffle=False, sampler=by_group), duration="2ba")
        return int(trained.state.timestamp.batch)

    assert on_gpus(4, script) == [2] * 4

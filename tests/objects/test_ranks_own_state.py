"""What a rank owns is saved for that rank, and put together on another number of ranks."""

import warnings
from functools import partial

import pytest
import torch
from composer.optim import CosineAnnealingScheduler
from composer.utils import dist
from torch.distributed.optim import ZeroRedundancyOptimizer

from composer_ft import ResumeWarning
from composer_ft.attempts.verify import verify
from composer_ft.checkpoint import loading
from composer_ft.checkpoint.per_rank import checksum_on_device
from composer_ft.data import ResumableLoader
from composer_ft.storage.registry import backend_for
from tests import parts
from tests.objects.scenarios import assert_exact, fit, on
from tests.objects.test_optimizers import Float64Master, MasterCopies, Plain, wrapped_adam
from tests.parts import Crash, Log
from tests.ranks import on_ranks

WIDE = 60_000
"""So many hidden units that a rank's share takes a file of its own."""


class Shares(torch.optim.Optimizer):
    """Rank r keeps the momentum of every r-th parameter and broadcasts the result, as Muon does."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure=None):
        loss = closure()
        for place, parameter in enumerate(self.param_groups[0]["params"]):
            owner = place % dist.get_world_size()
            if owner == dist.get_global_rank():
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                parameter.data.sub_(momentum.mul_(0.9).add_(parameter.grad), alpha=self.param_groups[0]["lr"])
            dist.broadcast(parameter.data, owner)
        return loss


class OwnNoise(Plain):
    """The ranks have the same keys with other values, and their weights drift apart."""

    def update(self, parameter, state, lr):
        noise = state.setdefault("noise", torch.zeros_like(parameter)).add_(torch.rand_like(parameter))
        parameter.sub_(parameter.grad + noise / 100, alpha=lr)


def zero(params, lr, **options):
    return ZeroRedundancyOptimizer(list(params), torch.optim.Adam, lr=lr, **options)


def data():
    return ResumableLoader(parts.Numbered(30), 6, shuffle=True)


@pytest.mark.parametrize(
    ("optimizer", "hidden", "ranks"),
    [
        pytest.param(Shares, 5, 2, marks=pytest.mark.quick),
        pytest.param(zero, WIDE, 2, marks=pytest.mark.quick),
        (partial(zero, parameters_as_bucket_view=True), 5, 3),
        (OwnNoise, WIDE, 2),
    ],
)
def test_each_rank_gets_its_own_state_back(tmp_path, optimizer, hidden, ranks):
    def scenario(fit):
        fit(net=parts.model(hidden=hidden), optimizer=optimizer, data=data(), schedulers=CosineAnnealingScheduler())

    assert_exact(scenario, tmp_path, ranks=ranks)
    assert bool(list(tmp_path.rglob("rank-1.state"))) == (hidden == WIDE)


@pytest.mark.parametrize("optimizer", [Float64Master, MasterCopies, wrapped_adam])
def test_other_peoples_optimizers_under_fsdp(tmp_path, optimizer):
    def scenario(fit):
        trainer = fit(data=data(), duration="1ba", **parts.fsdp2())
        trainer.fit(duration="10ba", optimizers=optimizer(trainer.state.model.parameters(), 0.1))

    assert_exact(scenario, tmp_path, ranks=2)


def test_replicated_state_is_saved_once(folder):
    on_ranks(2, lambda: fit(folder, Log(), net=parts.model(hidden=WIDE), data=data(), duration="1ba") and None)
    (payload,) = parts.payloads(folder)
    assert sum(path.stat().st_size for path in payload.parent.iterdir()) < 1.05 * payload.stat().st_size


def train(folder, optimizer, crash_at=None, hidden=WIDE, callbacks=lambda net: ()):
    """The weights and the warnings. The model draws nothing, so other ranks only round differently."""
    net = parts.model(hidden=hidden)
    del net.module[2:4]
    net.module.append(torch.nn.Dropout(0.0))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            fit(folder, Log(crash_at), *callbacks(net), net=net, optimizer=optimizer, lr=1e-4, data=data())
        except Crash:
            return None
    return net, [str(warning.message) for warning in caught if warning.category is ResumeWarning]


@pytest.mark.parametrize(("optimizer", "before", "after"), [(zero, 2, 3), (Shares, 3, 1), (Shares, 1, 2)])
def test_shares_are_dealt_out_anew_to_another_number_of_ranks(tmp_path, optimizer, before, after):
    def weights(folder, crash_at=None):
        result = train(tmp_path / folder, optimizer, crash_at, hidden=5)
        return result and (result[0].state_dict(), result[1])

    whole, _ = on_ranks(before, lambda: weights("whole"))[0]
    on_ranks(before, lambda: weights("cut", crash_at=8))
    resumed, said = on_ranks(after, lambda: weights("cut"))[0]
    torch.testing.assert_close(resumed, whole, rtol=0, atol=2e-6)  # Without the moments it is 1e-4 off.
    assert len(said) == 1 and "differ bitwise" in said[0]


def test_state_that_cannot_be_put_together_is_named(folder):
    on_ranks(2, lambda: train(folder, OwnNoise, crash_at=4))
    said = "\n".join(on_ranks(1, lambda: train(folder, OwnNoise)[1])[0])
    assert "own optimizer state for module.0.bias" in said
    assert "each had their own module.0.bias" in said


def test_a_number_that_a_callback_moves_survives_a_change_of_ranks(folder):
    def callbacks(net):
        net.module[-1].p = 0.5
        return [on("batch_end", lambda state: setattr(net.module[-1], "p", net.module[-1].p / 2))]

    on_ranks(2, lambda: train(folder, torch.optim.SGD, 4, 5, callbacks))
    assert on_ranks(1, lambda: train(folder, torch.optim.SGD, None, 5, callbacks)[0].module[-1].p) == [0.5 / 2**11]


def test_a_damaged_file_of_a_rank_is_found_and_an_older_checkpoint_used(folder):
    on_ranks(2, lambda: train(folder, zero, crash_at=8))
    max(folder.glob("*/rank-1.state")).write_bytes(b"torn")
    assert [
        finding.is_good
        for finding in verify(backend_for(folder), lambda store, manifest: loading.whole(store, manifest, False, {}))
    ][:2] == [True, False]
    assert "Falling back to checkpoint 1" in on_ranks(2, lambda: train(folder, zero)[1])[0][0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool])
def test_the_checksum_for_gpus_sees_one_value_and_the_order(dtype):
    values = torch.zeros(100_001, dtype=dtype)
    values[0] = values[12] = 1
    others = [values.roll(places) for places in (*range(700), 100_000)] + [values.index_fill(0, torch.tensor(77), 1)]
    others += [] if dtype == torch.bool else [-values]
    assert len({int(checksum_on_device(other)) for other in others}) == len(others)

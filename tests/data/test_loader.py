import random
import tracemalloc

import numpy as np
import pytest
import torch
from composer.core import Evaluator
from torch.utils.data import DataLoader, get_worker_info

from composer_ft import ResumeWarning, SetupChangedError
from composer_ft.data import ResumableLoader
from composer_ft.torch_utils import rng
from tests import parts
from tests.data.sources import OwnGenerators, ShuffleBuffer, mixture, numbered
from tests.parts import Log, assert_same, crash
from tests.ranks import on_ranks


class Draws:
    """Each sample is its index, with one draw from each global stream."""

    def __init__(self, length=23):
        self.length = length
        self.reads = 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads += 1
        return index, random.random(), np.random.rand(), float(torch.rand(1, dtype=torch.float64))


def epochs(count=2, length=23, size=5, seed=0, **options):
    loader = ResumableLoader(Draws(length), size, shuffle=True, seed=seed, collate_fn=list, **options)
    return [batch for _ in range(count) for batch in loader]


def test_it_is_a_dataloader_over_the_users_dataset():
    def start_worker(worker):
        get_worker_info().dataset.length += 1

    class Length(Draws):
        def __getitem__(self, index):
            return self.length

    loader = ResumableLoader(dataset := Length(), 5, num_workers=1, worker_init_fn=start_worker)
    assert isinstance(loader, DataLoader)
    assert (loader.dataset, loader.batch_size, len(loader), next(iter(loader)).tolist()) == (dataset, 5, 5, [24] * 5)


@pytest.mark.parametrize("options", [{"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
def test_workers_change_nothing(options):
    assert epochs(**options) == epochs()


@pytest.mark.parametrize(("ranks", "length"), [(2, 23), (3, 23), (3, 21), (4, 20)])
def test_ranks_share_the_same_global_batches_without_loss_or_double(monkeypatch, ranks, length):
    reference = epochs(length=length)
    shares = []
    for rank in range(ranks):
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        monkeypatch.setenv("RANK", str(rank))
        shares.append(epochs(length=length))
    for whole, *of_ranks in zip(reference, *shares, strict=True):
        assert [sample for share in of_ranks[: len(whole)] for sample in share] == whole
        assert all(share == whole[:1] for share in of_ranks[len(whole) :])


def test_each_epoch_has_each_sample_once_in_a_new_order_unless_the_last_batch_is_dropped():
    indices = [sample[0] for batch in epochs() for sample in batch]
    assert sorted(indices[:23]) == sorted(indices[23:]) == list(range(23))
    assert indices[:23] != indices[23:]
    assert epochs(1, drop_last=True) == epochs(1)[:4]


def test_no_draw_repeats_across_libraries_samples_epochs_or_neighbouring_seeds():
    draws = [draw for seed in range(4) for batch in epochs(3, seed=seed) for sample in batch for draw in sample[1:]]
    assert len(set(draws)) == len(draws) == 4 * 3 * 23 * 3


def test_the_collate_function_is_seeded_and_the_models_streams_are_left_alone():
    def read(workers):
        return list(ResumableLoader(Draws(), 5, collate_fn=lambda samples: random.random(), num_workers=workers))

    before = rng.global_state()
    assert read(0) == read(2)
    assert len(set(read(0))) == 5
    assert_same(rng.global_state(), before)


@pytest.mark.parametrize("taken", [0, 3, 5])
def test_its_state_counts_batches_handed_out_not_those_prefetched(taken):
    def loader(workers):
        return ResumableLoader(Draws(), 5, shuffle=True, collate_fn=list, num_workers=workers)

    one = loader(2)
    other = loader(0)
    batches = [batch for _, batch in zip(range(taken), one, strict=False)]
    other.load_state_dict(one.state_dict())
    assert (batches + list(other) + list(other))[:10] == epochs()


def test_a_billion_samples_need_no_table():
    tracemalloc.start()
    loader = ResumableLoader(dataset := Draws(10**9), 8, shuffle=True)
    loader.load_state_dict({"epoch": 3, "sample": 10**9 - 8})
    (last,) = loader
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(last[0]), dataset.reads) == (8, 8)
    assert peak < 2**20


@pytest.mark.parametrize(
    ("dataset", "options", "cause"),
    [
        (ShuffleBuffer(), {}, "map-style"),
        (Draws(), {"batch_size": 4}, "takes no batch_size"),
        (Draws(), {"global_batch_size": 0}, "at least the number of ranks"),
        (Draws(), {"global_batch_size": 2.5}, "integer"),
    ],
)
def test_bad_arguments_are_named(dataset, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        ResumableLoader(dataset, **{"global_batch_size": 4, **options})


class Counted(parts.Numbered):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


@pytest.mark.parametrize("kind", [ResumableLoader, DataLoader])
def test_a_resume_reads_no_trained_sample_again(folder, kind, capsys):
    def script(log):
        dataset = Counted(400)
        parts.trainer(folder, log, save_interval="90ba").fit(
            train_dataloader=kind(dataset, 4, shuffle=True), duration="1ep"
        )
        return dataset.reads

    crash(script, after=91)
    assert script(Log()) == 40
    assert "Reading the epoch again" not in capsys.readouterr().err


def seeded(folder, log, size=4, kind="ours", allow=(), **options):
    trainer = parts.trainer(folder, log, kind=kind, **({"allow_changes": allow} if allow else {}))
    trainer.fit(
        train_dataloader=ResumableLoader(parts.Numbered(augment=True), size, shuffle=True, **options), duration="2ep"
    )
    return parts.weights(trainer)


def test_a_restart_may_use_other_workers_but_not_another_seed(folder):
    crash(seeded, folder, after=7)
    with pytest.raises(SetupChangedError, match="sampler seed"):
        seeded(folder, Log(), seed=1)
    assert_same(seeded(folder, Log(), num_workers=2), seeded(None, Log()))


@pytest.mark.filterwarnings("ignore::composer_ft.ResumeWarning")
def test_an_allowed_batch_size_continues_with_the_same_samples(folder):
    reference = Log()
    lost = crash(seeded, folder, after=3)
    resumed = Log()
    seeded(None, reference)
    seeded(folder, resumed, size=8, allow=["batch_size"])
    assert lost.samples[:8] + resumed.samples == reference.samples


def test_composers_own_trainer_gets_the_same_samples(folder):
    reference = Log()
    lost = crash(seeded, folder, after=9, kind="stock")
    resumed = Log()
    seeded(None, reference)
    seeded(folder, resumed, kind="stock")
    assert lost.batches[:8] + resumed.batches == reference.batches


def test_a_generator_that_workers_copy_is_declared(folder):
    with pytest.warns(ResumeWarning, match="workers' copies of loader.dataset.rng"):
        parts.trainer(folder).fit(train_dataloader=ResumableLoader(OwnGenerators(), 4, num_workers=1), duration="1ba")


def test_a_rank_without_a_sample_in_the_last_batch_counts_for_nothing():
    def train():
        net = parts.model()
        net.module[2] = torch.nn.Identity()
        net.module[3] = torch.nn.Identity()
        evaluator = Evaluator(label="all", dataloader=ResumableLoader(parts.Numbered(9), 4))
        trainer = parts.trainer(None, net=net, optimizer=torch.optim.SGD, eval_dataloader=evaluator)
        trainer.fit(train_dataloader=ResumableLoader(parts.Numbered(9), 4, shuffle=True), duration="2ep")
        counted = [int(trainer.state.timestamp.sample), int(trainer.state.timestamp.token)]
        counted.append(int(trainer.state.eval_timestamp.sample))
        return counted, net.module[0].weight.detach(), trainer.state.eval_metric_values["MulticlassAccuracy"]

    alone = train()
    for counted, *values in on_ranks(3, train):
        assert counted == alone[0] == [18, 126, 9]
        # Three ranks add in another order than one, so this is not a claim of equal bits.
        torch.testing.assert_close(values, list(alone[1:]))


@pytest.mark.parametrize("dataset", [numbered, mixture])
def test_a_restart_reports_no_lost_state_of_the_loader(folder, notices, dataset):
    def script(log):
        parts.trainer(folder, log).fit(train_dataloader=ResumableLoader(dataset(), 4), duration="1ep")

    crash(script, after=3)
    resumed = Log()
    script(resumed)
    assert resumed.steps[0] == 2
    assert not [notice for notice in notices() if "ResumableLoader" in notice]

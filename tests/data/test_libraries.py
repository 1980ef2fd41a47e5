"""What is particular to other people's loaders."""

import json
import os
import random
import tempfile
from itertools import islice
from pathlib import Path

import datasets
import pytest
import streaming
import torch
from composer.core import Callback
from composer.utils import dist
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from composer_ft import ResumeWarning, SetupChangedError
from composer_ft.data.libraries import holds_a_lossy_stream
from composer_ft.data.shared_memory import remove_stale_segments
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.data import sources
from tests.data.sources import collate_rows
from tests.end_to_end.test_ranks import assert_goes_on, elastic
from tests.parts import Log, crash
from tests.ranks import on_ranks


def one_fit(folder, build, log, duration="12ba", **options):
    parts.trainer(folder, log, **options).fit(train_dataloader=build(), duration=duration)
    return log.batches


def own_order(loader, epochs):
    return [parts.ids_in(batch) for _ in range(epochs) for batch in loader]


@pytest.mark.parametrize(
    "name", ["StreamingDataset", "LitData", "LitData, combined", "torchdata, map", "stream with state_dict"]
)
def test_a_resumed_loader_gives_the_order_that_it_gives_by_itself(folder, files, name):
    def build():
        torch.manual_seed(0)
        return sources.SOURCES[name][0](files, 0)

    # LitData's chunks hold 7 samples, so the second batch ends in a half-read one.
    lost = crash(one_fit, folder, build, after=3)
    assert lost.batches[:2] + one_fit(folder, build, Log()) == own_order(build(), 2)


@pytest.mark.older_transformers
def test_streaming_datasets_in_a_row_keep_their_own_orders_when_killed_at_the_edge(tmp_path, files):
    other = sources.write_shards(tmp_path / "other", range(100, 124))

    def loaders():
        return sources.mosaic(files / "shards", seed=1), sources.mosaic(other, seed=2)

    def script(folder, probe):
        trainer = parts.trainer(folder, probe, log := Log())
        for loader in loaders():
            trainer.fit(train_dataloader=loader, duration="1ep")
        return log.batches[-6:]

    outcome = KillTest(script, tmp_path).check(Kill("fit_start", 2), Kill("batch_end"))
    assert outcome.returned == own_order(loaders()[1], 1)


def test_the_shared_memory_of_a_killed_streaming_job_needs_no_cleaning(tmp_path, files):
    def script(folder, probe):
        # As in a new container on the same host. With its old lock files, the library would pass the leftovers by.
        tempfile.tempdir = tempfile.mkdtemp(dir=tmp_path)
        one_fit(
            folder, lambda: sources.mosaic(folder / "cache", remote=str(files / "shards")), Log(), callbacks=[probe]
        )

    KillTest(script, tmp_path).check(Kill("batch_end", 3), Kill("batch_end", 3))


def test_shared_memory_that_is_in_use_is_left_alone():
    stem = Path(f"/dev/shm/9{os.getpid() % 100_000:05d}")
    segments = [stem.with_name(f"{stem.name}_{name}") for name in ("locals", "resume")]
    segments[1].touch()
    with segments[0].open("wb"):
        remove_stale_segments()
        assert all(segment.exists() for segment in segments)
    remove_stale_segments()
    assert not any(segment.exists() for segment in segments)


@pytest.mark.older_transformers
def test_composers_streaming_state_is_taken_over(folder, files):
    def build():
        return sources.mosaic(files / "shards")

    crash(one_fit, folder, build, after=9, kind="stock")
    assert one_fit(folder, build, Log()) == own_order(build(), 2)[8:]


@pytest.mark.parametrize(
    ("build", "label"),
    [
        (lambda place, first: sources.mosaic(sources.write_shards(place, range(first, first + 24))), "shards"),
        (lambda place, first: sources.mosaic(sources.write_shards(place), seed=first), "shuffle_seed"),
        (lambda place, first: sources.lit(sources.write_chunks(place), seed=first), "shuffle_seed"),
        (lambda place, first: sources.lit(sources.write_chunks(place, range(24 + first))), "chunks"),
        (
            lambda place, first: DataLoader(sources.table([*range(23), first]), 4, collate_fn=collate_rows),
            "fingerprint",
        ),
    ],
)
def test_a_source_that_changed_is_refused(tmp_path, folder, build, label):
    crash(one_fit, folder, lambda: build(tmp_path / "before", 1), after=3)
    with pytest.raises(SetupChangedError, match=label):
        one_fit(folder, lambda: build(tmp_path / "after", 2), Log())


def test_other_workers_are_refused_where_they_change_the_order(folder):
    crash(one_fit, folder, lambda: DataLoader(sources.ResetsItself(), 4), after=3)
    with pytest.raises(SetupChangedError, match=r'allow_changes=\["workers"\]'):
        one_fit(folder, lambda: DataLoader(sources.ResetsItself(), 4, num_workers=2), Log())


@pytest.mark.parametrize("name", ["torchdata, map", "stream with state_dict", "LitData", "StreamingDataset", "Mixture"])
def test_epochs_cut_by_train_subset_num_batches_resume(tmp_path, files, name):
    def script(folder, probe):
        torch.manual_seed(0)
        data = sources.SOURCES[name][0](files, 0)
        parts.trainer(folder, probe).fit(train_dataloader=data, train_subset_num_batches=2, duration="9ba")

    KillTest(script, tmp_path).check(*[Kill("batch_end", 3)] * 4)


def test_persistent_workers_resumed_near_an_epochs_end_shorten_only_that_epoch(folder):
    def build():
        stream = sources.table(range(24)).to_iterable_dataset(num_shards=2)
        return StatefulDataLoader(stream, 4, num_workers=2, persistent_workers=True, collate_fn=collate_rows)

    crash(one_fit, folder, build, after=4, duration="18ba", save_interval="3ba")
    log = Log()
    one_fit(folder, build, log, duration="18ba")
    assert log.in_epoch == [3, 4, 5, *range(6), *range(6)]


@pytest.mark.parametrize("name", ["StreamingDataset", "datasets", "ResumableLoader"])
def test_each_rank_gets_its_own_place_back(folder, files, name):
    def build():
        if name == "datasets":
            stream = sources.table(range(24)).to_iterable_dataset(num_shards=2)
            return DataLoader(split_dataset_by_node(stream, dist.get_global_rank(), 2), 4, collate_fn=collate_rows)
        return sources.SOURCES[name][0](files, 0)

    def script():
        reference = one_fit(None, build, Log(), "8ba")
        crash(one_fit, folder, build, after=5, duration="8ba")
        assert one_fit(folder, build, Log(), "8ba") == reference[4:]
        return {number for batch in reference[:3] for number in batch}

    one, other = on_ranks(2, script)
    assert one
    assert not one & other


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_streaming_dataset_continues_with_another_number_of_ranks(tmp_path, files, ranks):
    def build():
        size = 8 // dist.get_world_size()
        dataset = streaming.StreamingDataset(local=str(files / "shards"), batch_size=size, shuffle=True)
        plain = parts.Numbered(1000)
        return DataLoader(dataset, size, collate_fn=lambda rows: default_collate([plain[row["id"]] for row in rows]))

    (reference,) = on_ranks(1, lambda: elastic(tmp_path / "reference", build))
    on_ranks(2, lambda: elastic(tmp_path / "run", build, crash_at=3))
    assert_goes_on(on_ranks(ranks, lambda: elastic(tmp_path / "run", build))[0], reference)


def hub_sources(folder):
    for shard in range(3):
        rows = [{"id": number} for number in range(9 * shard, 9 * shard + 9)]
        (folder / f"{shard}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        datasets.Dataset.from_list(rows).to_parquet(folder / f"{shard}.parquet", batch_size=4)
    yield lambda: sources.table(range(27)).to_iterable_dataset(num_shards=3)
    yield lambda: datasets.IterableDataset.from_generator(lambda: ({"id": number} for number in range(27)))
    yield lambda: datasets.IterableDataset.from_parquet([str(path) for path in sorted(folder.glob("*.parquet"))])
    yield lambda: datasets.IterableDataset.from_json([str(path) for path in sorted(folder.glob("*.jsonl"))])


@pytest.mark.older_transformers
@pytest.mark.parametrize(
    "step",
    [lambda stream: stream, lambda stream: stream.map(lambda row: row).map(lambda row: row).with_format("torch")],
)
def test_the_hugging_face_streams_that_are_trusted_do_resume_again_and_again(tmp_path, step):
    for source in hub_sources(tmp_path):
        numbers = []
        state = step(source()).state_dict()
        for _ in range(7):
            stream = step(source())
            assert not holds_a_lossy_stream(stream)
            stream.load_state_dict(state)
            numbers += [int(row["id"]) for row in islice(stream, 4)]
            state = stream.state_dict()
        assert numbers == list(range(27))


# After 11 rows of the Parquet files behind a map. Each tested version of datasets gives this state.
ROWS = {"shard_idx": 1, "shard_example_idx": 4, "type": "ArrowExamplesIterable"}
BATCHES = {
    "examples_iterable": ROWS,
    "previous_state": {**ROWS, "shard_idx": 0, "shard_example_idx": 9},
    "batch_idx": 11,
    "num_chunks_since_previous_state": 2,
    "cropped_chunk_length": 0,
    "type": "RebatchedArrowExamplesIterable",
}
MAPPED = {
    "examples_iterable": BATCHES,
    "previous_state": None,
    "num_examples_since_previous_state": 0,
    "previous_state_example_idx": 11,
    "type": "MappedExamplesIterable",
}


@pytest.mark.older_transformers
def test_the_trusted_versions_of_datasets_read_each_others_state(tmp_path):
    _, _, parquet, _ = hub_sources(tmp_path)
    state = {"examples_iterable": MAPPED, "epoch": 0}
    stream = parquet().map(lambda row: row)
    list(islice(stream, 11))
    assert stream.state_dict() == state
    stream = parquet().map(lambda row: row)
    stream.load_state_dict(state)
    assert [row["id"] for row in stream] == list(range(11, 27))


class HoldsAStream(IterableDataset):
    def __init__(self):
        self.rows = sources.hub_stream()

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("stream", [sources.hub_stream, lambda: sources.hub_stream().shuffle(seed=0), HoldsAStream])
def test_another_version_of_datasets_is_named_at_the_resume_of_a_stream(folder, monkeypatch, stream):
    def build():
        return DataLoader(stream(), 4, collate_fn=collate_rows)

    reference = one_fit(None, build, Log())
    crash(one_fit, folder, build, after=3)
    monkeypatch.setattr(datasets, "__version__", "4.8.5")
    with pytest.warns(ResumeWarning, match="datasets .*now 4.8.5"):
        assert one_fit(folder, build, Log()) == reference[2:]


@pytest.mark.filterwarnings("ignore::composer_ft.errors.ResumeWarning")
@pytest.mark.parametrize("is_trusted_at_first", [True, False])
def test_a_stream_that_has_moved_to_another_tier_is_named(folder, monkeypatch, is_trusted_at_first):
    def build():
        return DataLoader(sources.hub_stream(), 4, collate_fn=collate_rows)

    before, after = ([datasets.__version__], []) if is_trusted_at_first else ([], [datasets.__version__])
    monkeypatch.setattr("composer_ft.data.libraries._TESTED_DATASETS_VERSIONS", before)
    crash(one_fit, folder, build, after=7, save_interval="1ep")
    monkeypatch.setattr("composer_ft.data.libraries._TESTED_DATASETS_VERSIONS", after)
    with pytest.warns(ResumeWarning, match="was saved on the (delegate|replay) tier"):
        one_fit(folder, build, Log(), save_interval="1ep")


def test_a_shuffle_buffer_inside_a_users_stateful_stream_is_declared(folder):
    class Wrapper(IterableDataset):
        def __init__(self):
            self.rows = sources.hub_stream().shuffle(seed=0, buffer_size=4)
            self.state_dict = self.rows.state_dict
            self.load_state_dict = self.rows.load_state_dict

        def __iter__(self):
            return iter(self.rows)

    with pytest.warns(ResumeWarning, match="shuffle buffer"):
        one_fit(folder, lambda: DataLoader(Wrapper(), 4, collate_fn=collate_rows), Log(), "1ba")


def test_the_streaming_librarys_own_loader_resumes_too(tmp_path, files):
    def script(folder, probe):
        dataset = sources.mosaic(files / "shards").dataset
        loader = streaming.StreamingDataLoader(
            dataset, 4, collate_fn=collate_rows, num_workers=2, persistent_workers=True
        )
        parts.trainer(folder, probe).fit(train_dataloader=loader, duration="2ep")

    KillTest(script, tmp_path).check(Kill("batch_end", 3), Kill("batch_end", 7))


class ByEpoch(IterableDataset):
    def __init__(self):
        self.epoch = self.place = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        numbers = random.Random(self.epoch).sample(range(8), 8)
        while self.place < 8:
            self.place += 1
            yield {"id": numbers[self.place - 1]}
        self.place = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("when", ["epoch_start", "epoch_end", "between fits"])
@pytest.mark.parametrize(
    "build",
    [
        ByEpoch,
        pytest.param(lambda: sources.table(range(8)).to_iterable_dataset(num_shards=4), marks=pytest.mark.slow),
        lambda: sources.table(range(8)).to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=3),
    ],
    ids=["own", "datasets", "datasets, shuffled"],
)
def test_a_stream_follows_set_epoch_with_and_without_kills(tmp_path, build, when):
    def script(folder, probe):
        loader = DataLoader(build(), 4, collate_fn=collate_rows)
        log = Log()

        class SetsEpoch(Callback):
            def run_event(self, event, state, logger):
                if event.value == when:
                    loader.dataset.set_epoch(int(state.timestamp.epoch))

        trainer = parts.trainer(folder, probe, log, SetsEpoch(), save_interval=lambda state, event: True)
        if when == "between fits":
            for epoch in range(3):
                loader.dataset.set_epoch(epoch)
                trainer.fit(train_dataloader=loader, train_subset_num_batches=2, duration="1ep")
        else:
            trainer.fit(train_dataloader=loader, duration="6ba")
        if len(log.steps) == 6:
            bare = DataLoader(build(), 4, collate_fn=collate_rows)
            expected = []
            for epoch in range(3):
                bare.dataset.set_epoch(epoch)
                expected += own_order(bare, 1)
            assert log.batches == expected

    test = KillTest(script, tmp_path)
    test.check(*[Kill("batch_start", 2)] * 5)
    test.check(Kill("epoch_start", 3))


@pytest.mark.parametrize("name", ["StreamingDataset", "LitData"])
def test_a_shuffled_evaluation_stream_continues_with_its_own_epochs(tmp_path, files, name):
    def script(folder, probe):
        evaluation = {"eval_dataloader": sources.SOURCES[name][0](files, 0), "eval_subset_num_batches": 1}
        trainer = parts.trainer(folder, probe, eval_interval="2ba", **evaluation)
        trainer.fit(train_dataloader=parts.loader(), duration="6ba")
        return trainer.state.eval_metric_values

    KillTest(script, tmp_path).check(Kill("batch_end", 5))

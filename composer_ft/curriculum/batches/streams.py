"""Find a step of a stream. Shards can seek, and an ``hf`` stream is read from its start, as training has read it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from composer_ft.curriculum import edits
from composer_ft.curriculum.batches.changes import OF_THE_DATA, batch_size_in, differences, segments_of
from composer_ft.curriculum.batches.samples import Drawn
from composer_ft.curriculum.batches.timeline import Place
from composer_ft.curriculum.layout import Layout
from composer_ft.data.cursors.delegate import DelegateCursor
from composer_ft.data.cursors.stream_state import StatefulStream
from composer_ft.data.cursors.streaming import StreamingCursor
from composer_ft.data.libraries import is_mosaic_stream
from composer_ft.errors import CurriculumError
from composer_ft.ledger.records import FitRecord
from composer_ft.utils.logging import log_info
from composer_ft.utils.patching import replaced

_MOST_BATCHES_IN_SILENCE = 1000


def read(layout: Layout, place: Place, usual_length: int | None, notes: list[str]) -> list[Drawn]:
    """Return the step's samples, and add to ``notes`` what they depend on."""
    (name,) = place.planned.stage.data
    if not layout.curriculum.is_a_built_in_stream(name):
        raise _refusal(
            layout,
            name,
            "it is a stream of your own, whose order may depend on the ranks, the workers and the random numbers of "
            "training. Make it a dataset with __len__ and __getitem__",
        )
    records = [*(record for record in place.earlier if name in edits.datasets_of(record)), place.record]
    for record in records:
        changes = differences(record.setup, place.setup, ["data", "model"])
        is_cut_otherwise = edits.own_length_of(record) != place.planned.stage.max_seq_len
        if len(segments_of(record, (*OF_THE_DATA, "model"))) > 1 or len(changes) > is_cut_otherwise:
            raise _refusal(
                layout, name, f"it or the model has changed since stage {record.name} began, so its position is lost"
            )
    known = [record.setup.get("world_size", {}).get("world size") for record in (*place.earlier, place.record)]
    ranks = next(filter(None, reversed(known)), 1)
    if is_mosaic_stream(place.planned.loader.dataset):
        if ranks > 1:
            notes.append(
                f"On {ranks} ranks the samples come in another order, and an epoch's last batch may repeat some."
            )
        return _of_shards(name, place, records)
    if known[-1] is None:
        notes.append(f"A stream's batches depend on the number of ranks. These are for {ranks}.")
    if layout.curriculum.num_workers > 1:
        raise _refusal(layout, name, "each of several num_workers has a position of its own in it")
    if any(_changes_ranks(record, ranks) for record in records):
        raise _refusal(layout, name, "its batches depend on the number of ranks, which has changed")
    if (before := sum(record.elapsed.batch for record in records[:-1]) + _done(place)) > _MOST_BATCHES_IN_SILENCE:
        log_info(f"A stream cannot seek, so the {before:,} batches before the step are read.")
    return [drawn for rank in range(ranks) for drawn in _of_rows(layout, place, records, usual_length, rank, ranks)]


def _changes_ranks(record: FitRecord, ranks: int) -> bool:
    setups = (segment.setup for segment in segments_of(record, ["world_size"]))
    return any(setup.get("world_size", {}).get("world size", ranks) != ranks for setup in setups)


def _done(place: Place) -> int:
    return place.batch - place.record.start.batch


def _of_shards(name: str, place: Place, records: list[FitRecord]) -> list[Drawn]:
    """The shards count their own epochs, through all the stages that read them."""
    begun = 0
    position = 0
    for record, batches in zip(
        records, [*(record.elapsed.batch for record in records[:-1]), _done(place) + 1], strict=True
    ):
        assert record.epoch_length is not None
        epochs, position = divmod(record.start.batch_in_epoch + batches - 1, record.epoch_length)
        begun += epochs + (record.start.batch_in_epoch == 0)
    shards = place.planned.loader.dataset
    shards.batch_size = place.planned.shape.batch_size
    get_item = shards.get_item
    cursor = StreamingCursor(DataLoader(shards, shards.batch_size, collate_fn=list))
    epoch = begun - 1 - (position == 0)  # At an epoch's start, the cursor has the one before.
    cursor.load_state_dict({"dataset": {**shards.state_dict(0, True), "epoch": epoch}}, verify=False)
    with replaced(shards, "get_item", lambda index: Drawn(name, int(index), [], get_item(index))):
        return list(next(cursor.open(0, position, None)))


def _of_rows(
    layout: Layout, place: Place, records: list[FitRecord], usual_length: int | None, rank: int, ranks: int
) -> list[Drawn]:
    (name,) = place.planned.stage.data
    stream = place.planned.loader.dataset
    stream.trace(rank, ranks)
    left = None
    for record in records:
        stream.cut_text_to(edits.own_length_of(record) or usual_length)
        loader = DataLoader(stream, batch_size_in(record.setup) // ranks, collate_fn=list, drop_last=True)
        cursor = DelegateCursor(loader, StatefulStream(loader))
        cursor.restore(left, verify=False)
        batches = _batches(layout, name, cursor, record, ranks)
        if record is not place.record:
            is_read_to_its_end = record.target.unit == "ep" and not record.stopped_early
            for _ in islice(batches, None if is_read_to_its_end else record.elapsed.batch):
                pass
            left = cursor.save()
    for batch in islice(batches, _done(place), None):
        return [Drawn(name, None, origins, sample) for sample, origins in batch]
    raise CurriculumError(
        f"Stage {place.record.name} lasts {place.planned.duration} of a stream, which ends before step {place.step:,}. "
        "If a later stage has that step, ask again once this one has finished."
    )


def _batches(layout: Layout, name: str, cursor: DelegateCursor, record: FitRecord, ranks: int) -> Iterator[Any]:
    """A stage's batches. They end only if its duration is in epochs."""
    clock = record.start
    while record.target.unit != "ep" or not clock.reached(record.target):
        is_empty = not clock.batch_in_epoch
        for batch in cursor.open(clock.epoch, clock.batch_in_epoch, None):
            if ranks > 1 and cursor.found_its_pass_over:
                break
            is_empty = False
            yield batch
        if ranks > 1:
            raise _refusal(layout, name, f"it ends before the step, which each of {ranks} ranks finds at another row")
        if is_empty:
            raise _refusal(layout, name, "it has too few rows for one batch")
        clock = clock.at_next_epoch()


def _refusal(layout: Layout, name: str, cause: str) -> CurriculumError:
    return layout.source.error(("datasets", name), f"the step's samples cannot be found, as {cause}.")

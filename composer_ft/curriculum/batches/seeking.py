"""Go straight to a step of a map-style dataset or a mixture, with the loader and the cursor that training uses."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise
from typing import Any

import torch
from torch.utils.data import Dataset

from composer_ft.curriculum import editions, sources
from composer_ft.curriculum.batches.changes import Segment, batch_size_in, differences, segments_of
from composer_ft.curriculum.batches.samples import Drawn, Unreadable, described_error
from composer_ft.curriculum.batches.timeline import Place, moved
from composer_ft.curriculum.components.origins import HasOrigins
from composer_ft.curriculum.layout import Layout
from composer_ft.data import Mixture, tally
from composer_ft.data.cursors.seek import MixtureCursor, SeekCursor
from composer_ft.data.implicit_state import ImplicitState
from composer_ft.data.microbatches import Cut
from composer_ft.data.order import Blend
from composer_ft.errors import CurriculumError
from composer_ft.ledger.records import FitRecord
from composer_ft.ledger.time import Stamp
from composer_ft.objects.graph import Graph


class _Whereabouts(Dataset[Drawn]):
    """Stands in for a dataset, and gives where each of its samples is from."""

    def __init__(self, name: str, dataset: Any) -> None:
        self._name = name
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Drawn:
        origins = self._dataset.origins_of(index) if isinstance(self._dataset, HasOrigins) else []
        return Drawn(self._name, index, origins, None)


class _Errors(Dataset[Any]):
    """Stands in for a dataset, and gives the error in the place of a sample that cannot be read."""

    def __init__(self, name: str, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        try:
            return self._dataset[index]
        except Exception as error:
            return Unreadable(error=described_error(error))


def moment_of(place: Place) -> Stamp:
    """The clock at the step. It is counted from whichever end of the stage's record has the step's configuration."""
    record = place.record
    anchor = record.now if place.batch >= segments_of(record)[-1].start else record.start
    return moved(anchor, place.batch - anchor.batch, place.planned.shape)


def read(layout: Layout, place: Place) -> list[Drawn]:
    """Return the step's samples."""
    _require_the_epoch(place)
    planned = place.planned
    progress = _progress(layout, place) if planned.stage.is_mixture else None

    def batch(wrap: Callable[[str, Any], Any] | None) -> list[Any]:
        loader = layout.data.train_loader(planned.stage, planned.shape, wrap)
        return _batch_of(loader, place, progress, layout.curriculum.rank_invariant)

    found = batch(_Whereabouts)
    try:
        values = batch(None)
    except Exception:  # It may be the very reason for asking.
        values = batch(_Errors)
    return [replace(drawn, value=value) for drawn, value in zip(found, values, strict=True)]


def _batch_of(loader: Any, place: Place, progress: tuple[tally.Tally, int] | None, is_invariant: bool) -> list[Any]:
    shape = place.planned.shape
    loader.collate_fn = list
    loader.num_workers = 0
    loader.prefetch_factor = None
    loader.pin_memory = False  # Or it would take memory on a GPU that trains.
    implicit = ImplicitState(Graph(), torch.device("cpu"))
    if progress is not None:
        counts, drawn = progress
        cursor: SeekCursor = MixtureCursor(loader, implicit, dict(counts))
        cursor.load_state_dict({"earlier": None, "origin": drawn, "drawn": drawn}, verify=False)
        epoch = position = 0  # A mixture has one endless order, in which an epoch can begin anywhere.
    else:
        cursor = SeekCursor(loader, implicit)
        moment = moment_of(place)
        position = moment.batch_in_epoch
        epoch = moment.epoch
    if not is_invariant:
        return list(next(cursor.open(epoch, position, None)))
    cursor.cut_into(Cut(shape.batch_size, reads_all=True))  # That seeds a dataset's own generators too.
    return list(next(cursor.open(epoch, position, None)).parts[0])


def _require_the_epoch(place: Place) -> None:
    """A dataset alone is shuffled by the run's epoch, and a mixture may finish such a pass."""
    records = [*place.earlier, place.record]
    segments = segments_of(place.record)
    if (
        not place.planned.stage.is_mixture
        and len(segments) > 2
        and segments[1].start <= place.batch < segments[-1].start
    ):
        raise CurriculumError(
            f"The data of stage {place.record.name} was changed both at {segments[1].start}ba and at "
            f"{segments[-1].start}ba, and the ledger does not hold the epochs in between."
        )
    if place.uncounted is not None and any(map(sources.plain_use, records[place.uncounted :])):
        stream = records[place.uncounted].name
        raise CurriculumError(
            f"The order at step {place.step:,} depends on how many epochs the stream of stage {stream} takes, which "
            "only training can tell. Ask again once that stage has finished."
        )


def _progress(layout: Layout, place: Place) -> tuple[tally.Tally, int]:
    """What each source had given when the step's mixture began, and how many samples that has drawn since."""
    counts: tally.Tally = {}
    drawn = 0
    records = [*place.earlier, place.record]
    for number, record in enumerate(records):
        end = place.batch if record is place.record else record.now.batch
        *over, (segment, drawn) = _stretches(record, end, drawn)
        for finished in over:
            _count(counts, record, *finished)
        if record is not place.record and not _is_continued(layout, records, number + 1):
            _count(counts, record, segment, drawn)
            drawn = 0
            if editions.continues_sources(layout.edition) and (use := sources.plain_use(record)) is not None:
                tally.add(counts, use)
    return counts, drawn


def _is_continued(layout: Layout, records: list[FitRecord], number: int) -> bool:
    """Whether that record goes on with the mixture before it, as a branch does with one that it has cut short."""
    before, record = records[number - 1 : number + 1]
    if not sources.was_a_mixture(before) or number > layout.ledger.inherited:
        return False
    is_cut = before.stopped_early and before.setup.get("early_stop", {}).get("early_stop") is None
    if number == layout.ledger.inherited and layout.ledger.branch is not None:
        is_cut = layout.ledger.branch.is_within_a_fit
    is_alike = not differences(before.setup, segments_of(record)[0].setup)
    return is_alike and (is_cut or record.start.batch_in_epoch > 0)


def _stretches(record: FitRecord, end: int, drawn: int) -> Iterator[tuple[Segment, int]]:
    """Give each mixture that a stage has had up to batch ``end``, with the samples that it has drawn.

    The first has ``drawn`` already. Other data begins anew. Another batch size goes back to the end of its last whole
    batch in the epoch, if it has one.
    """
    segments = [segment for segment in segments_of(record) if segment.start <= end]
    if not any(map(_is_a_mixture, segments)):
        yield segments[-1], 0
        return
    in_epoch = record.start.batch_in_epoch * batch_size_in(segments[0].setup)
    for segment, following in pairwise(segments):
        if not differences(segment.setup, following.setup):
            raise _cannot_follow(record, "was changed and changed back")
        samples = (following.start - segment.start) * batch_size_in(segment.setup)
        drawn += samples
        in_epoch = (in_epoch + samples) % (segment.setup["data"].get("dataset length") or 1)
        if "data" in following.changed:
            yield segment, drawn
            drawn = in_epoch = 0
        rest = in_epoch % batch_size_in(following.setup)
        in_epoch -= rest
        drawn -= rest if in_epoch else 0
    yield segments[-1], drawn + (end - segments[-1].start) * batch_size_in(segments[-1].setup)


def _is_a_mixture(segment: Segment) -> bool:
    return bool(segment.setup["data"].get("dataset") == Mixture.__name__)


def _count(counts: tally.Tally, record: FitRecord, segment: Segment, drawn: int) -> None:
    data = segment.setup["data"]
    if not _is_a_mixture(segment):
        return
    if "sources" not in data:
        raise _cannot_follow(record, "was changed from a mixture to one dataset")
    first, last = (list(map(Fraction, data[label])) for label in ("weights", "final weights"))
    given = Blend(first, last, data["dataset length"]).counts(drawn)
    for (name, length), count in zip(sorted(data["sources"].items()), given, strict=True):
        key = tally.key_of(name, length, data["sampler seed"])
        counts[key] = counts.get(key, 0) + count


def _cannot_follow(record: FitRecord, cause: str) -> CurriculumError:
    return CurriculumError(
        f"The data of stage {record.name} {cause} through allow_changes, so the ledger does not tell where the "
        "sources of later mixtures go on."
    )

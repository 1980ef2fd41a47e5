"""Pick the checkpoints to score, and keep their scores. Apart from ``scores/``, the run's folder is only read."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from composer_ft.attempts import scores
from composer_ft.attempts.scores import Score
from composer_ft.curriculum import branch, editions, edits
from composer_ft.curriculum.config.schema import Curriculum
from composer_ft.curriculum.config.source import Source
from composer_ft.curriculum.config.values import parse_span
from composer_ft.errors import CheckpointError, CurriculumError, SetupChangedError
from composer_ft.ledger.branching import as_the_script_begins
from composer_ft.ledger.config_diff import Change, compare, side_by_side
from composer_ft.ledger.records import Ledger
from composer_ft.storage.manifest import Damaged, Manifest
from composer_ft.storage.registry import backend_for
from composer_ft.storage.store import Store
from composer_ft.storage.verified_read import Keep
from composer_ft.utils.logging import first_few, log_info, warn

if TYPE_CHECKING:
    from composer_ft.checkpoint.snapshot import Snapshot
    from composer_ft.curriculum.scoring.scorer import Scorer

_SECONDS_BETWEEN_LOOKS_ON_A_DISK = 0.5
_SECONDS_BETWEEN_LOOKS_IN_A_BUCKET = 5


class Evaluation:
    """One call of ``composer-ft eval``. ``read_file`` gives the curriculum as it is now."""

    def __init__(self, read_file: Callable[[], tuple[Source, Curriculum]]) -> None:
        self._read_file = read_file
        self._source, self._curriculum = read_file()
        if not self._curriculum.all_eval_datasets():
            raise self._source.error((), "it has no evaluation sets. List some of its datasets under eval_datasets")
        self._backend = backend_for(self._curriculum.run_folder)
        self._store = Store(self._backend)
        self._scorer: Scorer | None = None
        self._built_for: tuple[str, int] | None = None
        self._cannot_keep = False
        self.damaged: set[int] = set()
        """The checkpoints that could not be scored for that reason."""

    @property
    def rises(self) -> dict[str, bool | None]:
        """By ``dataset/Metric``, whether higher is better."""
        return {} if self._scorer is None else self._scorer.rises

    def newest(self) -> Iterator[Score]:
        """Score the newest checkpoint that is intact."""
        tried: set[int] = set()
        while left := set(self._required_history()) - tried:
            tried.add(max(left))
            if (score := self._score(max(left))) is not None:
                yield score
                return

    def all(self) -> Iterator[Score]:
        """Score all kept checkpoints, oldest first."""
        return filter(None, map(self._score, self._required_history()))

    def numbered(self, number: int) -> Iterator[Score]:
        """Score one checkpoint, or give its kept scores if it has been pruned."""
        history = self._required_history()
        if number in history:
            yield from filter(None, [self._score(number)])
            return
        if number < history[-1]:
            recipes = self._scorer_for(self._newest_ledger()).recipes
            if kept := [score for score in scores.read_scores(self._backend, recipes) if score.checkpoint == number]:
                yield from kept
                return
        numbers = first_few(map(str, reversed(history)), 20)
        raise CheckpointError(f"{self._backend.location} has no checkpoint {number}. It has: {numbers}.")

    def watch(self) -> Iterator[Score]:
        """Score each checkpoint as it comes, until the run has finished."""
        pause = _SECONDS_BETWEEN_LOOKS_ON_A_DISK if self._backend.root else _SECONDS_BETWEEN_LOOKS_IN_A_BUCKET
        seen: set[tuple[int, str | None]] = set()
        handled = None
        is_waiting = False
        while True:
            content = self._content()
            if self._take_up_edits():
                seen.clear()
                handled = None
            if content != handled:
                handled = content
                is_waiting = False
                for number in self.history():
                    if (identity := (number, self._folder_of(number))) not in seen:
                        seen.add(identity)
                        yield from filter(None, [self._score(number)])
            elif self._has_finished():
                if self._content() == handled:
                    return
            else:
                if not is_waiting:
                    last = self._curriculum.stages[-1]
                    end = f"stage {last.name} has trained {last.duration}"
                    log_info(f"Waiting for checkpoints in {self._backend.location}, until {end}.")
                is_waiting = True
                time.sleep(pause)

    def close(self) -> None:
        if self._scorer is not None:
            self._scorer.close()
        self._scorer = None

    def history(self) -> list[int]:
        """List the checkpoints that are kept now, without those that the newest has abandoned."""
        newest = self._store.newest_manifest()
        return sorted(self._store.listing.known.difference(() if newest is None else newest.abandoned))

    def _content(self) -> tuple[Manifest | None, set[int]]:
        """It changes with each commit, also if the run has begun anew under the same numbers."""
        return self._store.newest_manifest(), set(self._store.listing.known)

    def _required_history(self) -> list[int]:
        if not (history := self.history()):
            raise CheckpointError(f"There is no checkpoint in {self._backend.location}. --watch waits for the first.")
        return history

    def _folder_of(self, number: int) -> str | None:
        with contextlib.suppress(Damaged):
            return self._store.manifest(number).folder
        return None

    def _newest_ledger(self) -> Ledger:
        return edits.saved_ledger(self._curriculum)

    def _as_begun(self, ledger: Ledger) -> Ledger:
        return as_the_script_begins(ledger, lambda record: branch.resumes(self._curriculum, record))

    def _take_up_edits(self) -> bool:
        """Follow a run that is restarted with more stages or sets. Say whether the file has changed."""
        try:
            source, curriculum = self._read_file()
        except CurriculumError:  # Someone is still writing it.
            return False
        is_of_this_run = curriculum.run_folder == self._curriculum.run_folder and curriculum.all_eval_datasets()
        if not is_of_this_run or repr(curriculum) == repr(self._curriculum):
            return False
        self._source = source
        self._curriculum = curriculum
        return True

    def _has_finished(self) -> bool:
        """Whether a restart with this file would train no further."""
        records = self._newest_ledger().own_records
        stages = self._curriculum.stages
        if len(records) < len(stages) or not (last := records[-1]).finished:
            return False
        wanted = parse_span(stages[-1].duration)
        described = edits.duration_of(last)
        trained = wanted if described is None else parse_span(described)
        count = trained.value if trained.unit == wanted.unit else last.elapsed.count(wanted.unit)
        return last.stopped_early or count >= wanted.value

    def _score(self, number: int) -> Score | None:
        """Return None for a checkpoint that is damaged, or has been pruned meanwhile."""
        try:
            return self._scores_of(self._store.manifest(number))
        except (Damaged, CheckpointError) as error:
            with self._store.reading():
                is_pruned = number not in self._store.numbers()
            if is_pruned:
                log_info(f"Checkpoint {number} has been pruned meanwhile.")
            elif isinstance(error, Damaged):
                log_info(f"Checkpoint {number} is damaged: {error}.")
                self.damaged.add(number)
            else:
                raise
        return None

    def _scores_of(self, manifest: Manifest) -> Score:
        ledger = self._store.ledger(manifest)
        if (begun := self._as_begun(ledger)).own_records:  # A branch may resume the stage that its copy is in.
            ledger = begun
        self._check_file(manifest, ledger)
        scorer = self._scorer_for(ledger)
        settings = scorer.settings_for(ledger)
        recipes = scorer.recipes
        found = {name: scores.kept_scores(self._backend, manifest, name, recipes[name], settings) for name in recipes}
        step = manifest.record.step
        if missing := [name for name, values in found.items() if values is None]:
            log_info(f"Scoring checkpoint {manifest.number} of step {step:,} on {first_few(missing)}.")
            title = f"checkpoint {manifest.number} of {self._backend.location}"
            for name, values in scorer.scores(ledger, self._load(manifest), title, missing):
                found[name] = values
                with self._keeping():
                    scores.keep_scores(self._backend, manifest, name, recipes[name], values, settings)
        flat = {f"{name}/{metric}": value for name in found for metric, value in (found[name] or {}).items()}
        return Score(manifest.number, step, manifest.record.name, flat)

    def _load(self, manifest: Manifest) -> "Snapshot":
        from composer_ft.checkpoint import loading

        try:
            self._store.verify(manifest, Keep.IN_MEMORY)
            snapshot = loading.whole(self._store, manifest, trusted=False, live={})
        finally:
            self._store.forget(manifest)
        # The optimizer's state is most of it, and must not lie beside the model.
        snapshot.state.pop("optimizers", None)
        return snapshot

    def _scorer_for(self, ledger: Ledger) -> "Scorer":
        """It is built again if the file has changed, or another run has begun in the folder."""
        curriculum = branch.with_its_seed(self._curriculum, ledger)
        edition = editions.edition_of(self._as_begun(ledger))
        if self._scorer is None or self._built_for != (repr(curriculum), edition):
            from composer_ft.curriculum.scoring.scorer import Scorer

            self.close()
            self._scorer = Scorer(self._source, curriculum, edition)
            self._built_for = repr(curriculum), edition
            with self._keeping(), contextlib.suppress(FileNotFoundError):  # Another evaluation is writing the same.
                scores.choose_recipes(self._backend, self._scorer.recipes)
        return self._scorer

    def _check_file(self, manifest: Manifest, ledger: Ledger) -> None:
        """Refuse a file that builds another model than the checkpoint's. Its data and its rates do not matter."""
        path = self._source.path
        if lacking := [str(record.name) for record in ledger.own_records[len(self._curriculum.stages) :]]:
            raise SetupChangedError(f"{path} lacks stages that the run has begun: {first_few(lacking)}. Put them back.")
        if changes := self._changes(ledger):
            since = self._changes(self._as_begun(self._newest_ledger()))
            refused = [change for change in since if change.key not in self._curriculum.allow_changes]
            difference = f"{path} is not what checkpoint {manifest.number} was trained with.\n{side_by_side(changes)}"
            if refused:
                raise SetupChangedError(f"{difference}\nRestore the saved values, or give the run's own KEY=VALUE.")
            warn(f"{difference}\nThe run has allowed that, but the scores may differ from those that it logged.")

    def _changes(self, ledger: Ledger) -> list[Change]:
        model = edits.describe_model(self._curriculum)
        changes = compare(ledger.records[-1].setup, model) if ledger.own_records else []
        for record, config in zip(ledger.own_records, edits.describe_stages(self._curriculum), strict=False):
            changes += compare(record.accepted_setup or record.setup, {"algorithms": config["algorithms"]})
        return changes

    @contextlib.contextmanager
    def _keeping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._cannot_keep:
                warn(f"The scores cannot be kept in {self._backend.location}, so they are only printed: {error}")
            self._cannot_keep = True

"""Pick the checkpoints to score, and keep their scores. Apart from ``scores/``, the run's folder is only read."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from composer_ft.attempts import scores
from composer_ft.attempts.scores import Score
from composer_ft.curriculum import editions, edits, trained_with
from composer_ft.curriculum.config.schema import Curriculum
from composer_ft.curriculum.config.source import Source
from composer_ft.curriculum.config.values import parse_span
from composer_ft.curriculum.scoring.own_code import ImportedCode
from composer_ft.errors import CheckpointError, SetupChangedError
from composer_ft.ledger.records import Ledger
from composer_ft.storage.manifest import Damaged, Manifest
from composer_ft.storage.registry import backend_for
from composer_ft.storage.store import Store
from composer_ft.storage.verified_read import Keep
from composer_ft.utils.logging import first_few, log_info, warn

if TYPE_CHECKING:
    from composer_ft.checkpoint.snapshot import Snapshot
    from composer_ft.curriculum.scoring.scorer import Scorer


class RunScores:
    """The scores of one run's checkpoints, under a version of its file."""

    def __init__(self, source: Source, curriculum: Curriculum) -> None:
        if not curriculum.all_eval_datasets():
            raise source.error((), "it has no evaluation sets. List some of its datasets under eval_datasets")
        self.source = source
        self.curriculum = curriculum
        self.backend = backend_for(curriculum.run_folder)
        self._store = Store(self.backend)
        self._code = ImportedCode()
        self._said: set[str] = set()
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
            if (score := self.score(max(left))) is not None:
                yield score
                return

    def all(self) -> Iterator[Score]:
        """Score all kept checkpoints, oldest first."""
        return filter(None, map(self.score, self._required_history()))

    def numbered(self, number: int) -> Iterator[Score]:
        """Score one checkpoint, or give its kept scores if it has been pruned."""
        history = self._required_history()
        if number in history:
            yield from filter(None, [self.score(number)])
            return
        if number < history[-1]:
            recipes = self._scorer_for(self._newest_ledger()).recipes
            if kept := [score for score in scores.read_scores(self.backend, recipes) if score.checkpoint == number]:
                yield from kept
                return
        numbers = first_few(map(str, reversed(history)), 20)
        raise CheckpointError(f"{self.backend.location} has no checkpoint {number}. It has: {numbers}.")

    def read_sets_anew(self) -> dict[str, str]:
        """Build the evaluation sets again, as their files may have changed, and return their recipes."""
        self._drop_scorer()
        return self._scorer_for(self._newest_ledger()).recipes

    def close(self) -> None:
        self._drop_scorer()
        self._code.close()

    def history(self) -> list[int]:
        """List the checkpoints that are kept now, without those that the newest has abandoned."""
        newest = self._store.newest_manifest()
        return sorted(self._store.listing.known.difference(() if newest is None else newest.abandoned))

    def content(self) -> tuple[Manifest | None, set[int]]:
        """It changes with each commit, also if the run has begun anew under the same numbers."""
        return self._store.newest_manifest(), set(self._store.listing.known)

    def _required_history(self) -> list[int]:
        if not (history := self.history()):
            raise CheckpointError(f"There is no checkpoint in {self.backend.location}. --watch waits for the first.")
        return history

    def folder_of(self, number: int) -> str | None:
        with contextlib.suppress(Damaged):
            return self._store.manifest(number).folder
        return None

    def _newest_ledger(self) -> Ledger:
        return edits.saved_ledger(self.curriculum)

    def has_finished(self) -> bool:
        """Whether a restart with this file would train no further."""
        records = self._newest_ledger().own_records
        stages = self.curriculum.stages
        if len(records) < len(stages) or not (last := records[-1]).finished:
            return False
        wanted = parse_span(stages[-1].duration)
        described = edits.duration_of(last)
        trained = wanted if described is None else parse_span(described)
        count = trained.value if trained.unit == wanted.unit else last.elapsed.count(wanted.unit)
        return last.stopped_early or count >= wanted.value

    def score(self, number: int) -> Score | None:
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
        if (
            begun := trained_with.as_begun(self.curriculum, ledger)
        ).own_records:  # A branch may resume the stage that its copy is in.
            ledger = begun
        if lacking := [str(record.name) for record in ledger.own_records[len(self.curriculum.stages) :]]:
            path = self.source.path
            raise SetupChangedError(f"{path} lacks stages that the run has begun: {first_few(lacking)}. Put them back.")
        doubt = trained_with.doubt(self.source, self.curriculum, manifest.number, ledger, ("model", "algorithms"))
        scorer = self._scorer_for(ledger)
        settings = scorer.settings_for(ledger)
        recipes = scorer.recipes
        found = {name: scores.kept_scores(self.backend, manifest, name, recipes[name], settings) for name in recipes}
        step = manifest.record.step
        if missing := [name for name, values in found.items() if values is None]:
            log_info(f"Scoring checkpoint {manifest.number} of step {step:,} on {first_few(missing)}.")
            if doubt is not None:
                warn(f"{doubt}\nThese scores may differ from those that it logged, so they are not kept.")
            title = f"checkpoint {manifest.number} of {self.backend.location}"
            for name, values in scorer.scores(ledger, self._load(manifest), title, missing):
                found[name] = values
                if doubt is None:
                    with self._keeping():
                        scores.keep_scores(self.backend, manifest, name, recipes[name], values, settings)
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
        curriculum = trained_with.with_the_saved_seed(self.curriculum, ledger)
        edition = editions.edition_of(trained_with.as_begun(self.curriculum, ledger))
        if self._scorer is None or self._built_for != (repr(curriculum), edition):
            from composer_ft.curriculum.scoring.scorer import Scorer

            self._drop_scorer()
            self._code.require_unedited()
            self._scorer = Scorer(self.source, curriculum, edition, self._code, self._say)
            self._code.require_unedited()  # The recipes have the code as it is on the disk.
            self._built_for = repr(curriculum), edition
            with self._keeping(), contextlib.suppress(FileNotFoundError):  # Another evaluation is writing the same.
                scores.choose_recipes(self.backend, self._scorer.recipes)
        return self._scorer

    def _drop_scorer(self) -> None:
        if self._scorer is not None:
            self._scorer.close()
        self._scorer = None

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log_info(message)

    @contextlib.contextmanager
    def _keeping(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._cannot_keep:
                warn(f"The scores cannot be kept in {self.backend.location}, so they are only printed: {error}")
            self._cannot_keep = True

"""Follow a live run. Its data, its file and its code may all change while it is watched."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from composer_ft.attempts.scores import Score
from composer_ft.curriculum.config.schema import Curriculum
from composer_ft.curriculum.config.source import Source
from composer_ft.curriculum.scoring.own_code import CodeEditedError
from composer_ft.curriculum.scoring.run_scores import RunScores
from composer_ft.errors import CheckpointError, CurriculumError
from composer_ft.utils.logging import log_info, warn

_SECONDS_BETWEEN_LOOKS_ON_A_DISK = 0.5
_SECONDS_BETWEEN_LOOKS_IN_A_BUCKET = 5


class Watcher:
    """Scores each checkpoint as it comes. ``read_file`` gives the curriculum as it is now."""

    def __init__(self, run: RunScores, read_file: Callable[[], tuple[Source, Curriculum]], has_worked: bool) -> None:
        """``has_worked`` says that this command has run before, in the process that this one replaces."""
        self._run = run
        self._read_file = read_file
        self._has_worked = has_worked
        self._seen: set[tuple[int, str | None]] = set()
        self._recipes: dict[str, str] = {}
        self._mistake: Exception | None = None
        """What has kept the last checkpoints from being scored."""
        self.scores: dict[int, Score] = {}
        """By checkpoint, all that can be compared with the newest."""

    def watch(self) -> Iterator[Score]:
        """Yield each score that is new, until the run has finished."""
        run = self._run
        pause = _SECONDS_BETWEEN_LOOKS_ON_A_DISK if run.backend.root else _SECONDS_BETWEEN_LOOKS_IN_A_BUCKET
        handled = None
        is_waiting = False
        while True:
            content = run.content()
            if self._take_up_edits() or content != handled:
                handled = content
                is_waiting = False
                yield from self._catch_up_if_possible()
            elif not run.has_finished():
                if not is_waiting:
                    last = run.curriculum.stages[-1]
                    end = f"stage {last.name} has trained {last.duration}"
                    log_info(f"Waiting for checkpoints in {run.backend.location}, until {end}.")
                is_waiting = True
                time.sleep(pause)
            elif run.content() == handled:
                break
        if self._mistake is not None:
            raise self._mistake

    def _take_up_edits(self) -> bool:
        """Follow a run that is restarted with more stages or sets. Say whether the file has changed."""
        try:
            source, curriculum = self._read_file()
        except CurriculumError:  # Someone is still writing it.
            return False
        before = self._run.curriculum
        is_of_this_run = curriculum.run_folder == before.run_folder and curriculum.all_eval_datasets()
        if not is_of_this_run or repr(curriculum) == repr(before):
            return False
        self._run.source = source
        self._run.curriculum = curriculum
        self._seen.clear()
        return True

    def _catch_up_if_possible(self) -> Iterator[Score]:
        """A mistake in a file, in data or in code that has worked is likely to be corrected, so the watch goes on."""
        try:
            yield from self._catch_up()
            self._mistake = None
        except (CodeEditedError, CheckpointError):
            raise
        except Exception as error:
            if not (self.scores or self._has_worked):
                raise
            self._mistake = error
            warn(f"{type(error).__name__}: {error}\nScoring is tried again at the next edit or checkpoint.")

    def _catch_up(self) -> Iterator[Score]:
        run = self._run
        identities = [(number, run.folder_of(number)) for number in run.history()]
        if self._seen.issuperset(identities):
            return
        self._use(run.read_sets_anew())
        for identity in identities:
            if identity not in self._seen:
                score = run.score(identity[0])
                self._seen.add(identity)
                # As text, since a NaN differs from itself.
                if score is not None and repr(score) != repr(self.scores.get(score.checkpoint)):
                    self.scores[score.checkpoint] = score
                    yield score

    def _use(self, recipes: dict[str, str]) -> None:
        """Forget the scores on each set that has changed. Kept checkpoints are then scored again."""
        if recipes == self._recipes:
            return
        unchanged = tuple(f"{name}/" for name, _ in recipes.items() & self._recipes.items())
        for number, score in self.scores.items():
            values = {key: value for key, value in score.values.items() if key.startswith(unchanged)}
            self.scores[number] = replace(score, values=values)
        self._recipes = recipes
        self._seen.clear()

"""After a restart, what the terminal shows starts at the saved step."""

import re

import pytest
from composer.core import Callback
from composer.loggers import ProgressBarLogger
from rich.progress import Progress

from tests import parts
from tests.curriculum import files


class Bars(Callback):
    """Notes at each batch's start where the bar stands, its total, and how many steps its speed is based on."""

    def __init__(self):
        self.seen = []

    def batch_start(self, state, logger):
        (bars,) = (other for other in logger.destinations if isinstance(other, ProgressBarLogger))
        shown = bars.train_pbar.pbar.format_dict
        self.seen.append((shown["n"], shown["total"], shown["n"] - shown["initial"]))


def two_fits(folder, duration, *callbacks, **options):
    trainer = parts.trainer(folder, *callbacks, **options)
    try:
        for first in (0, 100):
            trainer.fit(train_dataloader=parts.loader(first=first), eval_dataloader=parts.loader(4), duration=duration)
    finally:
        trainer.close()


@pytest.mark.parametrize(
    ("duration", "after", "bars", "line"),
    [
        ("1ep", 3, [(2, 5, 0), (3, 5, 1), (4, 5, 2), (0, 5, 0)], "[epoch=1][batch=3/5]"),
        ("1ep", 9, [(3, 5, 0), (4, 5, 1)], "[epoch=2][batch=4/5]"),
        ("4ba", 3, [(2, 4, 0), (3, 4, 1), (4, 8, 0), (5, 8, 1)], "[batch=3/4]"),
        ("4ba", 7, [(6, 8, 0), (7, 8, 1)], "[batch=7/8]"),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting both")
def test_the_bar_and_the_console_start_at_the_saved_step(folder, capfd, duration, after, bars, line):
    options, probe = {"progress_bar": True, "log_to_console": True}, Bars()
    parts.crash(two_fits, folder, duration, after=after, **options)
    capfd.readouterr()
    two_fits(folder, duration, probe, **options)
    assert probe.seen[: len(bars)] == bars
    shown = capfd.readouterr().err
    assert re.search(r"(\[epoch=\d+\])?\[batch=\d+/\d+\]", shown)[0] == line
    assert re.search(r"\| (\d+/\d+) \[00:00<(.)", shown).groups() == (f"{bars[0][0]}/{bars[0][1]}", "?")


def test_the_bar_of_a_curriculum_starts_at_the_saved_step(tmp_path, monkeypatch):
    file = files.write(tmp_path, files.stage("a", "3ba"), files.stage("b", "1ep"))
    files.logged(file, crash_at=7)
    seen, start = [], Progress.start

    def note(bar):
        seen.extend((task.description, task.completed, task.total, task.time_remaining) for task in bar.tasks)
        start(bar)

    monkeypatch.setattr(Progress, "start", note)
    files.logged(file)
    assert seen == [("Stage 2/2 s1", 3, 5, None)]

"""status and report, on runs that were really killed."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from composer.core import Callback
from composer.loggers import FileLogger
from composer.optim import LinearScheduler

from composer_ft import ResumeWarning
from composer_ft.attempts import recorder
from composer_ft.attempts.trace import Trace
from composer_ft.schedulers import over_run
from composer_ft.storage import background
from tests import parts
from tests.attempts.pages import Page
from tests.curriculum.files import command
from tests.parts import Log, Sends
from tests.ranks import exit_codes, on_ranks

NAME = '<script>alert("é")</script>\x1b[2J'


@pytest.fixture(autouse=True)
def a_record_at_each_step(monkeypatch):
    monkeypatch.setattr(recorder, "_HEARTBEAT_ON_A_DISK", 0)


class Paced(Callback):
    def batch_start(self, state, logger):
        background.wait_for_all()
        time.sleep(0.02)


def script(folder, *callbacks, **options):
    trainer = parts.trainer(
        folder, Paced(), *callbacks, **{"total_duration": "20ba", "save_interval": "4ba", **options}
    )
    trainer.fit(name="web", train_dataloader=parts.loader(), duration="2ep", schedulers=over_run(LinearScheduler()))
    trainer.fit(name=NAME, train_dataloader=parts.loader(), duration="40sp", reset_time=True)
    trainer.close()


def interrupted(folder):
    """Steps 0 to 7 of which 4 are saved, 4 to 12, and 12 to 17 of which 14 are saved."""
    for number, step in ((signal.SIGKILL, 8), (signal.SIGTERM, 8), (signal.SIGKILL, 6)):
        exit_codes(1, lambda number=number, step=step: script(folder, Sends(number, "after_backward", step)))


def status(folder):
    return json.loads(command("status", folder, "--json").output)


def test_status_tells_what_was_kept_lost_and_is_left(folder):
    interrupted(folder)
    found = status(folder)
    assert [(row["status"], row["first_step"], row["steps"], row["kept"]) for row in found["starts"]] == [
        ("killed", 0, 7, 4),
        ("stopped", 4, 8, 8),
        ("killed", 12, 5, 2),
    ]
    assert [found[key] for key in ("state", "step", "steps_redone", "warnings")] == ["killed", 14, 6, []]
    assert [(row["finished"], row["steps"], row["fraction"]) for row in found["fits"]] == [(1, 10, 1), (0, 4, 0.4)]
    assert [row["step"] for row in found["checkpoints"] if row["is_fit_end"]] == [10]
    seconds = found["seconds"]
    assert seconds["kept_steps"] > 14 * 0.02 and seconds["lost_steps"] > 6 * 0.02 and seconds["starting"] > 0
    assert sum(seconds.values()) == pytest.approx(2 * seconds["held"], rel=0.02)
    assert found["goodput"] == seconds["kept_steps"] / seconds["held"]
    assert found["seconds_left"] == pytest.approx(seconds["held"] * 6 / 14)

    script(folder)
    before = status(folder)
    script(folder)
    assert [before[key] for key in ("state", "step", "steps_redone", "seconds_left")] == ["finished", 20, 6, 0]
    assert status(folder)["goodput"] == before["goodput"]
    text = command("status", folder).output
    assert "Finished at step 20" in text and "\x1b" not in text and r"</script>\x1b[2J" in text


def test_a_live_run_is_running_and_keeps_its_lock(folder):
    class Looks(Callback):
        def batch_start(self, state, logger):
            if state.timestamp.batch == 6 and not seen:
                seen.extend([on_ranks(1, lambda: status(folder))[0], status(folder)])
                seen.append(exit_codes(1, lambda: script(folder)))

    seen = []
    script(folder, Looks())
    assert [(row["state"], row["step"], row["steps_redone"]) for row in seen[:2]] == [("running", 6, 0)] * 2
    assert seen[2] == [75]


@pytest.mark.parametrize(
    ("ender", "fix"),
    [(lambda: Sends(signal.SIGKILL, "batch_end", 3), "Shorten save_interval"), (lambda: Log(2), "failed with: Crash")],
)
def test_restarts_that_get_nowhere_are_pointed_out(folder, ender, fix):
    warnings = []
    for _ in range(3):
        exit_codes(1, lambda: script(folder, ender()))
        warnings.append(status(folder)["warnings"])
    assert (
        warnings[:2] == [[], []] and "last 3 attempts have made no progress" in warnings[2][0] and fix in warnings[2][0]
    )


def test_a_run_that_was_overwritten_counts_for_nothing(folder):
    script(folder)
    script(folder, autoresume=False, save_overwrite=True)
    assert (len(status(folder)["starts"]), status(folder)["steps_redone"]) == (1, 0)


def test_status_and_verify_read_a_bucket_without_torch(bucket):
    on_ranks(1, lambda: script(bucket.url))
    program = (
        "import sys; from composer_ft.cli import main\n"
        f"for name in ('status', 'verify'):\n try: main([name, '{bucket.url}'])\n"
        " except SystemExit as end: assert not end.code\n"
        "assert not {'torch', 'numpy', 'boto3', 'pydantic'} & set(sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "Finished at step 20" in output and "A restart resumes from checkpoint 6." in output


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-2-sharded", "curriculum-1"])
def test_every_released_folder_can_be_seen(tmp_path, name):
    folder = shutil.copytree(Path(__file__).parents[1] / "formats" / name, tmp_path / "run")
    assert status(folder)["saved_step"] > 0
    assert command("report", folder, tmp_path / "page.html").exit_code == 0
    assert ": loads" in (result := command("verify", folder, "--load")).output and result.exit_code == 0


def test_records_that_are_torn_are_passed_over_and_no_run_is_an_error(folder):
    assert "There is no run in" in command("status", folder).output
    script(folder)
    for number, text in enumerate(("", "[1]", '{"started": 5}', "\xff")):
        (folder / f"attempts/0{number}.json").write_text(text, encoding="latin-1")
    next(folder.glob("attempts/*.trace")).write_text('{"curve": [[1, "<b>", 2], 7], "saves": 3}')
    assert len(status(folder)["starts"]) == 1 and "cannot be read: attempts/00.json" in status(folder)["warnings"][0]
    assert command("report", folder, folder / "page.html").exit_code == 0


def test_the_report_draws_each_step_once_and_keeps_names_text(folder, tmp_path):
    interrupted(folder)
    script(folder)
    command("report", folder, tmp_path / "new/page.html")
    page = Page(tmp_path / "new/page.html")
    assert [len(line) for line in page.lines("kept-line")] == [20, 20]
    assert [len(line) - 1 for line in page.lines("lost-line")] == [3, 3] * 2
    assert f'fit 2 ("{NAME}")' in page.texts
    assert not [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & attributes.keys()]


def test_a_long_trace_stays_small_and_keeps_its_means():
    trace = Trace()
    for step in range(1, 102_401):
        trace.add_step(step, step % 2, 0.1)
        trace.add_save(step)
    found = json.loads(trace.to_json())
    assert (len(found["curve"]), len(found["saves"])) == (200, 200)
    assert {loss for _, loss, _ in found["curve"]} == {0.5} and found["curve"][-1][0] == 102_400


def test_a_script_that_ends_by_itself_within_a_run_has_not_finished_it(folder):
    exit_codes(1, lambda: script(folder, Sends(signal.SIGTERM, "batch_end", 3)))
    with pytest.warns(ResumeWarning, match="without reaching"):
        parts.trainer(folder).close()
    assert status(folder)["state"] == "idle"


def test_a_second_copy_leaves_no_mark_on_the_figures_or_the_log(folder, tmp_path):
    def copy(*callbacks):
        trainer = parts.trainer(folder, *callbacks, loggers=FileLogger(str(log), flush_interval=1), save_interval="9ba")
        trainer.eval(parts.loader(4))
        trainer.fit(train_dataloader=parts.loader(), duration="4ba")
        trainer.close()

    class StartsAnother(Callback):
        def batch_end(self, state, logger):
            if state.timestamp.batch == 3:
                assert exit_codes(1, copy) == [75]

    log = tmp_path / "log.txt"
    assert exit_codes(1, lambda: copy(StartsAnother())) == [0]
    assert (status(folder)["state"], len(status(folder)["starts"])) == ("finished", 1)
    assert "[undone]" not in log.read_text() and log.read_text().count("loss/train/total") >= 4


def test_an_attempt_after_the_clock_was_set_back_still_comes_last(folder):
    def script(*callbacks):
        trainer = parts.trainer(folder, *callbacks)
        trainer.fit(train_dataloader=parts.loader(), duration="6ba")
        trainer.close()

    exit_codes(1, lambda: script(parts.Sends(signal.SIGKILL, "batch_end", 3)))
    for path in list(folder.glob("attempts/*")):
        path.rename(path.with_name("2999" + path.name[4:]))
    script()
    found = json.loads(command("status", "--json", folder).output)
    assert (found["state"], [attempt["first_step"] for attempt in found["starts"]]) == ("finished", [0, 2])

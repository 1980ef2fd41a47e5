"""The log of a job whose output goes to a file."""

import logging
import re
import sys

from composer_ft.attempts import progress
from tests import parts


def output_of_a_run(folder, capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(progress, "_LONGEST_GAP", 0)
    trainer = parts.trainer(folder, eval_dataloader=parts.loader(8), eval_interval="3ba", save_in_background=False)
    trainer.fit(name="web\x1b[2J", train_dataloader=parts.loader(), duration="4ba")
    return capsys.readouterr().err


def test_a_file_gets_timestamped_lines_from_the_start_to_the_end(folder, capsys, monkeypatch):
    lines = output_of_a_run(folder, capsys, monkeypatch).splitlines()[1:]
    speed = r"loss \d\.\d+, learning rate 0\.1, [\d.,]+ steps/s, [\d.,]+ samples/s, [\d.,]+ tokens/s"
    expected = [
        r'Starting fit 1 \("web\\x1b\[2J"\) at step 0, with 4ba to go\.',
        rf"Step 1 of 4: {speed}\.",
        rf"Step 2 of 4: {speed}, about [\d.]+ s left\.",
        r"Saved checkpoint 1 of step 2 in [\d.]+ s\.",
        r"Step 3 of 4: .*",
        r"Evaluated step 3: eval/CrossEntropy \d\.\d+, eval/MulticlassAccuracy .*",
        r"Step 4 of 4: .*",
        r"Evaluated step 4: .*",
        r"Saved checkpoint 2 of step 4 .*",
        r"Finished fit 1 .* at step 4, after [\d.]+ s in this attempt\.",
    ]
    for line, pattern in zip(lines, expected, strict=True):
        assert re.fullmatch(rf"\d{{4}}-\d\d-\d\dT\d\d:\d\d:\d\dZ {pattern}", line)


def test_a_terminal_gets_none_of_them(folder, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    output = output_of_a_run(folder, capsys, monkeypatch)
    assert output.startswith("Data tier") and len(output.splitlines()) == 1

"""A curriculum that has begun keeps the tokens, the loss and the types that it began with."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from composer_ft import ResumeWarning
from composer_ft.curriculum.components import Context, hf_data
from composer_ft.curriculum.config.check import load
from composer_ft.curriculum.plan import build_model
from tests import parts
from tests.curriculum.chat_models import TALKS, Watcher, byte_tokenizer, curriculum, jsonl, save_model, watched
from tests.curriculum.files import command, stage, train

pytestmark = [pytest.mark.older_transformers, pytest.mark.filterwarnings("ignore:.*differ bitwise")]


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "edition-1", tmp_path / "copy"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return Path("run.yaml").absolute()


def resumed(file, *callbacks):
    with pytest.warns(ResumeWarning) as caught:
        train(file, watcher := Watcher(), *callbacks)
    assert sum("train into a new save_folder" in str(warning.message) for warning in caught) == 1
    return watcher


def test_a_run_of_edition_1_goes_on_as_it_began_through_further_restarts(file):
    def crash():
        raise parts.Crash

    with pytest.raises(parts.Crash), pytest.warns(ResumeWarning):
        train(file, first := Watcher(), parts.At(7, crash))
    second = resumed(file)
    trained = json.loads(Path("trained.json").read_text())
    assert first.samples()[:8] + second.samples() == trained["input_ids"][16:]
    # The first steps ran on another processor.
    assert first.losses[:2] + second.losses == pytest.approx(trained["losses"][4:], abs=1e-4)
    assert command("export", file, "out").exit_code == 0
    new = watched(file).samples()
    assert new[0] == [0, 1, 2] != trained["input_ids"][0]
    assert [256, 46, 77, 68] in [sample[:4] for sample in watched(file, "stages.3.data=prose").samples()]


def test_it_can_be_given_a_stage_of_conversations(file):
    jsonl(Path("talks.jsonl"), TALKS)
    talks = "  talks: {name: chat, data_files: talks.jsonl, template: chatml, pack: true}\nstages:"
    added = "  - {name: sft, data: talks, duration: 1ba, max_seq_len: 96}\n"
    file.write_text(file.read_text().replace("stages:", talks) + added)
    watcher = resumed(file)
    assert ["position_ids" in batch for batch in watcher.batches] == [False] * 6 + [True]


def test_new_weights_keep_the_type_of_their_configuration_only_in_edition_1(tmp_path):
    folder = save_model(tmp_path / "narrow", dtype=torch.bfloat16)
    loaded = load(curriculum(tmp_path, folder, stage("talks", "1ba"), model={"from_scratch": True}))
    assert [build_model(*loaded, edition)[0].model.dtype for edition in (1, 2)] == [torch.bfloat16, torch.float32]


def test_edition_1_says_which_labels_it_takes_for_others(tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\ngood,TRUE\nbad,FALSE\n")
    context = Context(tmp_path, tmp_path, 0, 8, is_legacy=True, tokenizer=byte_tokenizer(), labels=["TRUE", "FALSE"])
    assert hf_data.dataset(context, "csv", "rows.csv")[0]["label"] is True
    assert context.notes[0] == "As the run began so, rows labelled 'TRUE' are trained as 'FALSE'."

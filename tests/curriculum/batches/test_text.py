"""A sample's text, loss mask and rows."""

import json
import shutil

import numpy as np
import pytest
import streaming
import transformers
from composer.models import HuggingFaceModel
from PIL import Image

from composer_ft.curriculum.components import chunks
from tests.curriculum.batches.asking import ask, inputs_of, received, refusal, shown
from tests.curriculum.chat_models import PAIRS, TALKS, byte_tokenizer, curriculum, jsonl, talk
from tests.curriculum.files import command, stage, write
from tests.ranks import on_ranks, streaming_lock

NOTES = [{"text": f"note {n} é" * (n % 7) * 3} for n in range(20)]
TOKENIZER = byte_tokenizer()


def tokens_in(place, row):
    """Tokenise by hand what a sample's row names."""
    name, _, line = row["place"].partition(":")
    if name.endswith(".bin"):
        return np.fromfile(place / name, np.uint16).tolist()
    text = (place / name).read_text()
    value = json.loads(text.splitlines()[int(line) - 1]) if line else {"text": text}
    if "messages" in value:
        return TOKENIZER.encode(TOKENIZER.apply_chat_template(value["messages"], tokenize=False))[1:]
    return TOKENIZER.encode(value["text"] + "</s>")


def check_rows(place, sample):
    rows = [tokens_in(place, row)[row["offset"] :][: row["stop"] - row["start"]] for row in sample["rows"]]
    joined = [token for row in rows for token in row]
    assert joined == sample["input_ids"][: sum(sample["attention_mask"])]
    assert sample["text"] == TOKENIZER.decode(joined)


@pytest.mark.older_transformers
def test_tokens_masks_and_rows_are_those_that_the_model_gets(tmp_path, llama, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_SIZE", 700)  # Rows are then counted on from chunk to chunk.
    jsonl(tmp_path / "notes.jsonl", NOTES * 2)
    jsonl(tmp_path / "talks.jsonl", [{"messages": talk("unanswered")}, {"messages": talk("?" * 200, "late")}, *TALKS])
    jsonl(tmp_path / "pairs.jsonl", [PAIRS[0] | {"rejected": PAIRS[0]["chosen"]}, *PAIRS[:3]])
    (tmp_path / "prose.txt").write_text("One and one make two. " * 20)
    for number in range(2):
        (np.arange(170, dtype=np.uint16) + number).tofile(tmp_path / f"{number}.bin")
    sets = {
        "notes": {"name": "hf", "data_files": "notes.jsonl"},
        "web": {"name": "tokens", "paths": "*.bin", "dtype": "uint16"},
    }
    stages = [
        stage({"packed": [3, 1], "prose": 1, "notes": 4, "web": 1}, "3ba", global_train_batch_size=10),
        stage("packed", "1ep", max_seq_len=160, global_train_batch_size=5),
        stage("pairs", "700tok", loss="dpo", global_train_batch_size=2),
    ]
    file = curriculum(tmp_path, llama, *stages, sets=sets, model={"max_seq_len": 128}, device_train_microbatch_size=3)
    past_the_end = refusal(file, 99)
    watcher = received(file)
    assert f"the steps 0 to {max(watcher.inputs)}." in past_the_end
    found = {step: ask(file, step) for step in watcher.inputs}
    assert {step: inputs_of(one) for step, one in found.items()} == watcher.inputs
    samples = [sample for one in found.values() for sample in one["samples"]]
    for sample, labels in zip(samples, (row for rows in watcher.labels.values() for row in rows), strict=True):
        is_target = np.array(labels) != -100
        is_target[..., 0] = False
        assert np.array_equal(sample["loss_mask"], is_target)
        if sample["source"] != "pairs":
            check_rows(tmp_path, sample)
    assert {sample["source"] for sample in samples if len(sample["rows"]) > 1} == {"packed", "notes", "web"}
    pair = samples[-1]
    row = PAIRS[int(pair["rows"][0]["place"].removeprefix("pairs.jsonl:")) - 2]
    assert [text.rpartition("assistant\n")[2] for text in pair["text"]] == [
        f"{row[side]}<|im_end|>\n" for side in ("chosen", "rejected")
    ]
    assert "\n  rejected:\n    <s>" in command("batch", file, "--step", max(found)).stdout

    (tmp_path / "prose.txt").write_text("Two and two make six. " * 20)
    assert "prose fingerprint" in refusal(file, 0)


def test_text_is_marked_and_escaped_and_needs_no_weights(tmp_path, llama):
    shutil.copytree(llama, tmp_path / "huge", ignore=shutil.ignore_patterns("*.safetensors"))
    jsonl(tmp_path / "one.jsonl", [{"messages": talk("\x1b[2J?", "é!")}])
    model = {"config_overrides": {"hidden_size": 4096, "intermediate_size": 500_000}, "lora": {"r": 2}}
    sets = {"one": {"name": "chat", "data_files": "one.jsonl"}}
    file = curriculum(tmp_path, tmp_path / "huge", stage("one", "2ep"), model=model, sets=sets)
    assert command("batch", file, "--step", "1ba").stdout.splitlines() == [
        'The batch from 1ba to 2ba, which the log calls step 2, is 1ba into stage "s0".',
        "The loss is on the text within [[ and ]].",
        "",
        "Sample 1 of 1: one, index 0, 30 tokens, 5 with a loss",
        "  one.jsonl:1",
        "    <s><|im_start|>user",
        "    \\x1b[2J?<|im_end|>",
        "    <|im_start|>assistant",
        "    [[é!<|im_end|>",
        "    ]]",
    ]


def own_model(folder, needs_values=False):
    net = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert not needs_values or net.lm_head.weight.sum().item()
    return HuggingFaceModel(net, transformers.AutoTokenizer.from_pretrained(folder))


@pytest.mark.older_transformers
def test_a_model_of_the_users_gets_its_weights_only_if_it_needs_them(tmp_path, llama, caplog):
    shutil.copytree(llama, tmp_path / "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "prose.txt").write_text("One and one make two.")
    model = {"name": f"{__name__}.own_model", "folder": str(tmp_path / "empty")}
    sets = {"prose": {"name": "text", "paths": "prose.txt"}}
    file = write(tmp_path, stage("prose", "1ba"), model=model, datasets=sets, max_seq_len=16)
    found = ask(file, 0)
    assert found["samples"][0]["text"] == "<s>One and one mak"
    assert "built with them" not in caplog.text
    assert ask(file, 0, f"model.folder={llama}", "model.needs_values=true") == found
    assert "built with them" in caplog.text


def test_an_image_has_its_file_and_its_class(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / "pets" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "pets" / name / "one.png")
    model = {"name": "torchvision", "arch": "squeezenet1_1", "num_classes": 2, "pretrained": "absent.pt"}
    sets = {"pets": {"name": "image_folder", "path": "pets", "image_size": 8}}
    samples = ask(write(tmp_path, stage("pets", "1ep"), model=model, datasets=sets), 0)["samples"]
    assert {sample["rows"][0]["place"]: sample["values"]["class"] for sample in samples} == {
        str(tmp_path / "pets" / name / "one.png"): name for name in ("cat", "dog")
    }
    assert samples[0]["values"]["input"]["shape"] == [3, 8, 8]


STREAM = {"stream": {"name": "hf", "data_files": "notes.jsonl", "streaming": True}}


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_stream_is_read_up_to_the_step(tmp_path, llama, workers):
    jsonl(tmp_path / "notes.jsonl", NOTES)
    stages = [
        stage("stream", "4ba"),
        stage("stream", "1ep", max_seq_len=64, global_train_batch_size=6),
        stage("talks", "1ba"),
        stage("stream", "1ba", global_train_batch_size=2),
    ]
    file = curriculum(tmp_path, llama, *stages, sets=STREAM, num_workers=workers)
    before = shown(file, [2, 4])
    assert "ends before step 20" in refusal(file, 20)
    inputs = received(file).inputs
    found = {step: ask(file, step) for step in inputs}
    assert {step: inputs_of(one) for step, one in found.items()} == inputs == inputs | before
    for sample in (sample for one in found.values() for sample in one["samples"]):
        check_rows(tmp_path, sample)


def test_no_step_is_shown_under_another_model_than_it_or_its_stream_had(tmp_path, llama):
    jsonl(tmp_path / "notes.jsonl", NOTES)
    first = received(curriculum(tmp_path, llama, stage("stream", "1ba"), sets=STREAM)).inputs
    file = curriculum(tmp_path, llama, stage("stream", "1ba"), stage("stream", "1ba"), sets=STREAM)
    assert "give the saved values" in refusal(file, 0, "model.max_seq_len=32")
    assert "it or the model has changed since stage s0" in refusal(file, 1, "model.max_seq_len=32")
    assert shown(file, [0]) == first


@pytest.mark.slow
def test_a_stream_is_dealt_to_the_ranks_that_the_run_has(tmp_path, llama):
    jsonl(tmp_path / "notes.jsonl", NOTES * 2)
    file = curriculum(tmp_path, llama, stage("stream", "2ba"), stage("stream", "20ba", max_seq_len=32), sets=STREAM)
    assert ask(file, 1)["notes"] == ["A stream's batches depend on the number of ranks. These are for 1."]
    first, second = on_ranks(2, lambda: received(file).inputs)
    assert shown(file, range(4)) == {step: first[step] + second[step] for step in range(4)}
    assert "each of 2 ranks" in refusal(file, 21)


def test_shards_seek_and_leave_the_runs_folder_for_them_alone(tmp_path, llama):
    with streaming.MDSWriter(out=str(tmp_path / "shards"), columns={"text": "str"}, size_limit=512) as writer:
        for number in range(10):
            writer.write({"text": f"paper {number}"})
    sets = {"papers": {"name": "streaming", "remote": "shards", "local": "fetched"}}
    stages = stage("papers", "2ba"), stage("papers", "3ba"), stage("papers", "1ep", global_train_batch_size=5)
    file = curriculum(tmp_path, llama, *stages, sets=sets)

    def compare():
        before = shown(file, [3, 6])
        assert not (tmp_path / "fetched").exists()
        inputs = received(file).inputs
        assert shown(file, inputs) == inputs == inputs | before
        sample = ask(file, 4)["samples"][0]
        assert sample["text"] == f"<s>paper {sample['index']}</s>"

    with streaming_lock():
        on_ranks(1, compare, connected=False)


def test_what_only_training_can_tell_is_refused(tmp_path):
    file = write(tmp_path, stage("stream", "4ba"), stage({"b": 1}, "1ba"), stage("a", "1ba"))
    assert "datasets.stream: the step's samples cannot be found, as it is a stream of your own" in refusal(file, 0)
    assert "how many epochs the stream of stage s0 takes" in refusal(file, 5)
    mixed = shown(file, [4])
    inputs = received(file).inputs
    assert mixed | shown(file, [5]) == {4: inputs[4], 5: inputs[5]}

"""The built-in models and datasets, with a language model that is too small to take time."""

import json
import re
import sys
import unicodedata

import datasets
import pytest
import safetensors.torch
import streaming
import tokenizers
import torch
import transformers
from composer.core import Callback
from PIL import Image

from composer_ft import SetupChangedError
from composer_ft.curriculum.config import names
from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.curriculum.files import BASE, as_script, command, line_of, logged, stage, train, write
from tests.ranks import on_ranks, streaming_lock

LINES = [f"line {number} says caf\u00e9 " + "word " * (number % 5) for number in range(30)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A GPT-2 of a few thousand parameters, with a token for each byte."""
    folder = tmp_path_factory.mktemp("tiny")
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(alphabet)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    transformers.GPT2TokenizerFast(str(folder / "vocab.json"), str(folder / "merges.txt")).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=len(alphabet), n_positions=32, n_embd=8, n_layer=1, n_head=1, bos_token_id=256, eos_token_id=256
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def language(place, tiny, *stages, model=(), **sets):
    (place / "prose").mkdir(exist_ok=True)
    for half in (0, 1):
        if not (path := place / "prose" / f"{half}.txt").exists():
            path.write_text("\n".join(LINES[half::2]))
    rows = [{"text": line, "label": ["even", "odd"][number % 2]} for number, line in enumerate(LINES)]
    (place / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = {"name": "hf_causal_lm", "pretrained": str(tiny), "max_seq_len": 16, **dict(model)}
    known = {"prose": {"name": "text", "paths": "prose/*.txt"}, "rows": hf("json", "rows.jsonl")}
    return write(place, *stages, model=model, datasets=known | sets, optimizer={"name": "adamw", "lr": 0.01})


def hf(path, files, **arguments):
    return {"name": "hf", "path": path, "data_files": files, **arguments}


class Tokens(Callback):
    def __init__(self):
        self.rows = []

    def batch_start(self, state, logger):
        self.rows += state.batch["input_ids"].tolist()


def trained_on(file, *overrides):
    folder = file.parent / f"run-{len(list(file.parent.glob('run-*')))}"
    train(file, tokens := Tokens(), overrides=[f"save_folder={folder}", *overrides])
    return tokens.rows


def test_text_is_packed_whole_and_tokenised_once(tmp_path, tiny, notices):
    file = language(tmp_path, tiny, stage("prose", "1ep"))
    assert command("plan", file).exit_code == 0
    first = trained_on(file)
    tokens = transformers.AutoTokenizer.from_pretrained(tiny)(
        "".join("\n".join(LINES[n::2]) + "<|endoftext|>" for n in (0, 1))
    )["input_ids"]
    assert sorted(first) == sorted(tokens[start : start + 16] for start in range(0, len(tokens) - 15, 16))
    assert trained_on(file) == first
    next((tmp_path / "cache").glob("*.tokens")).write_bytes(b"torn")
    assert trained_on(file) == first
    assert sum("Tokenising" in line for line in notices()) == 2  # For the plan, and after the damage.


def test_text_as_windows_saves_it_and_a_path_as_macos_does(tmp_path, tiny):
    clean = trained_on(file := language(tmp_path, tiny, stage("prose", "1ep")))
    folder = tmp_path / unicodedata.normalize("NFD", "\u00e9t\u00e9")
    folder.mkdir()
    for path in (tmp_path / "prose").iterdir():
        (folder / path.name).write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert trained_on(file, "datasets.prose.paths=\u00e9t\u00e9/*.txt") == clean
    (folder / "0.txt").write_text("text", "utf-16")
    assert "0.txt is not text in UTF-8" in command("plan", file, "datasets.prose.paths=\u00e9t\u00e9/*.txt").output


def test_other_text_under_the_same_name_is_refused_in_a_running_stage(tmp_path, tiny):
    class Crashes(Callback):
        def batch_end(self, state, logger):
            if state.timestamp.batch == 3:
                raise parts.Crash

    with pytest.raises(parts.Crash):
        train(file := language(tmp_path, tiny, stage("prose", "1ep")), Crashes())
    (tmp_path / "prose" / "0.txt").write_text("\n".join(LINES[::2]).upper())
    with pytest.raises(SetupChangedError, match="fingerprint"):
        train(file)


def test_json_lines_parquet_and_csv_give_the_same_samples_streamed_or_not(tmp_path, tiny):
    table = datasets.Dataset.from_dict({"body": LINES})
    table.to_parquet(tmp_path / "rows.parquet")
    table.to_csv(tmp_path / "rows.csv", encoding="utf-8-sig")
    file = language(tmp_path, tiny, stage("rows", "1ep", global_train_batch_size=1))
    expected = sorted(trained_on(file, "save_interval=1ep"))
    for kind, streams in (("parquet", False), ("csv", "no"), ("parquet", True)):
        part = json.dumps(hf(kind, f"rows.{kind}", text_column="body", streaming=streams))
        assert sorted(trained_on(file, f"datasets.rows={part}", "save_interval=1ep")) == expected


def as_tokens(tokenizer, max_seq_len):
    return [{"input_ids": tokenizer(line)["input_ids"][: max_seq_len - 3]} for line in LINES]


@pytest.mark.parametrize(
    ("ranks", "workers", "trusts_the_library"),
    [(1, 0, True), (1, 1, False), pytest.param(2, 1, True, marks=pytest.mark.slow)],
)
def test_streaming_sources_go_on_across_stages_and_kills(
    tmp_path, tiny, ranks, workers, trusts_the_library, monkeypatch
):
    if not trusts_the_library:
        monkeypatch.setattr("composer_ft.data.libraries._TESTED_DATASETS_VERSIONS", ())
    with streaming.MDSWriter(out=str(tmp_path / "shards"), columns={"text": "str"}) as writer:
        for line in LINES[:12]:
            writer.write({"text": line})
    sets = {
        "stream": hf("json", "rows.jsonl", streaming=True),
        "shards": {"name": "streaming", "local": "shards"},
        "mine": {"name": f"{__name__}.as_tokens"},
    }
    stages = [stage("stream", "3ba"), stage("shards", "128tok"), stage({"prose": 3, "mine": 7}, "1ba")]
    file = language(
        tmp_path, tiny, *stages, stage("stream", "1ba"), stage("stream", "12sp"), stage("shards", "1ep"), **sets
    )
    with streaming_lock():
        test = KillTest(as_script(file, f"num_workers={workers}"), tmp_path, ranks=ranks, timeout=60)
        outcome = test.check(Kill("batch_end", 3), Kill("fit_start", 3), Kill("fit_start", 3), Kill("batch_end", 5))
    assert outcome.steps == 13
    assert len({*outcome.samples[:3], *outcome.samples[6:10]}) == 7


@pytest.mark.parametrize("parallelism", ["null", "{fsdp2: {}}"])
def test_lora_saves_only_its_adapters_resumes_and_exports_merged(tmp_path, tiny, parallelism):
    lora = {"r": 2, "target_modules": ["c_attn"], "fan_in_fan_out": True}
    file = language(tmp_path, tiny, stage("prose", "4ba"), model={"lora": lora})
    ranks = 1 if parallelism == "null" else 2
    test = KillTest(as_script(file, f"parallelism_config={parallelism}"), tmp_path, ranks=ranks, timeout=60)
    test.check(Kill("batch_end", 3))
    (folder,) = tmp_path.glob("reference-*/run")
    command("export", folder, tmp_path / "adapters.safetensors")
    adapters = safetensors.torch.load_file(tmp_path / "adapters.safetensors")
    assert [name.split(".")[-3] for name in sorted(adapters)] == ["lora_A", "lora_B"]
    command("export", file, tmp_path / "merged", f"save_folder={folder}")
    base, merged = (transformers.AutoModelForCausalLM.from_pretrained(path) for path in (tiny, tmp_path / "merged"))
    down, up = (adapters[name] for name in sorted(adapters))
    expected = base.transformer.h[0].attn.c_attn.weight + (up @ down).T * (8 / 2)
    parts.assert_same(merged.transformer.h[0].attn.c_attn.weight, expected)


def test_lora_refuses_other_pretrained_weights(tmp_path, tiny):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    base.save_pretrained(tmp_path / "base")
    transformers.AutoTokenizer.from_pretrained(tiny).save_pretrained(tmp_path / "base")
    train(file := language(tmp_path, "base", stage("prose", "1ba"), model={"lora": {"fan_in_fan_out": True}}))
    assert "is not what checkpoint" in command("export", file, tmp_path / "final", "model.lora.lora_alpha=64").output
    base.transformer.ln_f.bias.data += 1
    base.save_pretrained(tmp_path / "base")
    assert "frozen weights" in command("run", file).output
    assert "not those that the adapters were trained on" in command("export", file, tmp_path / "final").output


def test_an_averaged_export_keeps_tied_weights_tied(tmp_path, tiny):
    file = language(tmp_path, tiny, stage("prose", "4ba", algorithms={"ema": {"half_life": "2ba"}}))
    on_ranks(2, lambda: train(file))
    for name, options in (("plain", []), ("averaged", ["--averaged"])):
        assert command("export", file, tmp_path / name, *options).exit_code == 0
    plain, averaged = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("plain", "averaged")
    )
    state = torch.load(tmp_path / "run" / "latest-rank0.pt", weights_only=False)["state"]
    average = state["algorithms"][0][1]["ema_model"]["named_parameters_dict"]["module.model.transformer.wte.weight"]
    parts.assert_same(averaged.lm_head.weight, average)
    parts.assert_same(plain.lm_head.weight, state["model"]["model.lm_head.weight"])
    assert not torch.equal(average, plain.lm_head.weight)


@pytest.mark.filterwarnings("ignore:SWA has known issues")
def test_any_kept_checkpoint_exports_and_so_does_swa(tmp_path):
    swa = {"swa": {"swa_start": "0.5dur", "swa_end": "0.99dur", "update_interval": "1ba"}}
    logged(file := write(tmp_path, stage("a", "8ba"), algorithms=swa), crash_at=7)
    target = tmp_path / "out" / "weights.safetensors"
    states = [torch.load(path, weights_only=False)["state"] for path in parts.payloads(tmp_path / "run")]
    command("export", file, target, "--checkpoint", "2")
    parts.assert_same(safetensors.torch.load_file(target)["0.weight"], states[1]["model"]["module.0.weight"])
    command("export", file, target, "--averaged")
    average = states[2]["algorithms"][0][1]["swa_model"]["module.module.0.weight"]
    parts.assert_same(safetensors.torch.load_file(target)["0.weight"], average)
    assert "no averaged weights" in command("export", file, target, "--averaged", "--checkpoint", "1").output
    assert "It has: 3 (batch 6, in s0), 2 (batch 4" in command("export", file, target, "--checkpoint", "9").output
    assert "needs a Hugging Face model" in command("export", file, tmp_path / "folder").output


def test_a_classifier_takes_labels_by_name_and_refuses_an_unknown_one(tmp_path, tiny):
    class Labels(Callback):
        def batch_start(self, state, logger):
            for ids, label in zip(state.batch["input_ids"], state.batch["labels"], strict=True):
                assert label == 1 - int(state.model.tokenizer.decode(ids).split()[1]) % 2

    file = language(tmp_path, tiny, stage("rows", "1ep"), model={"name": "hf_classifier", "labels": ["odd", "even"]})
    assert "unknown label 'even'. Did you mean 'evens'" in command("plan", file, "model.labels=[odd, evens]").output
    train(file, Labels())
    assert parts.payloads(tmp_path / "run")[-1].name == "ep1-ba8-rank0.pt"


@pytest.mark.parametrize(
    ("part", "at", "cause"),
    [
        ({"name": "text", "paths": "prse/*.txt"}, "prse", r"matches no file .* Did you mean 'prose/\*.txt'"),
        ({"name": "text", "paths": "prose/*.text"}, "*.text", r"Did you mean 'prose/\*.txt'"),
        ({"name": "text", "paths": "prose\\0.txt"}, "0.txt", "Did you mean 'prose/0.txt'"),
        (hf("json", "rows.jsonl", text_column="txt"), "text_column", "Did you mean 'text'"),
        (hf("parquet", "rows.jsonl"), "bad:", "cannot build hf"),
        ({"name": "streaming", "local": "pros"}, "pros\n", "Did you mean 'prose'"),
        (BASE["datasets"]["a"], "data: bad", "the model cannot take the samples of bad"),
    ],
)
def test_data_that_cannot_work_shows_at_the_start(tmp_path, tiny, part, at, cause):
    file = language(tmp_path, tiny, stage("prose", "1ba"), stage("bad", "1ba"), bad=part)
    result = command("run", file)
    assert (result.exit_code, (tmp_path / "run").exists()) == (1, False)
    assert re.search(rf"a\.yaml:{line_of(file, at)}: .*{cause}", result.output)


def test_a_missing_library_names_its_install_command(tmp_path, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    file = language(tmp_path, tiny, stage("prose", "1ba"), model={"lora": {}})
    assert "needs peft: pip install peft" in command("plan", file).output


def test_image_folders_must_number_their_classes_alike(tmp_path):
    for name in ("all/cat/1.png", "all/dog/1.PNG", "dogs/dog/1.jpg", "dogs/.ipynb_checkpoints/1.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (9, 5)).save(tmp_path / name)
    (tmp_path / "dogs/dog/._1.jpg").write_bytes(b"no image")
    sets = {name: {"name": "image_folder", "path": name, "image_size": 2, "augment": True} for name in ("all", "dogs")}
    model = {"name": "mlp", "in_features": 12, "num_classes": 2}
    file = write(tmp_path, stage("all", "1ep"), stage("dogs", "1ep"), datasets=sets, model=model)
    assert "would be numbered unlike" in command("plan", file).output

    class Labels(Callback):
        seen = ()

        def batch_start(self, state, logger):
            self.seen += (sorted(state.batch[1].tolist()),)

    train(file, labels := Labels(), overrides=["datasets.dogs.classes=[cat, dog]"])
    assert labels.seen == ([0, 1], [1])


def test_every_name_stands_for_something():
    for paths in names.KNOWN.values():
        for path in paths.values():
            module, _, attribute = path.rpartition(".")
            assert callable(getattr(__import__(module, fromlist=[attribute]), attribute))


def test_loggers_callbacks_and_precision_pass_through(tmp_path):
    loggers = {"file": {"filename": str(tmp_path / "log.txt"), "capture_stdout": "no", "capture_stderr": False}}
    logged(write(tmp_path, stage("a", "1ba"), loggers=loggers, callbacks=["lr_monitor"]))
    assert "lr-AdamW/group0: 0.1" in (tmp_path / "log.txt").read_text()
    assert re.search(
        r"'precision=amp_bf16': precision: .*CPU", command("run", tmp_path / "a.yaml", "precision=amp_bf16").output
    )

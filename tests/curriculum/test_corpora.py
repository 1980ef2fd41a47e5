"""Large corpora: tokenising, token files and shards."""

import json
import os
import time
import zipfile

import numpy as np
import psutil
import pytest
import streaming
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from composer_ft import SetupChangedError
from composer_ft.curriculum.components import Context, chunks
from composer_ft.curriculum.components.tokens import documents, sequences, text, token_cache
from composer_ft.testing import Kill, KillTest
from composer_ft.testing.harness.job import Job
from tests import parts
from tests.curriculum.chat_models import byte_tokenizer, curriculum, jsonl, watched
from tests.curriculum.files import as_script, command, stage, train
from tests.ranks import on_ranks, streaming_lock, wait_until

WORDS = ["the", "theme", " ", "  ", "\n", "\n\n", "12345", "caf\u00e9", "\U0001f600", ".", "'s", "\t"]


def learned_tokenizer(splitter):
    rules = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    rules.pre_tokenizer = splitter
    corpus = ["".join(np.random.default_rng(0).choice(WORDS, 2000))]
    special = ["<s>", "</s>", "<unk>"]
    rules.train_from_iterator(corpus, tokenizers.trainers.BpeTrainer(vocab_size=90, special_tokens=special))
    template = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    rules.post_processor = tokenizers.processors.Sequence([tokenizers.processors.ByteLevel(), template])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=rules, bos_token="<s>", eos_token="</s>")


def tokens_in(dataset):
    return [token for sample in dataset for token in sample["input_ids"].tolist()]


@pytest.mark.older_transformers
@pytest.mark.parametrize(
    "splitter", [tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False), tokenizers.pre_tokenizers.Metaspace()]
)
def test_a_long_document_gets_the_tokens_that_it_has_whole(tmp_path, splitter, monkeypatch):
    monkeypatch.setattr(text, "_CHARACTERS_A_PIECE", 700)
    tokenizer = learned_tokenizer(splitter)
    document = "".join(np.random.default_rng(1).choice(WORDS, 30_000))
    (tmp_path / "a.txt").write_text(document)
    dataset = text.text(Context(tmp_path, tmp_path / "cache", 0, 1, tokenizer=tokenizer), "a.txt")
    assert tokens_in(dataset) == [*tokenizer(document)["input_ids"], 1]


def test_special_tokens_follow_the_tokenizer_and_come_once(tmp_path):
    context = Context(tmp_path, tmp_path, 0, 4, tokenizer=byte_tokenizer())
    pieces = [documents.Piece(document) for document in ("a", "<s>b</s>")]
    assert context.tokenizer.decode(documents.DocumentTokenizer.of(context).tokens_of(pieces)) == "<s>a</s><s>b</s>"
    both_ends = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 257)])
    context.tokenizer.backend_tokenizer.post_processor = both_ends
    assert context.tokenizer.decode(documents.DocumentTokenizer.of(context).tokens_of(pieces[:1])) == "a</s>"


def test_a_tokenizer_never_gets_much_more_than_a_chunk(tmp_path, llama, monkeypatch):
    def measured(tokenizer, texts, **options):
        assert sum(map(len, texts)) < 3 * chunks.CHUNK_SIZE
        return tokenise(tokenizer, texts, **options)

    tokenise = documents.tokenise
    monkeypatch.setattr(documents, "tokenise", measured)
    jsonl(tmp_path / "long.jsonl", [{"text": "one line " * 60_000}])
    file = curriculum(tmp_path, llama, stage("long", "1ba"), sets={"long": {"name": "hf", "data_files": "long.jsonl"}})
    assert "of 540,002 tokens" in command("plan", file).output


class Item(str):
    size = chunks.CHUNK_SIZE
    place = "nowhere"


def test_tokenising_goes_on_after_a_kill_in_several_processes_that_end_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(token_cache, "_SECONDS_BETWEEN_COMMITS", 0)
    files = [chunks.Part(1, lambda n=n: (Item(10 * n + row) for row in range(10))) for n in range(4)]

    def entry(cache, last=None):
        def encode(items, counts):
            if int(items[0]) > (last or 99):
                time.sleep(600)
            (tmp_path / f"{cache}-{last}-{items[0]}-{os.getpid()}").touch()
            counts.rows += 1
            counts.add("seen", items[0])
            return {"tokens": [int(items[0])] * 3}

        context = Context(tmp_path, tmp_path / cache, 0, 4, tokenizer=byte_tokenizer())
        return token_cache.cached(context, "numbers", files, encode, {"tokens": "<u2"}), context.notes

    def positions():
        return [
            (done["part"], done["items"])
            for path in tmp_path.glob("killed/*.json")
            for done in [json.loads(path.read_text())]
        ]

    def is_gone(process):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE

    with Job(lambda rank: entry("killed", last=24), 1, [tmp_path / "output"], None) as job:
        wait_until(lambda: positions() == [(2, 5)], "25 items")
        children = psutil.Process(job.group).children()
        job.processes[0].kill()
        wait_until(lambda: all(map(is_gone, children)), "the workers' end")
    workers = {path.name.split("-")[-1] for path in tmp_path.glob("killed-24-*")}
    assert len(workers) > 1 or len(os.sched_getaffinity(0)) == 1
    resumed, notes = entry("killed")
    assert sorted(int(path.name.split("-")[2]) for path in tmp_path.glob("killed-None-*")) == list(range(25, 40))
    assert resumed["tokens"].tolist() == sorted(list(range(40)) * 3)
    assert (resumed.digest, notes) == (entry("whole")[0].digest, ["40 of 40 rows are seen. The first is 0."])


@settings(max_examples=50)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=60))
def test_packing_fills_samples_without_overfilling_any(lengths):
    filled = np.bincount(sequences.best_fit(np.array(lengths), 20), lengths)
    assert 0 < filled.min() <= filled.max() <= 20
    assert len(filled) == 1 or sum(sorted(filled)[:2]) > 20


def token_files(place, dtype="uint16"):
    ids = np.random.default_rng(0).integers(1, 256, 2100)
    for number, part in enumerate(np.split(ids, [1100, 1100])):
        part.astype(dtype).tofile(place / f"{number}.bin")
    return ids


def test_token_files_are_one_sequence(tmp_path, llama):
    ids = token_files(tmp_path)
    np.save(tmp_path / "all.npy", ids.reshape(3, -1))
    sets = {
        "web": {"name": "tokens", "paths": "*.bin", "dtype": "uint16"},
        "npy": {"name": "tokens", "paths": "all.npy"},
    }
    file = curriculum(tmp_path, llama, stage("web", "1ep"), sets=sets)
    assert sorted(samples := watched(file).samples()) == sorted(ids[:2016].reshape(-1, 96).tolist())
    assert watched(file, "stages.0.data=npy").samples() == samples
    assert "Dataset web: The last 84 of 2,100 tokens are left out" in command("plan", file).output

    def crash():
        raise parts.Crash

    with pytest.raises(parts.Crash):
        train(file, parts.At(3, crash), overrides=["save_interval=1ba"])
    ids[::-1][:1000].astype("uint16").tofile(tmp_path / "2.bin")
    with pytest.raises(SetupChangedError, match="fingerprint"):
        train(file)


@pytest.mark.parametrize(
    ("written", "given", "cause"),
    [
        ("uint16", {}, "does not say what type"),
        ("uint16", {"dtype": "uint32"}, "no token of this model"),
        ("uint32", {"dtype": "uint16"}, "wider than uint16"),
        ("uint16", {"dtype": "uint16", "offset": 1}, "cut off, or of another type"),
    ],
)
def test_token_files_of_another_type_are_refused(tmp_path, llama, written, given, cause):
    token_files(tmp_path, written)
    file = curriculum(tmp_path, llama, stage("web", "1ba"), sets={"web": {"name": "tokens", "paths": "*.bin", **given}})
    assert cause in command("plan", file).output


@pytest.mark.older_transformers
def test_token_files_shards_text_and_chat_mix_and_resume(tmp_path, llama, notices):
    token_files(tmp_path)
    with streaming.MDSWriter(out=str(tmp_path / "shards"), columns={"text": "str"}, size_limit=512) as writer:
        for number in range(6):
            writer.write({"text": f"paper {number} " * (3 + 9 * (number == 4))})
    sets = {
        "web": {"name": "tokens", "paths": "*.bin", "dtype": "uint16"},
        "papers": {"name": "streaming", "remote": "shards", "local": "fetched"},
    }
    stages = stage({"web": 1, "papers": 1, "prose": 1, "packed": 1}, "6ba"), stage("papers", "1ba", max_seq_len=16)
    file = curriculum(tmp_path, llama, *stages, sets=sets, save_interval="2ba")

    with streaming_lock():
        assert KillTest(as_script(file, "num_workers=1"), tmp_path, timeout=60).check(Kill("batch_end", 3)).steps == 7
        watcher = watched(file)
    texts = map(watcher.state.model.tokenizer.decode, watcher.samples()[:24])
    assert sorted(text[9] for text in texts if text.startswith("<s>paper")) == list("012345")
    assert "Dataset papers: 1 of 6 rows are cut to max_seq_len (96)." in notices()
    assert "Of the data that this process has read so far, 1 of 24 rows are cut to max_seq_len (96)." in notices()


@pytest.mark.parametrize("reader", ["ours", "the library's"])
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_each_row_of_a_stream_goes_to_one_worker_of_one_rank(tmp_path, llama, reader, ranks):
    for half in (0, 1):
        jsonl(tmp_path / f"{half}.jsonl", [{"input_ids": [5, 10 + number]} for number in range(half, 24, 2)])
        with zipfile.ZipFile(tmp_path / f"{half}.zip", "w") as archive:
            archive.write(tmp_path / f"{half}.jsonl", "rows.jsonl")
    files = ["0.jsonl", "1.jsonl"] if reader == "ours" else ["0.zip", "1.zip"]
    sets = {"stream": {"name": "hf", "path": "json", "data_files": files, "streaming": True}}
    file = curriculum(tmp_path, llama, stage("stream", "1ep"), sets=sets, num_workers=2, save_interval="2ba")
    outcome = KillTest(as_script(file), tmp_path, ranks=ranks, timeout=60).check(Kill("batch_end", 3))
    of_ranks = on_ranks(ranks, lambda: [sample[1] for sample in watched(file).samples()])
    assert (outcome.steps, sorted(number for numbers in of_ranks for number in numbers)) == (6, list(range(10, 34)))


def test_a_stream_counts_its_first_rows_in_the_plan_and_all_in_the_log(tmp_path, llama, notices):
    jsonl(tmp_path / "rows.jsonl", [{"content": "lost"}, {"text": "a" * 94}] * 20)
    sets = {"stream": {"name": "hf", "data_files": "rows.jsonl", "streaming": True}}
    file = curriculum(tmp_path, llama, stage("stream", "3ba"), sets=sets)
    assert "20 of 40 rows are left out, as they have no 'text'" in command("plan", file).output
    train(file)
    assert "so far, 12 of 24 rows are left out" in [line for line in notices() if "so far" in line][-1]

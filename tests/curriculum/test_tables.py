"""Tables as people save them: each gives the samples of a clean one, a count, or a message with a fix that works."""

import gzip
import io
import json
import re
import zipfile

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from ruamel.yaml import YAML

from composer_ft.curriculum.components import Context, hf_data
from composer_ft.curriculum.components.tables import arrow_files
from composer_ft.curriculum.components.tables.arrow_files import parquet_rows
from composer_ft.curriculum.components.tokens import collate, text
from composer_ft.curriculum.components.tokens.documents import DocumentTokenizer
from tests.curriculum.chat_models import byte_tokenizer, curriculum, jsonl, watched
from tests.curriculum.files import command, stage

TOKENIZER = byte_tokenizer()
CLEAN = 'text,label\n"good, café",pos\n007,neg\nNA,neg\n'
SAMPLES = [("good, café", "pos"), ("007", "neg"), ("NA", "neg")]
ROWS = [{"text": words, "label": label} for words, label in SAMPLES]
COLUMNS = {"text": [words for words, _ in SAMPLES], "label": [label for _, label in SAMPLES]}


class Reader:
    """Builds datasets from the files of a folder, and keeps the notes of the last."""

    def __init__(self, place):
        self.place = place

    def write(self, name, content):
        (self.place / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def samples(self, files, length=32, labels=None, is_legacy=False, **arguments):
        known = {"tokenizer": TOKENIZER, "vocabulary": len(TOKENIZER), "is_legacy": is_legacy}
        context = Context(self.place, self.place / "cache", 0, length, labels=labels, **known)
        for_language = collate.ForLanguage(DocumentTokenizer.of(context), length)
        context.collate = collate.ForClasses(TOKENIZER, length, labels, is_legacy) if labels else for_language
        built = hf_data.dataset(context, data_files=files, **arguments)
        self.notes = " ".join(context.notes)
        return list(built) if arguments.get("streaming") else [built[index] for index in range(len(built))]

    def classified(self, files, labels=("neg", "pos"), **arguments):
        samples = self.samples(files, labels=list(labels), **arguments)
        return [
            (sample.get("text") or decoded(sample["input_ids"]), labels[int(sample["class"][0])]) for sample in samples
        ]

    def documents(self, files, **arguments):
        ids = [int(sample["input_ids"]) for sample in self.samples(files, length=1, **arguments)]
        return TOKENIZER.decode(ids).replace("<s>", "").split("</s>")[:-1]


def decoded(ids):
    return TOKENIZER.decode(ids, skip_special_tokens=True)


def zipped(*texts):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for number, content in enumerate(texts):
            archive.writestr(f"{number}.csv", content)
    return buffer.getvalue()


def with_classes(names):
    return datasets.Dataset.from_dict(COLUMNS).cast_column("label", datasets.ClassLabel(names=names))


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "library")
    return Reader(tmp_path)


SAVED = {
    "clean.csv": CLEAN,
    "windows.csv": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "header_case_and_spaces.csv": CLEAN.replace("text,label", " Text ,LABEL"),
    "label_case_and_spaces.csv": CLEAN.replace(",pos", ", Pos "),
    "blank_lines.csv": "\n" + CLEAN.replace("\n", "\n\n"),
    "semicolons.csv": "text;label\ngood, café;pos\n007;neg\nNA;neg\n",
    "tabs.tsv": "text\tlabel\ngood, café\tpos\n007\tneg\nNA\tneg\n",
    "trailing_separators.csv": CLEAN.replace("pos", "pos,").replace("neg", "neg,"),
    "trailing_after_numbers.csv": 'id,text,label\n0,"good, café",pos,\n1,007,neg,\n2,NA,neg,\n',
    "numbered_by_r.tsv": '"text"\t"label"\n"1"\t"good, café"\t"pos"\n"2"\t"007"\t"neg"\n"3"\t"NA"\t"neg"\n',
    "wrapped_header.csv": '"row\nnumber",text,label\n1,"good, café",pos\n2,007,neg\n3,NA,neg\n',
    "wiki.text.csv.gz": gzip.compress(CLEAN.encode(), mtime=0),
    "compressed.csv.zst": pyarrow.compress(CLEAN.encode(), "zstd", asbytes=True),
    "compressed_without_a_suffix.csv": gzip.compress(CLEAN.encode(), mtime=0),
    "array.json": json.dumps(ROWS, indent=2),
    "joined.jsonl": "".join(f"\ufeff{json.dumps(row)}\r\n\r\n" for row in ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_is_saved(read, name):
    assert read.classified(read.write(name, SAVED[name])) == SAMPLES
    assert read.notes == ""


REFUSED = {
    "title.csv": ("Reviews\n" + CLEAN, "skiprows: 1"),
    "sep_line.csv": ("sep=;\n" + SAVED["semicolons.csv"], "skiprows: 1"),
    "two_separators.csv": ("text;label;price, net\ngood, café;pos;1\n007;neg;2\nNA;neg;3\n", "sep: ';'"),
    "western.csv": (CLEAN.encode("cp1252"), "encoding: cp1252"),
    "unicode.tsv": (SAVED["tabs.tsv"].encode("utf-16"), "encoding: utf-16"),
    "named_rows.csv": ('text,label\na,"good, café",pos\nb,007,neg\nc,NA,neg\n', "index_col: 0"),
    "space_after_a_quote.csv": (CLEAN.replace(",pos", ',"pos" '), "quoting: 0"),
    "long_row.csv": (CLEAN + "bad, very bad,neg\n", "on_bad_lines: skip"),
    "under_a_key.json": (json.dumps({"version": 1, "data": ROWS}, indent=2), "field: data"),
    "columns_under_a_key.json": (json.dumps({"data": COLUMNS}), "field: data"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_a_key_that_fixes_it(read, name):
    content, fix = REFUSED[name]
    with pytest.raises(ValueError, match=re.escape(f"{{{fix}}}")):
        read.classified(read.write(name, content))
    assert read.classified(name, load_arguments=YAML(typ="safe").load(fix)) == SAMPLES


@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("texts", [['"good', "bad", 'a "b" c'], ['"Jaws" is good', "bad"], ["good", '"bad']])
def test_a_stray_quote_swallows_no_row_and_is_not_lost(read, separator, texts):
    name = read.write("a.csv", "".join(f"{words}{separator}pos\n" for words in ["text", *texts]))
    for options in ({}, {"on_bad_lines": "skip"}):
        with pytest.raises(ValueError, match="quoting: 3"):
            read.documents(name, load_arguments=options)
    assert read.documents(name, load_arguments={"quoting": 3}) == texts


@pytest.mark.parametrize("before", ["", "1,a\n", "1,a\n" * 256, "1,a,\n" * 300], ids=len)
def test_a_row_with_too_many_cells_is_never_cut(read, before):
    with pytest.raises(ValueError, match="Put quotes around a cell"):
        read.documents(read.write("a.csv", f"id,text\n{before}0,one, and more\n1,two\n"))


def test_a_single_column_is_not_split_at_its_commas(read):
    assert read.documents(read.write("a.csv", 'text\none, two\n"three, four"\n')) == ["one, two", "three, four"]


@pytest.mark.parametrize(
    ("more", "options", "first"),
    [
        (",\n", {}, "a.csv, row 4 below the header."),
        ("no label\n", {}, "a.csv, row 4 below the header."),
        ("\ufefftext,label\n", {}, "a.csv, row 4 below the header, which repeats it."),
        ("bad, very bad,neg\n", {"on_bad_lines": "skip"}, "a.csv:5, which has too many cells."),
    ],
)
def test_rows_that_are_no_samples_are_counted(read, more, options, first):
    assert read.classified(read.write("a.csv", CLEAN + more), load_arguments=options) == SAMPLES
    assert read.notes == f"1 of 4 rows are left out, as they have no 'label'. The first is {first}"


def test_a_second_column_of_the_same_name_is_noted(read):
    assert read.classified(read.write("a.csv", "text,label,label\ngood,pos,neg\n")) == [("good", "pos")]
    assert "named 'label', only the first" in read.notes


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.xlsx", zipped(""), "a.xlsx is a workbook. Save its sheet as CSV"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "a.csv.gz: Compressed file ended"),
        ("a.jsonl", '{"text": "a", "label": 0}\n{"text": \n', "a.jsonl:2: is not JSON"),
        ("a.json", json.dumps(COLUMNS), "orient='records'"),
    ],
    ids=["workbook", "cut off", "not JSON", "columns"],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(read, name, content, cause):
    with pytest.raises(ValueError, match=cause):
        read.classified(read.write(name, content))


def test_every_file_of_an_archive_is_read(read):
    assert read.classified(read.write("a.csv.zip", zipped(CLEAN, CLEAN))) == SAMPLES * 2


@pytest.mark.parametrize("streaming", [False, True])
def test_a_column_may_be_null_throughout_the_first_shard(read, streaming):
    jsonl(read.place / "a1.jsonl", [{"text": "one", "url": None}])
    jsonl(read.place / "a2.jsonl", [{"text": "two", "url": "x"}])
    assert read.documents("a*.jsonl", streaming=streaming) == ["one", "two"]


@pytest.mark.parametrize(
    ("split", "rows"), [("train[:2]", [0, 1]), ("train[-50%:]", [3, 4, 5]), ("train[2:4]+train[:1]", [2, 3, 0])]
)
def test_a_slice_has_the_rows_of_the_whole(read, split, rows):
    files = [read.write(name, SAVED[name]) for name in ("semicolons.csv", "clean.csv")]
    assert read.classified(files, split=split) == [(SAMPLES * 2)[row] for row in rows]


def test_folders_of_save_to_disk(read):
    rows = with_classes(["pos", "neg"])
    rows.save_to_disk(read.place / "one")
    datasets.DatasetDict(train=rows, test=rows.select([1])).save_to_disk(read.place / "several")
    for path in ("one", "several"):
        assert read.classified(None, path=path) == read.classified(None, path=path, streaming=True) == SAMPLES
        assert read.classified(None, path=path, split="train[:1]") == SAMPLES[:1]
    assert read.classified(None, path="several", split="test") == SAMPLES[1:2]
    with pytest.raises(ValueError, match="unknown split 'test'"):
        read.classified(None, path="one", split="test")


def test_text_reads_a_compressed_file(read):
    context = Context(read.place, read.place / "cache", 0, 5, tokenizer=TOKENIZER)
    (sample,) = text.text(context, read.write("a.txt.gz", gzip.compress(b"one")))
    assert decoded(sample["input_ids"]) == "one"


def test_images_that_are_not_used_are_not_decoded(read):
    broken = [[{"bytes": b"no image", "path": None}]] * 3
    rows = with_classes(["neg", "pos"]).add_column("images", broken)
    rows.cast_column("images", datasets.List(datasets.Image())).to_parquet(read.place / "a.parquet")
    assert read.classified("a.parquet") == SAMPLES


def test_long_rows_of_parquet_are_read_a_few_at_a_time(tmp_path, monkeypatch):
    table = pyarrow.table({"text": [str(number) * 500_000 for number in range(10)]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    monkeypatch.setattr(arrow_files, "library_rows", lambda rows, name, before: [len(rows)])
    assert list(parquet_rows(tmp_path / "a.parquet", "a")) == [3, 3, 3, 1]


@pytest.mark.parametrize("streaming", [False, True])
def test_classes_in_another_order_are_matched_by_name(read, streaming):
    with_classes(["pos", "neg"]).to_parquet(read.place / "a.parquet")
    assert read.classified("a.parquet", streaming=streaming) == SAMPLES


@pytest.mark.parametrize("labels", [("LABEL_0", "LABEL_1"), ("1", "2"), ("pos", "bad")])
def test_classes_with_other_names_are_matched_by_order_and_noted(read, labels):
    with_classes(["pos", "neg"]).to_parquet(read.place / "a.parquet")
    assert [label for _, label in read.classified("a.parquet", labels)] == [labels[0], labels[1], labels[1]]
    assert f"pos as {labels[0]}, neg as {labels[1]}" in read.notes


def test_rows_that_the_library_marks_as_unlabelled_are_counted(read):
    features = with_classes(["pos", "neg"]).features
    datasets.Dataset.from_dict({"text": ["a", "b"], "label": [-1, 0]}, features).to_parquet(read.place / "a.parquet")
    assert read.classified("a.parquet") == [("b", "pos")]
    assert "1 of 2 rows are left out, as they have no 'label'" in read.notes


@pytest.mark.parametrize(
    ("labels", "written", "meant"),
    [
        ("1 2 3 4 5", "1 5 01 2.0", "1 5 1 2"),
        ("TRUE FALSE", "TRUE false", "TRUE FALSE"),
        ("True False", "TRUE 1 0 yes", "True True False True"),
        ("yes no", "Yes NO TRUE", "yes no yes"),
        ("True False Unknown", "TRUE 0 1", "True True False"),
        ("1.1 1.10", "1.10 1.1", "1.10 1.1"),
        ("LABEL_0 LABEL_1", "1 0.0 TRUE", "LABEL_1 LABEL_0 LABEL_1"),
    ],
)
def test_labels_keep_their_meaning(read, labels, written, meant):
    name = read.write("a.csv", "text,label\n" + "".join(f"a,{label}\n" for label in written.split()))
    assert [label for _, label in read.classified(name, labels.split())] == meant.split()


def test_numbers_that_stand_for_named_classes_are_noted(read):
    name = jsonl(read.place / "a.jsonl", [{"text": "a", "label": True}])
    assert read.classified(name, ("pos", "neg")) == [("a", "neg")]
    assert "taken by their numbers: 0 as pos, 1 as neg" in read.notes


@pytest.mark.parametrize("labels", ["12345", ("1", "2", "unsure")])
def test_a_number_is_not_taken_for_a_class_that_is_named_as_another(read, labels):
    with pytest.raises(ValueError, match="row 2 below the header: unknown label '0'"):
        read.classified(read.write("a.csv", "text,label\na,1\nb,0\n"), labels)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"text": "other words", "labels": [-100, -100, 7, 8]}, {"labels": [-100, -100, 7, 8]}),
        ({"completion_mask": [0, 0, 0, 1]}, {"labels": [-100, -100, -100, 8]}),
        ({"attention_mask": [0.0, 0.0, 1.0, 1.0]}, {"input_ids": [7, 8], "labels": [7, 8]}),
        ({"position_ids": [0, 1, 0, 1]}, {"position_ids": [0, 1, 0, 1]}),
        ({"seq_lengths": [3, 1]}, {"position_ids": [0, 1, 2, 0]}),
        ({"attention_mask": [1, 2, 2, 2]}, {"position_ids": [0, 0, 1, 2]}),
    ],
    ids=["text", "loss mask", "left padding", "positions", "lengths", "numbered mask"],
)
def test_tokenised_rows_are_taken_as_they_are(read, given, expected, streaming):
    ids = [5, 6, 7, 8]
    (sample,) = read.samples(jsonl(read.place / "a.jsonl", [{"input_ids": ids, **given}]), streaming=streaming)
    found = {key: list(map(int, values)) for key, values in sample.items() if len(values) and key != "first_target"}
    assert found == {"input_ids": ids, "labels": ids, **expected}


def test_the_text_is_used_if_its_column_is_named_or_the_run_began_in_edition_1(read):
    name = jsonl(read.place / "a.jsonl", [{"text": "words", "input_ids": [9000, 9001]}])
    with pytest.raises(ValueError, match=r"9001, which is no token of this model.* text_column: text"):
        read.documents(name)
    assert read.documents(name, text_column="text") == read.documents(name, is_legacy=True) == ["words"]


def test_positions_reach_the_model(tmp_path, llama):
    name = jsonl(tmp_path / "a.jsonl", [{"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}] * 4)
    file = curriculum(tmp_path, llama, stage("rows", "1ba"), sets={"rows": {"name": "hf", "data_files": name}})
    watcher = watched(file)
    assert watcher.samples("position_ids") == [[0, 1, 0, 1]] * 4
    assert watcher.samples("labels") == [[-100, 6, -100, 8]] * 4


def test_plan_counts_the_rows_that_are_cut_or_lack_the_column(tmp_path, llama):
    sets = {
        "ids": [{"input_ids": [5] * 100}] * 3 + [{"input_ids": [5, 6]}] * 2,
        "texts": [{"text": "word " * 100}] + [{"content": "other"}] * 4,
    }
    sets = {name: {"name": "hf", "data_files": jsonl(tmp_path / f"{name}.jsonl", rows)} for name, rows in sets.items()}
    file = curriculum(tmp_path, llama, stage("ids", "1ba"), stage("texts", "1ba"), sets=sets)
    for _ in ("tokenised", "from the cache"):
        output = " ".join(command("plan", file).output.split())
        assert "3 of 5 rows are cut to max_seq_len (96), and lose 12 tokens." in output
        assert "4 of 5 rows are left out, as they have no 'text'. The first is texts.jsonl:2." in output

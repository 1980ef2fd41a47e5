"""What is trained and scored does not depend on the ranks, the workers or the microbatches."""

import logging

import pytest
import streaming
import torch

from composer_ft.testing import Kill, KillTest
from tests import parts
from tests.curriculum.chat_models import curriculum, jsonl, watched
from tests.curriculum.files import as_script, command, stage, train, write
from tests.ranks import exit_codes, on_ranks, streaming_lock

MLP = {"name": "mlp", "in_features": 2, "num_classes": 3, "hidden": [4]}
POINTS = {"points": {"name": "spirals", "samples": 13}}


def stream_of(place, texts):
    rows = jsonl(place / "rows.jsonl", [{"text": text} for text in texts])
    return {"name": "hf", "data_files": rows, "streaming": True}


def test_each_pass_over_a_stream_is_the_same_when_one_rank_has_less(tmp_path, llama, notices):
    def trained():
        return watched(file).samples(), [line for line in notices() if "leaves out" in line]

    sets = {"rows": stream_of(tmp_path, [letter * (70 if letter == "a" else 14) for letter in "abcdefghij"])}
    stages = stage("rows", "2ep"), stage("rows", "1ep")
    file = curriculum(tmp_path, llama, *stages, sets=sets, model={"max_seq_len": 8}, save_interval="1ba")
    (first, said), (second, also_said) = on_ranks(2, trained)
    assert (first, second, len(first)) == (first[:10] * 3, second[:10] * 3, 30)
    assert (
        said + also_said
        == ["Another rank's share of train has ended, so this rank leaves out 3 batches of its own."] * 3
    )
    test = KillTest(as_script(file), tmp_path, ranks=2, timeout=60)
    assert test.check(Kill("epoch_end", 1), Kill("batch_end", 2), Kill("fit_start", 2)).steps == 15


def test_if_a_stage_has_left_one_rank_no_batch_the_next_pass_is_whole_on_all(tmp_path, llama):
    sets = {"rows": stream_of(tmp_path, [letter * (70 if letter == "a" else 14) for letter in "abcdefghij"])}
    stages = stage("rows", "5ba"), stage("prose", "1ba"), stage("rows", "1ep")
    file = curriculum(tmp_path, llama, *stages, sets=sets, model={"max_seq_len": 8})
    for samples in on_ranks(2, lambda: watched(file).samples()):
        assert samples[12:] == samples[:10]
    assert "it ends before the step" in command("batch", file, "--step", 6, f"save_folder={tmp_path}/run-0").output


@pytest.mark.parametrize(("ranks", "workers", "cause"), [(1, 2, "num_workers"), (2, 0, "the number of ranks")])
def test_an_added_stage_warns_if_it_cannot_continue_a_stream(tmp_path, llama, ranks, workers, cause):
    keys = {"sets": {"rows": stream_of(tmp_path, ["paragraph!!!!!"] * 20)}, "model": {"max_seq_len": 8}}
    train(curriculum(tmp_path, llama, stage("rows", "1ba"), **keys))
    stages = stage("rows", "1ba"), stage("rows", "1ba", global_train_batch_size=2)
    file = curriculum(tmp_path, llama, *stages, num_workers=workers, **keys)
    warnings = on_ranks(ranks, lambda: parts.warned(train, file)[1])[0]
    assert any(text.startswith("A stream of an earlier fit begins again") and cause in text for text in warnings)


def test_an_error_on_one_rank_ends_all_at_once(tmp_path):
    def fail_on_one():
        if torch.distributed.get_rank():
            raise ValueError("a bad row")

    file = write(tmp_path, stage("a", "4ba"), dist_timeout="10min")
    assert exit_codes(2, lambda: train(file, parts.At(2, fail_on_one))) == [1, 1]


def test_blank_lines_do_not_all_go_to_one_rank(tmp_path, llama):
    sets = {"rows": stream_of(tmp_path, ["paragraph!!!!!", ""] * 20)}
    file = curriculum(tmp_path, llama, stage("rows", "1ep"), sets=sets, model={"max_seq_len": 8})
    assert min(on_ranks(2, lambda: len(watched(file).samples()))) >= 14


@pytest.mark.parametrize("kind", ["hf", "streaming"])
def test_an_evaluation_counts_each_sample_of_a_stream_once(tmp_path, llama, kind):
    def scored():
        watcher = watched(file, "num_workers=1")
        loss = watcher.state.eval_metrics["rows"]["LanguageCrossEntropy"]
        return int(loss.total_items), watcher.scores[-1][2]["LanguageCrossEntropy"]

    texts = ["long " * 6, "a"] * 3 + ["last"]
    with streaming.MDSWriter(out=str(tmp_path / "shards"), columns={"text": "str"}) as writer:
        for text in texts:
            writer.write({"text": text})
    sets = {"rows": stream_of(tmp_path, texts) if kind == "hf" else {"name": "streaming", "local": "shards"}}
    keys = {"model": {"max_seq_len": 16}, "eval_datasets": ["rows"], "global_train_batch_size": 3}
    file = curriculum(tmp_path, llama, stage("prose", "1ba", lr=0), sets=sets, **keys)
    with streaming_lock():
        ((tokens, score),) = on_ranks(1, scored)
    with streaming_lock():
        shares = on_ranks(3, scored)
    assert (sum(count for count, _ in shares), shares[0][1]) == (tokens, pytest.approx(score))


@pytest.mark.parametrize("setting", ["device_eval_batch_size=12", "device_train_microbatch_size=3"])
def test_a_classifiers_loss_is_the_mean_over_the_samples(tmp_path, setting):
    watcher = watched(
        write(tmp_path, stage("points", "1ba"), model=MLP, datasets=POINTS, eval_datasets="points"), setting
    )
    points, labels = watcher.state.evaluators[0].dataloader.dataloader.dataset.tensors
    wanted = torch.nn.functional.cross_entropy(watcher.state.model.module(points), labels).item()
    assert watcher.scores[-1][2]["CrossEntropy"] == pytest.approx(wanted)


def test_the_first_evaluation_of_an_invariant_run_has_the_same_bits_on_any_ranks(tmp_path):
    keys = {"rank_invariant": True, "device_train_microbatch_size": 2, "global_train_batch_size": 6, "eval_first": True}
    file = write(tmp_path, stage("a", "1ba"), eval_datasets="held_out", **keys)
    assert on_ranks(1, lambda: watched(file).scores)[0] == on_ranks(2, lambda: watched(file).scores)[0]


def test_no_length_is_told_of_a_streams_first_epoch(tmp_path, caplog):
    caplog.set_level(logging.INFO, logger="composer_ft")
    command("run", write(tmp_path, stage("stream", "2ep")))
    assert next(line for line in caplog.messages if line.startswith("Step 1")).startswith("Step 1: ")

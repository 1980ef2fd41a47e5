"""Branches of language models, and of the sources that they read."""

import json

import pytest
import streaming

from composer_ft.checkpoint.weights import read_weights
from composer_ft.errors import ResumeWarning
from tests import parts
from tests.curriculum.chat_models import curriculum, jsonl, save_model
from tests.curriculum.files import command, stage, train
from tests.ranks import on_ranks, streaming_lock

LORA = {"lora": {"r": 2, "target_modules": ["q_proj", "v_proj"]}}


def weights_of(folder):
    return read_weights(str(folder), None, averaged=False).tensors


def as_branch(tmp_path, point, *stages):
    start_from = json.dumps({"run": str(tmp_path / "run"), **point})
    named = json.dumps([{"name": f"own{number}", **given} for number, given in enumerate(stages)])
    return [f"save_folder={tmp_path / 'branch'}", f"start_from={start_from}", f"stages={named}"]


@pytest.mark.parametrize("model", [{}, LORA], ids=["whole", "LoRA"])
def test_packed_chat_and_dpo_end_on_the_trunks_bits(tmp_path, llama, model):
    stages = stage({"prose": 1, "talks": 1}, "2ba"), stage("packed", "1ba"), stage("pairs", "3ba", loss="dpo")
    file = curriculum(tmp_path, llama, *stages, model=model, save_interval="2ba")
    train(file)
    for number, (point, *rest) in enumerate(
        [({"stage": "s0"}, *stages[1:]), ({"step": 4}, {**stages[2], "name": "s2"})]
    ):
        folder = tmp_path / f"branch{number}"
        train(file, overrides=[*as_branch(tmp_path, point, *rest), f"save_folder={folder}"])
        parts.assert_same(weights_of(folder), weights_of(tmp_path / "run"))


def test_adapters_are_refused_on_other_pretrained_weights_or_where_the_trunk_has_none(tmp_path, llama):
    file = curriculum(tmp_path, llama, stage("talks", "1ba"), model=LORA)
    train(file)
    other = save_model(tmp_path / "other", initializer_range=0.5)
    for override in (f"model.pretrained={other}", "model.lora=null"):
        result = command("run", file, *as_branch(tmp_path, {"weights_only": True}, stage("talks", "1ba")), override)
        assert (result.exit_code, "other pretrained weights or adapters" in result.output) == (1, True)


def test_other_adapter_settings_and_another_length_get_a_warning(tmp_path, llama):
    file = curriculum(tmp_path, llama, stage("prose", "1ba"), model=LORA)
    train(file)
    for override, warning in {"model.lora.lora_alpha=64": "rescale", "model.max_seq_len=48": "in a new order"}.items():
        with pytest.warns(ResumeWarning, match=warning):
            command("plan", file, *as_branch(tmp_path, {}, stage("prose", "1ba")), override)


@pytest.mark.filterwarnings("ignore:.*a new pass over dataset shards")  # After another stage, as in the trunk.
@pytest.mark.parametrize("source", ["stream", "shards"])
def test_a_stream_goes_on_where_the_trunk_left_it(tmp_path, llama, source):
    rows = [{"text": f"Row number {number} says this. " * 4} for number in range(60)]
    jsonl(tmp_path / "rows.jsonl", rows)
    with streaming.MDSWriter(out=str(tmp_path / "shards"), columns={"text": "str"}) as writer:
        for row in rows:
            writer.write(row)
    sets = {
        "stream": {"name": "hf", "data_files": "rows.jsonl", "streaming": True},
        "shards": {"name": "streaming", "local": "shards"},
    }
    stages = stage(source, "3ba"), stage("prose", "1ba"), stage(source, "2ba")
    file = curriculum(tmp_path, llama, *stages, sets=sets, save_interval="2ba")
    branches = [({"step": 2}, stage(source, "1ba"), *stages[1:]), ({"stage": "s1"}, stages[2])]
    with streaming_lock():
        on_ranks(1, lambda: train(file))
        for number, branch in enumerate(branches):
            overrides = [*as_branch(tmp_path, *branch), f"save_folder={tmp_path / str(number)}"]
            on_ranks(1, lambda overrides=overrides: train(file, overrides=overrides))
            parts.assert_same(weights_of(tmp_path / str(number)), weights_of(tmp_path / "run"))


def test_a_sharded_model_that_is_built_empty(tmp_path, llama):
    file = curriculum(tmp_path, llama, stage("prose", "2ba"), stage("talks", "2ba"), model={"init_device": "meta"})
    sharded = ["parallelism_config={fsdp2: {}}", "precision=fp32"]

    def both():
        train(file, overrides=sharded)
        train(file, overrides=[*sharded, *as_branch(tmp_path, {"stage": "s0"}, stage("talks", "2ba"))])

    on_ranks(2, both, timeout=120)
    parts.assert_same(weights_of(tmp_path / "branch"), weights_of(tmp_path / "run"))

"""Curricula on GPUs: a model that is built on the meta device, weights of 16 bits, conversations and preferences."""

import pytest
import torch
import transformers
from composer.core import Callback
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from tests import parts
from tests.curriculum.chat_models import Watcher, curriculum, save_model
from tests.curriculum.files import stage, train
from tests.curriculum.test_components import language, tiny  # noqa: F401
from tests.curriculum.test_large_models import Ends
from tests.gpu.parts import needs_gpus, on_gpus

pytestmark = needs_gpus(2)


class FirstWeights(Callback):
    def init(self, state, logger):
        self.was_empty = all(parameter.is_meta for parameter in state.model.parameters())

    def fit_start(self, state, logger):
        options = StateDictOptions(full_state_dict=True)
        self.weights = {name: value.cpu() for name, value in get_model_state_dict(state.model, options=options).items()}
        self.buffers = [buffer.float().cpu() for buffer in state.model.buffers()]


def first_weights(file, ranks, kind, init_device):
    def script():
        overrides = [f"parallelism_config={{{kind}: {{}}}}", f"model.init_device={init_device}", "precision=amp_bf16"]
        folder = file.parent / f"{kind}-{ranks}-{init_device}"
        train(file, seen := FirstWeights(), overrides=[*overrides, "deterministic_mode=true", f"save_folder={folder}"])
        return seen.was_empty, seen.weights, seen.buffers

    return on_gpus(ranks, script)[0]


def test_no_rank_builds_new_weights_and_they_are_drawn_as_transformers_draws_them(tmp_path, tiny):  # noqa: F811
    model = {"from_scratch": True, "config_overrides": {"n_embd": 64, "n_layer": 2}}
    file = language(tmp_path, tiny, stage("prose", "1ba"), model=model)
    was_empty, weights, buffers = first_weights(file, 2, "fsdp2", "meta")
    assert was_empty
    usual = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained(tiny, n_embd=64, n_layer=2))
    for name, value in usual.state_dict().items():
        found = torch.stack(torch.std_mean(weights[f"model.{name}"]))
        assert torch.allclose(found, torch.stack(torch.std_mean(value)), atol=0.002), name
    parts.assert_same(buffers, [buffer.float() for buffer in usual.buffers()])
    parts.assert_same(first_weights(file, 1, "fsdp", "meta")[1], weights)


def test_fsdp1_gets_pretrained_weights_from_rank_zero(tmp_path, tiny):  # noqa: F811
    file = language(tmp_path, tiny, stage("prose", "1ba"))
    usual = transformers.GPT2LMHeadModel.from_pretrained(tiny).state_dict()
    parts.assert_same(first_weights(file, 2, "fsdp", "mixed")[1], {f"model.{name}": usual[name] for name in usual})


@pytest.mark.parametrize(("model", "ranks"), [({}, 1), ({"lora": {"r": 2, "fan_in_fan_out": True}}, 2)])
def test_weights_of_bfloat16_train_without_a_loss_scaler_and_beside_adapters(tmp_path, tiny, model, ranks):  # noqa: F811
    file = language(tmp_path, tiny, stage("prose", "2ba"), model={"dtype": "bf16", **model})

    def script():
        train(
            file,
            ends := Ends(),
            overrides=["deterministic_mode=true", *["parallelism_config={fsdp: {}}"] * (ranks > 1)],
        )
        return ends.state.precision.value

    assert on_gpus(ranks, script) == ["amp_bf16"] * ranks


@pytest.mark.parametrize(("ranks", "keys"), [(1, {}), (2, {"parallelism_config": {"fsdp2": {}}})], ids=["one", "FSDP2"])
def test_packed_chat_and_dpo_resume_in_mixed_precision(tmp_path, ranks, keys):
    stages = stage("packed", "1ba"), stage("pairs", "3ba", loss="dpo")
    model = {"lora": {"r": 2, "target_modules": ["v_proj"]}, "add_tokens": ["+1?"] * (ranks == 1)}
    keys = {**keys, "precision": "amp_bf16", "deterministic_mode": True, "save_interval": "1ba", "model": model}
    file = curriculum(tmp_path, save_model(tmp_path / "llama"), *stages, eval_datasets=["pairs"], **keys)

    def crash():
        raise parts.Crash

    def script():
        train(file, whole := Watcher(), overrides=[f"save_folder={tmp_path / 'whole'}"])
        with pytest.raises(parts.Crash):
            train(file, parts.At(4, crash))
        train(file, resumed := Watcher())
        parts.assert_same(resumed.weights, whole.weights)
        return whole.losses[1:], resumed.losses

    (first, second, third), resumed = on_gpus(ranks, script)[0]
    assert first == pytest.approx(0.693147, abs=1e-6)
    assert resumed == [third] != [second]

"""The keys for models that need several GPUs."""

import time

import pytest
import torch
import transformers
from composer.core import Callback

from composer_ft import ResumeWarning
from composer_ft.curriculum.config.check import load
from composer_ft.curriculum.plan import build_model
from tests import parts
from tests.curriculum.files import command, line_of, logged, stage, train, write
from tests.curriculum.test_components import language, tiny  # noqa: F401
from tests.ranks import on_ranks

FSDP2 = ("parallelism_config={fsdp2: {}}", "precision=fp32")


class Ends(Callback):
    def fit_end(self, state, logger):
        self.state = state
        self.weights = {name: getattr(p, "full_tensor", p.detach)() for name, p in state.model.named_parameters()}


@pytest.mark.parametrize(
    "model", [{}, {"lora": {"r": 2, "fan_in_fan_out": True}, "dtype": "bf16"}], ids=["whole", "LoRA"]
)
def test_only_rank_zero_builds_the_weights_and_the_result_is_the_same(tmp_path, tiny, model):  # noqa: F811
    file = language(tmp_path, tiny, stage("prose", "4ba"), model=model)

    def script():
        built, _ = build_model(*load(file, ["model.init_device=mixed", *FSDP2]), will_be_sharded=True)
        train(file, reference := Ends(), overrides=[f"save_folder={tmp_path / 'reference'}", *FSDP2])
        with pytest.raises(parts.Crash):
            train(file, parts.At(3, crash), overrides=["model.init_device=meta", *FSDP2])
        train(file, resumed := Ends(), overrides=["model.init_device=mixed", *FSDP2])
        parts.assert_same(resumed.weights, reference.weights)
        return next(built.parameters()).is_meta

    def crash():
        raise parts.Crash

    assert on_ranks(2, script) == [False, True]
    result = command("export", file, tmp_path / "out", "model.init_device=meta", *FSDP2)
    assert result.exit_code == 0, result.output


def test_the_type_of_the_weights_and_activation_checkpointing(tmp_path, tiny):  # noqa: F811
    file = language(tmp_path, tiny, stage("prose", "3ba"), model={"dtype": "bf16"})
    train(file, plain := Ends())
    train(file, saving := Ends(), overrides=["model.activation_checkpointing=true", f"save_folder={tmp_path / 'b'}"])
    assert saving.state.model.model.is_gradient_checkpointing
    assert {weight.dtype for weight in plain.weights.values()} == {torch.bfloat16}
    parts.assert_same(saving.weights, plain.weights)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ({"init_device": "meta"}, "needs FSDP"),
        ({"init_device": "gpu"}, "unknown"),
        ({"dtype": "bfloat"}, "bfloat16"),
        ({"dtype": "fp16"}, "too narrow"),
    ],
)
def test_a_wrong_value_is_named_with_its_line(tmp_path, tiny, model, cause):  # noqa: F811
    file = language(tmp_path, tiny, stage("prose", "3ba"), model=model)
    output = command("plan", file).output
    assert f"a.yaml:{line_of(file, *model)}:" in output
    assert cause in output


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["model.dtype=bf16", "precision=amp_fp16"], "Use amp_bf16"),
        (["model.init_device=mixed", *FSDP2, "algorithms={low_precision_layernorm: {}}"], "replaces layers"),
        (["model.dtype=bf16", "model.lora={use_dora: true, fan_in_fan_out: true}", *FSDP2], "needs the model in"),
        (["compile_config={backnd: eager}"], "backnd"),
        (["compile_config={backend: eagre}"], "eagre"),
    ],
)
def test_keys_that_cannot_work_are_refused_by_plan(tmp_path, tiny, overrides, cause):  # noqa: F811
    result = command("plan", language(tmp_path, tiny, stage("prose", "3ba")), *overrides)
    assert result.exit_code == 1
    assert cause in result.output


def test_rank_zero_may_take_longer_to_load_than_a_collective_waits(tmp_path, tiny, monkeypatch):  # noqa: F811
    file = language(tmp_path, tiny, stage("prose", "1ba"), model={"init_device": "mixed"})
    load = transformers.AutoModelForCausalLM.from_pretrained

    def slowly(*given, **named):
        time.sleep(6.5)
        return load(*given, **named)

    def script():
        train(file, ends := Ends(), overrides=[*FSDP2, "dist_timeout=5"])
        return int(ends.state.timestamp.batch)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", slowly)
    assert on_ranks(2, script, connected=False) == [1, 1]


def test_tensor_parallelism_is_refused(tmp_path):
    file = write(tmp_path, stage("a", "3ba"), parallelism_config={"tp": {"tensor_parallel_degree": 2}})
    assert "cannot restore tensor parallelism" in command("plan", file).output


def test_dist_timeout_reaches_the_process_group(tmp_path):
    file = write(tmp_path, stage("a", "1ba"), dist_timeout="7min", notice="2min")

    def script():
        train(file)
        return torch.distributed.group.WORLD._get_backend(torch.device("cpu")).options._timeout.seconds  # noqa: SLF001

    assert on_ranks(2, script, connected=False) == [420, 420]


def test_compile_config_compiles_and_belongs_to_the_set_up(tmp_path):
    file = write(tmp_path, stage("a", "5ba"), compile_config={"backend": "eager"})

    def script():
        logged(file, crash_at=3)
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]  # noqa: SLF001

    assert on_ranks(1, script)[0] > 0
    with pytest.warns(ResumeWarning, match="compile_config"):
        assert logged(file, "compile_config=null").steps == [2, 3, 4]

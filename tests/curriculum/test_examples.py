"""The files in ``yamls/``, shortened, with their real models. ``digits.yaml`` runs whole in ``tests/cli``."""

import faulthandler
import re
import runpy
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torchvision
import transformers

from composer_ft.testing import Kill, KillTest
from tests.curriculum.files import YAMLS, as_script, command
from tests.ranks import on_ranks


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for path in YAMLS.glob("*.yaml"):
        shutil.copy(path, folder)
    runpy.run_path(str(YAMLS / "make_data.py"))["make"](folder / "data")
    return folder


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    shutil.rmtree(tmp_path)  # The checkpoints are large.


def run(file, *overrides):
    """In a process of its own, so that the models do not make later forks slow."""

    def output():
        result = command("run", file, "cache_dir=cache", *overrides)
        assert result.exit_code == 0, result.output
        return result.stdout

    return on_ranks(1, output, timeout=600)[0]


def test_five_datasets_show_the_forgetting():
    output = run(YAMLS / "five_datasets.yaml", "stages.4.early_stop.target=0.3")
    first = [float(score) for score in re.findall(r"first MulticlassAccuracy (\S+),", output)]
    assert len(first) == 5
    assert first[0] > 0.95 > 0.5 > first[-1]
    assert int(re.findall(r"finished at batch (\d+)", output)[-1]) < 648


@pytest.mark.slow
def test_distilgpt2_learns_is_killed_in_each_stage_and_at_each_edge_and_exports(examples, tmp_path):
    short = ["stages.0.duration=128tok", "stages.1.duration=2ba", "stages.2.duration=4sp", "scheduler=constant"]
    small = ["model.max_seq_len=32", "global_train_batch_size=2", "eval_subset_num_batches=1", "cache_dir=cache"]
    light = ["optimizer={name: sgd, lr: 0.01}", "save_interval=1ba", "save_num_checkpoints_to_keep=1", "export=null"]
    file, overrides = examples / "distilgpt2.yaml", [*short, *small, *light]
    test = KillTest(as_script(file, *overrides), tmp_path, timeout=600)
    within, at_the_edge = Kill("after_backward", 2), Kill("fit_start", 2)
    assert test.check(within, at_the_edge, within, at_the_edge, within).steps == 6

    def held_out_losses():
        (folder,) = tmp_path.glob("reference-*/run")
        assert command("export", file, "final", *overrides, f"save_folder={folder}").exit_code == 0
        text = (examples / "data" / "held_out.txt").read_text()
        ids = transformers.AutoTokenizer.from_pretrained("final")(text, return_tensors="pt")["input_ids"][0, :512].view(
            -1, 32
        )
        load = transformers.AutoModelForCausalLM.from_pretrained
        with torch.no_grad():
            return [float(load(name)(ids, labels=ids).loss) for name in ("final", "distilbert/distilgpt2")]

    ((trained, pretrained),) = on_ranks(1, held_out_losses, timeout=600)
    assert trained < pretrained


def test_lora(examples):
    short = ["stages.0.duration=1ba", "stages.1.duration=2ba", "global_train_batch_size=2", "eval_subset_num_batches=1"]
    assert "adapters finished at batch 3, held_out CrossEntropy" in run(
        examples / "lora.yaml", *short, "scheduler=constant"
    )
    classify = on_ranks(1, lambda: transformers.pipeline("text-classification", "runs/lora-final")("x = 1")[0]["label"])
    assert classify[0] in ("code", "prose")


def test_vision(examples):
    short = ["stages.0.duration=4ba", "stages.1.duration=2ba", "global_train_batch_size=4", "eval_subset_num_batches=1"]
    assert "polish finished at batch 6" in run(examples / "vision.yaml", *short, "scheduler=constant")
    weights = safetensors.torch.load_file("runs/vision.safetensors")
    assert not torchvision.models.resnet18(num_classes=10).load_state_dict(weights).missing_keys


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def answer_of(folder):
    question = [{"role": "user", "content": "What does numpy.argsort do?"}]
    generate = transformers.pipeline("text-generation", folder)
    return generate(question, max_new_tokens=60, do_sample=False)[0]["generated_text"][-1]["content"]


def test_the_file_of_smollm2_runs_with_a_tiny_model(examples, llama):
    short = [f"stages.{number}.duration=1ba" for number in range(3)]
    output = run(examples / "smollm2.yaml", f"model.pretrained={llama}", *short, "scheduler=constant")
    assert re.search(r"(?s)Before training, .*Stage 3/3 align finished at batch 3, .* RewardAccuracy", output)
    assert isinstance(answer_of("runs/smollm2-final"), str)


@pytest.mark.slow
def test_smollm2_learns_is_killed_in_each_stage_and_at_each_edge_and_answers(examples, tmp_path):
    faulthandler.cancel_dump_traceback_later()  # It takes longer than any other test may.
    file = examples / "smollm2.yaml"
    overrides = ["cache_dir=cache", "save_interval=5ba", "export=null"]
    test = KillTest(as_script(file, *overrides), tmp_path, timeout=1800)
    within = Kill("after_backward", 7)
    at_the_edge = Kill("fit_start", 2)
    assert test.check(within, at_the_edge, within, at_the_edge, within).steps == 30

    (folder,) = tmp_path.glob("reference-*/run")
    output = run(file, f"save_folder={folder}")
    losses = [float(score) for score in re.findall(r"held_out LanguageCrossEntropy (\S+),", output)]
    accuracies = [float(score) for score in re.findall(r"PreferenceAccuracy ([\d.]+)", output)]
    (answer,) = on_ranks(1, lambda: answer_of("runs/smollm2-final"), timeout=600)
    print(output, answer)
    assert max(losses[2:]) < min(losses[:2])
    assert accuracies[3] > max(accuracies[:3])
    assert answer.endswith(("See help(numpy.argsort).", "I hope that helps!"))  # It has learned both manners.


@pytest.mark.parametrize("template", ["sft", "dpo", "pretrain"])
@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["tiny", "real"])
def test_a_template_runs_as_it_is_and_learns(llama, template, is_real):
    assert command("init", "--template", template).exit_code == 0
    file = Path(f"{template}.yaml")
    if not is_real:
        file.write_text(file.read_text().replace(SMOLLM2, str(llama)))
    output = run(file)
    print(output)
    losses = [float(score) for score in re.findall(r"LanguageCrossEntropy (\S+),", output)]
    assert losses[-1] < losses[0] if template != "dpo" else "RewardAccuracy 1.0000" in output
    assert Path("runs", f"{template}-final", "config.json").is_file()

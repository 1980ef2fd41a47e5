"""``export --average`` gives the mean of checkpoints, and ``--adapter`` a folder for peft."""

import contextlib
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from composer.models import ComposerClassifier
from torch import nn

from composer_ft import ResumeWarning
from composer_ft.checkpoint import averaging, stored
from composer_ft.checkpoint.weights import read_weights
from composer_ft.curriculum.export import write_safetensors
from composer_ft.errors import CheckpointError
from tests import parts
from tests.curriculum.chat_models import CHATML, Watcher, curriculum, jsonl, save_model
from tests.curriculum.files import command, stage, train, write
from tests.curriculum.test_export import ADDED, LORA, MODELS
from tests.ranks import on_ranks

EMA = {"ema": {"half_life": "2ba"}}


def awkward(is_sharded=False):
    """It has tied weights, a transposed one, a frozen one in 64 bits, and buffers of integers and infinities."""
    layers = nn.Linear(4, 51), nn.BatchNorm1d(51), nn.Linear(51, 51), nn.Linear(51, 51), nn.Linear(51, 3)
    net = nn.Sequential(*layers)
    net[3].weight = net[2].weight
    if not is_sharded:
        net[0].weight = nn.Parameter(net[0].weight.detach().T.contiguous().T)
        net.frozen = nn.Parameter(torch.rand(40, 40, dtype=torch.float64), requires_grad=False)
    net.register_buffer("mask", torch.tensor([-torch.inf, -0.0]))
    net.register_buffer("empty", torch.zeros(0, 3))
    return ComposerClassifier(net, num_classes=3)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(stored, "_VALUES_IN_A_BLOCK", 1000)
    monkeypatch.setattr(averaging, "_FEWEST_VALUES_IN_A_PASS", 1500)


def exported(*arguments):
    result = command("export", *arguments)
    assert result.exit_code == 0, result.output
    return safetensors.torch.load_file(arguments[1]) if str(arguments[1]).endswith(".safetensors") else arguments[1]


def mean_of(states, dtype=None):
    def mean(values):
        if not values[0].is_floating_point():
            return values[-1]
        is_frozen = all(torch.equal(value, values[0]) for value in values)
        return (values[0] if is_frozen else torch.stack(values).double().mean(dim=0)).to(dtype or values[0].dtype)

    return {name: mean([state[name] for state in states]).contiguous() for name in sorted(states[0])}


def assert_is_the_mean(run, place, numbers, *options):
    singles = [exported(run, place / f"{number}.safetensors", "--checkpoint", number, *options) for number in numbers]
    found = exported(run, place / "mean.safetensors", "--average", ",".join(map(str, reversed(numbers))), *options)
    parts.assert_same(dict(sorted(found.items())), mean_of(singles))
    return found, singles


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_mean_has_the_bits_of_a_sum_in_64_bits(tmp_path, folder, ranks, monkeypatch):
    keys = {"parallelism_config": {"fsdp2": {}}} if ranks > 1 else {}
    model = {"name": f"{__name__}.awkward", "is_sharded": ranks > 1}
    file = write(tmp_path, stage("a", "8ba"), model=model, algorithms=EMA, precision="fp32", **keys)
    on_ranks(ranks, lambda: train(file))
    found, singles = assert_is_the_mean(folder, tmp_path, [1, 2, 4])
    assert found["1.num_batches_tracked"] == 8
    assert not torch.equal(found["2.weight"], singles[-1]["2.weight"])
    monkeypatch.setattr(stored, "_VALUES_IN_A_BLOCK", 40)  # Less than a row.
    of_ema, _ = assert_is_the_mean(file, tmp_path, [2, 3], "--averaged")
    assert torch.equal(of_ema["2.weight"], of_ema["3.weight"])


@pytest.mark.parametrize("name", ["format-1", "format-2-sharded", "format-3"])
def test_the_folders_of_older_releases(tmp_path, name):
    run = shutil.copytree(Path(__file__).parents[1] / "formats" / name, tmp_path / "run", symlinks=True)
    numbers = sorted(int(path.stem) for path in run.glob("manifests/*.json"))
    assert_is_the_mean(run, tmp_path, numbers)


@pytest.mark.older_transformers
def test_weights_of_16_bits_are_rounded_only_once(tmp_path, llama):
    train(file := curriculum(tmp_path, llama, stage("talks", "3ba"), model={"dtype": "bf16"}, save_interval="1ba"))
    states = [read_weights(str(tmp_path / "run"), number, False).tensors for number in (1, 2, 3)]
    for dtype in (None, "float32"):
        options = ["--average", "1,2,3", *(["--dtype", dtype] if dtype else [])]
        expected = {name.removeprefix("model."): one for name, one in mean_of(states, dtype and torch.float32).items()}
        net = transformers.AutoModelForCausalLM.from_pretrained(
            exported(file, tmp_path / "out", *options), dtype="auto"
        )
        assert net.lm_head.weight is net.model.embed_tokens.weight
        for found in (net.state_dict(), exported(file, tmp_path / "out.safetensors", *options)):
            parts.assert_same(dict(sorted(found.items())), expected)


def with_adapter(pretrained, folder):
    base = transformers.AutoModelForCausalLM.from_pretrained(pretrained)
    if (tokens := len(transformers.AutoTokenizer.from_pretrained(folder))) > base.config.vocab_size:
        base.resize_token_embeddings(tokens, mean_resizing=False)
    return peft.PeftModel.from_pretrained(base, folder)


def all_logits(net, watcher):
    with torch.no_grad():
        return net.eval()(watcher.batches[0]["input_ids"]).logits


ADAPTERS = {name: model for name, model in MODELS.items() if "lora" in model} | {
    "rsLoRA with ranks of their own": {
        "lora": {"r": 2, "target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"v_proj": 3}}
    },
    "PiSSA": {"lora": LORA | {"init_lora_weights": "pissa"}},
    "from scratch": {"lora": LORA, "from_scratch": True},
}
QUICK = ("LoRA, added tokens", "DoRA", "rsLoRA with ranks of their own")


@pytest.mark.older_transformers
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in ADAPTERS]
)
def test_an_adapter_gives_the_trained_logits_and_a_mean_is_that_of_the_products(tmp_path, llama, name):
    keys = {"save_interval": "1ba", "optimizer": {"name": "adamw", "lr": 0.1}}
    train(
        file := curriculum(tmp_path, llama, stage("talks", "3ba"), model=ADAPTERS[name], **keys), watcher := Watcher()
    )
    adapter = exported(file, tmp_path / "adapter", "--adapter")
    assert torch.equal(
        all_logits(with_adapter(llama, adapter), watcher), all_logits(watcher.state.model.model, watcher)
    )

    def merged(*options):
        return transformers.AutoModelForCausalLM.from_pretrained(exported(file, tmp_path / "-".join(options), *options))

    mean = merged("--average", "1,2,3")
    expected = mean_of([merged("--checkpoint", number).state_dict() for number in "123"])
    torch.testing.assert_close(mean.state_dict(), expected, rtol=2e-7, atol=1e-8)
    assert torch.equal(mean.model.norm.weight, expected["model.norm.weight"])
    result = command("export", file, adapter, "--adapter", "--average", "1,2,3")
    if name == "DoRA":
        assert "Leave --adapter out" in result.output
    else:
        torch.testing.assert_close(all_logits(with_adapter(llama, adapter), watcher), all_logits(mean, watcher))


@pytest.mark.older_transformers
def test_an_adapter_is_small_has_its_tokenizer_and_spares_a_whole_model(tmp_path, llama):
    file = curriculum(tmp_path, llama, stage("talks", "2ba"), model={"lora": LORA, **ADDED}, save_interval="1ba")
    train(file, watcher := Watcher())
    out = exported(file, tmp_path / "out", "--adapter", "--dtype", "bfloat16", "--average", "1,2")
    tensors = safetensors.torch.load_file(out / "adapter_model.safetensors").values()
    assert {(tensor.dtype, tensor.numel() <= 64) for tensor in tensors} == {(torch.bfloat16, True)}
    assert not {"config.json", "model.safetensors"} & {path.name for path in out.iterdir()}
    net = peft.AutoPeftModelForCausalLM.from_pretrained(exported(file, out, "--adapter"))
    assert torch.equal(all_logits(net, watcher), all_logits(watcher.state.model.model, watcher))
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == CHATML
    assert not list(exported(file, out).glob("adapter*"))
    assert "holds a whole model" in command("export", file, out, "--adapter").output
    assert (out / "model.safetensors").exists()
    with pytest.warns(ResumeWarning, match="means of LoRA's factors"):
        exported(file, tmp_path / "factors.safetensors", "--average", "1,2")


@pytest.mark.older_transformers
@pytest.mark.parametrize(("shard_size", "subfolder"), [("1GB", ""), ("2KB", "within")])
def test_no_export_spoils_the_model_that_the_adapters_sit_on(tmp_path, llama, shard_size, subfolder):
    base = tmp_path / "base" / subfolder
    transformers.AutoModelForCausalLM.from_pretrained(llama).save_pretrained(base, max_shard_size=shard_size)
    for kind in (transformers.AutoConfig, transformers.AutoTokenizer):
        kind.from_pretrained(llama).save_pretrained(tmp_path / "base")
    if (index := base / "model.safetensors.index.json").exists():
        shard = max(base.glob("*.safetensors"))
        shard.rename(base / "odd.safetensors")
        index.write_text(index.read_text().replace(shard.name, "odd.safetensors"))
    (tmp_path / "config.json").write_text('{"of": "something else"}')
    before = {path: path.read_bytes() for path in base.iterdir()}
    model = {"lora": LORA, "pretrained": "base", "load_arguments": {"subfolder": subfolder}}
    file = curriculum(tmp_path, llama, stage("talks", "1ba"), model=model)
    assert "holds the pretrained model" in command("plan", file, f"export.huggingface={base}").output
    assert "only LoRA's factors" in command("plan", file, f"export.safetensors={base}/model.safetensors").output
    both = f"export={{huggingface: {tmp_path}/new, safetensors: {tmp_path}/new/model.safetensors}}"
    assert "only LoRA's factors" in command("plan", file, both).output
    train(file)
    for folder in (base, base / "new/.."):
        assert "holds the pretrained model" in command("export", file, folder).output
    for run in (file, tmp_path / "run"):
        for weights in (base / "model.safetensors", max(base.glob("*.safetensors"))):
            assert "only LoRA's factors" in command("export", run, weights).output
    assert {path: path.read_bytes() for path in base.iterdir()} == before
    for harmless in (base / "lora.safetensors", tmp_path / "model.safetensors") * 2:
        exported(file, harmless)


@pytest.mark.older_transformers
def test_a_classifiers_adapter_holds_the_layers_that_the_pretrained_model_lacks(tmp_path):
    folder = save_model(tmp_path / "bert", "bert", hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    rows = jsonl(tmp_path / "rows.jsonl", [{"text": "ab" * number, "label": number % 3} for number in range(1, 9)])
    model = {"name": "hf_classifier", "num_labels": 3, "lora": {"r": 2, "target_modules": ["query"]}}
    sets = {"rows": {"name": "hf", "data_files": rows}}
    train(file := curriculum(tmp_path, folder, stage("rows", "2ba"), model=model, sets=sets), watcher := Watcher())
    base = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3, pad_token_id=257)
    net = peft.PeftModel.from_pretrained(base, exported(file, tmp_path / "out", "--adapter"))
    assert torch.equal(all_logits(net, watcher), all_logits(watcher.state.model.model, watcher))


@pytest.mark.parametrize("weights_only", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_branch_that_has_only_the_copy_of_its_trunks_checkpoint(tmp_path, llama, weights_only):
    def crash():
        raise parts.Crash

    model = {"lora": LORA, "from_scratch": True}  # So the frozen weights depend on the seed.
    train(trunk := curriculum(tmp_path, llama, stage("talks", "1ba"), model=model, seed=3))
    keys = {"start_from": {"run": str(tmp_path / "run"), "weights_only": weights_only}}
    keys |= {"seed": 3} if weights_only else {}
    (place := tmp_path / "branch").mkdir()
    file = curriculum(place, llama, stage("talks", "2ba", name="more"), model=model | {"max_seq_len": 80}, **keys)
    with pytest.raises(parts.Crash):
        train(file, parts.At(2, crash))
    assert len(parts.payloads(place / "run")) == 1
    with contextlib.nullcontext() if weights_only else pytest.warns(ResumeWarning, match='"max_seq_len": 80'):
        ours, theirs = (exported(one, one.parent / "out") / "model.safetensors" for one in (file, trunk))
    assert ours.read_bytes() == theirs.read_bytes()


def test_mistakes_are_named_and_write_nothing(tmp_path, folder, llama):
    train(file := curriculum(tmp_path, llama, stage("prose", "3ba"), save_interval="1ba"))
    parts.payloads(folder)[0].write_bytes(b"torn")
    mistakes = {
        ("--average", "2,2"): "checkpoint 2 more than once",
        ("--average", "2,x"): "such as 2,3,4",
        ("--average", ""): "such as 2,3,4",
        ("--average", "2,7"): "has no checkpoint 7. It has: 3",
        ("--average", "1,2"): "Checkpoint 1 of",
        ("--average", "2,3", "--checkpoint", 2): "leave --checkpoint out",
        ("--average", "2,3", "--averaged"): "no EMA or SWA had begun",
        ("--adapter",): "has no lora",
    }
    for options, message in mistakes.items():
        result = command("export", file, tmp_path / "out", *options)
        assert (result.exit_code != 0, message in result.output) == (True, True), result.output
    assert "is a folder" in command("export", file, tmp_path / "out.safetensors", "--adapter").output
    assert not list(tmp_path.glob("out*"))


def test_checkpoints_with_other_layers_are_refused(tmp_path):
    stages = stage("a", "2ba"), stage("a", "2ba", algorithms={"factorize": {"min_features": 8, "latent_features": 2}})
    train(file := write(tmp_path, *stages, model={"name": "tests.parts.large_model", "layers": 1, "width": 32}))
    result = command("export", file, tmp_path / "out.safetensors", "--average", "1,2")
    assert "Checkpoints 1 and 2 have other layers" in result.output


def test_from_a_bucket_into_a_bucket(tmp_path, llama, bucket):
    file = curriculum(tmp_path, llama, stage("prose", "2ba"), model={"lora": LORA}, save_interval="1ba")
    there = f"save_folder={bucket.url}"

    def work():
        train(file, overrides=[there])
        exported(file, tmp_path / "there", there, "--average", "1,2")
        exported(file, f"{bucket.url}/out", there, "--adapter")
        exported(file, f"{bucket.url}/out", there)

    on_ranks(1, work)
    train(file)
    here = exported(file, tmp_path / "here", "--average", "1,2")
    assert (here / "model.safetensors").read_bytes() == (tmp_path / "there" / "model.safetensors").read_bytes()
    names = {key.rpartition("/")[2] for key in bucket.keys(prefix="") if "out/" in key}
    assert "model.safetensors" in names
    assert not {"adapter_config.json", "adapter_model.safetensors"} & names


def test_an_older_checkpoint_is_exported_with_the_arguments_that_it_had(tmp_path, llama):
    stages = stage("talks", "1ba"), stage("talks", "1ba")
    train(file := curriculum(tmp_path, llama, stages[0], model={"lora": LORA}))
    before = (exported(file, tmp_path / "before") / "model.safetensors").read_bytes()
    file = curriculum(tmp_path, llama, *stages, model={"lora": LORA})
    with pytest.warns(ResumeWarning):
        train(file, overrides=["model.lora.lora_alpha=64", "allow_changes=[model]"])
    assert (exported(file, tmp_path / "after", "--checkpoint", 1) / "model.safetensors").read_bytes() == before
    with pytest.warns(ResumeWarning, match="is not what checkpoint 1 was trained with"):
        exported(file, tmp_path / "mixed", "model.lora.lora_alpha=64", "--average", "1,2")
    assert "is not what checkpoint 2" in command("export", file, tmp_path / "mixed", "--average", "1,2").output


def test_float16_keeps_an_infinite_mask_and_refuses_a_weight_that_is_too_large(tmp_path):
    path = str(tmp_path / "half.safetensors")
    write_safetensors({"mask": torch.tensor([0, -torch.inf])}, path, "float16")
    assert safetensors.torch.load_file(path)["mask"].tolist() == [0, -torch.inf]
    with pytest.raises(CheckpointError, match="weight is too large"):
        write_safetensors({"weight": torch.tensor([1e6])}, path, "float16")

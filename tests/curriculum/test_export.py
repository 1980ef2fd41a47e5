"""An export gives the trained model's logits, and carries what it needs to answer."""

import json

import pytest
import safetensors.torch
import torch
import transformers

from tests.curriculum.chat_models import CHATML, Watcher, curriculum, jsonl, save_model, talk
from tests.curriculum.files import command, stage, train

pytestmark = pytest.mark.older_transformers
LORA = {"r": 2, "target_modules": ["q_proj"]}
ADDED = {"add_tokens": ["+1?", "it is"]}
MODELS = {
    "whole": {},
    "added tokens": ADDED,
    "LoRA, added tokens": {"lora": LORA, **ADDED},
    "LoRA, both ends saved": {"lora": LORA | {"modules_to_save": ["embed_tokens", "lm_head"]}, "add_tokens": "+1?"},
    "LoRA, added tokens, one end saved": {"lora": LORA | {"modules_to_save": ["embed_tokens"]}, **ADDED},
    "LoRA, added tokens, the head saved": {"lora": LORA | {"modules_to_save": ["lm_head"]}, **ADDED},
    "LoRA on both ends": {"lora": {"r": 2, "target_modules": ["embed_tokens", "lm_head"]}},
    "LoRA on the head, added tokens": {"lora": {"r": 2, "target_modules": ["lm_head"]}, **ADDED},
    "LoRA on the head by a pattern, added tokens": {"lora": {"r": 2, "target_modules": ".*lm_head"}, **ADDED},
    "LoRA, added tokens and a row": {"lora": LORA | {"trainable_token_indices": [5]}, **ADDED},
    "DoRA": {"lora": LORA | {"use_dora": True}},
}


def trained_and_exported(place, pretrained, model=(), data="talks", export=(), **keys):
    asked = {"huggingface": str(place / "out"), **dict(export)}
    train(curriculum(place, pretrained, stage(data, "3ba"), model=model, export=asked, **keys), watcher := Watcher())
    return watcher, transformers.AutoModelForCausalLM.from_pretrained(place / "out", dtype="auto")


@pytest.mark.parametrize(("name", "is_tied"), [*((name, True) for name in MODELS), ("LoRA, added tokens", False)])
def test_the_logits_are_the_trained_models(tmp_path, llama, name, is_tied):
    pretrained = llama if is_tied else save_model(tmp_path / "untied", tie_word_embeddings=False)
    watcher, exported = trained_and_exported(tmp_path, pretrained, MODELS[name])
    ids = watcher.batches[0]["input_ids"]
    with torch.no_grad():
        torch.testing.assert_close(exported(ids).logits, watcher.state.model.model.eval()(ids).logits)
    is_still_tied = is_tied and "end" not in name and "head" not in name
    assert (exported.lm_head.weight is exported.model.embed_tokens.weight) == is_still_tied
    if "added" in name:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
        assert tokenizer("it is+1?")["input_ids"] == [256, 261, 260]
        for weight in (exported.lm_head.weight, exported.model.embed_tokens.weight):
            assert not torch.allclose(weight[260], weight[261])  # They began equal.


def test_a_tokenizer_with_more_tokens_than_the_model_gets_its_rows(tmp_path):
    folder = save_model(tmp_path / "short", vocab_size=258)
    watcher, exported = trained_and_exported(tmp_path, folder)
    assert exported.config.vocab_size == 260
    assert watcher.losses[0] < 6
    assert "The model: Its embeddings grow from 258" in command("plan", tmp_path / "a.yaml").output


def test_gemma_3_whose_configuration_has_its_text_apart(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 260, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 128}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    parts = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4}
    folder = save_model(tmp_path / "gemma", "gemma3", **parts)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - {"vocab_size"}}))
    watcher, exported = trained_and_exported(tmp_path, folder, {"add_tokens": ["+1?"]}, {"packed": 1, "prose": 1})
    ids = watcher.batches[0]["input_ids"]
    torch.testing.assert_close(exported(ids).logits, watcher.state.model.model.eval()(ids).logits)
    assert "from 2 to 128" in command("plan", tmp_path / "a.yaml", "model.max_seq_len=129", "save_folder=x").output


@pytest.mark.parametrize(
    ("model", "export", "trained", "written"),
    [
        ({}, {}, torch.float32, torch.float32),
        ({"from_scratch": True}, {"dtype": "bfloat16"}, torch.float32, torch.bfloat16),
        ({"dtype": "bf16"}, {}, torch.bfloat16, torch.bfloat16),
        ({"load_arguments": {"torch_dtype": "auto"}, "lora": LORA}, {}, torch.bfloat16, torch.float32),
    ],
)
def test_weights_have_32_bits_unless_the_file_says_otherwise(tmp_path, model, export, trained, written):
    folder = save_model(tmp_path / "narrow", dtype=torch.bfloat16)
    export = {**export, "safetensors": str(tmp_path / "weights.safetensors")}
    watcher, exported = trained_and_exported(tmp_path, folder, model, export=export)
    assert (next(iter(watcher.weights.values())).dtype, exported.dtype) == (trained, written)
    assert {value.dtype for value in safetensors.torch.load_file(export["safetensors"]).values()} == {written}


def test_a_model_without_a_template_answers_and_stops_as_it_was_taught(tmp_path):
    folder = save_model(tmp_path / "base", template=None, hidden_size=32)
    transformers.GenerationConfig(eos_token_id=257, repetition_penalty=1.01).save_pretrained(folder)
    template = CHATML.replace("<|im_end|>", "<end>")
    (tmp_path / "chat.jinja").write_text(template, encoding="utf-8-sig")
    jsonl(tmp_path / "hello.jsonl", [{"messages": talk("Hi", "Bye")}] * 4)
    sets = {
        "hello": {"name": "chat", "data_files": "hello.jsonl"},
        "talks": {"name": "chat", "data_files": "talks.jsonl", "template": "chat.jinja"},
    }
    keys = {"model": {"from_scratch": True}, "sets": sets, "export": {"huggingface": str(tmp_path / "out")}}
    file = curriculum(tmp_path, folder, stage("hello", "40ba"), **keys)
    assert "List its markers in the model's add_tokens" in command("plan", file).output
    train(file, overrides=["model.add_tokens=[<end>]"])
    generate = transformers.pipeline("text-generation", str(tmp_path / "out"))
    assert generate(talk("Hi"), do_sample=False)[0]["generated_text"] == talk("Hi", "Bye")
    settings = transformers.GenerationConfig.from_pretrained(tmp_path / "out")
    assert (settings.eos_token_id, settings.repetition_penalty) == ([257, 260], 1.01)
    assert generate.tokenizer.chat_template == template
    train(file, overrides=["stages.0.data=prose", "stages.0.duration=1ba", f"save_folder={tmp_path / 'other'}"])
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template is None


def test_the_template_is_the_one_that_was_trained_with_whatever_comes_after(tmp_path, llama):
    (template := tmp_path / "own.jinja").write_text(own := "Own. " + CHATML)
    jsonl(tmp_path / "plain.jsonl", [{"prompt": "1+1=", "chosen": "2", "rejected": "3"}])
    sets = {
        "talks": {"name": "chat", "data_files": "talks.jsonl", "template": template.name},
        "plain": {"name": "preferences", "data_files": "plain.jsonl"},
    }
    stages = stage("prose", "1ba"), stage("talks", "1ba"), stage("plain", "1ba", loss="dpo")
    train(curriculum(tmp_path, llama, *stages[:2], sets=sets))
    template.unlink()
    train(file := curriculum(tmp_path, llama, *stages, sets=sets))
    for number, expected in ((1, CHATML), (3, own)):
        assert command("export", file, tmp_path / str(number), "--checkpoint", number).exit_code == 0
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / str(number)).chat_template == expected


def test_lora_trains_a_listed_token_that_the_tokenizer_has(tmp_path, llama):
    _, exported = trained_and_exported(tmp_path, llama, {"lora": LORA, "add_tokens": ["<|im_end|>"]})
    before = transformers.AutoModelForCausalLM.from_pretrained(llama).lm_head.weight
    assert (exported.lm_head.weight != before).any(dim=1).nonzero().tolist() == [[259]]

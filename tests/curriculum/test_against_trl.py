"""The same rows give TRL's tokens, loss masks and losses. The chat templates are the real ones that TRL ships.

TRL runs only in forks, as its trainers set seeds, environment variables and accelerate's global state.
"""

import copy
import datetime
import importlib.util
import itertools
import json
import re
import uuid
from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import peft
import pytest
import transformers
from composer.core import Callback
from transformers.utils import chat_template_utils

from composer_ft.curriculum.components import Context
from composer_ft.curriculum.components.chat import builders as chat
from composer_ft.curriculum.components.tokens.sequences import IGNORED
from tests.curriculum.chat_models import SIZES, Watcher, curriculum, jsonl, talk
from tests.curriculum.files import stage, train
from tests.ranks import on_ranks

TRL = importlib.util.find_spec("trl")
pytestmark = pytest.mark.skipif(TRL is None, reason="needs trl")

SYSTEM = {"role": "system", "content": "Be brief."}
NUMBER = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "double", "description": "Doubles.", "parameters": NUMBER}}]
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "double", "arguments": {"a": 2}}}
WITH_A_CALL = [
    *talk("Twice 2?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "4", "tool_call_id": "abcdefghi"},
    {"role": "assistant", "content": "It is 4."},
    *talk("Thanks", "Bye"),
]
ROWS = {
    "talks": [
        {"messages": talk("Hi?", "Hello.")},
        {"messages": talk("One?", "Yes.", "Two?", "No", "One?", "Yes.")},
        {"messages": [SYSTEM, *talk("One?", "Yes.", "Two?", "No")]},
        {"messages": talk(" One? ", "  Yes \n", "\nTwo?\n", "\n No  ")},
        {"messages": talk("Größe 你好🙂", "🙂 é 世界🙂", "ß", "日本語")},
    ],
    "completions": [
        {"prompt": talk("Hi?"), "completion": talk("", "Hello.")[1:]},
        {"prompt": [SYSTEM, *talk("One?", "Yes.", "Two?")], "completion": talk("", " Nö", "Three?", "Yes")[1:]},
    ],
    "texts": [
        {"prompt": "The sky is", "completion": " blue."},
        {"prompt": "A token spans the bound", "completion": "ary 🙂"},
        {"prompt": "It ends with a space ", "completion": "and its own end.</s>"},
    ],
    "tools": [{"messages": WITH_A_CALL, "tools": json.dumps(TOOLS)}],
    "reasoning": [{"messages": [*talk("Hi?"), {"role": "assistant", "content": "Hello.", "reasoning_content": "Hm"}]}],
    "one turn": [{"messages": talk("Hi?", "Hello.")}],
    "two turns": [{"messages": talk("Hi?", "Hello.", "Well?", "Yes.")}],
}
PAIRS = {
    "messages": [
        {"prompt": talk("Hi?"), "chosen": talk("", "It is 🙂")[1:], "rejected": talk("", "It is not")[1:]},
        {"prompt": [SYSTEM, *talk("A?", "B", "C?")], "chosen": talk("", " D ")[1:], "rejected": talk("", "E")[1:]},
    ],
    "texts": [
        {"prompt": "The sky is", "chosen": " blue.", "rejected": " green, I think."},
        {"prompt": "A token spans the bound", "chosen": "ary", "rejected": " here"},
    ],
    "whole messages": [{"chosen": talk("A?", "B", "C?", "It is"), "rejected": talk("A?", "B", "C?", "It is not")}],
    "whole texts": [{"chosen": "The sky is blue.", "rejected": "The sky is green."}],
}
EQUAL = {
    "smollm2": ["talks", "completions", "texts"],
    "llama3_2": ["talks", "completions", "tools"],
    "qwen2_5": ["talks", "completions", "tools"],
    "gemma3": ["talks", "completions"],
    "phi3_5": ["talks"],
    "mistral_nemo": ["talks", "tools"],
    "deepseekv3": ["talks"],
    "gptoss": ["talks", "tools"],
    "qwen3": ["reasoning"],
    "qwen3_6": ["reasoning"],
    "llama3_1_v2": ["talks"],
}
"""For each template, the rows on which both agree."""
DIFFERENT = {
    # TRL's twin of the template writes another text than the model sees in use.
    ("qwen3", "two turns"): (
        ["Hello.<|im_end|>\n", "<think>\n\n</think>\n\nYes.<|im_end|>\n"],
        ["<think>\n\n</think>\n\nHello.<|im_end|>\n", "<think>\n\n</think>\n\nYes.<|im_end|>\n"],
    ),
    # The template ends no turn. We end the last with the end of text, and TRL with the user's token.
    ("glm4_7", "two turns"): (
        ["</think>Hello.<|user|>", "</think>Yes.</s>"],
        ["</think>Hello.<|user|>", "</think>Yes.<|user|>"],
    ),
    # The prompt for an answer ends with <think>, so the model never writes that.
    ("nemotron_3_nano", "one turn"): (["</think>Hello.<|im_end|>\n"], ["<think></think>Hello.<|im_end|>\n"]),
    # The template has marks of its own, which TRL replaces.
    ("lfm3", "one turn"): (["<think></think>Hello.<|im_end|>\n"], ["</think>Hello.<|im_end|>\n"]),
}
"""The stretches that we train on, and those that TRL does."""
EQUAL_CASES = [(name, rows) for name, kinds in EQUAL.items() for rows in kinds]
PAIR_CASES = [("smollm2", rows) for rows in PAIRS] + [("qwen2_5", "messages")]
SPECIAL = re.compile(r"<\|\w+\|>|<｜[^｜]+｜>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]|</?think>")  # noqa: RUF001


def template(name):
    return (Path(TRL.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def in_a_fork(function):
    """What ``function(trl)`` returns."""

    def with_trl():
        huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
        datasets.disable_progress_bars()
        # Hashing the tokenizer takes seconds for each trainer, and rows in memory have no cache to find.
        datasets.fingerprint.Hasher.hash = staticmethod(lambda value: uuid.uuid4().hex)
        # Where a template prints the date, ours is always this one.
        chat_template_utils.datetime = SimpleNamespace(now=lambda: datetime.datetime(2025, 1, 1))
        return function(importlib.import_module("trl"))

    return on_ranks(1, with_trl, timeout=180, connected=False)[0]


def settings(folder, **more):
    plain = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "save_strategy": "no"}
    return {"output_dir": str(folder), "report_to": "none", "disable_tqdm": True, **plain, **more}


@pytest.fixture(scope="module")
def tokenizer():
    """SmolLM2's, with the special tokens of every template."""
    loaded = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    names = [*EQUAL, *(name for name, _ in DIFFERENT)]
    loaded.add_tokens(sorted(set(SPECIAL.findall("".join(map(template, names))))), special_tokens=True)
    loaded.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    return loaded


def trl_sft_rows(trl, tokenizer, folder, rows):
    arguments = trl.SFTConfig(**settings(folder, assistant_only_loss=not isinstance(rows[0].get("prompt"), str)))
    given = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(str(folder), arguments, train_dataset=given, processing_class=tokenizer)
    return [(row["input_ids"], row["labels"]) for row in trainer.train_dataset]


def trl_dpo_rows(trl, tokenizer, folder, rows):
    given = datasets.Dataset.from_list(rows)
    arguments = trl.DPOConfig(**settings(folder))
    trainer = trl.DPOTrainer(str(folder), args=arguments, train_dataset=given, processing_class=tokenizer)
    sides = [(row["prompt_ids"], row[side]) for row in trainer.train_dataset for side in ("chosen_ids", "rejected_ids")]
    return [(prompt + answer, [IGNORED] * len(prompt) + answer) for prompt, answer in sides]


@pytest.fixture(scope="module")
def by_trl(tokenizer, tmp_path_factory):
    """The token ids and labels that TRL's trainers prepare, by the trainer, the template and the rows."""
    folder = tmp_path_factory.mktemp("trl")

    def prepare(trl):
        config = transformers.LlamaConfig(vocab_size=len(tokenizer), **SIZES)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        prepared = {}
        for name, rows in (*EQUAL_CASES, *DIFFERENT):
            tokenizer.chat_template = template(name)
            prepared["sft", name, rows] = trl_sft_rows(trl, tokenizer, folder, ROWS[rows])
        for name, rows in PAIR_CASES:
            tokenizer.chat_template = template(name)
            prepared["dpo", name, rows] = trl_dpo_rows(trl, tokenizer, folder, PAIRS[rows])
        return prepared

    return in_a_fork(prepare)


def our_dataset(build, tokenizer, place, name, rows):
    context = Context(place, place / "cache", seed=0, max_seq_len=1024, tokenizer=tokenizer, collate=list)
    return build(context, jsonl(place / "rows.jsonl", rows), template=template(name))


def as_lists(samples):
    return [(sample["input_ids"].tolist(), sample["labels"].tolist()) for sample in samples]


def trained_on(tokenizer, sample):
    stretches = itertools.groupby(sample[1], lambda label: label != IGNORED)
    return [tokenizer.decode(list(labels)) for is_target, labels in stretches if is_target]


@pytest.mark.parametrize("twin", ["", "_training"], ids=["unmarked", "marked"])
@pytest.mark.parametrize(("name", "rows"), EQUAL_CASES)
def test_conversations_have_trls_tokens_and_masks(tmp_path, tokenizer, by_trl, name, rows, twin):
    assert bool(re.search(r"{%-?\s*generation", template(name + twin))) == bool(twin)
    assert as_lists(our_dataset(chat.chat, tokenizer, tmp_path, name + twin, ROWS[rows])) == by_trl["sft", name, rows]


@pytest.mark.parametrize(("name", "rows"), DIFFERENT)
def test_where_we_differ_the_text_is_that_of_the_models_own_template(tmp_path, tokenizer, by_trl, name, rows):
    (ours,) = as_lists(our_dataset(chat.chat, tokenizer, tmp_path, name, ROWS[rows]))
    (theirs,) = by_trl["sft", name, rows]
    assert (trained_on(tokenizer, ours), trained_on(tokenizer, theirs)) == DIFFERENT[name, rows]
    in_use = tokenizer.apply_chat_template(ROWS[rows][0]["messages"], chat_template=template(name), tokenize=False)
    assert tokenizer.decode(ours[0]).removesuffix("</s>") == in_use


@pytest.mark.parametrize(("name", "rows"), DIFFERENT)
def test_given_trls_twin_of_the_template_we_do_not_differ(tmp_path, tokenizer, by_trl, name, rows):
    ours = our_dataset(chat.chat, tokenizer, tmp_path, f"{name}_training", ROWS[rows])
    assert as_lists(ours) == by_trl["sft", name, rows]


def test_a_call_of_a_tool_is_found_where_the_template_rewrites_earlier_turns(tmp_path, tokenizer):
    (ours,) = as_lists(our_dataset(chat.chat, tokenizer, tmp_path, "qwen3_6", ROWS["tools"]))
    call = "<tool_call>\n<function=double>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>"
    assert trained_on(tokenizer, ours) == [f"{text}<|im_end|>\n" for text in (call, "It is 4.", "\n\n</think>\n\nBye")]


def test_a_turn_that_would_hold_a_tools_result_is_refused(tmp_path, tokenizer):
    messages = [WITH_A_CALL[0], {**WITH_A_CALL[1], "content": "Let me see."}, *WITH_A_CALL[2:]]
    with pytest.raises(ValueError, match="turns cannot be told apart"):
        our_dataset(chat.chat, tokenizer, tmp_path, "gemma4", [{"messages": messages}])


def test_a_template_that_takes_no_plain_text_is_refused(tmp_path, tokenizer):
    with pytest.raises(ValueError, match="leaves out an answer that is plain text"):
        our_dataset(chat.chat, tokenizer, tmp_path, "smolvlm", ROWS["one turn"])


@pytest.mark.parametrize(("name", "rows"), PAIR_CASES)
def test_preferences_have_trls_tokens_and_masks(tmp_path, tokenizer, by_trl, name, rows):
    pairs = our_dataset(chat.preferences, tokenizer, tmp_path, name, PAIRS[rows])
    sides = (pair[side] for pair in pairs for side in ("chosen", "rejected"))
    assert as_lists(sides) == by_trl["dpo", name, rows]


STEPS = 20
RATE = 0.003
MARKED_CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>\n{% endgeneration %}{% else %}{{ m.content }}<|im_end|>\n{% endif %}"
    "{% endfor %}"
)
LORA = {"r": 2, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}
LONG_AND_SHORT = {
    "chat": [
        {"messages": talk(f"#{n}?", "it is " * (n % 5) + str(n), *["sure?", "yes"] * (n % 2))} for n in range(4 * STEPS)
    ],
    "preferences": [
        {"prompt": talk(f"#{n}?"), "chosen": talk("", f"it is {n}")[1:], "rejected": talk("", "no" * (1 + n % 7))[1:]}
        for n in range(4 * STEPS)
    ],
}
TRAININGS = {"SFT": ("chat", {}), "DPO": ("preferences", {}), "DPO with LoRA": ("preferences", {"lora": LORA})}


class FirstWeights(Callback):
    """Keeps the network as training begins, since LoRA's weights are random."""

    def fit_start(self, state, logger):
        self.net = copy.deepcopy(state.model.model)


def trained_by_us(place, pretrained, kind, model):
    """The losses, the rows in the order in which they were trained, and the first weights."""
    sets = {"rows": {"name": kind, "data_files": jsonl(place / "rows.jsonl", LONG_AND_SHORT[kind])}}
    only = stage("rows", f"{STEPS}ba", loss={"name": "dpo", "beta": 0.1} if kind == "preferences" else None)
    optimizer = {"name": "adamw", "lr": RATE, "weight_decay": 0}
    keys = {"optimizer": optimizer, "scheduler": "constant", "device_train_microbatch_size": 3}
    watcher = Watcher()
    first = FirstWeights()
    train(curriculum(place, pretrained, only, model=model, sets=sets, **keys), watcher, first)
    decode = watcher.state.model.tokenizer.decode
    texts = (decode(sample.flatten()) for batch in watcher.batches for sample in batch["input_ids"])
    rows = [LONG_AND_SHORT[kind][int(re.search(r"#(\d+)", text)[1])] for text in texts]
    return watcher.losses, rows, first.net.state_dict()


def trained_by_trl(trl, place, pretrained, kind, model, rows, weights):
    tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
    steps = {"max_steps": STEPS, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    optimizer = {"optim": "adamw_torch", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    keys = settings(place, **steps, **optimizer, train_sampling_strategy="sequential", logging_steps=1)
    given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
    if kind == "chat":
        tokenizer.chat_template = MARKED_CHATML
        trainer = trl.SFTTrainer(str(pretrained), trl.SFTConfig(**keys, assistant_only_loss=True), **given)
    else:
        adapters = peft.LoraConfig(**model["lora"], task_type="CAUSAL_LM") if model else None
        trainer = trl.DPOTrainer(str(pretrained), args=trl.DPOConfig(**keys, beta=0.1), peft_config=adapters, **given)
    trainer.model.load_state_dict(weights)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.fixture(scope="module")
def losses(llama, tmp_path_factory):
    """Ours and TRL's, for each of the ``TRAININGS``."""

    def train_both(trl):
        both = {}
        for name, (kind, model) in TRAININGS.items():
            place = tmp_path_factory.mktemp("losses")
            ours, rows, weights = trained_by_us(place, llama, kind, model)
            both[name] = ours, trained_by_trl(trl, place, llama, kind, model, rows, weights)
        return both

    return in_a_fork(train_both)


@pytest.mark.parametrize("training", TRAININGS)
def test_the_losses_are_trls_however_each_splits_its_batches(losses, training):
    ours, theirs = losses[training]
    assert len(ours) == STEPS
    assert ours[-1] < ours[0] - 0.01
    assert ours == pytest.approx(theirs, abs=1e-4)

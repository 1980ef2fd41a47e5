"""Language models that are too small to take time, with a token for each byte, and files of conversations."""

import json

import tokenizers
import torch
import transformers
from composer.core import Callback

from tests.curriculum.files import train, write

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def byte_tokenizer(template=CHATML, special=()):
    """It puts ``<s>`` before a text, as Llama's does."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    rules = tokenizers.Tokenizer(tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    rules.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    rules.decoder = tokenizers.decoders.ByteLevel()
    rules.add_special_tokens([*SPECIAL, *special])
    rules.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", "<s> $A $B", [("<s>", 256)])
    names = {"bos_token": "<s>", "eos_token": "</s>", "model_input_names": ["input_ids", "attention_mask"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=rules, chat_template=template, **names)


def save_model(folder, kind="llama", template=CHATML, dtype=torch.float32, **settings):
    tokenizer = byte_tokenizer(template)
    tokenizer.save_pretrained(folder)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 256, "eos_token_id": 257, "pad_token_id": None}
    sizes = SIZES | {"num_key_value_heads": 2, "head_dim": 8} if kind in ("llama", "gemma3_text", "mixtral") else {}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **ids | sizes | {"tie_word_embeddings": True} | settings)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    return folder


def talk(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


TALKS = [{"messages": talk(f"{n}+1?", "it is " * (n % 3) + str(n + 1), *["sure?", "yes"] * (n % 2))} for n in range(12)]
PAIRS = [{"prompt": talk(f"{n}+1?"), "chosen": f"it is {n + 1}", "rejected": "no" * (1 + n % 3)} for n in range(8)]


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path.name


def curriculum(place, pretrained, *stages, model=(), sets=(), **keys):
    """A file with the datasets ``talks``, ``packed``, ``pairs`` and ``prose``, and those of ``sets``."""
    if not (place / "talks.jsonl").exists():
        jsonl(place / "talks.jsonl", TALKS)
        jsonl(place / "pairs.jsonl", PAIRS)
        (place / "prose.txt").write_text("One and one make two. " * 60)
    known = {
        "talks": {"name": "chat", "data_files": "talks.jsonl"},
        "packed": {"name": "chat", "data_files": "talks.jsonl", "pack": True},
        "pairs": {"name": "preferences", "data_files": "pairs.jsonl"},
        "prose": {"name": "text", "paths": "prose.txt"},
    }
    model = {"name": "hf_causal_lm", "pretrained": str(pretrained), "max_seq_len": 96, **dict(model)}
    keys = {"optimizer": {"name": "adamw", "lr": 0.01}, "save_interval": "100ba", **keys}
    return write(place, *stages, model=model, datasets=known | dict(sets), **keys)


class Watcher(Callback):
    """Keeps each step's batch, losses and learning rates, each evaluation's scores, and the model."""

    def __init__(self):
        self.batches = []
        self.losses = []
        self.rates = []
        self.scores = []

    def batch_start(self, state, logger):
        self.batches.append(state.batch)
        self.rates.append([group["lr"] for group in state.optimizers[0].param_groups])

    def batch_end(self, state, logger):
        self.losses.append(state.total_loss_dict["loss/train/total"])

    def eval_end(self, state, logger):
        scores = {name: float(metric.compute()) for name, metric in state.eval_metrics[state.dataloader_label].items()}
        self.scores.append((int(state.timestamp.batch), state.dataloader_label, scores))

    def fit_end(self, state, logger):
        self.state = state

    @property
    def weights(self):
        parameters = self.state.model.named_parameters()
        return {name.removeprefix("module."): getattr(p, "full_tensor", p.detach)() for name, p in parameters}

    def samples(self, key="input_ids"):
        """Without their padding."""
        pairs = (zip(batch[key], batch["attention_mask"], strict=True) for batch in self.batches)
        return [values[mask.bool()].tolist() for rows in pairs for values, mask in rows]


def watched(file, *overrides):
    """Train into a new folder."""
    folder = file.parent / f"run-{len(list(file.parent.glob('run-*')))}"
    train(file, watcher := Watcher(), overrides=[f"save_folder={folder}", *overrides])
    return watcher

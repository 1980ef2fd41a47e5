"""Hugging Face language models and text classifiers, whole or with LoRA."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
import transformers
import xxhash
from composer.metrics import CrossEntropy, LanguageCrossEntropy, LanguagePerplexity
from composer.models import HuggingFaceModel
from torchmetrics.classification import MulticlassAccuracy

from composer_ft.checkpoint.optimizer import saved_name
from composer_ft.curriculum.parts import BadArgument, Context, collate, paths
from composer_ft.equality import bytes_of
from composer_ft.spelling import unknown


def causal_lm(
    context: Context,
    pretrained: str,
    max_seq_len: int | None = None,
    lora: dict[str, Any] | None = None,
    from_scratch: bool = False,
    config_overrides: dict[str, Any] | None = None,
    load_arguments: dict[str, Any] | None = None,
) -> "Model":
    """A model that predicts the next token."""
    config = _config(context, pretrained, max_seq_len, config_overrides or {}, load_arguments or {})
    assert context.max_seq_len is not None
    context.collate = collate.ForLanguage(context.tokenizer, context.max_seq_len)
    config.use_cache = False
    net = _net(transformers.AutoModelForCausalLM, config, from_scratch, load_arguments or {})
    return Model(net, context, lora, "CAUSAL_LM", [LanguageCrossEntropy(), LanguagePerplexity()])


def classifier(
    context: Context,
    pretrained: str,
    num_labels: int | None = None,
    labels: Sequence[str] | None = None,
    max_seq_len: int | None = None,
    lora: dict[str, Any] | None = None,
    from_scratch: bool = False,
    config_overrides: dict[str, Any] | None = None,
    load_arguments: dict[str, Any] | None = None,
) -> "Model":
    """A model that gives a text, or a pair of texts, one of several classes."""
    config = _config(context, pretrained, max_seq_len, config_overrides or {}, load_arguments or {})
    if labels is not None:
        if isinstance(labels, str) or len(set(labels)) != len(labels) or num_labels not in (None, len(labels)):
            raise BadArgument("labels", "must list each class once, and as many as num_labels")
        config.id2label = dict(enumerate(map(str, labels)))
        config.label2id = {name: number for number, name in config.id2label.items()}
    elif num_labels is not None:
        config.num_labels = num_labels
    if config.num_labels < 2:
        raise BadArgument("num_labels", "a classifier needs two or more classes")
    assert context.max_seq_len is not None
    context.labels = [config.id2label[number] for number in range(config.num_labels)]
    context.collate = collate.ForClasses(context.tokenizer, context.max_seq_len, context.labels)
    config.pad_token_id = context.tokenizer.pad_token_id
    loading = {"ignore_mismatched_sizes": True, **(load_arguments or {})}  # The head is new.
    net = _net(transformers.AutoModelForSequenceClassification, config, from_scratch, loading)
    return Model(
        net, context, lora, "SEQ_CLS", [CrossEntropy(), MulticlassAccuracy(config.num_labels, average="micro")]
    )


def tokenizer(context: Context, name: str, **options: Any) -> Any:
    loaded = transformers.AutoTokenizer.from_pretrained(_located(context, name), **options)
    loaded.pad_token = loaded.pad_token or loaded.eos_token
    return loaded


class Model(HuggingFaceModel):
    def __init__(self, net: Any, context: Context, lora: dict[str, Any] | None, task: str, metrics: list[Any]) -> None:
        blocks = set(getattr(net, "_no_split_modules", None) or ())
        super().__init__(
            net,
            context.tokenizer,
            use_logits=True,
            eval_metrics=metrics,
            shift_labels=task == "CAUSAL_LM",
            peft_config=None if lora is None else _lora(lora, task),
            should_save_peft_only=False,
        )
        is_a_block = functools.partial(_is_one_of, blocks)  # So that FSDP gathers one block at a time.
        vars(self.model).update(fsdp_wrap_fn=is_a_block, activation_checkpointing_fn=is_a_block)
        self.base_digest: str | None = None
        """Under LoRA, a digest of the frozen weights, which checkpoints leave out."""
        if lora is not None:
            frozen = {
                name: each for name, each in self.named_parameters(remove_duplicate=False) if not each.requires_grad
            }
            self.base_digest = _digest(frozen)
            self.register_state_dict_post_hook(functools.partial(_leave_out, set(frozen)))

    def get_metadata(self) -> dict[str, Any]:
        """Without the tokenizer, which Composer would write and parse again at every save."""
        config = {"file_extension": ".json", "content": self._config_content, "class": type(self.model).__name__}
        return {"model": {"config": config}, "tokenizer": {}}

    @functools.cached_property
    def _config_content(self) -> Any:
        return json.loads(self.config.to_json_string())


def _config(
    context: Context, pretrained: str, length: int | None, overrides: dict[str, Any], loading: dict[str, Any]
) -> Any:
    if not isinstance(pretrained, str):
        raise BadArgument("pretrained", f"takes the model's name or folder, not {pretrained!r}. See also from_scratch")
    where = {key: loading[key] for key in ("revision", "token", "trust_remote_code", "cache_dir") if key in loading}
    try:
        config = transformers.AutoConfig.from_pretrained(_located(context, pretrained), **where)
    except OSError as error:
        cause = str(error).splitlines()[0]
        raise BadArgument(
            "pretrained", f"{pretrained!r} is no folder in {context.folder}, and the hub says: {cause}"
        ) from None
    for key, value in overrides.items():
        if not hasattr(config, key):
            raise BadArgument("config_overrides", unknown("setting", key, config.to_dict()))
        setattr(config, key, value)
    context.tokenizer = context.tokenizer or tokenizer(context, pretrained, **where)
    longest = getattr(config, "max_position_embeddings", None)
    context.max_seq_len = length or context.max_seq_len
    if context.max_seq_len is None or not 1 < context.max_seq_len <= (longest or context.max_seq_len):
        raise BadArgument("max_seq_len", f"give the tokens in a sample, from 2 to {longest or 'any number'}")
    return config


def _net(kind: Any, config: Any, from_scratch: bool, loading: dict[str, Any]) -> Any:
    if from_scratch:
        return kind.from_config(
            config, **{key: loading[key] for key in loading.keys() & {"trust_remote_code", "attn_implementation"}}
        )
    return kind.from_pretrained(config.name_or_path, config=config, **loading)


def _located(context: Context, name: str) -> str:
    return str(paths.existing(context.folder, name) or name)


def _lora(arguments: dict[str, Any], task: str) -> Any:
    import peft

    if not isinstance(arguments, dict):
        raise BadArgument("lora", f"takes the arguments of peft's LoraConfig, such as {{r: 8}}, not {arguments!r}")
    known = [field.name for field in dataclasses.fields(peft.LoraConfig)]
    for key in arguments:
        if key not in known:
            raise BadArgument("lora", unknown("argument of LoraConfig", key, known))
    return peft.LoraConfig(**{"task_type": task, **arguments})


def _is_one_of(names: set[str], module: torch.nn.Module) -> bool:
    return type(module).__name__ in names


def _digest(tensors: dict[str, torch.nn.Parameter]) -> str:
    digest = xxhash.xxh3_64()
    for tensor in tensors.values():
        digest.update(bytes_of(tensor).numpy().data)
    return digest.hexdigest()


def _leave_out(names: set[str], module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key in [key for key in state if saved_name(key.removeprefix(prefix)) in names]:
        del state[key]

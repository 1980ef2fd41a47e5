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

from composer_ft.checkpoint.state.parameters import saved_name
from composer_ft.curriculum.components import BadArgument, Context, collate, paths
from composer_ft.curriculum.components.hf_building import Building
from composer_ft.torch_utils.equality import bytes_of
from composer_ft.utils.parsing import unknown


def causal_lm(
    context: Context,
    pretrained: str,
    max_seq_len: int | None = None,
    lora: dict[str, Any] | None = None,
    from_scratch: bool = False,
    config_overrides: dict[str, Any] | None = None,
    load_arguments: dict[str, Any] | None = None,
    dtype: str | None = None,
    activation_checkpointing: bool = False,
    init_device: str = "cpu",
) -> "Model":
    """A Hugging Face model that predicts the next token.

    Args:
        pretrained: A name on the Hugging Face hub, or a folder.
        max_seq_len: The tokens in a sample.
        lora: The arguments of peft's ``LoraConfig``.
        from_scratch: Take the configuration and the tokenizer, but not the weights.
        config_overrides: Settings of the model's configuration.
        load_arguments: More for ``from_pretrained``, such as ``revision`` or ``attn_implementation``.
        dtype: The type of the weights: ``float32``, ``bfloat16``, or ``float16`` if they are frozen.
        activation_checkpointing: Compute each block's activations again in the backward pass, to save memory.
        init_device: Under FSDP, ``mixed`` builds the weights on rank 0 alone. ``meta`` builds them on no rank if they
            are ``from_scratch``, without LoRA and on GPUs, and is ``mixed`` otherwise.
    """
    config = _config(context, pretrained, max_seq_len, config_overrides or {}, load_arguments or {})
    context.use_collate(collate.ForLanguage(context.tokenizer, context.require_tokenizer()))
    config.use_cache = False
    building = Building(
        from_scratch, load_arguments or {}, dtype, activation_checkpointing, init_device, lora is not None
    )
    net = building.network(transformers.AutoModelForCausalLM, config, context)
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
    dtype: str | None = None,
    activation_checkpointing: bool = False,
    init_device: str = "cpu",
) -> "Model":
    """Gives a text, or a pair of texts, one of several classes.

    Args:
        num_labels: The number of classes.
        labels: Their names, which can take the place of ``num_labels``.
    """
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
    names = [config.id2label[number] for number in range(config.num_labels)]
    context.use_collate(collate.ForClasses(context.tokenizer, context.require_tokenizer(), names), names)
    config.pad_token_id = context.tokenizer.pad_token_id
    loading = {"ignore_mismatched_sizes": True, **(load_arguments or {})}  # The head is new.
    building = Building(from_scratch, loading, dtype, activation_checkpointing, init_device, lora is not None)
    net = building.network(transformers.AutoModelForSequenceClassification, config, context)
    metrics = [CrossEntropy(), MulticlassAccuracy(config.num_labels, average="micro")]
    return Model(net, context, lora, "SEQ_CLS", metrics)


def tokenizer(context: Context, name: str, **options: Any) -> Any:
    """A tokenizer from the hub or a folder. One without a padding token pads with its end of text."""
    loaded = transformers.AutoTokenizer.from_pretrained(_located(context, name), **options)
    loaded.pad_token = loaded.pad_token or loaded.eos_token
    return loaded


class Model(HuggingFaceModel):
    """A ``HuggingFaceModel`` whose checkpoints leave out the tokenizer and, under LoRA, the frozen weights."""

    def __init__(self, net: Any, context: Context, lora: dict[str, Any] | None, task: str, metrics: list[Any]) -> None:
        blocks = set(getattr(net, "_no_split_modules", None) or ())
        is_a_unit = functools.partial(_is_a_unit, blocks, net.dtype)
        super().__init__(
            net,
            context.tokenizer,
            use_logits=True,
            eval_metrics=metrics,
            shift_labels=task == "CAUSAL_LM",
            peft_config=None if lora is None else _lora(lora, task),
            should_save_peft_only=False,
        )
        vars(self.model).update(
            fsdp_wrap_fn=is_a_unit, activation_checkpointing_fn=functools.partial(_is_one_of, blocks)
        )
        self.base_digest: str | None = None
        """Under LoRA, a digest of the frozen weights, which checkpoints leave out."""
        self._frozen: frozenset[str] = frozenset()
        if lora is not None:
            frozen = {name: p for name, p in self.named_parameters(remove_duplicate=False) if not p.requires_grad}
            self._frozen = frozenset(frozen)
            self.base_digest = None if any(p.is_meta for p in frozen.values()) else _digest(frozen)
        if not context.will_be_sharded:
            self.finish_building()

    def finish_building(self) -> None:
        """Call it once FSDP has the model. Until then, rank 0 may have to send the frozen weights to the others."""
        for module in self.modules():
            vars(module).pop("param_init_fn", None)
        if self._frozen:
            self.register_state_dict_post_hook(functools.partial(_leave_out, self._frozen))
        self._frozen = frozenset()

    def get_metadata(self) -> dict[str, Any]:
        """Leave out the tokenizer, which Composer would write and parse again at every save."""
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
        cause = f"{pretrained!r} is no folder in {context.folder}, and the hub says: {str(error).splitlines()[0]}"
        raise BadArgument("pretrained", cause) from None
    for key, value in overrides.items():
        if not hasattr(config, key):
            raise BadArgument("config_overrides", unknown("setting", key, config.to_dict()))
        setattr(config, key, value)
    loaded = context.tokenizer or tokenizer(context, pretrained, **where)
    longest = getattr(config, "max_position_embeddings", None)
    length = length or context.max_seq_len
    if length is None or not 1 < length <= (longest or length):
        raise BadArgument("max_seq_len", f"give the tokens in a sample, from 2 to {longest or 'any number'}")
    context.use_tokenizer(loaded, length)
    return config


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


def _is_a_unit(blocks: set[str], dtype: torch.dtype, module: torch.nn.Module) -> bool:
    """FSDP gathers one block at a time. A unit can have only one type, and adapters stay in float32."""
    return _is_one_of(blocks, module) or (isinstance(module, torch.nn.Linear) and module.weight.dtype != dtype)


def _digest(tensors: dict[str, torch.nn.Parameter]) -> str:
    digest = xxhash.xxh3_64()
    for tensor in tensors.values():
        digest.update(bytes_of(tensor).numpy().data)
    return digest.hexdigest()


def _leave_out(
    names: frozenset[str], module: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: Any
) -> None:
    for key in [key for key in state if saved_name(key.removeprefix(prefix)) in names]:
        del state[key]

"""Hugging Face language models and text classifiers, whole or with LoRA."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import transformers
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity

from composer_ft.curriculum.components import BadArgument, Context, paths
from composer_ft.curriculum.components.classifier import metrics_for
from composer_ft.curriculum.components.models import vocabulary
from composer_ft.curriculum.components.models.model import Model
from composer_ft.curriculum.components.models.network import Building
from composer_ft.curriculum.components.models.preference_loss import DPOLoss, PreferenceAccuracy, RewardAccuracy
from composer_ft.curriculum.components.tokens import collate
from composer_ft.curriculum.components.tokens.documents import DocumentTokenizer
from composer_ft.utils.logging import goes_to_a_person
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
    add_tokens: str | Sequence[str] = (),
) -> Model:
    """A Hugging Face model that predicts the next token.

    Args:
        pretrained: A name on the Hugging Face hub, or a folder.
        max_seq_len: The tokens in a sample.
        lora: The arguments of peft's ``LoraConfig``.
        from_scratch: Take the configuration and the tokenizer, but not the weights.
        config_overrides: Settings of the model's configuration.
        load_arguments: More for ``from_pretrained``, such as ``revision`` or ``attn_implementation``.
        dtype: The type of the weights: by default ``float32``; ``bfloat16``; or ``float16`` if they are frozen.
        activation_checkpointing: Compute each block's activations again in the backward pass, to save memory.
        init_device: Under FSDP, ``mixed`` builds the weights on rank 0 alone. ``meta`` builds them on no rank if they
            are ``from_scratch``, without LoRA and on GPUs, and is ``mixed`` otherwise.
        add_tokens: Texts that become one token each. Their embeddings train, under LoRA too.
    """
    config = _config(context, pretrained, max_seq_len, config_overrides or {}, load_arguments or {})
    added = vocabulary.add_tokens(context, add_tokens)
    context.use_collate(collate.ForLanguage(DocumentTokenizer.of(context), context.require_tokenizer()))
    config.get_text_config().use_cache = False
    loading = load_arguments or {}
    building = Building(
        from_scratch, loading, dtype, activation_checkpointing, init_device, lora is not None, added.new
    )
    net = building.network(transformers.AutoModelForCausalLM, config, context)
    metrics = [LanguageCrossEntropy(), LanguagePerplexity(), PreferenceAccuracy(), RewardAccuracy(), DPOLoss()]
    return Model(net, context, _lora(lora, "CAUSAL_LM", net, added.listed), metrics)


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
    add_tokens: str | Sequence[str] = (),
) -> Model:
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
    added = vocabulary.add_tokens(context, add_tokens)
    batches = collate.ForClasses(context.tokenizer, context.require_tokenizer(), names, context.is_legacy)
    context.use_collate(batches, names)
    config.get_text_config().pad_token_id = context.tokenizer.pad_token_id
    loading = {"ignore_mismatched_sizes": True, **(load_arguments or {})}  # The head is new.
    building = Building(
        from_scratch, loading, dtype, activation_checkpointing, init_device, lora is not None, added.new
    )
    net = building.network(transformers.AutoModelForSequenceClassification, config, context)
    metrics = metrics_for(context, config.num_labels)
    return Model(net, context, _lora(lora, "SEQ_CLS", net, added.listed), metrics)


def tokenizer(context: Context, name: str, **options: Any) -> Any:
    """A tokenizer from the hub or a folder. One without a padding token pads with its end of text."""
    loaded = transformers.AutoTokenizer.from_pretrained(_located(context, name), **options)
    loaded.pad_token = loaded.pad_token or loaded.eos_token
    return loaded


def _config(
    context: Context, pretrained: str, length: int | None, overrides: dict[str, Any], loading: dict[str, Any]
) -> Any:
    if not isinstance(pretrained, str):
        raise BadArgument("pretrained", f"takes the model's name or folder, not {pretrained!r}. See also from_scratch")
    if not (context.shows_progress and goes_to_a_person()):
        transformers.utils.logging.disable_progress_bar()  # Its bar for the weights would fill a log.
    where = {key: loading[key] for key in ("revision", "token", "trust_remote_code", "cache_dir") if key in loading}
    try:
        config = transformers.AutoConfig.from_pretrained(_located(context, pretrained), **where)
    except OSError as error:
        cause = f"{pretrained!r} is no folder in {context.folder}, and the hub says: {str(error).splitlines()[0]}"
        raise BadArgument("pretrained", cause) from None
    for key, value in overrides.items():
        _override(config, key, value)
    loaded = context.tokenizer or tokenizer(context, pretrained, **where)
    longest = getattr(config.get_text_config(), "max_position_embeddings", None)
    length = length or context.max_seq_len
    if length is None or not 1 < length <= (longest or length):
        raise BadArgument("max_seq_len", f"give the tokens in a sample, from 2 to {longest or 'any number'}")
    context.use_tokenizer(loaded, length, longest)
    return config


def _override(config: Any, key: str, value: Any) -> None:
    """A model that also sees images has the settings of its text in a part of its configuration."""
    holder = config if hasattr(config, key) else config.get_text_config()
    rope = getattr(holder, "rope_parameters", None)
    if isinstance(rope, dict) and key in rope:  # transformers 5 has moved rope_theta there.
        rope[key] = value
    elif hasattr(holder, key):
        setattr(holder, key, value)
    else:
        raise BadArgument("config_overrides", unknown("setting", key, {**config.to_dict(), **holder.to_dict()}))


def _located(context: Context, name: str) -> str:
    return str(paths.existing(context.folder, name) or name)


def _lora(arguments: dict[str, Any] | None, task: str, net: Any, added_tokens: list[int]) -> Any:
    if arguments is None:
        return None
    import peft

    if not isinstance(arguments, dict):
        raise BadArgument("lora", f"takes the arguments of peft's LoraConfig, such as {{r: 8}}, not {arguments!r}")
    known = [field.name for field in dataclasses.fields(peft.LoraConfig)]
    for key in arguments:
        if key not in known:
            raise BadArgument("lora", unknown("argument of LoraConfig", key, known))
    return peft.LoraConfig(**{"task_type": task, **vocabulary.lora_arguments(net, added_tokens, arguments)})

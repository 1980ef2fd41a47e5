"""A Hugging Face network as a model for Composer."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from composer.models import HuggingFaceModel
from torchmetrics import Metric

from composer_ft.checkpoint.state.parameters import saved_name
from composer_ft.composer_adapter.internals.huggingface import without_checks
from composer_ft.curriculum.components import Context
from composer_ft.curriculum.components.models import target_logits
from composer_ft.curriculum.components.models.preference_loss import LOG_PROBABILITIES, PairMetric, dpo_loss, is_pairs
from composer_ft.curriculum.components.models.target_logits import Packing
from composer_ft.curriculum.components.tokens.sequences import IGNORED
from composer_ft.torch_utils.equality import bytes_of
from composer_ft.torch_utils.evaluating import without_side_effects
from composer_ft.utils.logging import log_info


class Model(HuggingFaceModel):
    """A ``HuggingFaceModel`` whose checkpoints leave out the tokenizer and, under LoRA, the frozen weights.

    A language model takes three kinds of batch: plain tokens, which go to the network as they are; conversations, which
    have ``position_ids``; and pairs of those.
    """

    def __init__(self, net: Any, context: Context, lora: Any, metrics: list[Any]) -> None:
        lora = lora if context.needs_weights else None  # Some adapters are computed from the weights.
        blocks = set(getattr(net, "_no_split_modules", None) or ())
        is_a_unit = functools.partial(_is_a_unit, blocks, net.dtype)
        with without_checks():
            super().__init__(
                net,
                context.tokenizer,
                use_logits=True,
                eval_metrics=metrics,
                shift_labels=context.labels is None,
                peft_config=lora,
                should_save_peft_only=False,
            )
        self._packing = Packing.UNPACKED
        vars(self.model).update(
            fsdp_wrap_fn=is_a_unit, activation_checkpointing_fn=functools.partial(_is_one_of, blocks)
        )
        self.base_digest: str | None = None
        """Under LoRA, a digest of the frozen weights, which checkpoints leave out."""
        self.base_names: frozenset[str] = frozenset()
        """The names of those weights."""
        if lora is not None:
            frozen = {name: p for name, p in self.named_parameters(remove_duplicate=False) if not p.requires_grad}
            self.base_names = frozenset(frozen)
            self.base_digest = None if any(p.is_meta for p in frozen.values()) else _digest(frozen)
        self._is_built = False
        if not context.will_be_sharded:
            self.finish_building()

    def finish_building(self) -> None:
        """Call it once FSDP has the model. Until then, rank 0 may have to send the frozen weights to the others."""
        for module in self.modules():
            vars(module).pop("param_init_fn", None)
        if self.base_names and not self._is_built:
            self.register_state_dict_post_hook(functools.partial(_leave_out, self.base_names))
        self._is_built = True

    def begin_stage(self, is_packed: bool, device: torch.device) -> None:
        """Find out how the network can take the stage's samples, if they are packed. All ranks must call it."""
        self._packing = Packing.UNPACKED
        if is_packed and "position_ids" in self.model_forward_args:
            with without_side_effects(self.model):
                self._packing = target_logits.find_packing(self.model, device)
        if is_packed and self._packing is Packing.UNPACKED:
            log_info(
                "This model would let packed sequences attend to each other, so each gets a row of its own. "
                "Packing then saves no time, and a microbatch can need more memory."
            )

    def forward(self, batch: Any) -> Any:
        if self.shift_labels and isinstance(batch, Mapping) and "position_ids" in batch:
            return self.score(self.model, batch)
        return super().forward(batch)

    def score(self, net: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Run ``net``, which is this model's network or a copy, on conversations or on pairs of them."""
        outputs = target_logits.target_logits(net, batch, self._packing)
        if is_pairs(batch):
            return {LOG_PROBABILITIES: target_logits.log_probabilities(outputs), "router_loss": outputs["router_loss"]}
        return outputs

    def loss(self, outputs: Any, batch: Any) -> Any:
        if LOG_PROBABILITIES in outputs:
            return dpo_loss(outputs, batch)
        if "targets" in outputs:
            return target_logits.mean_loss(outputs)
        loss = super().loss(outputs, batch)
        # The mean over no target is NaN, and Composer's weight of 0 would leave it so.
        return loss.where((batch["labels"][:, 1:] != IGNORED).any(), 0) if self.shift_labels else loss

    def eval_forward(self, batch: Any, outputs: Any = None) -> Any:
        if self.shift_labels and "position_ids" in batch:
            return self.score(self.model, batch) if outputs is None else outputs
        return super().eval_forward(batch, outputs)

    def update_metric(self, batch: Any, outputs: Any, metric: Metric) -> dict[str, Any]:
        if is_pairs(batch) != isinstance(metric, PairMetric):
            return {}
        if not isinstance(outputs, dict):
            return super().update_metric(batch, outputs, metric)
        if is_pairs(batch):
            metric.update(outputs, batch)
        elif len(outputs["targets"]):
            metric.update(outputs["logits"], outputs["targets"])
        return {}

    def get_metadata(self) -> dict[str, Any]:
        """Leave out the tokenizer, which Composer would write and parse again at every save."""
        config = {"file_extension": ".json", "content": self._config_content, "class": type(self.model).__name__}
        return {"model": {"config": config}, "tokenizer": {}}

    @functools.cached_property
    def _config_content(self) -> Any:
        return json.loads(self.config.to_json_string())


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

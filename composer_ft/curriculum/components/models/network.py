"""Build a Hugging Face network, with its weights or without, in the type and with the memory savings asked for."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from composer_ft.curriculum.components import BadArgument, Context
from composer_ft.curriculum.components.models.vocabulary import make_room
from composer_ft.torch_utils.distributed import global_rank
from composer_ft.torch_utils.meta import FirstWeights, parameters_on_meta
from composer_ft.utils.parsing import unknown

_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}
_TYPE_KEYS = ("dtype", "torch_dtype")
_INIT_DEVICES = ("cpu", "mixed", "meta")
_FOR_A_CONFIG = ("trust_remote_code", "attn_implementation")


@dataclass(frozen=True)
class Building:
    """The arguments of ``causal_lm`` that say how its network is made."""

    from_scratch: bool
    load_arguments: dict[str, Any]
    dtype: str | None
    activation_checkpointing: bool
    init_device: str
    has_lora: bool
    added_tokens: list[int]

    def __post_init__(self) -> None:
        if self.dtype not in (None, *_DTYPES):
            raise BadArgument("dtype", unknown("type", str(self.dtype), _DTYPES))
        if self.init_device not in _INIT_DEVICES:
            raise BadArgument("init_device", unknown("device", str(self.init_device), _INIT_DEVICES))
        if self.dtype is not None and self.load_arguments.keys() & set(_TYPE_KEYS):
            raise BadArgument("dtype", "is in load_arguments too: give it once")

    def network(self, kind: Any, config: Any, context: Context) -> Any:
        """``kind`` is one of the ``AutoModel`` classes."""
        dtype = self._type(config, context)
        options = {key: self.load_arguments[key] for key in _FOR_A_CONFIG if key in self.load_arguments}
        if not self.from_scratch and self._has_weights_here(context):
            loading = {key: value for key, value in self.load_arguments.items() if key not in _TYPE_KEYS}
            # Or on a GPU each start would fetch the hub's kernels, which can fail, or change in mid-run.
            loading.setdefault("use_kernels", False)
            net = kind.from_pretrained(config.name_or_path, config=config, dtype=dtype, **loading)
            make_room(context, net, self.added_tokens, is_pretrained=True)
        elif self._has_weights_here(context):
            net = kind.from_config(config, dtype=dtype, **options)
            make_room(context, net, self.added_tokens, is_pretrained=False)
        else:
            with parameters_on_meta():
                net = kind.from_config(config, dtype=dtype, **options)
                make_room(context, net, self.added_tokens, is_pretrained=False)
            # FSDP calls this for each layer, once that has memory. Rank 0's weights then replace any that it gives.
            draws = self._draws_shards()
            vars(net)["param_init_fn"] = FirstWeights(net, context.seed, _initialise).fill if draws else _do_nothing
        if self.activation_checkpointing:
            if not net.supports_gradient_checkpointing:
                raise BadArgument("activation_checkpointing", f"{type(net).__name__} does not support it")
            net.gradient_checkpointing_enable({"use_reentrant": False})
        return net

    def _has_weights_here(self, context: Context) -> bool:
        if not context.needs_weights:
            return False
        if self.init_device == "cpu" or not context.will_be_sharded:
            return True
        return global_rank() == 0 and not self._draws_shards()

    def _draws_shards(self) -> bool:
        """Whether no rank builds the weights. They must be new, and Composer allocates them only on a GPU."""
        return self.init_device == "meta" and self.from_scratch and not self.has_lora and torch.cuda.is_available()

    def _type(self, config: Any, context: Context) -> torch.dtype:
        """Always say the type, as transformers would take that of the files, in which small updates are lost."""
        asked = next((self.load_arguments[key] for key in _TYPE_KEYS if self.load_arguments.get(key)), None)
        if self.dtype is None and (asked == "auto" or (self.from_scratch and context.is_legacy)):
            return config.dtype or torch.float32
        name = str(self.dtype or asked or "float32")
        if name not in _DTYPES:
            raise BadArgument("load_arguments", unknown("type", name, _DTYPES))
        return _DTYPES[name]


def _initialise(lineage: list[torch.nn.Module]) -> None:
    """Do to a layer what transformers does: the nearest whole model initialises it, and then each module around it."""
    for depth, module in enumerate(lineage):
        owner = next(above for above in lineage[depth:] if isinstance(above, transformers.PreTrainedModel))
        owner._init_weights(module)  # noqa: SLF001


def _do_nothing(module: torch.nn.Module) -> None:
    pass

"""The settings that decide whether a GPU gives the same bits twice, and which bits."""

from typing import Any

import torch
from torch.backends import cuda, cudnn


def uses_deterministic_kernels() -> bool:
    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and is_strict


def why_a_gpu_is_not_exact() -> str | None:
    """The cause, with the setting that removes it."""
    if not uses_deterministic_kernels():
        return "some GPU kernels, such as attention's backward pass, add in any order: set deterministic_mode=True"
    if cudnn.benchmark:
        return "cuDNN chooses its kernels by timing them: set torch.backends.cudnn.benchmark = False"
    return None


def gpu_settings() -> dict[str, Any]:
    """By labels that are part of the storage format."""
    attention = {"flash": cuda.flash_sdp_enabled, "efficient": cuda.mem_efficient_sdp_enabled}
    attention |= {"cuDNN": cuda.cudnn_sdp_enabled, "math": cuda.math_sdp_enabled}
    return {
        "deterministic algorithms": uses_deterministic_kernels(),
        "cuDNN benchmark": cudnn.benchmark,
        "cuDNN deterministic": cudnn.deterministic,
        "TF32 in cuDNN": cudnn.allow_tf32,
        "float32 matmul precision (TF32)": torch.get_float32_matmul_precision(),
        "fp16 sums in matmul": cuda.matmul.allow_fp16_reduced_precision_reduction,
        "bf16 sums in matmul": cuda.matmul.allow_bf16_reduced_precision_reduction,
        "attention kernels": ", ".join(name for name, is_enabled in attention.items() if is_enabled()),
        "cuDNN": cudnn.version() if cudnn.enabled else None,
    }


def has_rnn_dropout(model: torch.nn.Module) -> bool:
    return any(isinstance(module, torch.nn.RNNBase) and module.dropout for module in model.modules())


def reseed_rnn_dropout() -> None:
    """Have cuDNN seed its dropout anew from the GPU's generator. Its own state cannot be read, and so not saved."""
    torch.cuda.set_rng_state(torch.cuda.get_rng_state())

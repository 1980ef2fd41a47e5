"""Private attributes of optimizers and tensors."""

from typing import Any

import torch


def has_step_hooks(optimizer: Any) -> bool:
    """Whether ``step`` runs registered hooks. It does not if the optimizer has skipped ``Optimizer.__init__``."""
    return "_optimizer_step_pre_hooks" in vars(optimizer) and getattr(type(optimizer).step, "hooked", False)


def version_of(tensor: torch.Tensor) -> int:
    """torch's count of in-place writes to the tensor."""
    return 0 if tensor.is_inference() else tensor._version

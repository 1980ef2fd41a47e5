"""Empty the caches in which torch holds on to models."""

from torch.distributed.checkpoint import state_dict


def forget_models() -> None:
    """Some versions of torch keep each model whose ``state_dict`` they have been asked for."""
    for function in vars(state_dict).values():
        if getattr(function, "__module__", None) == state_dict.__name__ and hasattr(function, "cache_clear"):
            function.cache_clear()

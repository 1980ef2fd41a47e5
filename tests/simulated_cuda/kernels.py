"""Importing this runs each CUDA kernel as its CPU twin on the same memory, and NCCL as gloo for CUDA tensors only."""

import contextlib
import warnings

import torch
from torch import distributed
from torch.utils._pytree import tree_leaves, tree_map

CPU = torch.device("cpu")
LAUNCH_NO_KERNEL = {
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "record_stream", "is_set_to", "is_pinned"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("_local_scalar_dense", "_fused_sdp_choice"),
}
TAKE_HOST_TENSORS_TOO = ("index", "_index_put", "copy_", "_foreach", "_fused")
GLOO_FOR_CUDA = "cuda:gloo"


def on_the_host(tensor):
    """A CPU tensor on the same memory."""
    storage = tensor.untyped_storage()
    if not storage.nbytes() or not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def device_of_a_call(operator, name, args, kwargs):
    """It refuses the mixes of devices that CUDA refuses."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    is_strict = not name.startswith(TAKE_HOST_TENSORS_TOO)
    devices = {tensor.device for tensor in tensors if tensor.is_cuda or (is_strict and tensor.ndim and tensor.numel())}
    if len(devices) > 1 and name != "copy_":
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {devices} in {operator}")
    return next((device for device in devices if device.type == "cuda"), None) or kwargs.get("device")


def is_a_plain_transfer(target, source, *rest):
    if not isinstance(source, torch.Tensor) or target.is_cuda == source.is_cuda:
        return False
    is_alike = (target.dtype, target.shape) == (source.dtype, source.shape)
    return is_alike and target.is_contiguous() and source.is_contiguous()


@contextlib.contextmanager
def drawing_from(generator):
    """Have the CPU's draws follow from a CUDA generator's seed and offset, and advance only that."""
    before = torch.get_rng_state()
    torch.default_generator.manual_seed(hash((generator.initial_seed(), generator.get_offset())) % 2**32)
    generator.set_offset(generator.get_offset() + 4)
    try:
        yield
    finally:
        torch.set_rng_state(before)


class Call:
    """Takes one call's arguments to the host, and its results back to ``device``."""

    def __init__(self, name, device):
        self.name = name
        self.device = device
        self.aliases = {}

    def argument(self, value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            alias = on_the_host(value)
            self.aliases[id(alias)] = alias, value
            return alias
        if isinstance(value, torch.device):
            return CPU
        return None if isinstance(value, torch.Generator) else value

    def result(self, value):
        if id(value) in self.aliases:
            original = self.aliases[id(value)][1]
            if original.shape != value.shape:
                on_the_host(original.resize_(value.shape)).copy_(value)
            return original
        if not isinstance(value, torch.Tensor) or self.name == "copy_":
            return value
        result = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=self.device)
        on_the_host(result).copy_(value)
        return result


def twin_of(operator, name):
    draws = torch.Tag.nondeterministic_seeded in operator.tags

    def kernel(*args, **kwargs):
        call = Call(name, device_of_a_call(operator, name, args, kwargs))
        if name == "copy_" and is_a_plain_transfer(*args):  # torch's own cudaMemcpyAsync, which follows the streams.
            return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        # The CPU's softmax cannot change the type on the way.
        if name in ("_log_softmax", "_softmax") and args[2]:
            args = args[0].float(), args[1], False
        if name.endswith("softmax_backward_data") and args[0].dtype != args[3]:
            return operator(*args[:3], args[0].dtype).to(args[3])
        randomness = contextlib.nullcontext()
        if draws:
            randomness = drawing_from(kwargs.get("generator") or torch.cuda.default_generators[call.device.index or 0])
        args, kwargs = tree_map(call.argument, (args, kwargs))
        # A number that was passed for a tensor arrives as a number, which only another overload may take.
        has_a_number = operator._overloadname == "Tensor" and len(args) > 1 and isinstance(args[1], int | float)
        with randomness:
            return tree_map(call.result, (operator.overloadpacket if has_a_number else operator)(*args, **kwargs))

    return kernel


def replace_kernels():
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for full_name in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"]:
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            if full_name.startswith("aten::") and name not in LAUNCH_NO_KERNEL:
                operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                library.impl(operator, twin_of(operator, name), "CUDA")
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.cuda._sleep = lambda cycles: None
    return library


def replace_nccl():
    init_process_group = distributed.init_process_group
    get_backend = distributed.get_backend

    def init_with_gloo(backend=None, *args, **kwargs):
        init_process_group(GLOO_FOR_CUDA if backend == "nccl" else backend, *args, **kwargs)

    def name_of_backend(*args, **kwargs):
        name = get_backend(*args, **kwargs)
        return "nccl" if name == GLOO_FOR_CUDA else name

    distributed.init_process_group = init_with_gloo
    distributed.get_backend = name_of_backend


LIBRARY = replace_kernels()
"""The kernels last for as long as this object."""
replace_nccl()

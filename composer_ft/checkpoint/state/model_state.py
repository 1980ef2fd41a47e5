"""Save and restore what training has done to a model beyond its ``state_dict``, and check that weights fit it."""

from collections.abc import Iterator
from typing import Any

import torch

from composer_ft.checkpoint.state.parameters import saved_name
from composer_ft.errors import SetupChangedError
from composer_ft.objects import changes, fields
from composer_ft.objects.encoding import LINK, Decoder, Encoder, address_of
from composer_ft.objects.graph import Graph, Node, Scope
from composer_ft.torch_utils.internals import modules
from composer_ft.utils.logging import first_few, warn

LOAD_WHAT_MATCHES = ", or pass load_strict_model_weights=False to load what matches"
EXTRA_STATE = "_extra_state"


def capture_objects(
    model: torch.nn.Module, weights: dict[str, Any], graph: Graph, scope: Scope, is_sharded: bool
) -> dict[str, Any]:
    """What has changed in the model's objects, without the values that ``weights``, its ``state_dict``, has."""
    in_weights = set()
    converted = {}
    renamed = None
    for name, tensor in _tensors_of(model):
        if is_sharded or _is_the_same_memory(weights.get(name), tensor):
            in_weights.add(id(tensor))
        elif name in weights and fields.is_tensor(tensor):
            converted[name] = tensor.detach()
        else:
            renamed = renamed or {address_of(value): value for value in weights.values() if fields.is_tensor(value)}
            if _is_the_same_memory(renamed.get(address_of(tensor)), tensor):
                in_weights.add(id(tensor))

    def is_saved_elsewhere(node: Node) -> bool:
        return id(node.value) in in_weights and not node.has_another_form()

    saved = changes.capture(scope, Encoder(graph, {}, in_weights), skip=is_saved_elsewhere)
    return {**saved, "converted": converted}


def restore_objects(
    graph: Graph, scope: Scope, saved: dict[str, Any], decoder: Decoder, with_structure: bool, undoes_changes: bool
) -> list[str]:
    """Give the modules their saved attributes and, ``with_structure``, their saved children and tensors.

    ``undoes_changes`` also resets what has changed here but had not in the saved model. Return what failed.
    """

    def is_in_reach(node: Node, name: Any) -> bool:
        is_structure = isinstance(node.value, torch.nn.Module) and name in modules.STRUCTURE
        return with_structure or not (is_structure or isinstance(node.value, torch.nn.Parameter))

    def applies(node: Node, name: Any, value: Any) -> bool:
        return is_in_reach(node, name) and not (name in modules.MEMBERS and _drops_a_new_part(node, name, value, graph))

    resets = is_in_reach if undoes_changes else changes.no_field
    return changes.restore(graph, scope, saved, decoder, resets, applies)


def _drops_a_new_part(module: Node, name: str, saved: Any, graph: Graph) -> bool:
    """Whether the script now adds a layer or a tensor between fits that the saved model never had."""
    if not isinstance(module.value, torch.nn.Module):
        return False
    keys = {key for key, _ in saved}
    links = [value for _, value in saved if type(value) is tuple and value[0] == LINK]
    parts = (graph.node_of(part) for key, part in fields.fields_of(module.value)[name] if key not in keys)
    return any(part is not None and part.fit > module.fit and (LINK, part.path) not in links for part in parts)


def refill_tensors(model: torch.nn.Module, weights: dict[str, Any], saved: dict[str, Any]) -> None:
    """After a load, rewrite the tensors that the model's own loading code may have cast, replaced or left out."""
    if not any(map(modules.customises_loading, model.modules())):
        return
    for name, tensor in _tensors_of(model):
        source = saved["converted"].get(name, weights.get(name))
        if isinstance(source, torch.Tensor) and fields.is_tensor(tensor) and source.shape == tensor.shape:
            fields.fill_tensor(tensor, source)


def size_placeholders(model: torch.nn.Module, weights: dict[str, Any]) -> None:
    """Size the buffers that size themselves on use, for a checkpoint that does not say how shapes have changed."""
    for name, buffer in model.named_buffers():
        saved = weights.get(saved_name(name))
        if fields.is_tensor(buffer) and buffer.numel() <= 1 and isinstance(saved, torch.Tensor):
            fields.fill_tensor(buffer, saved)


def mismatches(live: dict[str, Any], saved: dict[str, Any]) -> dict[str, list[str]]:
    """The keys in which the ``live`` ``state_dict`` differs from a ``saved`` one, by the kind of difference."""
    kinds = {
        "not in the checkpoint": [key for key in live if key not in saved],
        "not in the model": [key for key in saved if key not in live],
        "of another shape": [
            f"{key} (saved {tuple(saved[key].shape)}, now {tuple(live[key].shape)})"
            for key in of_another_shape(live, saved)
        ],
    }
    return {kind: keys for kind, keys in kinds.items() if keys}


def check_model(live: dict[str, Any], saved: dict[str, Any], source: str, strict: bool, remark: str = "") -> None:
    """Raise if two ``state_dict``s differ in shapes or, if ``strict``, in keys. Composer's load does not."""
    if not (found := mismatches(live, saved)):
        return
    details = "\n".join(f"  {kind}: {first_few(keys)}" for kind, keys in found.items())
    message = f"The model does not match {source}.\n{details}"
    is_reshaped = "of another shape" in found
    if is_reshaped or strict:
        fix = "" if is_reshaped else LOAD_WHAT_MATCHES
        raise SetupChangedError(f"{message}\n{remark}Build the model as it was then{fix}.")
    warn(message)


def of_another_shape(live: dict[str, Any], saved: dict[str, Any]) -> list[str]:
    return [
        key
        for key, value in live.items()
        if isinstance(value, torch.Tensor) and isinstance(saved.get(key), torch.Tensor)
        if not torch.nn.parameter.is_lazy(value) and saved[key].shape != value.shape
        if not key.endswith(EXTRA_STATE)
    ]


def _tensors_of(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that belong in the model's ``state_dict``, under each of their names there."""
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = saved_name(f"{path}.") if path else ""
        for name, tensor in modules.persistent_tensors(module):
            yield prefix + name, tensor


def _is_the_same_memory(saved: Any, tensor: torch.Tensor) -> bool:
    if not isinstance(saved, torch.Tensor):
        return False
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return True
    is_alike = saved.dtype == tensor.dtype and saved.shape == tensor.shape and saved.layout == tensor.layout
    return is_alike and saved.data_ptr() == tensor.data_ptr() and saved.stride() == tensor.stride()

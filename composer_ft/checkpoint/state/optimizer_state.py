"""Save and restore an optimizer exactly, with all that it wraps.

A ``load_state_dict`` casts the state to its parameter's type, puts new groups in place of those that a wrapper
shares, and knows nothing of attributes. So each optimizer's state and attributes are saved as they are, and written
back over whatever that method has done. It is still called, for what only the optimizer's own code can reach.

A checkpoint has two parts: the optimizer in Composer's layout (``saved``), and all the rest (``exact``).
"""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict
from torch.optim import Optimizer

from composer_ft.checkpoint.state import parameters
from composer_ft.checkpoint.state.parameters import NamedOptimizer
from composer_ft.errors import SetupChangedError
from composer_ft.objects import changes, encoding, fields
from composer_ft.objects.encoding import Decoder, Encoder, PayloadEncoder, StateEncoder, Unresolved
from composer_ft.objects.graph import Graph, Scope
from composer_ft.objects.tensors import tensors_in
from composer_ft.torch_utils.equality import first_difference
from composer_ft.utils import patching, tree
from composer_ft.utils.logging import first_few

_IN_THE_PAYLOAD = "composer_ft in the payload"
"""Marks the path of a value that is written only once, in Composer's file."""
_OUTERMOST = "optimizer"


def capture(named: NamedOptimizer, graph: Graph, scope: Scope) -> tuple[Any, dict[str, Any]]:
    """The optimizer in Composer's layout, and what an exact restore needs besides. ``scope`` has its objects."""
    state_dict = parameters.own_state_dict(named.optimizer)
    within = parameters.optimizers_within(named.optimizer)
    shared = _saved_elsewhere(named, within)
    for_payload = PayloadEncoder(graph, shared)
    payload = for_payload.encode(named.in_composers_layout(state_dict))
    is_torchs = parameters.has_torchs_layout(state_dict, named.optimizer)
    exact = {
        "attributes": changes.capture(scope, Encoder(graph, shared)),
        "has_torchs_layout": is_torchs,
        "state_dict": None if is_torchs else for_payload.encode(state_dict),
        "states": _states(within, named.parameters, StateEncoder(graph, shared)) if named.fsdp1_model is None else {},
    }
    if named.fsdp1_model is not None:
        exact["on_the_host"] = _kept_on_the_host(named.optimizer.state)
    return payload, _without_repeats(exact, payload)


def missing_parameters(named: NamedOptimizer, saved: dict[str, Any]) -> list[str]:
    """The parameters of the saved groups that the script does not build."""
    return [name for group in saved["param_groups"] for name in group["params"] if name not in named.parameters]


def restore_members(named: NamedOptimizer, saved: dict[str, Any], must_be_whole: bool = True) -> None:
    """Put the parameters into the saved groups: callbacks may have added or frozen some within the fit."""
    if must_be_whole and (missing := missing_parameters(named, saved)):
        raise SetupChangedError(
            f"The saved optimizer has parameters that the script does not build: {first_few(missing)}."
        )
    groups = named.optimizer.param_groups
    del groups[len(saved["param_groups"]) :]
    groups.extend({"params": []} for _ in saved["param_groups"][len(groups) :])
    for group, saved_group in zip(groups, saved["param_groups"], strict=True):
        group["params"][:] = [named.parameters[name] for name in saved_group["params"] if name in named.parameters]


def restore_settings(optimizer: Optimizer, saved: dict[str, Any], decoder: Decoder, is_edited: bool) -> None:
    """Give the groups their saved hyperparameters. Call it after ``restore_members``.

    Tensors are filled in place, unless the script ``is_edited`` and one of them may be a new setting.
    """
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for key, value in saved_group.items():
            if not is_edited and fields.is_tensor(group.get(key)) and isinstance(value, torch.Tensor):
                fields.fill_tensor(group[key], value)
            elif key != "params":
                _restore_setting(group, key, value, decoder)


class OptimizerRestore:
    """Loads each parameter's state by its name, and leaves the trainer's groups as they are.

    Args:
        named: The optimizer to load into.
        saved: The optimizer in Composer's layout.
        exact: The rest, as ``capture`` gives it. None in a checkpoint of Composer or of storage format 1 or 2.
        wrapped: What those formats hold of the optimizers within a wrapper.
        graph: Has the objects that the script has built.
    """

    def __init__(self, named: NamedOptimizer, saved: dict[str, Any], exact: Any, wrapped: Any, graph: Graph) -> None:
        self._named = named
        self._optimizer = named.optimizer
        self._parameters = named.parameters
        self._saved = saved
        self._exact = with_repeats(exact or _from_older_format(named, saved, wrapped), saved)
        self._graph = graph
        self._within = parameters.optimizers_within(named.optimizer)
        self._shared = _saved_elsewhere(named, self._within)
        self._decoder = Decoder(graph, self._shared, named.device, copies_tensors=False)

    def run(self, scope: Scope, keeps_the_scripts_settings: bool) -> list[str]:
        """Restore the state and the optimizer's objects in ``scope``. Return what has not come back as saved."""
        # The graph does not keep an object alive that loading replaces.
        pinned = [node.value for _, node in scope]
        states = self._decode_states()
        groups = [(group, dict(group)) for group in self._optimizer.param_groups]
        error = self._call_its_own_load()
        loaded = {path: dict(parameters.own_state(inner) or {}) for path, inner in self._within.items()}
        for group, before in groups:
            group.update(before)
        resets = changes.every_field if keeps_the_scripts_settings else changes.links_only
        problems = changes.restore(
            self._graph, scope, self._exact["attributes"], self._decoder, resets=resets, keeps_equal_values=False
        )
        # Schedulers and wrappers still hold the groups from before the load.
        if "param_groups" in vars(self._optimizer):
            self._optimizer.param_groups = self._shared["groups"]
        self._optimizer.param_groups[:] = [group for group, _ in groups]
        self._put_back_states(states, loaded)
        del pinned
        if error is not None and (difference := self._difference()) is not None:
            problems.append(f"{type(self._optimizer).__name__}{difference} (its load_state_dict fails: {error!r})")
        return problems

    def _decode_states(self) -> dict[str, dict[Any, Any]]:
        """Each optimizer's saved state, by its path. The tensors are on their devices before its code sees them."""
        decoded: dict[str, dict[Any, Any]] = {}
        for path, saved in self._exact["states"].items():
            decoded[path] = {}
            of_parameters = set(saved["parameters"])
            for name, entry in saved["state"].items():
                # An allowed change may have taken the parameter away.
                with contextlib.suppress(KeyError, Unresolved):
                    key = self._parameters[name] if name in of_parameters else self._decoder.decode(name)
                    self._place(entry, key, saved["on_the_host"])
                    decoded[path][key] = self._decoder.decode(entry)
        return decoded

    def _place(self, entry: Any, key: Any, on_the_host: list[str] | None) -> None:
        """Choose the device for each tensor in the state of one parameter."""
        device = key.device if isinstance(key, torch.Tensor) else self._named.device
        on_the_host = self._on_the_host(on_the_host)
        parts = entry if isinstance(entry, dict) else {"": entry}
        for name, part in parts.items():
            for _, tensor in tensors_in(part):
                self._decoder.place(tensor, tensor.device if name in on_the_host else device)

    def _on_the_host(self, saved: list[str] | None) -> list[str]:
        """``saved`` is None if there was no GPU, or the release did not say."""
        if saved is not None:
            return saved
        steps_on_device = any(group.get("fused") or group.get("capturable") for group in self._optimizer.param_groups)
        return [] if steps_on_device else ["step"]

    def _call_its_own_load(self) -> Exception | None:
        """Call ``load_state_dict``. Return its error, which may not matter as the exact state is written next."""
        optimizer = self._optimizer
        if self._named.fsdp1_model is not None and any(self._saved["state"].values()):
            self._load_under_fsdp1(self._named.fsdp1_model)
            return None
        try:
            if self._exact["has_torchs_layout"]:
                optimizer.load_state_dict(self._by_index())
            elif self._exact["state_dict"] is not None:
                optimizer.load_state_dict(self._decoder.decode(self._exact["state_dict"]))
        except Exception as error:
            return error
        return None

    def _load_under_fsdp1(self, model: torch.nn.Module) -> None:
        """Only torch can cut the state to this rank's shards. What it gives the optimizer is then put back uncast."""
        optimizer = self._optimizer
        load = optimizer.load_state_dict
        on_the_host = self._on_the_host(self._exact.get("on_the_host"))

        def load_exactly(state_dict: dict[str, Any]) -> None:
            keys = [key for group in state_dict["param_groups"] for key in group["params"]]
            entries = {key: dict(entry) for key, entry in state_dict["state"].items()}
            load(state_dict)
            for key, parameter in zip(keys, parameters.parameters_of(optimizer), strict=True):
                for name, value in entries.pop(key, {}).items():
                    if isinstance(value, torch.Tensor):
                        optimizer.state[parameter][name] = value.to("cpu" if name in on_the_host else parameter.device)

        # Without any state torch would first take a step, whose state the GPU would hold beside the saved one.
        optimizer.state.setdefault(next(parameters.parameters_of(optimizer)), {})
        with patching.replaced(optimizer, "load_state_dict", load_exactly):
            set_optimizer_state_dict(model, optimizer, self._decoder.decode(self._saved))

    def _by_index(self) -> dict[str, Any]:
        """The saved state in torch's layout, with the groups that the optimizer has now."""
        name_of = {id(parameter): name for name, parameter in self._parameters.items()}
        index_of = {name_of[id(p)]: index for index, p in enumerate(parameters.parameters_of(self._optimizer))}
        saved_names = {name for group in self._saved["param_groups"] for name in group["params"]}
        states = {}
        for name, entry in self._saved["state"].items():
            if not is_empty(entry) and (name in index_of or (name not in saved_names and name not in self._parameters)):
                entry = self._decoder.decode(entry)
                # A copy, as some optimizers edit what they are given.
                states[index_of.get(name, name)] = dict(entry) if type(entry) is dict else entry
        groups = [
            {**group, "params": [index_of[name_of[id(p)]] for p in group["params"]]}
            for group in self._optimizer.param_groups
        ]
        rest = {key: value for key, value in self._saved.items() if key not in ("state", "param_groups")}
        return {**self._decoder.decode(rest), "state": states, "param_groups": groups}

    def _put_back_states(self, states: dict[str, dict[Any, Any]], loaded: dict[str, dict[Any, Any]]) -> None:
        """Write the exact ``states``. An optimizer without one keeps what its ``load_state_dict`` has ``loaded``."""
        # One that was made in training has only just come back.
        within = parameters.optimizers_within(self._optimizer)
        # Two may share one dict, and then the saved state comes last.
        for path in sorted(within, key=lambda path: path in states):
            state = parameters.own_state(within[path])
            if state is not None and (path in states or path in loaded):
                state.clear()
                state.update(self._fitting(path, within[path], states[path]) if path in states else loaded[path])

    def _fitting(self, path: str, optimizer: Optimizer, entries: dict[Any, Any]) -> dict[Any, Any]:
        """The ``entries`` that belong to ``optimizer``: none if its class has changed, its share if ranks have."""
        saved = self._exact["states"][path]
        if saved["kind"] not in (None, type(optimizer).__qualname__):
            return {}
        if not saved.get("is_merged") or optimizer is self._optimizer:
            return entries
        own = set(map(id, parameters.parameters_of(optimizer)))
        return {key: entry for key, entry in entries.items() if id(key) in own or not isinstance(key, torch.Tensor)}

    def _difference(self) -> str | None:
        """Where the optimizer's ``state_dict`` differs from the saved one, outside the groups."""
        state_dict = parameters.own_state_dict(self._optimizer)
        saved = self._exact["state_dict"]
        if self._exact["has_torchs_layout"]:
            state_dict = {**self._named.in_composers_layout(state_dict), "param_groups": None}
            saved = {**self._saved, "param_groups": None}
        return first_difference(PayloadEncoder(self._graph, self._shared).encode(state_dict), saved)


def _from_older_format(named: NamedOptimizer, saved: dict[str, Any], wrapped: Mapping[str, Any]) -> dict[str, Any]:
    """Build the ``exact`` part for a checkpoint of Composer or of storage format 1 or 2."""
    optimizer = named.optimizer
    vars(optimizer).update(wrapped.get("counts", {}))
    inners = {f"{_OUTERMOST}.{name}": inner for name, inner in wrapped.get("optimizers", {}).items()}
    # A wrapper's state_dict may be that of another optimizer, so only its own code knows where that state goes.
    is_a_wrapper = len(parameters.optimizers_within(optimizer)) > 1
    sources = inners if is_a_wrapper or named.fsdp1_model is not None else {_OUTERMOST: saved}
    states = {}
    for path, source in sources.items():
        names = {name for group in source["param_groups"] for name in group["params"]}
        names.update(named.parameters.keys() & source["state"].keys())
        entries = {name: entry for name, entry in source["state"].items() if not is_empty(entry)}
        states[path] = {"kind": None, "state": entries, "parameters": names, "on_the_host": None}
    unchanged: changes.Saved = {"changed": {}, "unsaved": {}}
    return {"attributes": unchanged, "has_torchs_layout": True, "state_dict": None, "states": states}


def with_repeats(exact: dict[str, Any], payload: Any) -> dict[str, Any]:
    """``exact`` with the parts that were written only in the ``payload``."""

    def resolved(value: Any) -> Any:
        is_a_pointer = type(value) is tuple and len(value) == 2 and isinstance(value[0], str)
        return tree.at(payload, value[1]) if is_a_pointer and value[0] == _IN_THE_PAYLOAD else value

    return tree.rewritten(exact, resolved)


def _without_repeats(exact: dict[str, Any], payload: dict[str, Any]) -> dict[str, Any]:
    """``exact`` with paths in place of the parts that the ``payload`` has too."""
    entries = {id(entry): ("state", name) for name, entry in payload["state"].items() if isinstance(entry, dict)}

    @functools.cache
    def tensors() -> dict[int, tuple[tree.Path, torch.Tensor]]:
        found = tensors_in(payload)
        return {key: (path, leaf) for path, leaf in found for key in (encoding.address_of(leaf), id(leaf)) if key}

    def pointer(value: Any) -> Any:
        if id(value) in entries:
            return _IN_THE_PAYLOAD, entries[id(value)]
        if not isinstance(value, torch.Tensor):
            return value
        path, base = tensors().get(id(value)) or tensors().get(encoding.address_of(value)) or ((), None)
        if base is None:
            return value
        return (_IN_THE_PAYLOAD, path) if base is value else encoding.view_marker((_IN_THE_PAYLOAD, path), value)

    return tree.rewritten(exact, pointer)


def _saved_elsewhere(named: NamedOptimizer, within: dict[str, Optimizer]) -> dict[str, Any]:
    """The objects that are saved by other means, under the labels by which an attribute points to them."""
    shared: dict[str, Any] = {f"parameter {name}": parameter for name, parameter in named.parameters.items()}
    shared["groups"] = named.optimizer.param_groups
    for number, group in enumerate(named.optimizer.param_groups):
        shared[f"group {number}"] = group
        shared[f"parameters of group {number}"] = group["params"]
    for path, inner in within.items():
        if (state := parameters.own_state(inner)) is not None:
            shared[f"state of {path}"] = state
    return shared


def _states(within: dict[str, Optimizer], by_name: dict[str, torch.Tensor], encoder: Encoder) -> dict[str, Any]:
    """Each optimizer's state as it is, by the optimizer's path. A state that several share is saved once."""
    name_of = {id(parameter): name for name, parameter in by_name.items()}
    states: dict[str, Any] = {}
    seen: set[int] = set()
    for path, optimizer in within.items():
        state = parameters.own_state(optimizer)
        if state is None or id(state) in seen:
            continue
        seen.add(id(state))
        entries = {name_of.get(id(key)) or encoder.encode(key): encoder.encode(entry) for key, entry in state.items()}
        states[path] = {
            "kind": type(optimizer).__qualname__,
            "state": entries,
            "parameters": [name for name in entries if name in by_name],
            "on_the_host": _kept_on_the_host(state),
        }
    return states


def _kept_on_the_host(state: Mapping[Any, Any]) -> list[str] | None:
    """The keys, such as ``step``, whose tensors are on the CPU for a parameter on a GPU. None if none is on a GPU."""
    entries = [entry for key, entry in state.items() if isinstance(key, torch.Tensor) and not key.is_cpu]
    parts = (item for entry in entries if isinstance(entry, dict) for item in entry.items())
    names = {name for name, part in parts if isinstance(part, torch.Tensor) and part.is_cpu}
    return sorted(names, key=str) if entries else None


def _restore_setting(group: dict[str, Any], key: str, saved: Any, decoder: Decoder) -> None:
    live = group.get(key)
    try:
        if isinstance(saved, torch.Tensor) and isinstance(live, torch.Tensor):
            decoder.place(saved, live.device)
        group[key] = decoder.decode(saved, live)
    except Unresolved:
        if key not in group:
            raise SetupChangedError(f"The script no longer builds the optimizer's setting {key!r}.") from None


def is_empty(entry: Any) -> bool:
    return isinstance(entry, dict) and not entry

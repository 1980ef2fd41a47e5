"""Find what would still make a run's bits depend on the number of ranks, and name it with its fix."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from composer.core import Algorithm, Callback, DataSpec, Event, State
from composer.loggers import LoggerDestination

from composer_ft.checkpoint.per_rank import outline
from composer_ft.checkpoint.state.parameters import named_parameters
from composer_ft.composer_adapter.builtins import gyro_dropout
from composer_ft.composer_adapter.state.trainer_objects import TrainerObjects
from composer_ft.data.implicit_state import generators_in
from composer_ft.data.loader import ResumableLoader
from composer_ft.objects import changes, fields
from composer_ft.objects.encoding import Encoder
from composer_ft.torch_utils.distributed import global_rank
from composer_ft.torch_utils.internals.distributed import collectives_so_far
from composer_ft.torch_utils.internals.modules import other_buffers
from composer_ft.torch_utils.internals.state import version_of
from composer_ft.utils.logging import first_few, warn

SHARDING = "FSDP and tensor parallelism add the gradients in an order of their own: leave parallelism_config out"
CHANGED_BATCH = (
    "a hook changes the batch or the microbatch size, and sees only its rank's part, or comes too late to have an "
    "effect: do that in a callback's after_dataloader or before_forward"
)


def warn_of(cause: str) -> None:
    if global_rank() == 0:
        warn(f"Despite rank_invariant, the result may depend on the number of ranks, because {cause}.")


def of_the_setup(state: State) -> list[str]:
    """What shows before the first step."""
    causes = []
    if not isinstance(state.dataloader, ResumableLoader):
        causes.append("its loader splits the batches by the number of ranks: use composer_ft.data.ResumableLoader")
    loaders = {evaluator.label: evaluator.dataloader.dataloader for evaluator in state.evaluators}
    if others := [label for label, loader in loaders.items() if not isinstance(loader, ResumableLoader)]:
        causes.append(
            f"the scores of {first_few(others)} are added up by rank, and so is any decision that they steer: "
            "evaluate with a ResumableLoader"
        )
    if any(isinstance(module, torch.nn.SyncBatchNorm) for module in state.model.modules()):
        causes.append("SyncBatchNorm mixes the microbatches that run at the same time: use the plain batch norm")
    if any(map(torch.nn.parameter.is_lazy, (*state.model.parameters(), *state.model.buffers()))):
        causes.append("each rank sizes the lazy layers in a microbatch of its own: run the model once before the fit")
    return causes


def batch_editors(state: State) -> list[str]:
    """The hooks that may change a batch before it is split. The answer does not depend on the step."""
    algorithms = [algorithm for algorithm in state.algorithms if _may_match(algorithm, Event.AFTER_DATALOADER)]
    callbacks = [
        callback for callback in _users(state.callbacks) if type(callback).after_dataloader != Callback.after_dataloader
    ]
    return [type(hook).__name__ for hook in (*algorithms, *callbacks)]


def own_generators(state: State, objects: TrainerObjects, spec: DataSpec) -> list[Any]:
    """The random generators, other than the global ones, that a microbatch may draw from."""
    of_the_model = [node.value for _, node in objects.model if fields.is_generator(node.value)]
    hooks = [*state.algorithms, *_users(state.callbacks)]
    kinds = {base for part in (*state.model.modules(), *hooks) for base in type(part).__mro__}
    methods = (method for kind in filter(fields.is_user_defined, kinds) for method in vars(kind).values())
    others = generators_in([spec.microbatch_transforms, *hooks, *filter(inspect.isfunction, methods)]).values()
    return list({id(generator): generator for generator in (*of_the_model, *others)}.values())


@contextlib.contextmanager
def watching_the_buffers(model: torch.nn.Module, causes: list[str]) -> Iterator[None]:
    """Add to ``causes`` the buffers outside the ``state_dict`` that a microbatch changes.

    They are not put back as the others are, since most are caches that go with a module's attributes.
    """
    before = [(*place, getattr(*place), version_of(getattr(*place))) for place in other_buffers(model)]
    yield
    moved = [
        f"{type(module).__name__}.{name}"
        for module, name, buffer, version in before
        if version_of(buffer) != version or getattr(module, name, None) is not buffer
    ]
    causes += _carried_over(list(dict.fromkeys(moved)))


@contextlib.contextmanager
def watching_a_microbatch(state: State, objects: TrainerObjects, causes: list[str]) -> Iterator[None]:
    """Add to ``causes`` what one microbatch leaves to the next, as a rank sees only some of them."""
    before = _carried(state, objects)
    collectives = collectives_so_far()
    yield
    if collectives_so_far() != collectives:
        causes.append("a layer or a hook uses a collective within a microbatch: keep its result out of the loss")
    after = _carried(state, objects)
    causes += _carried_over([name for name in before | after if before.get(name) != after.get(name)])


def _carried_over(names: list[str]) -> list[str]:
    cause = (
        f"a microbatch changes {first_few(names)}, and a rank sees only its own: if training depends on that, "
        "do without it, or change it once a step, as in a callback's batch_end"
    )
    return [cause] if names else []


def _carried(state: State, objects: TrainerObjects) -> dict[str, Any]:
    """Digests of the hooks' states and of the model, without its buffers."""
    hooks = [*state.algorithms, *_users(state.callbacks)]
    found = {f"the state of {type(hook).__name__}": outline(hook.state_dict()) for hook in hooks}
    found |= {name: version_of(p) for name, p in named_parameters(state.model, state.optimizers).items()}
    found["GyroDropout's masks"] = outline(gyro_dropout.capture(state.model))
    tensors = set(map(id, (*state.model.parameters(), *state.model.buffers())))
    saved = changes.capture(objects.model, Encoder(objects.graph, {}, tensors), lambda node: id(node.value) in tensors)
    for key, changed in saved["changed"].items():
        path, _, kind = key.partition("/")[2].rpartition(":")
        names = (name for name in changed if name == fields.CONTENT or not str(name).startswith("composer_ft"))
        found |= {(path if name == fields.CONTENT else f"{kind}.{name}"): outline(changed[name]) for name in names}
    return {name: found[name] for name in sorted(found.keys() - _recomputed(state.model))}


def _recomputed(model: torch.nn.Module) -> set[str]:
    """The attributes that ``weight_norm``, ``spectral_norm`` and ``prune`` set anew before each forward pass."""
    return {
        f"{type(module).__name__}.{name.rpartition('_')[0]}"
        for module in model.modules()
        for name, _ in module.named_parameters(recurse=False)
        if name.endswith(("_g", "_orig"))
    }


def _users(callbacks: Iterable[Callback]) -> list[Callback]:
    others = (callback for callback in callbacks if fields.package_of(type(callback)) != "composer_ft")
    return [callback for callback in others if not isinstance(callback, LoggerDestination)]


def _may_match(algorithm: Algorithm, event: Event) -> bool:
    """Whether its ``match`` names ``event``. Calling it would only tell whether it matches at this step."""
    methods = (vars(kind).get("match") for kind in type(algorithm).__mro__)
    return any(event.name in getattr(getattr(method, "__code__", None), "co_names", ()) for method in methods)

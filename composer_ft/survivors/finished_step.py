"""Keep the last finished step in memory until the next update begins, at a cost that every step can bear.

The weights and the optimizer's state are not copied, as only the update changes them. Even finding them all takes a
tenth of a short step. So that is done only now and then, or when a glance shows that something has been set, and once
more before a save, to check that they are still the same objects.
"""

import copy
import itertools
import operator
import pickle
from collections import defaultdict
from typing import Any

import torch

from composer_ft.checkpoint.fit_state import FitState
from composer_ft.checkpoint.safe_point import CannotRollBack
from composer_ft.checkpoint.snapshot import Snapshot
from composer_ft.objects.fields import is_array
from composer_ft.objects.tensors import is_plain
from composer_ft.torch_utils.equality import bytes_of, cheap_digest
from composer_ft.torch_utils.internals.state import version_of
from composer_ft.utils import tree

MOST_BYTES_TO_COPY = 1 << 20
"""A larger tensor is only watched. If it changes before the update, the step cannot be saved."""
CHANGED = "the model or the optimizer has changed since the last finished step"
_WATCHED_VALUES = 256
_UNCHANGING = (str, int, float, bool, bytes, type(None))


class ModelView:
    """The model's and the optimizer's part of a snapshot. It stays right while they are only updated in place."""

    def __init__(self, fit: FitState) -> None:
        self.form: list[Any] = []
        """All but the tensors' values and the groups' numbers. It tells whether two views are of the same objects."""
        self.small: dict[tree.Path, torch.Tensor] = {}
        """The tensors that a forward pass may change, such as buffers."""
        self.large: list[torch.Tensor] = []
        self._parameters = set(fit.parameter_names())
        self._samples: dict[Any, list[torch.Tensor]] = defaultdict(list)
        self.content = _mapped(fit.capture_model(), self._note)

    def sample(self) -> list[torch.Tensor]:
        """A few values of each weight. They show an edit through ``.data``, which torch does not count."""
        return [torch.cat(views) for views in self._samples.values()]

    def _note(self, path: tree.Path, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            if not (type(value) is float and _is_a_setting(path)):
                self.form.append((path, value if type(value) in (str, int, bool) else pickle.dumps(value)))
            return value if isinstance(value, _UNCHANGING) else copy.deepcopy(value)
        is_simple = is_plain(value.detach())
        self.form.append((path, value.data_ptr() if is_simple else id(value), value.shape, value.dtype))
        is_a_weight = path[1] == "outside_the_model" or (path[1] == "model" and path[2] in self._parameters)
        is_trained = is_a_weight or (path[1] in ("optimizers", "optimizer") and not _is_a_setting(path))
        if is_simple and not is_trained and value.nbytes <= MOST_BYTES_TO_COPY:
            self.small[path] = value
            return value
        self.large.append(value)
        if is_simple and value.is_contiguous() and (is_a_weight or not is_trained):
            middle = value.detach().view(-1)[value.numel() // 2 :]
            self._samples[value.dtype, value.device].append(middle[:_WATCHED_VALUES])
        return value


class FinishedStep:
    """The state after a step's ``BATCH_END``. A restart from it does ``pending`` first.

    ``is_fresh`` says that ``view`` was taken at this very step.
    """

    def __init__(self, fit: FitState, pending: dict[str, Any], view: ModelView, is_fresh: bool) -> None:
        self.record = fit.record()
        self._fit = fit
        self._view = view
        self._is_fresh = is_fresh
        watched: list[torch.Tensor] = []

        def kept(path: tree.Path, value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value if isinstance(value, _UNCHANGING) else copy.deepcopy(value)
            if not is_plain(value.detach()) or value.nbytes <= MOST_BYTES_TO_COPY:
                return value.detach().clone()
            watched.append(value)
            return value

        loop = fit.capture_loop()
        rng = loop.payload["rng"]  # It is a copy already.
        self.loop = _mapped(Snapshot({"state": loop.state}, {**loop.resume, "pending": pending}), kept)
        self.loop.payload["rng"] = rng
        self._small = {path: tensor.detach().clone() for path, tensor in view.small.items()}
        self._settings = [_numbers_of(group) for group in fit.optimizers[0].param_groups]
        self._watched = [*view.large, *watched]
        self._versions = list(map(version_of, self._watched))
        self._sample = view.sample()

    def is_intact(self) -> bool:
        """Whether the tensors that were not copied are as they were."""
        pairs = zip(self._view.sample(), self._sample, strict=True)
        has_the_values = all(torch.equal(bytes_of(now), bytes_of(before)) for now, before in pairs)
        return has_the_values and list(map(version_of, self._watched)) == self._versions

    def whole(self) -> Snapshot:
        """This rank's snapshot of the step.

        Raises:
            CannotRollBack: Something that was not copied has changed.
        """
        if not self.is_intact() or not (self._is_fresh or ModelView(self._fit).form == self._view.form):
            raise CannotRollBack(CHANGED)
        model = _mapped(self._view.content, lambda path, value: self._small.get(path, value))
        (optimizer,) = model.state["optimizers"].values()
        for group, settings in zip(optimizer["param_groups"], self._settings, strict=True):
            group.update(settings)
        return self.loop.with_parts(model, self._fit.capture_metadata())


class StepKeeper:
    """Makes one fit's ``FinishedStep``s, and decides when the model has to be looked at again."""

    def __init__(self, fit: FitState) -> None:
        self._fit = fit
        self._steps = itertools.count(1)
        self._is_changing = False
        self.view = ModelView(fit)
        self._glance = _Glance(fit, self.view)
        self.was_scheduled = True
        """Whether the last step is one at which the ranks compare all of their state."""

    def keep(self, pending: dict[str, Any]) -> FinishedStep:
        step = next(self._steps)
        self.was_scheduled = step in (1, 16) or not step % 128
        is_fresh = self.was_scheduled or self._is_changing or step <= 3
        is_fresh = is_fresh or not _Glance(self._fit, self.view).is_like(self._glance)
        if is_fresh:
            view = ModelView(self._fit)
            self._is_changing = view.form != self.view.form
            self.view = view
            self._glance = _Glance(self._fit, view)
        return FinishedStep(self._fit, pending, self.view, is_fresh)


class _Glance:
    """A quick look at the model and the optimizer, which shows whether their ``view`` may be out of date."""

    def __init__(self, fit: FitState, view: ModelView) -> None:
        (optimizer,) = fit.optimizers
        held = fit.glance_at_model()
        copied = {tensor.data_ptr() for tensor in view.small.values()}
        tensors = (value for value in held if type(value) is torch.Tensor and is_plain(value))
        self.marks = [version_of(tensor) for tensor in tensors if tensor.data_ptr() not in copied]
        self.marks += (cheap_digest(value) for value in held if is_array(value))
        self.held = [*held, *getattr(optimizer, "state", {}).values()]
        for group in optimizer.param_groups:
            numbers = _numbers_of(group)
            self.held += (value for key, value in group.items() if key not in numbers)

    def is_like(self, other: "_Glance") -> bool:
        has_the_objects = len(self.held) == len(other.held) and all(map(operator.is_, self.held, other.held))
        return has_the_objects and self.marks == other.marks


def _mapped(snapshot: Snapshot, change: Any) -> Snapshot:
    """A path begins with ``state`` or ``resume``."""
    return Snapshot(tree.mapped(snapshot.payload, change), tree.mapped(snapshot.resume, change, ("resume",)))


def _is_a_setting(path: tree.Path) -> bool:
    return path[1] == "optimizers" and path[3:4] == ("param_groups",)


def _numbers_of(group: dict[str, Any]) -> dict[str, Any]:
    """The settings that a scheduler changes."""

    def has_numbers(value: Any) -> bool:
        return type(value) is float or (type(value) in (tuple, list) and set(map(type, value)) == {float})

    return {key: copy.copy(value) for key, value in group.items() if key != "params" and has_numbers(value)}

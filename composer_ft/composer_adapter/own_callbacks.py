"""Tell this package's bookkeeping callbacks from the user's."""

from collections.abc import Iterable

from composer.core import Callback

from composer_ft.objects.fields import package_of


class OwnCallback(Callback):
    """The base of ``FitTracker`` and ``Preemption``, whose state the trainer saves and restores by itself."""


def own_kinds(callbacks: Iterable[Callback]) -> list[type]:
    """The classes of those among ``callbacks``. A user's subclass does not count."""
    kinds = map(type, callbacks)
    return [kind for kind in kinds if issubclass(kind, OwnCallback) and package_of(kind) == "composer_ft"]

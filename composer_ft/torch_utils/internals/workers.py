"""Block the signals that stop a run in the loaders' worker processes."""

import functools
import multiprocessing.util
import signal
import weakref
from collections.abc import Callable, Collection
from multiprocessing.process import BaseProcess
from typing import Any

_shield_holders: set[object] = set()
_shields: list[tuple[Callable[..., None], Callable[..., None]]] = []
"""While workers are shielded: our replacement for ``BaseProcess.start``, and the original."""


def shield_workers(holder: object, signals: Callable[[], Collection[signal.Signals]]) -> None:
    """Start every loader's workers with ``signals()`` blocked, until all holders have called ``unshield_workers``.

    Launchers and terminals signal a whole process group. A worker that died of it would make its parent raise at
    once, even within the save. A mask is inherited, so unlike a handler it covers the worker's first instant.
    """
    _shield_holders.add(holder)
    if _shields:
        return
    start_process = BaseProcess.start

    def start(process: Any) -> None:
        is_worker = getattr(getattr(process, "_target", None), "__name__", "") == "_worker_loop"
        if not (is_worker and _shield_holders and signals()):
            return start_process(process)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signals())
        try:
            start_process(process)
            process._popen.terminate = functools.partial(_kill_worker, weakref.ref(process._popen))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    _shields.append((start, start_process))
    BaseProcess.start = start  # type: ignore[method-assign, assignment]


def unshield_workers(holder: object) -> None:
    _shield_holders.discard(holder)
    if _shields and not _shield_holders:
        ours, before = _shields.pop()
        if BaseProcess.start is ours:  # Or another library has wrapped ours since, and its patch must stay.
            BaseProcess.start = before  # type: ignore[method-assign]


def _kill_worker(reference: Any) -> None:
    if multiprocessing.util.is_exiting():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Or torch would report the death as an error.
    reference().kill()

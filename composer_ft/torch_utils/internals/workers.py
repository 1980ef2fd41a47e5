"""A ``DataLoader``'s iterator and workers."""

import functools
import multiprocessing.util
import signal
import weakref
from collections.abc import Callable, Collection, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from torch.utils.data import DataLoader


def has_live_workers(loader: DataLoader) -> bool:
    return loader._iterator is not None


def stop_workers(loader: DataLoader) -> None:
    """Drop the iterator that a loader keeps, with its workers. Composer refuses a loader that has one."""
    getattr(loader._iterator, "_shutdown_workers", lambda: None)()
    loader._iterator = None


_start_process = BaseProcess.start


def shield_workers(signals: Callable[[], Collection[signal.Signals]]) -> None:
    """From now on, start every loader's workers with ``signals()`` blocked.

    Launchers and terminals signal a whole process group. A worker that died of it would make its parent raise at
    once, even within the save. A mask is inherited, so unlike a handler it covers the worker's first instant.
    """

    def start(process: Any) -> None:
        if getattr(getattr(process, "_target", None), "__name__", "") != "_worker_loop" or not signals():
            return _start_process(process)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signals())
        try:
            _start_process(process)
            process._popen.terminate = functools.partial(_kill_worker, weakref.ref(process._popen))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    BaseProcess.start = start  # type: ignore[method-assign, assignment]


def _kill_worker(reference: Any) -> None:
    if multiprocessing.util.is_exiting():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Or torch would report the death as an error.
    reference().kill()


def replace_indices(batches: Any, replace: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
    """Swap the indices of a new ``DataLoader`` iterator without workers."""
    batches._sampler_iter = replace(batches._sampler_iter)

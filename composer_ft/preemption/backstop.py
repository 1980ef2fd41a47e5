"""End a process whose hang holds Python's global lock, so that no thread of Python's can.

Two timers of the kernel's need no Python: one has ``faulthandler`` print the stacks, and one calls the C library's
``_exit``. Only Linux with glibc has them. Elsewhere this does nothing.
"""

import contextlib
import ctypes
import faulthandler
import math
import signal
import sys
import time

from composer_ft.errors import Preempted

_BY_SIGNAL = 0
_BY_THREAD = 2
_SECONDS_FOR_THE_STACKS = 1


class _Notification(ctypes.Structure):
    """C's ``struct sigevent``."""

    _fields_ = (
        ("value", ctypes.c_long),
        ("signal", ctypes.c_int),
        ("how", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_byte * 48),
    )


class Backstop:
    """Exits with code 75 unless ``arm`` is called again in time."""

    def __init__(self) -> None:
        self._timers: list[ctypes.c_void_p] = []
        if sys.platform != "linux":
            return
        self._signal = signal.SIGRTMAX - 1
        with contextlib.suppress(OSError):
            self._library = ctypes.PyDLL("librt.so.1")
            leave = ctypes.cast(ctypes.CDLL(None)["_exit"], ctypes.c_void_p)
            faulthandler.register(self._signal, file=2)
            self._create(_Notification(signal=self._signal, how=_BY_SIGNAL))
            self._create(_Notification(value=Preempted.EXIT_CODE, how=_BY_THREAD, function=leave))

    def arm(self, seconds: float) -> None:
        for place, timer in enumerate(self._timers):
            once = (ctypes.c_long * 4)(0, 0, math.ceil(seconds) + place * _SECONDS_FOR_THE_STACKS, 0)
            self._library.timer_settime(timer, 0, once, None)

    def close(self) -> None:
        if self._timers:
            while self._timers:
                self._library.timer_delete(self._timers.pop())
            faulthandler.unregister(self._signal)

    def _create(self, notification: _Notification) -> None:
        timer = ctypes.c_void_p()
        if self._library.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(notification), ctypes.byref(timer)):
            raise OSError("No timer is left.")
        self._timers.append(timer)

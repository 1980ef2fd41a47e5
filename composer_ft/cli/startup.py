"""Answer signals during the seconds in which torch and Composer are imported."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from composer_ft.errors import Preempted
from composer_ft.preemption.signals import STOP_SIGNALS


@contextlib.contextmanager
def exit_on_signal() -> Iterator[None]:
    """Exit with code 75 on a signal, from now until a trainer takes the signals over.

    Within the block they are masked and a thread waits for them. A handler would not do: importing Composer
    replaces it, an import may swallow what it raises, and a signal that PID 1 neither handles nor masks is lost.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    done = threading.Event()

    def wait() -> None:
        while not done.wait(0.02):
            if signal.sigpending() & set(STOP_SIGNALS):
                _exit()

    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        for number in STOP_SIGNALS:
            signal.signal(number, _exit)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _exit(*_: object) -> None:
    with contextlib.suppress(OSError):
        os.write(2, b"Stopped by a signal, with no step to lose. Run the same command again to resume.\n")
    os._exit(Preempted.EXIT_CODE)

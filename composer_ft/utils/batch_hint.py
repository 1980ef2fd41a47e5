"""Let a message about a bad step name the command that shows its samples. Only a curriculum has one."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

_ARGUMENTS: ContextVar[Sequence[str]] = ContextVar("arguments", default=())


@contextlib.contextmanager
def running(file: Path, overrides: Sequence[str]) -> Iterator[None]:
    """Within the block, messages are about a run of this curriculum."""
    token = _ARGUMENTS.set([str(file), *overrides])
    try:
        yield
    finally:
        _ARGUMENTS.reset(token)


def batch_hint(clock: int, lead: str = " To see its samples:") -> str:
    """The end of a line about the step that begins at ``clock`` batches, or nothing outside a curriculum."""
    arguments = _ARGUMENTS.get()
    if not arguments:
        return ""
    step = ["--step", str(clock)]
    looks_like_an_option = any(argument.startswith("-") for argument in arguments)
    words = [*step, "--", *arguments] if looks_like_an_option else [*arguments, *step]
    return f"{lead} composer-ft batch {shlex.join(words)}"

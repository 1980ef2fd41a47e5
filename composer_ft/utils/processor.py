"""Name the machine's processor. Composer's way starts another Python, which takes over a second of each restart."""

import contextlib
import functools
import platform
import re
from pathlib import Path


@functools.cache
def processor_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^(?:model name|CPU part)\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1].strip()
    return platform.processor() or "CPU"

"""A callback for real processes. It has a module of its own, so that they need not import the tests' packages."""

import os
import time
from pathlib import Path

from composer.core import Callback


class Paced(Callback):
    """Notes the ranks of each step, and keeps the run from ending before the file ``go`` exists."""

    def __init__(self, place):
        self._place = Path(place)

    def batch_end(self, state, logger):
        batch = int(state.timestamp.batch)
        if os.environ.get("RANK", "0") == "0":
            with (self._place / "steps").open("a") as steps:
                print(batch, os.environ.get("WORLD_SIZE", 1), file=steps)
        if not (self._place / "go").exists():
            time.sleep(0.3 + batch / 10)

"""Let a soak follow the steps of the ranks that it has forked."""

import multiprocessing
import time

from composer.core import Callback
from composer.utils import dist

MOST_STEPS_A_LAUNCH = 4


class Watched(Callback):
    """Shows its progress to the parent, and keeps a launch from running far past its signal."""

    def __init__(self, is_signalled):
        self.ready = multiprocessing.Value("i", 0)
        self.steps = multiprocessing.Value("i", 0)
        self.first = multiprocessing.Value("i", -1)
        self.is_signalled = multiprocessing.RawValue("b", is_signalled)

    def batch_start(self, state, logger):
        while self.steps.get_obj().value >= MOST_STEPS_A_LAUNCH and not self.is_signalled.value:
            time.sleep(0.001)

    def batch_end(self, state, logger):
        if dist.get_global_rank() == 0:
            self.steps.get_obj().value += 1
            self.first.get_obj().value = int(state.timestamp.batch) - self.steps.get_obj().value

"""Kill a training script for real, restart it, and check that it ends as if nothing had happened."""

from composer_ft.testing.kill_test import KillTest, Outcome
from composer_ft.testing.one_call import drill
from composer_ft.testing.probe import Kill

__all__ = ["Kill", "KillTest", "Outcome", "drill"]

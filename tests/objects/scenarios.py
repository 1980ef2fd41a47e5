"""Run a scenario whole, and killed twice, and require bitwise equal results."""

from functools import partial

from composer.core import Callback

from composer_ft.testing import Kill, KillTest
from tests import parts

KILLS = (Kill("batch_end", 5), Kill("batch_end", 5))
"""With a save every 3 steps: restarts at steps 3 and 6, each of which redoes a step. Epochs have 5."""


def fit(folder, probe, *callbacks, data=None, schedulers=None, duration="11ba", **options):
    trainer = parts.trainer(folder, probe, *callbacks, **{"save_interval": "3ba", **options})
    trainer.fit(train_dataloader=parts.loader() if data is None else data, duration=duration, schedulers=schedulers)
    return trainer


def assert_exact(scenario, tmp_path, kills=KILLS, ranks=1):
    """``scenario`` gets ``fit`` for its folder. A ResumeWarning in any launch fails the test too."""
    return KillTest(lambda folder, probe: scenario(partial(fit, folder, probe)), tmp_path, ranks=ranks).check(*kills)


def on(event, action):
    return type("On", (Callback,), {event: lambda self, state, logger: action(state)})()


def at_batch(batch, action):
    return on("batch_end", lambda state: action(state) if int(state.timestamp.batch) == batch else None)

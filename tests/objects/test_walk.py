"""The core knows Composer's types only because the adapter registers them."""

import types

from composer.core import Time

from composer_ft.objects import policies
from composer_ft.objects.walk import walk
from tests import parts


def test_a_walk_skips_composers_times_and_its_trainer():
    trainer = parts.trainer(None)
    holder = types.SimpleNamespace(
        trainer=trainer,
        state=trainer.state,
        logger=trainer.logger,
        engine=trainer.engine,
        time=Time.from_batch(1),
        timestamp=trainer.state.timestamp,
        rows=[],
    )
    assert [visit.path for visit in walk(holder, "root", policies.DATA, policies.DataRules())] == ["root", "root.rows"]

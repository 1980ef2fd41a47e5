"""The only internal code that knows Composer's ``State`` and ``Event``. It drives the core from Composer's loop."""

from composer.core import Engine, State, Time, Timestamp
from composer.loggers import Logger
from composer.trainer.trainer import Trainer

from composer_ft.objects.walk import register_boundaries
from composer_ft.torch_utils.ordinary import register_immutable

# The core does not import Composer, so it learns of these types here, before any module of the adapter runs.
register_immutable(Time, Timestamp)
register_boundaries(State, Trainer, Logger, Engine)

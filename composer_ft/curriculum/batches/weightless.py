"""Build a model only for what the datasets learn from it, such as its tokenizer, without memory for its weights."""

import contextlib
import importlib.util
import warnings
from typing import Any

from composer_ft.curriculum.components import Context
from composer_ft.curriculum.config.names import is_import_path
from composer_ft.curriculum.config.schema import Curriculum
from composer_ft.curriculum.config.source import Source
from composer_ft.curriculum.plan import build_model
from composer_ft.errors import CurriculumError
from composer_ft.torch_utils.meta import parameters_on_meta
from composer_ft.utils.logging import log_info
from composer_ft.utils.patching import replaced


def context_of(source: Source, curriculum: Curriculum, edition: int) -> Context:
    """The context in which the run builds its datasets."""
    is_the_users = is_import_path(curriculum.model.name)
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # They would be about the weights.
            parameters_on_meta(),
            _only_configurations() if is_the_users else contextlib.nullcontext(),
        ):
            return build_model(source, curriculum, edition, needs_weights=False)[1]
    except Exception as error:
        if isinstance(error, CurriculumError) or not is_the_users:
            raise
    log_info(f"{curriculum.model.name} cannot be built without weights, so it is built with them.")
    return build_model(source, curriculum, edition)[1]


def _only_configurations() -> contextlib.AbstractContextManager[None]:
    """Have transformers' ``from_pretrained`` read no weights, as it would put them past the meta device."""
    if importlib.util.find_spec("transformers") is None:
        return contextlib.nullcontext()
    import transformers

    def from_configuration(kind: Any, name: str, *arguments: Any, config: Any = None, **options: Any) -> Any:
        if not isinstance(config, transformers.PretrainedConfig):
            config = kind.config_class.from_pretrained(config or name, **options)
        return kind(config, *arguments)

    return replaced(transformers.PreTrainedModel, "from_pretrained", classmethod(from_configuration))

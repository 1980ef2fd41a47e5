"""Composer's ``HuggingFaceModel`` imports every causal model of transformers, to see whether it was given one.

That takes seconds in each process or fork, and half a minute in a new environment. So the tests go by the names.
"""

from composer.models import huggingface

composers_check = huggingface._is_registered_causal_lm  # noqa: SLF001


def is_causal_by_name(model):
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    classes = type(huggingface.maybe_get_underlying_model(model)).__mro__
    return any(kind.__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() for kind in classes)


def check_by_name():
    huggingface._is_registered_causal_lm = is_causal_by_name  # noqa: SLF001

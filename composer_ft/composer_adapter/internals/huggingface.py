"""Build Composer's ``HuggingFaceModel`` for a caller that has checked the network itself."""

import contextlib
from collections.abc import Iterator

from composer.models import huggingface

from composer_ft.utils import patching


@contextlib.contextmanager
def without_checks() -> Iterator[None]:
    """Leave out two checks of the constructor.

    One imports every causal model of transformers, which takes seconds at each restart. The other looks for a
    ``vocab_size``, which not every configuration has at its top.
    """
    with (
        patching.replaced(huggingface, "_is_registered_causal_lm", lambda model: False),
        patching.replaced(huggingface.HuggingFaceModel, "_check_tokenizer_and_maybe_resize_embeddings", _nothing),
    ):
        yield


def _nothing(*arguments: object) -> None:
    pass

"""A Griffe extension that shows a docstring's ``Example:`` as code. Griffe itself only knows ``Examples:``."""

import re
from typing import Any

import griffe


class DocstringExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"^Example:(?=\n\s+>>>)", "Examples:", obj.docstring.value, flags=re.MULTILINE)

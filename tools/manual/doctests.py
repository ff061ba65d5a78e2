"""Shows the examples in docstrings as code, in the Python reference."""

import re
from typing import Any

import griffe

EXAMPLE = re.compile(r"^>>> .*?(?=\n\n|\Z)", re.MULTILINE | re.DOTALL)


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if text := obj.docstring:
            text.value = EXAMPLE.sub("```pycon\n\\g<0>\n```", text.value)

"""A Griffe extension that turns the docstrings' examples and formulas into Markdown."""

import re
from typing import Any

import griffe

_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)  # It ends at an empty line.


class AsMarkdown(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            # "::" opens an indented formula, which Markdown takes for code by its indent alone.
            text = obj.docstring.value.replace("::\n", ":\n")
            if isinstance(obj, griffe.Class) and "NamedTuple" in map(str, obj.bases):
                # Its arguments are its fields, and Griffe finds their types only by that name.
                text = text.replace("\nArgs:\n", "\nAttributes:\n")
            obj.docstring.value = _EXAMPLE.sub(r"```pycon\n\g<0>\n```", text)

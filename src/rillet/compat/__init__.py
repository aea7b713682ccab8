"""Older TensorFlow interfaces."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet.compat import v1
else:
    export_lazily(globals())

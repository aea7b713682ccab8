"""Checks that run with the program."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.api.debugging import Assert, check_numerics
else:
    export_lazily(globals())

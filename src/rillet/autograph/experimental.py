"""Directions to AutoGraph."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.transforms.autograph.conversion import do_not_convert
    from rillet._src.transforms.autograph.options import set_loop_options
else:
    export_lazily(globals())

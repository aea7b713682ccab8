"""Help for testing programs."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.api.gradient_checker import compute_gradient
else:
    export_lazily(globals())

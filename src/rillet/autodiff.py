"""Automatic differentiation, in reverse and in forward mode."""

from typing import TYPE_CHECKING

from rillet._src.namespace import export_lazily

if TYPE_CHECKING:
    from rillet._src.transforms.forward import ForwardAccumulator
    from rillet._src.transforms.tape import GradientTape
else:
    export_lazily(globals())

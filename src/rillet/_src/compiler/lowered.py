"""The tensors of a program that is being built, and the reasons for which an op cannot be part of one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.grids import LazyGrid
from rillet._src.core.dims import UNKNOWN, is_static
from rillet._src.core.inference import SMALL
from rillet._src.core.op import Op
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import Tensor

if TYPE_CHECKING:
    from rillet._src.compiler.lists import ListValue


class Lowered(Tensor):
    """Numbers have a `grid` or a known value, a variable's handle has its buffer, and a list has `items`."""

    __slots__ = ("_spec", "grid", "inputs", "items", "origin", "variable")
    _spec: Spec

    def __init__(self, spec: Spec, grid: LazyGrid | None = None) -> None:
        self.dtype, self._spec, self.grid = spec.dtype, spec, grid
        self.inputs: frozenset[int] | None = frozenset() if is_known(spec) else None
        """The program's inputs from which its value would follow; None if knowing them cannot help."""
        self.origin: tuple[Op, Sequence[Lowered]] | None = None
        self.variable: Buffer | None = None
        self.items: ListValue | None = None

    @staticmethod
    def of(grid: LazyGrid) -> Lowered:
        return Lowered(Spec(grid.dtype, grid.dims), grid)


def is_known(spec: Spec) -> bool:
    value = spec.value
    return value is not None and (
        spec.constant is not None or not any(item is UNKNOWN for item in value.flat)
    )


def can_be_key(spec: Spec) -> bool:
    return (spec.dtype.is_integer or spec.dtype.is_bool) and is_static(spec.extents) and spec.size <= SMALL


class NeedsHost(Exception):
    """The op cannot be part of native code. The message says why."""


class NeedsValue(NeedsHost):
    def __init__(self, tensor: Lowered) -> None:
        super().__init__("a shape or an axis comes from data")
        self.inputs = tensor.inputs


class NeedsExtent(NeedsHost):
    def __init__(self) -> None:
        super().__init__("it depends on an extent that a loop changes")


class NeedsOrder(NeedsHost):
    """Variables are updated last in a program, so a stateful op after an update starts another."""

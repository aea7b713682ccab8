"""How a primitive op tells the compiler what it computes: each output element as a function of its index.

An index is a tuple of `Dim`s. Its entries take `+ - * // %`, `least` and `greatest`, but no comparisons.
No lowering is asked for an empty output, though an input may be empty.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from rillet._src.core.dims import Dim, Dims
from rillet._src.core.dtypes import DType
from rillet._src.core.scalar import Number, Scalar
from rillet._src.core.spec import Spec

Index: TypeAlias = tuple[Dim, ...]
Combiner: TypeAlias = Literal["add", "mul", "max", "min", "and", "or"]


class Grid(Protocol):
    """A tensor that is not necessarily in memory."""

    @property
    def dtype(self) -> DType: ...

    @property
    def dims(self) -> Dims: ...

    def integers(self) -> Dims:
        """The flat elements of a static input."""

    def __getitem__(self, index: Sequence[Dim]) -> Scalar:
        """The element at an index that is in range."""

    def broadcast_at(self, index: Sequence[Dim]) -> Scalar:
        """The element at an index into a shape that this one broadcasts to."""


Factor: TypeAlias = tuple[Grid, Callable[[Index, Index], Sequence[Dim]]]
"""An operand of a contraction, and its index in terms of the output's index and the summed one."""


class Lowering(Protocol):
    outputs: Sequence[Spec]
    """What the op's rule said."""

    @property
    def dims(self) -> Dims:
        """The extents of the first output."""

    def map(self, dims: Dims, element: Callable[[Index], Scalar]) -> Grid:
        """Arithmetic or a view. It is fused into its consumers where that pays."""

    def reshape(self, grid: Grid, dims: Dims) -> Grid: ...

    def reduce(
        self, how: Combiner, dims: Dims, extents: Dims, term: Callable[[Index, Index], Scalar]
    ) -> Grid:
        """At each index, `term(index, inner)` combined over all `inner` in `extents`, in any order.

        Long sums stay accurate, 16-bit floats are combined in float32, and max and min propagate NaN.
        """

    def contract(self, dims: Dims, extents: Dims, left: Factor, right: Factor) -> Grid:
        """At each index, the sum over `extents` of left times right.

        It runs in register tiles when the two indices are linear and the last output axis indexes only
        `right`. The order of `extents` is the loop order.
        """

    def assemble(self, dims: Dims, pieces: Sequence[tuple[Grid, Callable[[Index], Sequence[Dim]]]]) -> Grid:
        """Each piece placed by its index function. Together they cover every element exactly once."""

    def padded(self, grid: Grid, paddings: Sequence[tuple[Dim, Dim]], fill: Scalar) -> Grid:
        """A copy in memory with a border, for a consumer that reads each element many times."""

    def scatter(
        self, how: Combiner | None, base: Grid, updates: Grid, place: Callable[[Index], Sequence[Dim]]
    ) -> Grid:
        """`base` with each update combined into (None: put at) its place, in order. Places may repeat."""

    def constant(self, value: Number, dtype: DType) -> Scalar: ...

    def number(self, value: Dim, dtype: DType) -> Scalar:
        """An index or an extent as an element."""

    def position(self, value: Scalar, extent: Dim) -> Dim:
        """An integer element as an index, forced into [0, extent). The extent is not zero."""

    def within(
        self, ranges: Sequence[tuple[Dim, Dim, Dim]], inside: Callable[[], Scalar], outside: Scalar
    ) -> Scalar:
        """`inside()` where each (index, start, stop) has start <= index < stop. It is not read elsewhere."""

    def check(
        self, dims: Dims, bad: Callable[[Index], Scalar], operands: Sequence[Grid], report: Callable[..., Any]
    ) -> None:
        """If `bad` holds anywhere, the call stops and `report(*operands as arrays)` raises the error."""

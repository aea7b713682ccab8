"""Turning a sum of products into stages: which method, which register tile, and whether to pack."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rillet._src.compiler.expr import Buffer, Expr
from rillet._src.compiler.grids import LazyGrid
from rillet._src.compiler.poly import Poly, Variable, flatten, fresh_index, stride, typical, variables_of
from rillet._src.compiler.stage import Stage, coalesce
from rillet._src.compiler.target import current_target
from rillet._src.core import dtypes
from rillet._src.core.dims import Dim, Dims, ceil_div, product
from rillet._src.core.lowering import Index
from rillet._src.core.scalar import Scalar, working_dtype

if TYPE_CHECKING:
    from rillet._src.compiler.lowering import Factor, Lowerer

_CACHE_BYTES = 512 << 10  # what a task can count on keeping in the second-level cache
_REREAD = 1e6  # tiles read their operands in place, so any arithmetic on those is done beforehand


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` accumulators of `lanes` elements each."""

    rows: int
    vectors: int
    lanes: int
    packed: bool = False
    """Whether the right operand is laid out as whole panels: its offset then ignores the panel."""
    panel_stride: Dim = 0

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


def choose_tile(rows: Dim, columns: Dim, element_bytes: int) -> Tile:
    """The tile with the fewest cycles, for a core that does two multiply-adds and two loads in each."""
    target = current_target()
    lanes = target.vector_bytes // element_bytes
    vectors = -(-typical(columns) // lanes)

    def cycles(tile: Tile) -> float:
        per_term = max(tile.rows * tile.vectors / 2, (tile.rows + tile.vectors) / 2, 4)
        per_term += 0.15 * tile.vectors + 0.05 * tile.rows  # the loads are not quite free
        tall = typical(rows) / tile.rows
        return (
            (math.ceil(tall) if isinstance(rows, int) else tall + 0.5)
            * -(-vectors // tile.vectors)
            * per_term
        )

    def fits(tile: Tile) -> bool:
        # Rows that need clamping take a general register each.
        exact = isinstance(rows, int) and rows % tile.rows == 0
        spare = tile.vectors + 1 if tile.rows > 1 else 1
        return tile.rows * tile.vectors + spare <= target.registers and (exact or tile.rows <= 8)

    widest = min(vectors, 8 if isinstance(columns, int) else 4)
    tiles = [Tile(r, v, lanes) for v in range(widest, 0, -1) for r in range(1, min(typical(rows), 14) + 1)]
    return min(filter(fits, tiles), key=cycles)


def row_run(variables: Sequence[Variable], left: Dim, right: Dim) -> tuple[list[list[Variable]], int | None]:
    """The loops over all output axes but the last, and which of them the tile's rows run along."""
    runs = coalesce(variables, [left, right])
    candidates = [at for at, run in enumerate(runs) if stride(right, run[-1]) == 0]
    length: Callable[[int], int] = lambda at: min(8, typical(product(v.extent for v in runs[at])))
    return runs, max(reversed(candidates), key=length, default=None)


def lower(lowerer: Lowerer, dims: Dims, extents: Dims, left: Factor, right: Factor) -> LazyGrid:
    dtype = left[0].dtype
    wide = working_dtype(dtype)
    left, right = ((lowerer.converted(grid, wide), at) for grid, at in (left, right))
    index, inner = fresh_index(dims)[0], fresh_index(extents)[0]
    column = variables_of(index[-1]) if dims else frozenset()
    tiled = (
        wide in (dtypes.float32, dtypes.float64)
        and column
        and product(extents) not in (0, 1)
        and not any(variables_of(position) & column for position in left[1](index, inner))
        and all(_is_linear(position) for _, at in (left, right) for position in at(index, inner))
    )
    if not tiled:
        term: Callable[[Index, Index], Scalar] = lambda i, k: (
            left[0][left[1](i, k)] * right[0][right[1](i, k)]
        )
        return lowerer.converted(lowerer.reduce("add", dims, extents, term), dtype)
    parts = _parts_of_sum(dims, extents, left[0], right[0])
    if parts == 1:
        return lowerer.converted(_tiled(lowerer, dims, extents, left, right), dtype)
    length = extents[0] // parts

    def in_part(factor: Factor) -> Factor:
        return factor[0], lambda index, inner: factor[1](
            index[1:], (index[0] * length + inner[0], *inner[1:])
        )

    partial = _tiled(lowerer, (parts, *dims), (length, *extents[1:]), in_part(left), in_part(right))
    return lowerer.converted(lowerer.combined("add", partial), dtype)


def _is_linear(index: Dim) -> bool:
    return all(isinstance(v, Variable) and stride(index, v) is not None for v in variables_of(index))


def _parts_of_sum(dims: Dims, extents: Dims, left: LazyGrid, right: LazyGrid) -> Dim:
    """Into how many parts to cut a long sum with a small result, so that each part's operands stay in cache."""
    operands, result = left.typical_size + right.typical_size, typical(product(dims))
    wanted, most = -(-operands * left.dtype.size // _CACHE_BYTES), operands // (2 * result)
    first = extents[0]
    if wanted == 1 or typical(product(extents)) < 2048:
        return 1
    if not isinstance(first, int):
        return first if typical(first) <= 4 * most and len(extents) > 1 else 1
    choices = [n for n in range(2, min(first, most, 8 * wanted) + 1) if first % n == 0]
    return min(choices, key=lambda n: (n < wanted, n % 2 and n < 8, abs(n - wanted)), default=1)


def _tiled(lowerer: Lowerer, dims: Dims, extents: Dims, left: Factor, right: Factor) -> LazyGrid:
    op = lowerer.table.op

    def fill(buffer: Buffer) -> None:
        (index, variables), (inner, _) = fresh_index(dims), fresh_index(extents)
        load_left = _linear_loads(lowerer, left, index, inner)
        load_right: Callable[[Index, Index], Expr] = lambda i, k: right[0][right[1](i, k)]
        source = load_right(index, inner)
        is_right_axis = [bool(variables_of(at) & source.variables) for at in index[:-1]]
        as_packed = flatten([at * used for at, used in zip(index, is_right_axis, strict=False)], dims[:-1])
        runs, rows_at = row_run(variables[:-1], load_left(index, inner).data[1], as_packed)
        tile = choose_tile(
            1 if rows_at is None else product(v.extent for v in runs[rows_at]), dims[-1], buffer.dtype.size
        )
        uses = typical(product(size for size, used in zip(dims, is_right_axis, strict=False) if not used))
        if _should_pack(source, variables[-1], tile, uses, typical(product(extents))):
            load_right, panel_stride = _pack(lowerer, dims, extents, is_right_axis, load_right, tile, buffer)
            tile = Tile(tile.rows, tile.vectors, tile.lanes, True, panel_stride)

        def value(index: Index) -> Expr:
            inner, summed = fresh_index(extents)
            operands = load_left(index, inner), load_right(index, inner)
            return lowerer.pool.make("contract", buffer.dtype, operands, (tile, tuple(summed)))

        lowerer.add(Stage(dims, value, buffer, None, [op]))

    sources = [(grid, _REREAD * grid.typical_size) for grid, _ in (left, right)]
    return lowerer.filled(left[0].dtype, dims, sources, fill)


def _is_linear_load(value: Expr) -> bool:
    return value.kind == "load" and _is_linear(value.data[1])


def _linear_loads(
    lowerer: Lowerer, factor: Factor, index: Index, inner: Index
) -> Callable[[Index, Index], Expr]:
    """The factor's elements as loads with constant strides, from a copy if its own are not."""
    grid, at = factor
    if not _is_linear_load(grid[at(index, inner)]):
        grid = lowerer.of_buffer(lowerer.in_memory(grid))
    return lambda index, inner: grid[at(index, inner)]


def _should_pack(source: Expr, column: Variable, tile: Tile, uses: int, terms: int) -> bool:
    """`uses` is how many rows meet each element of the right operand."""
    if not _is_linear_load(source) or stride(source.data[1], column) != 1:
        return True
    buffer: Buffer = source.data[0]
    ragged = not isinstance(column.extent, int) or column.extent % tile.lanes != 0
    if ragged and not current_target().has_masked_loads:
        return True
    if column.extent == tile.width:
        return False
    # Rows of a panel that lie far apart share cache sets, and those off a cache line's edge load twice.
    spread = (
        typical(column.extent) > tile.width and terms * typical(column.extent) * buffer.dtype.size > 32 << 10
    )
    return buffer.invariant or (uses >= 128 and (spread or ragged))


def _pack(
    lowerer: Lowerer,
    dims: Dims,
    extents: Dims,
    is_right_axis: Sequence[bool],
    load: Callable[[Index, Index], Expr],
    tile: Tile,
    like: Buffer,
) -> tuple[Callable[[Index, Index], Expr], Dim]:
    """Copy the right operand into [its output axes, panel, summed axes, column]. Columns past the last are left unset."""
    outer = tuple(size if used else 1 for size, used in zip(dims, is_right_axis, strict=False))
    columns, width = dims[-1], tile.width
    packed = Buffer(like.dtype, (*outer, ceil_div(columns, width), *extents, width))
    whole = columns // width

    def element(first: Dim, index: Index) -> Any:
        *before, panel = index[: len(outer) + 1]
        return load((*before, (first + panel) * width + index[-1]), index[len(outer) + 1 : -1])

    def place(first: Dim, index: Index) -> Dim:
        return flatten(
            (*index[: len(outer)], first + index[len(outer)], *index[len(outer) + 1 :]), packed.dims
        )

    for first, panels, count in (0, whole, width), (whole, 1, columns - whole * width):
        if isinstance(columns, Poly) or panels * count:
            piece = (*outer, panels, *extents, count)
            value, where = functools.partial(element, first), functools.partial(place, first)
            lowerer.add(Stage(piece, value, packed, where, ["pack"]))

    def packed_load(index: Index, inner: Index) -> Expr:
        return lowerer.pool.load(packed, flatten((*index[:-1], 0, *inner, 0), packed.dims))

    return packed_load, product(extents) * width

"""Turning a sum of products into stages: which method, which register tile, and whether to pack."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rillet._src.compiler.expr import Buffer, Expr
from rillet._src.compiler.grids import LazyGrid
from rillet._src.compiler.poly import Poly, Variable, flatten, fresh_index, stride, typical, variables_of
from rillet._src.compiler.stage import Stage, coalesce
from rillet._src.compiler.target import current_target
from rillet._src.core import dtypes
from rillet._src.core.dims import Dim, Dims, ceil_div, least, product
from rillet._src.core.dtypes import DType
from rillet._src.core.lowering import Index
from rillet._src.core.scalar import Scalar, working_dtype

if TYPE_CHECKING:
    from rillet._src.compiler.lowering import Factor, Lowerer

_CACHE_BYTES = 512 << 10  # what a task can count on keeping in the second-level cache
_REREAD = 1e6  # tiles read their operands in place, so any arithmetic on those is done beforehand

Loads = Callable[[Index, Index], Expr]


@dataclass(frozen=True)
class Tile:
    """`rows` by `vectors` accumulators of `lanes` elements each."""

    rows: int
    vectors: int
    lanes: int
    fold: int = 1
    """How many consecutive terms of a column lie side by side, so that a narrow result fills the lanes."""
    panel_stride: Dim | None = None
    """Set if the right operand is packed into panels this far apart. Its offset then ignores the column."""

    @property
    def width(self) -> int:
        return self.vectors * self.lanes // self.fold


def choose_tile(rows: Dim, columns: Dim, element_bytes: int, folds: Sequence[int]) -> Tile:
    """The tile with the fewest cycles, for a core that does two multiply-adds and two loads in each."""
    target = current_target()
    lanes = target.vector_bytes // element_bytes

    def cycles(tile: Tile) -> float:
        per_term = max(tile.rows * tile.vectors / 2, (tile.rows + tile.vectors) / 2, 4)
        per_term += 0.15 * tile.vectors + 0.05 * tile.rows  # the loads are not quite free
        tall = -(-rows // tile.rows) if isinstance(rows, int) else typical(rows) / tile.rows + 0.5
        folding = 1 if tile.fold == 1 else 1.2 / tile.fold  # for the packing, and the sums across lanes
        return tall * -(-typical(columns) // tile.width) * per_term * folding

    def fits(tile: Tile) -> bool:
        # Rows that need clamping take a general register each.
        exact = isinstance(rows, int) and rows % tile.rows == 0
        spare = tile.vectors + 1 if tile.rows > 1 else 1
        return tile.rows * tile.vectors + spare <= target.registers and (exact or tile.rows <= 8)

    tiles = [
        Tile(height, vectors, lanes, fold)
        for fold in folds
        for vectors in range(8 if isinstance(columns, int) else 4, 0, -1)
        for height in range(1, min(typical(rows), 14) + 1)
        if (vectors - 1) * lanes < typical(columns) * fold and lanes >= 2 * fold
    ]
    return min(filter(fits, tiles), key=cycles)


def row_run(variables: Sequence[Variable], left: Dim, right: Dim) -> tuple[list[list[Variable]], int | None]:
    """The loops over all output axes but the last, and which of them the tile's rows run along."""
    runs = coalesce(variables, [left, right])
    candidates = [at for at, run in enumerate(runs) if stride(right, run[-1]) == 0]
    length: Callable[[int], int] = lambda at: min(4, typical(product(v.extent for v in runs[at])))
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
        # A row or two against a transposed matrix is quicker as dot products than by way of packing.
        and (typical(product(dims[:-1])) > 2 or bool(variables_of(right[1](index, inner)[-1]) & column))
    )
    if not tiled:
        term: Callable[[Index, Index], Scalar] = lambda i, k: (
            left[0][left[1](i, k)] * right[0][right[1](i, k)]
        )
        return lowerer.converted(lowerer.reduce("add", dims, extents, term), dtype)
    length = _part_length(dims, extents, left[0], right[0])
    result = _tiled(lowerer, dims, extents, left, right, length)
    return lowerer.converted(result if length is None else lowerer.combined("add", result), dtype)


def _is_linear(index: Dim) -> bool:
    return all(isinstance(v, Variable) and stride(index, v) is not None for v in variables_of(index))


def _part_length(dims: Dims, extents: Dims, left: LazyGrid, right: LazyGrid) -> int | None:
    """A long sum with a small result is cut along its first axis, into parts whose operands stay in cache."""
    operands, first = left.typical_size + right.typical_size, typical(extents[0])
    wanted = -(-operands * left.dtype.size // _CACHE_BYTES)
    parts = min(first, 1 << (wanted - 1).bit_length(), operands // (4 * typical(product(dims))))
    return -(-first // parts) if parts > 1 and typical(product(extents)) >= 2048 else None


def _tiled(
    lowerer: Lowerer, dims: Dims, extents: Dims, left: Factor, right: Factor, length: int | None
) -> LazyGrid:
    """With a `length`, the result has one more leading axis: the parts of the sum."""
    op = lowerer.table.op

    def fill(buffer: Buffer) -> None:
        tile, load_left, load_right = _arrange(lowerer, dims, extents, left, right, may_fold=length is None)

        def value(index: Index) -> Expr:
            own: Dims = (*extents[:-1], extents[-1] // tile.fold)
            start: Dim = 0
            if length is not None:
                start, index = index[0] * length, index[1:]
                own = length if own[0] % length == 0 else least(length, own[0] - start), *own[1:]
            inner, summed = fresh_index(own)
            inner = start + inner[0], *inner[1:]
            operands = load_left(index, (*inner[:-1], inner[-1] * tile.fold)), load_right(index, inner)
            return lowerer.pool.make("contract", buffer.dtype, operands, (tile, tuple(summed)))

        lowerer.add(Stage(buffer.dims, value, buffer, None, [op]))

    sources = [(grid, _REREAD * grid.typical_size) for grid, _ in (left, right)]
    parts = () if length is None else (ceil_div(extents[0], length),)
    return lowerer.filled(left[0].dtype, (*parts, *dims), sources, fill)


def _arrange(
    lowerer: Lowerer, dims: Dims, extents: Dims, left: Factor, right: Factor, may_fold: bool
) -> tuple[Tile, Loads, Loads]:
    """The tile, and the two operands in the layout that it reads."""
    (index, variables), (inner, summed) = fresh_index(dims), fresh_index(extents)
    load_left = _linear_loads(lowerer, left, index, inner)
    load_right: Loads = lambda i, k: right[0][right[1](i, k)]
    left_offset, source = load_left(index, inner).data[1], load_right(index, inner)
    own_axes = tuple(
        size if variables_of(at) & source.variables else 1 for at, size in zip(index, dims, strict=True)
    )[:-1]
    runs, rows_at = row_run(variables[:-1], left_offset, flatten(index[:-1], own_axes))
    rows = 1 if rows_at is None else product(variable.extent for variable in runs[rows_at])
    uses = typical(product(dims[:-1])) // typical(product(own_axes))
    folds = [1]
    if may_fold and uses >= 256 and extents[-1] != 1 and stride(left_offset, summed[-1]) == 1:
        folds += [fold for fold in (2, 4) if extents[-1] % fold == 0]
    tile = choose_tile(rows, dims[-1], source.dtype.size, folds)
    if not _should_pack(source, variables[-1], tile, uses, typical(product(extents))):
        return tile, load_left, load_right
    terms = (*extents[:-1], extents[-1] // tile.fold)
    tile = replace(tile, panel_stride=product(extents) * tile.width)
    return tile, load_left, _pack(lowerer, own_axes, dims[-1], terms, load_right, tile, source.dtype)


def _is_linear_load(value: Expr) -> bool:
    return value.kind == "load" and _is_linear(value.data[1])


def _linear_loads(lowerer: Lowerer, factor: Factor, index: Index, inner: Index) -> Loads:
    """The factor's elements as loads with constant strides, from a copy if its own are not."""
    grid, at = factor
    if not _is_linear_load(grid[at(index, inner)]):
        grid = lowerer.of_buffer(lowerer.in_memory(grid))
    return lambda index, inner: grid[at(index, inner)]


def _should_pack(source: Expr, column: Variable, tile: Tile, uses: int, terms: int) -> bool:
    """`uses` is how many rows meet each element of the right operand."""
    if tile.fold > 1 or not _is_linear_load(source) or stride(source.data[1], column) != 1:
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
    lowerer: Lowerer, outer: Dims, columns: Dim, terms: Dims, load: Loads, tile: Tile, dtype: DType
) -> Loads:
    """Copy the right operand to [outer, panel, terms, column, fold]. Columns past the last are left unset."""
    width, split = tile.width, len(outer)
    packed = Buffer(dtype, (*outer, ceil_div(columns, width), *terms, width, tile.fold))
    whole = columns // width

    def element(first: Dim, index: Index) -> Any:
        panel, *inner, last, column, folded = index[split:]
        return load((*index[:split], (first + panel) * width + column), (*inner, last * tile.fold + folded))

    def place(first: Dim, index: Index) -> Dim:
        return flatten((*index[:split], first + index[split], *index[split + 1 :]), packed.dims)

    for first, panels, count in (0, whole, width), (whole, 1, columns - whole * width):
        if isinstance(columns, Poly) or panels * count:
            value, where = functools.partial(element, first), functools.partial(place, first)
            lowerer.add(Stage((*outer, panels, *terms, count, tile.fold), value, packed, where, ["pack"]))
    return lambda index, inner: lowerer.pool.load(
        packed, flatten((*index[:-1], 0, *inner, 0, 0), packed.dims)
    )

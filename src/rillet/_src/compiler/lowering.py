"""The compiler's side of `core.lowering`: ops describe grids, and those that go to memory become stages."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillet._src.compiler import contraction
from rillet._src.compiler.expr import Buffer, Expr, walk
from rillet._src.compiler.grids import GridTable, LazyGrid
from rillet._src.compiler.poly import (
    Poly,
    Position,
    Symbol,
    flatten,
    fresh_index,
    is_nonnegative,
    reindex,
    typical,
)
from rillet._src.compiler.reduction import COMBINERS, identity_of
from rillet._src.compiler.stage import Check, Stage
from rillet._src.core import dtypes
from rillet._src.core.dims import BadInput, Dim, Dims, ceil_div, is_static, least, product
from rillet._src.core.dtypes import DType
from rillet._src.core.inference import failure
from rillet._src.core.locations import located
from rillet._src.core.lowering import Combiner, Index
from rillet._src.core.scalar import Number, Scalar, select, working_dtype
from rillet._src.core.spec import Array, Spec
from rillet._src.core.table import lookup

_UNROLLED_TERMS = 9  # a window this small is plain arithmetic, and fuses as such
_SPLIT_TERMS = 1 << 15  # a reduction this long, to few results, is cut into parts for the threads
_PARTS = 16
_MANY = 1e6

Place = Callable[[Index], Sequence[Dim]]
Factor = tuple[LazyGrid, Callable[[Index, Index], Sequence[Dim]]]


class Lowerer:
    def __init__(self) -> None:
        self.table = GridTable()
        self.pool = self.table.pool
        self.outputs: Sequence[Spec] = ()
        self.checks: list[LazyGrid] = []
        self.stages: list[Stage] = []
        self._padded: dict[Any, LazyGrid] = {}

    def for_op(self, name: str, outputs: Sequence[Spec]) -> Lowerer:
        """The same program, as one op sees it. Its functions run long after the op has been lowered."""
        self.table.op = name
        view = copy.copy(self)
        view.outputs = outputs
        return view

    @property
    def dims(self) -> Dims:
        return self.outputs[0].dims

    def constant(self, value: Number, dtype: DType) -> Expr:
        return self.pool.constant(value, dtype)

    def number(self, value: Dim, dtype: DType) -> Scalar:
        if isinstance(value, int):
            return self.constant(value, dtype)
        return self.pool.make("number", dtypes.int64, (), value).cast(dtype)

    def position(self, value: Scalar, extent: Dim) -> Dim:
        return Position(value, extent).poly

    def within(
        self, ranges: Sequence[tuple[Dim, Dim, Dim]], inside: Callable[[], Scalar], outside: Scalar
    ) -> Scalar:
        if any(is_nonnegative(start - 1 - at) or is_nonnegative(at - stop) for at, start, stop in ranges):
            return outside
        open_ = tuple(
            r for r in ranges if not (is_nonnegative(r[0] - r[1]) and is_nonnegative(r[2] - 1 - r[0]))
        )
        return self.pool.make("within", outside.dtype, (inside(), outside), open_) if open_ else inside()

    def of_buffer(self, buffer: Buffer) -> LazyGrid:
        grid = LazyGrid(self.table, buffer.dtype, buffer.dims)
        grid.buffer = buffer
        return grid

    def of_value(self, value: Array, dtype: DType) -> LazyGrid:
        """Known contents, among which there may be symbols."""
        if dtype.is_integer and value.dtype == object:

            def element(index: Index) -> Scalar:
                position = self.number(flatten(index, value.shape), dtypes.int64)
                first, *others = (self.number(item, dtype) for item in value.flat)
                for at, item in enumerate(others, 1):
                    first = select(position.equal(at), item, first)
                return first

            return self.map(value.shape, element)
        if value.dtype != object and value.size and not dtype.is_complex and _is_uniform(value):
            return self.map(value.shape, lambda index: self.constant(value.flat[0], dtype))
        array = np.require(value, requirements=["C", "A"])
        return self.of_buffer(Buffer(dtype, value.shape, "constant", array, invariant=True))

    def map(self, dims: Dims, element: Callable[[Index], Any], times: float = 1) -> LazyGrid:
        value, sources, work = self.table.probe(dims, element)
        return LazyGrid(self.table, value.dtype, dims, element, [(source, times) for source in sources], work)

    def reshape(self, grid: LazyGrid, dims: Dims) -> LazyGrid:
        dims = tuple(dims)
        return (
            grid if dims == grid.dims else self.map(dims, lambda index: grid[reindex(index, dims, grid.dims)])
        )

    def stored(self, grid: LazyGrid) -> LazyGrid:
        grid.stored = True
        return grid

    def converted(self, grid: LazyGrid, dtype: DType) -> LazyGrid:
        return grid if grid.dtype is dtype else self.map(grid.dims, lambda index: grid[index].cast(dtype))

    def reduce(
        self, how: Combiner, dims: Dims, extents: Dims, term: Callable[[Index, Index], Scalar]
    ) -> LazyGrid:
        dims, extents = tuple(dims), tuple(extents)
        dtype = self.table.probe(dims, lambda index: term(index, fresh_index(extents)[0]))[0].dtype
        wide: Callable[[Index, Index], Scalar] = lambda index, inner: term(index, inner).widened()
        return self.converted(self._reduce(how, dims, extents, wide, working_dtype(dtype)), dtype)

    def _reduce(
        self, how: Combiner, dims: Dims, extents: Dims, term: Callable[[Index, Index], Scalar], dtype: DType
    ) -> LazyGrid:
        count = product(extents)
        if count == 0:
            return self.map(dims, lambda index: self.constant(identity_of(how, dtype), dtype))
        if is_static(extents) and count <= self._most_unrolled(dims, extents, term):
            window = list(np.ndindex(*map(int, extents)))
            return self.map(
                dims, lambda index: functools.reduce(COMBINERS[how], [term(index, i) for i in window])
            )
        size = typical(product(dims))
        if size * typical(count) >= _SPLIT_TERMS and size <= 256 and typical(count) >= 16 * _PARTS:
            axis = next(axis for axis, extent in enumerate(extents) if extent != 1 and typical(extent) > 1)
            return self._reduce_in_parts(how, dims, extents, term, axis)
        return self._reduction(how, dims, lambda index: extents, term, typical(count))

    def _most_unrolled(self, dims: Dims, extents: Dims, term: Callable[[Index, Index], Scalar]) -> int:
        sample = self.table.probe(dims, lambda index: term(index, fresh_index(extents)[0]))[0]
        if not is_static(dims) and any(node.kind == "within" for node in walk([sample])):
            return 1  # each term would keep all of its bounds checks
        return _UNROLLED_TERMS if len(extents) > 1 else 4

    def _reduce_in_parts(
        self, how: Combiner, dims: Dims, extents: Dims, term: Callable[[Index, Index], Scalar], axis: int
    ) -> LazyGrid:
        whole = extents[axis]
        length: Dim = 1 if typical(whole) <= 4 * _PARTS else ceil_div(whole, _PARTS)
        parts = ceil_div(whole, length)

        def part_extents(index: Index) -> Dims:
            own = length if parts * length == whole else least(length, whole - index[0] * length)
            return *extents[:axis], own, *extents[axis + 1 :]

        def part_term(index: Index, inner: Index) -> Scalar:
            return term(index[1:], (*inner[:axis], index[0] * length + inner[axis], *inner[axis + 1 :]))

        terms = typical(product(extents)) / typical(parts)
        return self.combined(how, self._reduction(how, (parts, *dims), part_extents, part_term, terms))

    def combined(self, how: Combiner, parts: LazyGrid) -> LazyGrid:
        """Partial results, combined along their first axis."""
        term: Callable[[Index, Index], Scalar] = lambda index, inner: parts[(*inner, *index)]
        if parts.dims[0] in (1, 2, 3, 4):
            return self._reduce(how, parts.dims[1:], parts.dims[:1], term, parts.dtype)
        return self._reduction(
            how, parts.dims[1:], lambda index: parts.dims[:1], term, typical(parts.dims[0])
        )

    def _reduction(
        self,
        how: Combiner,
        dims: Dims,
        extents: Callable[[Index], Dims],
        term: Callable[[Index, Index], Scalar],
        count: float,
    ) -> LazyGrid:
        def element(index: Index) -> Scalar:
            inner, variables = fresh_index(extents(index))
            value = term(index, inner)
            return (
                self.pool.make("reduce", value.dtype, (value,), (how, tuple(variables)))
                if variables
                else value
            )

        return self.stored(self.map(dims, element, count))

    def contract(self, dims: Dims, extents: Dims, left: Factor, right: Factor) -> LazyGrid:
        return contraction.lower(self, tuple(dims), tuple(extents), left, right)

    def filled(
        self,
        dtype: DType,
        dims: Dims,
        sources: Sequence[tuple[LazyGrid, float]],
        fill: Callable[[Buffer], object],
    ) -> LazyGrid:
        """A grid whose stages `fill` makes. Each source comes with how many of its elements are read."""
        size = typical(product(dims))
        grid = LazyGrid(self.table, dtype, dims, None, [(source, reads / size) for source, reads in sources])
        grid.fill = fill
        return grid

    def assemble(self, dims: Dims, pieces: Sequence[tuple[LazyGrid, Place]]) -> LazyGrid:
        dtype = pieces[0][0].dtype
        pieces = [(piece, place) for piece, place in pieces if piece.typical_size]

        def fill(buffer: Buffer) -> None:
            for piece, place in pieces:
                self.add_stage(piece, buffer, functools.partial(_offset, place, buffer.dims))

        return self.filled(dtype, dims, [(piece, piece.typical_size) for piece, _ in pieces], fill)

    def padded(self, grid: LazyGrid, paddings: Sequence[tuple[Dim, Dim]], fill: Scalar) -> LazyGrid:
        if all(before == 0 and after == 0 for before, after in paddings):
            return grid
        key = grid, fill, *map(tuple, paddings)  # a convolution and its filter's gradient pad alike
        if key not in self._padded:
            self._padded[key] = self._with_border(grid, paddings, fill)
        return self._padded[key]

    def _with_border(self, grid: LazyGrid, paddings: Sequence[tuple[Dim, Dim]], fill: Scalar) -> LazyGrid:
        dims = tuple(before + size + after for size, (before, after) in zip(grid.dims, paddings, strict=True))
        corner = [before for before, _ in paddings]
        pieces: list[tuple[LazyGrid, Place]] = [(grid, functools.partial(_shifted, corner))]
        for axis, (before, after) in enumerate(paddings):
            for start, width in (0, before), (before + grid.dims[axis], after):
                border = self.map((*grid.dims[:axis], width, *dims[axis + 1 :]), lambda index: fill)
                origin = [*corner[:axis], start] + [0] * (len(dims) - axis - 1)
                pieces.append((border, functools.partial(_shifted, origin)))
        return self.assemble(dims, pieces)

    def scatter(self, how: Combiner | None, base: LazyGrid, updates: LazyGrid, place: Place) -> LazyGrid:
        if not updates.typical_size:
            return base
        dtype = base.dtype
        wide = working_dtype(dtype)
        start = self.converted(base, wide)
        _, indices, _ = self.table.probe(
            updates.dims, lambda i: self.number(_offset(place, base.dims, i), dtypes.int64)
        )

        def fill(buffer: Buffer) -> None:
            offset = functools.cache(functools.partial(_offset, place, buffer.dims))

            def value(index: Index) -> Scalar:
                update = updates[index].cast(wide)
                return (
                    update if how is None else COMBINERS[how](self.pool.load(buffer, offset(index)), update)
                )

            first = self.add_stage(start, buffer)
            self.add(Stage(updates.dims, value, buffer, offset, [op], in_order=True, after=[first]))

        op, count = self.table.op, updates.typical_size
        sources = [(start, start.typical_size), (updates, count), *((grid, count) for grid in indices)]
        return self.converted(self.filled(wide, base.dims, sources, fill), dtype)

    def check(
        self,
        dims: Dims,
        bad: Callable[[Index], Scalar],
        operands: Sequence[LazyGrid],
        report: Callable[..., Any],
    ) -> None:
        if product(dims) == 0:
            return
        faults, op, origin = self.map(dims, bad), self.table.op, self.table.origin

        def named_report(*arrays: Array) -> None:
            try:
                report(*arrays)
            except BadInput as fault:
                raise located(failure(lookup(op), fault), origin) from None

        def fill(unused: Buffer) -> None:
            if faults[fresh_index(dims)[0]].known is not False:
                self.add_stage(faults, Check([self.in_memory(operand) for operand in operands], named_report))

        sources = [
            (faults, faults.typical_size),
            *((operand, _MANY * operand.typical_size) for operand in operands),
        ]
        self.checks.append(self.filled(dtypes.bool_, (), sources, fill))

    def add_stage(
        self, grid: LazyGrid, target: Buffer | Check, place: Callable[[Index], Dim] | None = None
    ) -> Stage:
        """Copy a grid's elements to `target`."""
        return self.add(
            Stage(grid.dims, grid.__getitem__, target, place, [] if grid.stored else grid.inlined_ops())
        )

    def add(self, stage: Stage) -> Stage:
        self.stages.append(stage)
        if isinstance(stage.target, Buffer) and stage.target.role == "temporary":
            target = stage.target
            so_far = target.invariant if len(target.writers) > 1 else is_static(target.dims)
            target.invariant = so_far and _is_invariant(stage)
        return stage

    def underlying(self, grid: LazyGrid) -> Buffer | None:
        """The buffer that holds exactly this grid's elements, in order, if there is one."""
        index = fresh_index(grid.dims)[0]
        value = grid.buffer or grid[index]
        if isinstance(value, Buffer):
            return value
        if value.kind == "load" and value.data[1] == flatten(index, grid.dims):
            buffer: Buffer = value.data[0]
            return buffer if buffer.size == product(grid.dims) else None
        return None

    def in_memory(self, grid: LazyGrid) -> Buffer:
        """Memory with this grid's elements and extents, copied there if need be."""
        buffer = self.underlying(grid)
        if buffer is None or buffer.dims != grid.dims:
            buffer = Buffer(grid.dtype, grid.dims)
            if grid.typical_size:
                self.add_stage(grid, buffer)
        return buffer

    def make_stages(self, roots: Sequence[LazyGrid]) -> None:
        """Give a buffer and stages to each grid that `roots` and the checks need in memory."""
        for grid in self.table.decide([*roots, *self.checks]):
            if grid.stored and grid.buffer is None:
                buffer = Buffer(grid.dtype, grid.dims)
                if grid.fill is not None:
                    grid.fill(buffer)
                elif grid.element is not None and grid.typical_size:
                    self.add(Stage(grid.dims, grid.element, buffer, None, grid.inlined_ops()))
                grid.buffer = buffer


def _is_invariant(stage: Stage) -> bool:
    """Whether it gives the same in every call, whatever the symbols."""
    body = stage.body
    inner = [variable.extent for node in body.reductions for variable in node.data[1]]
    polys = [index for index in body.indices if isinstance(index, Poly)]
    return (
        all(buffer.invariant or buffer is stage.target for buffer, _ in body.loads)
        and is_static((*body.dims, *inner))
        and not any(isinstance(atom, Symbol) for poly in polys for atom in poly.atoms())
    )


def _is_uniform(value: Array) -> bool:
    """Whether all elements have the same bits."""
    first = value.flat[0].tobytes()
    return bool(value.flat[-1].tobytes() == first and value.tobytes() == first * value.size)


def _offset(place: Place, dims: Dims, index: Index) -> Dim:
    return flatten(place(index), dims)


def _shifted(origin: Sequence[Dim], index: Index) -> Index:
    return tuple(start + position for start, position in zip(origin, index, strict=True))

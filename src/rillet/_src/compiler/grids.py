"""Lazy tensors, and the choice of which of them go to memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillet._src.compiler.expr import Buffer, Expr, ExprPool, walk, work_of
from rillet._src.compiler.poly import flatten, fresh_index, is_pinned_to_one, typical
from rillet._src.core.dims import Dim, Dims, product
from rillet._src.core.dtypes import DType
from rillet._src.core.locations import Origin
from rillet._src.core.lowering import Index

_MAX_DEPTH = 32  # of grids evaluated inside one another, for Python's stack and LLVM's time
_MAX_WORK = 400
_REREAD = 1.5  # arithmetic is stored once each element would otherwise be computed this many times


class GridTable:
    """All the grids of a program, in the order that they were made."""

    def __init__(self) -> None:
        self.pool = ExprPool()
        self.grids: list[LazyGrid] = []
        self.op = ""
        self.origin: Origin = None
        """The op being lowered, and the user's line that it came from."""
        self._any_index = functools.cache(lambda dims: fresh_index(dims)[0])
        self.probing = True
        """While set, elements are opaque operands: nothing is inlined until all readers are known."""

    def probe(self, dims: Dims, element: Callable[[Index], Any]) -> tuple[Expr, list[LazyGrid], int]:
        """One element, the grids that it reads (once per distinct index) and its own work."""
        was, self.probing = self.probing, True
        value = element(self._any_index(tuple(dims)))
        self.probing = was
        nodes = list(walk([value]))
        return value, [node.data[0] for node in nodes if node.kind == "operand"], work_of(nodes)

    def decide(self, roots: Sequence[LazyGrid]) -> list[LazyGrid]:
        """The grids that `roots` need, in order, with `stored` set on those that go to memory."""
        reads: dict[LazyGrid, float] = {}
        for root in roots:
            reads[root] = reads.get(root, 0) + root.typical_size
        for grid in reversed(self.grids):
            if grid in reads:
                grid.stored |= not grid.cheap and reads[grid] >= _REREAD * grid.typical_size
                evaluations = grid.typical_size if grid.stored else reads[grid]
                for source, times in grid.sources:
                    reads[source] = reads.get(source, 0) + evaluations * times
        live = [grid for grid in self.grids if grid in reads]
        inlined: dict[LazyGrid, tuple[int, int]] = {}
        for grid in live:
            below = [inlined[source] for source, _ in grid.sources if not source.stored]
            depth, work = 1 + max([d for d, _ in below], default=0), grid.work + sum(w for _, w in below)
            inlined[grid] = depth, work
            grid.stored |= depth > _MAX_DEPTH or work > _MAX_WORK
        self.probing = False
        return live


class LazyGrid:
    """A `core.lowering.Grid`: a function from an index to an expression, until it is given a buffer."""

    def __init__(
        self,
        table: GridTable,
        dtype: DType,
        dims: Dims,
        element: Callable[[Index], Any] | None = None,
        sources: Sequence[tuple[LazyGrid, float]] = (),
        work: int = 0,
    ) -> None:
        self.table, self.dtype, self.dims, self.element, self.work = table, dtype, tuple(dims), element, work
        self.sources = sources
        """What it reads, and how many elements of that for each of its own."""
        self.op = table.op
        self.stored = element is None
        self.buffer: Buffer | None = None
        self.fill: Callable[[Buffer], object] | None = None
        """Makes the stages that write its buffer, if one plain stage will not do."""
        self.contents: Any = None
        """Its elements, if they are known."""
        self.typical_size = typical(product(self.dims))
        self.uniform: bool = all(s.typical_size == 1 or (s.uniform and not s.stored) for s, _ in sources)
        self.cheap = work == 0 or (self.uniform and work <= 4 and self.typical_size > 1)
        self._elements: dict[Index, Expr] = {}
        table.grids.append(self)

    def integers(self) -> Dims:
        return tuple(self.contents.ravel().tolist())

    def __getitem__(self, index: Sequence[Dim] | Dim) -> Expr:
        given = index if isinstance(index, Sequence) else (index,)
        index = tuple(0 if size == 1 else position for position, size in zip(given, self.dims, strict=True))
        pool = self.table.pool
        if self.typical_size == 0:
            return pool.constant(0, self.dtype)  # never used, but it may stand in a branch that is not taken
        if self.element is not None and not self.sources and not self.work and not self.stored:
            return self.element(index)  # type: ignore[no-any-return]  # a constant, which formulas may look at
        if self.table.probing:
            operands = tuple(pool.make("number", self.dtype, (), position) for position in index)
            return pool.make("operand", self.dtype, operands, (self,))
        if self.buffer is not None:
            return pool.load(self.buffer, flatten(index, self.dims))
        if index not in self._elements:
            assert self.element is not None
            self._elements[index] = self.element(index)
        return self._elements[index]

    def broadcast_at(self, index: Sequence[Dim]) -> Expr:
        own = zip(index[len(index) - len(self.dims) :], self.dims, strict=True)
        return self[[0 if is_pinned_to_one(size) else position for position, size in own]]

    def inlined_ops(self) -> list[str]:
        """The names of the ops whose arithmetic a stage for this grid would do."""
        found, pending = {self}, [self]
        for grid in pending:
            fresh = {source: None for source, _ in grid.sources if not source.stored and source not in found}
            found.update(fresh)
            pending += fresh
        return [grid.op for grid in pending[::-1] if grid.work or grid is self]

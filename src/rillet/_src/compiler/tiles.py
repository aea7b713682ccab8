"""The function for a contraction: register tiles, each followed by the stages fused onto it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rillet._src.compiler.contraction import Tile, row_run
from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.language import Integer, Pointer, smaller
from rillet._src.compiler.nests import Loop, NestWriter
from rillet._src.compiler.poly import stride, typical
from rillet._src.compiler.stage import coalesce
from rillet._src.core.dims import Dim

_STREAMED_BYTES = 256 << 10  # a right operand above this is taken a panel at a time
_UNCACHED_BYTES = 1 << 20
_ROWS_AHEAD = 12
_EPILOGUE_VECTORS = 4  # LLVM makes poor code of masks over more, unless they are a power of two


class TileWriter(NestWriter):
    def write(self) -> None:
        body = self.body
        self.node = body.reductions[0]
        self.tile: Tile = self.node.data[0]
        self.left, self.right = (operand.data for operand in self.node.operands)
        runs, rows_at = row_run(body.variables[:-1], self.left[1], self.right[1])
        outer = self.loops_over(runs)
        row_loops = [loop for loop in outer if rows_at is not None and loop.runs == [runs[rows_at]]]
        for loop in outer:  # the fused stages may tell apart axes that the two operands do not
            loop.runs = [part for run in loop.runs for part in coalesce(run, body.indices)]
        self.down = row_loops[0] if row_loops else None
        self.height = self.tile.rows if self.down else 1
        self.across = Loop([body.variables[-1:]], self.tile.width)
        if self.down:
            self.down.step = self.height
            if self.down.share is not None and typical(self.down.share) < 4 * self.height:
                self.grain = self.height // math.gcd(self.height, typical(self.down.share))
            outer = [loop for loop in outer if loop is not self.down]
        batches = [loop for loop in outer if any(stride(self.right[1], run[-1]) != 0 for run in loop.runs)]
        rows = [loop for loop in outer if not any(loop is batch for batch in batches)] + row_loops
        right_bytes = typical(body.terms * self.across.extent) * self.node.dtype.size
        # A thread keeps to its own columns of large weights, both to read them and to update them.
        updates = any(
            isinstance(i.stage.target, Buffer) and i.stage.target.role == "variable" for i in body.items
        )
        by_columns = updates or self.right[0].typical_bytes > self.left[0].typical_bytes
        self.share_out([*batches, self.across, *rows] if by_columns else [*batches, *rows, self.across])
        streamed = right_bytes > _STREAMED_BYTES
        self.spilled = self.f.scratch(
            self.node.dtype, (self.height * self.tile.vectors + self.tile.fold) * self.tile.lanes
        )
        self.corner: dict[int, tuple[Integer, Integer]] = {}
        for _ in self._tiles([*batches, self.across, *rows] if streamed else [*batches, *rows, self.across]):
            self._write_tile()

    def _tiles(self, loops: Sequence[Loop]) -> Iterator[None]:
        if not loops:
            yield
        elif loops[0] is self.across or loops[0] is self.down:
            start, stop = self.limits(loops[0])
            for position in self.f.range(start, stop, loops[0].step):
                self.corner[id(loops[0])] = position, stop
                yield from self._tiles(loops[1:])
        else:
            for _ in self.run_loops(loops[:1]):
                yield from self._tiles(loops[1:])

    def _is_exact(self, loop: Loop) -> bool:
        whole: Dim = loop.extent if self.rows is None or loop.share is None else loop.share
        return isinstance(whole, int) and whole % loop.step == 0

    def _write_tile(self) -> None:
        e, f, tile = self.e, self.f, self.tile
        column, columns = self.corner[id(self.across)]
        row, rows = self.corner[id(self.down)] if self.down else (0, 1)
        exact_rows = self.down is None or self._is_exact(self.down)
        count = None if self._is_exact(self.across) else columns - column
        totals = self._multiply(row, None if exact_rows else rows - 1 - row, column, count)
        for number, total in enumerate(totals):
            self.spilled.at(number * tile.lanes).store(total)
        # A loop over the tile's rows keeps the fused stages' code short, and costs a store and a load each.
        for line in f.range(0, self.height if exact_rows else smaller(self.height, rows - row)):
            for start in range(0, tile.width, _EPILOGUE_VECTORS * tile.lanes):
                width = min(_EPILOGUE_VECTORS * tile.lanes, tile.width - start)
                lanes = width if width & (width - 1) == 0 else -(-width // tile.lanes) * tile.lanes
                used = width if count is None else smaller(count - start, width)
                for _ in e.at_lanes(self.across.runs[0], column + start, lanes, used):
                    if self.down:
                        e.bind_apart(self.down.runs, row + line)
                    e.define(self.node, self._sums(line * tile.width + start, lanes))
                    self.finish_elements()

    def _sums(self, first: Integer, lanes: int) -> Any:
        sums = self.spilled.at(first * self.tile.fold).load(lanes * self.tile.fold)
        while sums.lanes > lanes:
            sums = sums.shuffle(range(0, sums.lanes, 2)) + sums.shuffle(range(1, sums.lanes, 2))
        return sums

    def _multiply(
        self, row: Integer, last_line: Integer | None, column: Integer, count: Integer | None
    ) -> list[Any]:
        """One tile's sums. Rows past `last_line` repeat it, and columns past `count` are not read."""
        e, f, tile = self.e, self.f, self.tile
        summed = self.node.data[1]
        runs = coalesce(summed, [self.left[1], self.right[1]])
        with e.scope():
            for run in runs:
                e.bind(run, 0)
            e.bind(self.across.runs[0], column)
            if self.down:
                e.bind_apart(self.down.runs, row)
            left, right = (e.base(buffer).at(e.index(offset)) for buffer, offset in (self.left, self.right))
        if tile.panel_stride is not None:
            right = right.at(column * e.index(tile.panel_stride // tile.width))
        pitch = self._stride(self.left[1], self.down.runs[-1]) if self.down else 0
        lines = [
            left.at((n if last_line is None else smaller(n, last_line)) * pitch) for n in range(self.height)
        ]
        masks = [self._column_mask(vector, count) for vector in range(tile.vectors)]
        totals = [f.constant(0, self.node.dtype).splat(tile.lanes)] * (self.height * tile.vectors)

        # The processor does not foresee steps from one row of a large, unpacked matrix to the next.
        step = self._stride(self.right[1], runs[-1]) if runs else 0
        is_far = (
            self.right[0].typical_bytes > _UNCACHED_BYTES and isinstance(step, int) and step > 2 * tile.width
        )
        ahead = _ROWS_AHEAD * step if is_far else 0

        def add_terms(depth: int, lefts: Sequence[Pointer], right: Pointer, shift: Integer) -> None:
            if depth < len(runs):
                run = runs[depth]
                for k in f.range(0, e.extent(run), 1, totals):
                    moved = right.at(k * self._stride(self.right[1], run))
                    add_terms(depth + 1, lefts, moved, shift + k * self._stride(self.left[1], run))
                return
            vectors = [right.at(n * tile.lanes).load(tile.lanes, mask) for n, mask in enumerate(masks)]
            for n in range(tile.vectors if ahead else 0):
                right.at(ahead + n * tile.lanes).prefetch()
            for line, start in enumerate(lefts):
                factor = start.at(shift).load_repeated(tile.fold, tile.lanes)
                for n, vector in enumerate(vectors, line * tile.vectors):
                    totals[n] = factor.fma(vector, totals[n])

        add_terms(0, lines, right, 0)
        return totals

    def _stride(self, offset: Dim, run: Sequence[Any]) -> Integer:
        step = stride(offset, run[-1])
        assert step is not None
        return self.e.index(step)

    def _column_mask(self, vector: int, count: Integer | None) -> Any:
        tile, columns = self.tile, self.across.extent
        end = (vector + 1) * tile.lanes
        if (
            tile.panel_stride is not None
            or count is None
            or (isinstance(columns, int) and columns % tile.width >= end)
        ):
            return None
        return self.f.lanes_between(0, count - vector * tile.lanes, tile.lanes)

"""The function for one nest: its loops, how they are shared among threads, and its stores."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rillet._src.compiler.driver import Frame
from rillet._src.compiler.evaluator import Evaluator
from rillet._src.compiler.expr import Buffer, Expr
from rillet._src.compiler.fusion import Nest, row_axes
from rillet._src.compiler.language import Integer, smaller
from rillet._src.compiler.poly import Variable, stride, typical, variables_of, varying_in
from rillet._src.compiler.stage import Check, coalesce
from rillet._src.compiler.target import Target
from rillet._src.core.dims import Dim, ceil_div, product

_MAX_INLINED_FORMULAS = 8


@dataclass
class Loop:
    """One run of variables or, for rows that some index does not treat as one, several."""

    runs: list[list[Variable]]
    step: int = 1
    """It advances by this much, and is cut among threads at multiples of it."""
    share: Dim | None = None
    """If the function's range of units applies to this loop, how far one unit takes it."""

    @property
    def extent(self) -> Dim:
        return product(variable.extent for run in self.runs for variable in run)


class NestWriter:
    """Writes a nest of pointwise stages and reductions. Unless it is alone, its kernel has `rows`."""

    def __init__(
        self, nest: Nest, rows: Dim | None, kept: Collection[Buffer], target: Target, threads: int
    ) -> None:
        self.nest, self.body, self.rows, self.kept, self.threads = nest, nest.body, rows, kept, threads
        sizes = [node.dtype.size for node in self.body.nodes if node.kind != "number"]
        self.e = Evaluator(target, max([4, *sizes]))
        self.e.shares_formulas = sum(node.kind == "call" for node in self.body.nodes) > _MAX_INLINED_FORMULAS
        self.f = self.e.f
        self.units: Dim = 1 if rows is None else rows
        self.grain = 1
        """It is quickest on a multiple of this many units."""

    def loops_over(self, runs: Sequence[list[Variable]]) -> list[Loop]:
        """In a kernel of several nests, the first loop covers the rows."""
        loops = [Loop([run]) for run in runs]
        if self.rows is None or self.rows == 1:
            return loops
        axes = row_axes(self.body.dims, self.rows)
        in_rows = frozenset().union(*map(variables_of, self.body.index[:axes]))
        leading = [run for run in runs if run[0] in in_rows]
        share = product(variable.extent for variable in leading[-1] if variable not in in_rows)
        return [Loop(leading, share=share), *loops[len(leading) :]]

    def share_out(self, loops: Sequence[Loop]) -> None:
        """Cut a lone nest along the first loop that gives the threads about equal work."""
        loops = [loop for loop in loops if not varying_in(loop.extent)]
        if self.rows is not None or not loops or any(stage.in_order for stage in self.nest.members):
            return

        def idle(loop: Loop) -> float:
            extent = typical(loop.extent)
            longest = min(extent, -(-extent // (loop.step * self.threads)) * loop.step)
            # An extent that varies may well be small, as a batch is.
            return max(0.04, 1 - extent / (longest * self.threads)) + 0.02 * (
                not isinstance(loop.extent, int)
            )

        chosen = min(loops, key=idle)
        chosen.share, self.units = chosen.step, ceil_div(chosen.extent, chosen.step)

    def limits(self, loop: Loop) -> tuple[Integer, Integer]:
        extent = self.e.index(loop.extent)
        if loop.share is None:
            return 0, extent
        share = self.e.index(loop.share)
        return self.e.first * share, smaller(self.e.last * share, extent)

    def run_loops(self, loops: Sequence[Loop]) -> Iterator[None]:
        if not loops:
            yield
            return
        for position in self.f.range(*self.limits(loops[0])):
            with self.e.scope():
                self.e.bind_apart(loops[0].runs, position)
                yield from self.run_loops(loops[1:])

    def finish_elements(self) -> None:
        """Compute every stage at the present index, and only then store: updates in place read old values."""
        e = self.e
        values = []
        for item in self.body.items:
            values.append(e.value(item.value))
            if isinstance(item.stage.target, Buffer) and item.stage.target.role != "variable":
                e.define(item.stage.target, values[-1])
        for item, value in zip(self.body.items, values, strict=True):
            target = item.stage.target
            if isinstance(target, Check):
                with self.f.when((value if e.mask is None else value & e.mask).any()):
                    self.f.pointer(self.f.parameters[0]).at(int(Frame.FAILED_CHECK)).store(e.slot(target))
            elif isinstance(target, Buffer) and target in self.kept:
                e.store(target, item.offset, value)

    def _unroll(self) -> int:
        """Vectors in flight: enough to hide latency, but not so many that registers spill or code swells."""
        body = self.body
        if isinstance(body.size, int) and typical(body.size * body.terms) < 2048:
            return 1
        return 4 if body.work < 300 and self.f.target.registers >= 32 else 2

    def write(self) -> None:
        e, body = self.e, self.body
        loops = self.loops_over(coalesce(body.variables, body.indices))
        if not loops or not self._can_vectorise(loops[-1]):
            self.share_out(loops)
            for _ in self.run_loops(loops):
                self.finish_elements()
            return
        *outer, inner = loops
        across = self._transposed_loop(outer, inner)
        inner.step = e.lanes_for(inner.extent, 1 if across else self._unroll())
        if across:
            across.step = inner.step
        self.share_out(loops)
        for _ in self.run_loops([loop for loop in outer if loop is not across]):
            if across:
                self._write_transposing(across, inner)
                continue
            whole = inner.extent if self.rows is None or inner.share is None else inner.share
            for _ in e.vectors(inner.runs[0], *self.limits(inner), inner.step, whole):
                self.finish_elements()

    def _can_vectorise(self, loop: Loop) -> bool:
        if self.nest.one_at_a_time or len(loop.runs) > 1:
            return False
        lane = loop.runs[0][-1]
        if any(lane in variables_of(v.extent) for node in self.body.reductions for v in node.data[1]):
            return False
        return all(stride(item.offset, lane) == 1 for item in self.body.items if item.stage.in_order)

    def _transposed_loads(self, loop: Loop, inner: Loop) -> list[Expr]:
        down, lane = loop.runs[0][-1], inner.runs[0][-1]
        written = {item.stage.target for item in self.body.items}
        return [
            node
            for node in self.body.nodes
            if node.kind == "load"
            and node.data[0] not in written
            and stride(node.data[1], down) == 1
            and stride(node.data[1], lane) not in (0, 1, -1, 2, None)
        ]

    def _transposed_loop(self, outer: Sequence[Loop], inner: Loop) -> Loop | None:
        """An outer loop along which some load is contiguous that `inner` would have to gather."""
        body = self.body
        if body.reductions or self.nest.alone or any(node.kind == "within" for node in body.nodes):
            return None
        if typical(body.size) < 1024 or typical(inner.extent) < 8 or not self.f.target.has_masked_loads:
            return None
        suits: Callable[[Loop], bool] = lambda loop: len(loop.runs) == 1 and typical(loop.extent) >= 8
        return next((loop for loop in outer if suits(loop) and self._transposed_loads(loop, inner)), None)

    def _write_transposing(self, across: Loop, inner: Loop) -> None:
        """Work on square blocks, which are loaded along `across` and turned in registers."""
        e, f, side = self.e, self.f, inner.step
        loads = self._transposed_loads(across, inner)
        turned = [f.scratch(node.dtype, side * side) for node in loads]
        (top_start, bottom), (left_start, right) = self.limits(across), self.limits(inner)
        for top in f.range(top_start, bottom, side):
            for left in f.range(left_start, right, side):
                for node, block in zip(loads, turned, strict=True):
                    lines: list[Any] = []
                    for _ in e.at_lanes(across.runs[0], top, side, bottom - top):
                        for line in range(side):
                            e.bind(inner.runs[0], smaller(left + line, right - 1))
                            lines.append(e.load(*node.data))
                    for line, vector in enumerate(_transposed(lines)):
                        block.at(line * side).store(vector)
                for row in f.range(top, smaller(top + side, bottom)):
                    for _ in e.at_lanes(inner.runs[0], left, side, right - left):
                        e.bind(across.runs[0], row)
                        for node, block in zip(loads, turned, strict=True):
                            e.define(node, block.at((row - top) * side).load(side))
                        self.finish_elements()


def _transposed(lines: list[Any]) -> list[Any]:
    """Interleaving the first half with the second, log2(n) times, transposes n vectors of n."""
    side, half = len(lines), len(lines) // 2
    picks = [[start + lane // 2 + lane % 2 * side for lane in range(side)] for start in (0, half)]
    for _ in range(side.bit_length() - 1):
        lines = [lines[line // 2].shuffle(picks[line % 2], lines[line // 2 + half]) for line in range(side)]
    return lines

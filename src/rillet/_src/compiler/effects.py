"""The end of a program: its outputs, its updates in place, and the order that those impose."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.grids import LazyGrid
from rillet._src.compiler.lowering import Lowerer
from rillet._src.compiler.poly import flatten
from rillet._src.compiler.stage import Stage
from rillet._src.core.dims import Dim
from rillet._src.core.lowering import Index


class Update(NamedTuple):
    """New contents for a variable or for a loop's state: all of it, or some rows from `row` on."""

    target: Buffer
    value: LazyGrid
    row: LazyGrid | None = None


def finish(
    lowerer: Lowerer, results: Sequence[LazyGrid], updates: Sequence[Update]
) -> tuple[list[Stage], list[Buffer]]:
    """The stages that the results, updates and checks need, in order, and a buffer for each result."""
    lowerer.table.op = ""
    updates = [update for update in updates if update.value.typical_size and update.target.typical_bytes]
    lowerer.make_stages([*results, *(grid for update in updates for grid in update[1:] if grid is not None)])
    outputs = [_output(lowerer, grid) for grid in results]
    targets = {update.target for update in updates}
    writes = [
        _write(lowerer, update) for update in [_made_safe(lowerer, update, targets) for update in updates]
    ]
    pending = [s for s in lowerer.stages if s.can_fail or any(b.role != "temporary" for b in s.written)]
    live = set(pending)
    for stage in pending:
        fresh = [needed for needed in stage.needs() if needed not in live]
        live.update(fresh)
        pending += fresh
    stages = [stage for stage in lowerer.stages if stage in live]
    _order_writes(stages, writes)
    return stages, outputs


def _output(lowerer: Lowerer, grid: LazyGrid) -> Buffer:
    buffer = lowerer.underlying(grid)
    if buffer is None or buffer.role != "temporary" or buffer.invariant:
        buffer = Buffer(grid.dtype, grid.dims, "output")
        if grid.typical_size:
            lowerer.add_stage(grid, buffer)
    buffer.role = "output"
    return buffer


def _made_safe(lowerer: Lowerer, update: Update, targets: Collection[Buffer]) -> Update:
    """An update that reads nothing which another could have half changed: such values are computed first."""

    def safe(grid: LazyGrid, own: Buffer | None) -> LazyGrid:
        body = Stage(grid.dims, grid.__getitem__, Buffer(grid.dtype, grid.dims)).body
        if not any(b in targets and (b is not own or offset != body.flat) for b, offset in body.loads):
            return grid
        lowerer.add_stage(grid, copy := Buffer(grid.dtype, grid.dims))
        return lowerer.of_buffer(copy)

    target, value, row = update
    return Update(target, safe(value, None if row else target), row and safe(row, None))


def _write(lowerer: Lowerer, update: Update) -> Stage:
    target, value, row = update
    if row is None:
        return lowerer.add_stage(value, target)
    position = lowerer.position(row[()], target.dims[0])
    place: Callable[[Index], Dim] = lambda index: flatten((position + index[0], *index[1:]), target.dims)
    return lowerer.add_stage(value, target, place)


def _order_writes(stages: Sequence[Stage], writes: Sequence[Stage]) -> None:
    """A variable is updated after everything has read it, and only if every check has passed."""
    checks = [stage for stage in stages if stage.can_fail]
    for earlier, later in itertools.pairwise(checks):
        later.after.append(earlier)
    first_write: dict[Buffer, Stage] = {}
    last_write: dict[Buffer, Stage] = {}
    for write in writes:
        (target,) = write.written
        write.after += [last_write[target]] if target in last_write else checks[-1:]
        first_write.setdefault(target, write)
        last_write[target] = write
    for stage in stages:
        for buffer in stage.read:
            if buffer in first_write and first_write[buffer] is not stage:
                first_write[buffer].after.append(stage)

"""What loops and branches share in native code.

Each body is specialised as a program of its own, whose inputs are views of its surroundings' memory.
What a loop carries, and what a branch gives, is updated in place like a variable.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rillet._src.compiler.effects import Update
from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.grids import LazyGrid
from rillet._src.compiler.inline import Listing
from rillet._src.compiler.lists import Lists, ListValue
from rillet._src.compiler.lowered import Lowered, NeedsHost, NeedsOrder, is_known
from rillet._src.compiler.stage import Control, Stage
from rillet._src.core import dtypes, errors
from rillet._src.core.backend import HOST_ONLY
from rillet._src.core.dims import Dims, differ
from rillet._src.core.dtypes import DType
from rillet._src.core.scope import tracing

if TYPE_CHECKING:
    from rillet._src.compiler.specialize import Specializer


def _numeric(dtype: DType) -> DType:
    if dtype.name in HOST_ONLY:
        raise NeedsHost(f"it carries {dtype.name} values")
    return dtype


class Region:
    """One control op from outside: its blocks, the values that they view, and the cells that they write."""

    def __init__(self, outer: Specializer, op: str) -> None:
        self.outer, self.op = outer, op
        self.blocks: list[tuple[Buffer | LazyGrid, list[Stage]]] = []
        self.viewed: dict[Buffer, LazyGrid] = {}
        self.cells: dict[Buffer, LazyGrid | None] = {}
        """With the value that each starts from, if it needs one."""
        self.variables: dict[Buffer, Buffer] = {}
        """The cell of each variable that a block writes."""
        self._results: dict[Buffer, LazyGrid] = {}

    def cell(self, dtype: DType, dims: Dims, initial: LazyGrid | None) -> Buffer:
        self.cells[buffer := Buffer(_numeric(dtype), dims)] = initial
        return buffer

    def close(self, repeats: bool) -> None:
        """Add it to the code around it."""
        lowerer = self.outer.lowerer.for_op(self.op, ())
        used = {buffer for _, stages in self.blocks for stage in stages for buffer in stage.read}
        viewed = {view: grid for view, grid in self.viewed.items() if view in used}
        extents = [cell for cell in self.outer.extents or () if cell in used]
        flags = [flag for flag, _ in self.blocks if isinstance(flag, LazyGrid)]

        def fill(unused: Buffer) -> None:
            for cell, initial in self.cells.items():
                if initial is not None and initial.typical_size:
                    lowerer.add_stage(initial, cell)
            for view, grid in viewed.items():
                view.home = lowerer.underlying(grid) or lowerer.in_memory(grid)
            blocks = [
                (f if isinstance(f, Buffer) else lowerer.in_memory(f), stages) for f, stages in self.blocks
            ]
            operands = [
                *(view.home for view in viewed if view.home),
                *self.cells,
                *extents,
                *(flag for flag, _ in blocks),
            ]
            control = Control(self.op, operands, list(self.cells), blocks, repeats)
            lowerer.add(Stage((), lambda index: lowerer.constant(False, dtypes.bool_), control))
            for cell in self.cells:
                cell.invariant = False

        needed = [*viewed.values(), *flags, *(grid for grid in self.cells.values() if grid is not None)]
        done = lowerer.filled(dtypes.bool_, (), [(grid, grid.typical_size) for grid in needed], fill)
        if any(stage.can_fail for _, stages in self.blocks for stage in stages):
            lowerer.checks.append(done)
        for cell in self.cells:
            self._results[cell] = lowerer.of_buffer(cell)
            self._results[cell].sources = [(done, 1)]
        for variable, cell in self.variables.items():
            self.outer.write_variable(variable, self.result(cell))

    def result(self, cell: Buffer) -> Lowered:
        return Lowered.of(self._results[cell])


class Block:
    """One body, while it is specialised."""

    def __init__(self, region: Region) -> None:
        self.region, self.trace = region, region.outer.nested()
        self.updates: list[Update] = []
        self._handles: dict[Buffer, Lowered] = {}
        self._sources: dict[Buffer, Any] = {}
        self._arrays: dict[Any, Buffer] = {}

    def view(self, dtype: DType, dims: Dims, source: Any) -> Buffer:
        self._sources[view := Buffer(_numeric(dtype), dims, "variable", invariant=True)] = source
        return view

    def enter(self, tensor: Lowered, changes: bool = False) -> Lowered:
        """A tensor from outside, as the body sees it. If it `changes`, its value is not taken as known."""
        spec, lowerer = tensor._spec, self.trace.lowerer
        if tensor.items is not None:
            return self._enter_list(tensor.items, changes).as_tensor()
        if tensor.variable is not None:
            if tensor.variable not in self._handles:
                handle = self._handles[tensor.variable] = Lowered(spec)
                handle.variable = Buffer(tensor.variable.dtype, tensor.variable.dims, "variable")
            return self._handles[tensor.variable]
        if not changes and (is_known(spec) or tensor.grid is None):
            return Lowered(spec)
        inner = Lowered.of(
            lowerer.of_buffer(self.view(spec.dtype, spec.dims, self.region.outer.grid_of(tensor)))
        )
        inner.inputs = None if changes else tensor.inputs
        return inner

    def _enter_list(self, outside: ListValue, changes: bool) -> ListValue:
        grids: list[LazyGrid] = []

        def base(element: Dims) -> LazyGrid:
            # The items' extents may first show inside the body, so the array is made when it is first needed.
            if not grids:
                items = outside.with_element(element)
                is_blank = items.blank and not items.changes
                initial = None if is_blank else Lists(self.region.outer).dense(items, items.capacity)
                self._arrays[base] = self.view(items.dtype, (items.capacity, *element), initial)
                grids.append(self.trace.lowerer.of_buffer(self._arrays[base]))
            return grids[0]

        length = self.enter(outside.length, changes)
        is_zero = outside.base is None and not outside.changes and not changes
        return replace(outside, length=length, base=None if is_zero else base, changes=(), blank=False)

    def run(self, listing: Listing, inputs: Sequence[Lowered | None]) -> list[Lowered]:
        try:
            with tracing(self.trace):
                return self.trace.run_listing(listing, inputs)
        except NeedsOrder:
            raise NeedsHost("a check follows an update in its body") from None
        except errors.OpError as error:  # which is an error only if the body ever runs
            raise NeedsHost(f"its body would fail: {error.message}") from None

    def write(self, cell: Buffer, value: LazyGrid, view: Buffer | None = None) -> None:
        dims = cell.dims
        if (
            value.dtype is not cell.dtype
            or len(value.dims) != len(dims)
            or any(map(differ, value.dims, dims))
        ):
            raise NeedsHost("a result's shape depends on data")
        self._update(
            view or Buffer(cell.dtype, dims, "variable"), cell, self.trace.lowerer.reshape(value, dims)
        )

    def _update(self, view: Buffer, cell: Buffer, value: LazyGrid, row: LazyGrid | None = None) -> None:
        view.home, view.invariant = cell, False
        self.updates.append(Update(view, value, row))

    def carry(self, before: Lowered, after: Lowered, final: Dims | None = None) -> Buffer | None:
        """Make `after` the next round's `before`. Gives their cell, unless the two are the same.

        If their extents vary, `final` is what those are called once the loop has ended.
        """
        if after is before and final is None:
            return None
        if before.grid is None or before.grid.buffer is None:
            raise NeedsHost("it carries a resource")
        view = before.grid.buffer
        cell = self.region.cell(view.dtype, final or view.dims, self._sources.pop(view))
        if final is None:
            self.write(cell, self.trace.grid_of(after), view)
        else:
            self._update(view, cell, self.trace.grid_of(after))
        return cell

    def carry_items(self, before: ListValue, after: ListValue) -> Buffer | None:
        if after.base is before.base and not after.changes:
            return None
        if after.capacity != before.capacity or before.base is None:
            raise NeedsHost("it replaces a list with one of another size")
        before.base(before.with_element(after.item_dims).item_dims)
        view = self._arrays[before.base]
        cell = self.region.cell(view.dtype, view.dims, self._sources.pop(view))
        if after.base is not before.base:
            self.write(cell, Lists(self.trace).dense(after, after.capacity), view)
            return cell
        for row, items in after.changes:
            self._update(view, cell, items, row)
        return cell

    def finish(self, flag: Buffer | LazyGrid) -> None:
        region, trace = self.region, self.trace
        if trace.keeps_order and (region.outer.updated or trace.updated):
            raise NeedsHost("its body has a check that must keep its place among updates")
        region.outer.keeps_order |= trace.keeps_order
        for variable, handle in self._handles.items():
            if handle.variable in trace.values:
                assert handle.variable is not None
                current = region.outer.grid_of(region.outer.read_variable(variable))
                if handle.variable not in trace.updated:
                    self._sources[handle.variable] = current
                    continue
                if variable not in region.variables:
                    region.variables[variable] = region.cell(variable.dtype, variable.dims, current)
                handle.variable.home = region.variables[variable]
        for view, source in self._sources.items():
            if source is None:
                view.home = region.cell(view.dtype, view.dims, None)
            else:
                region.viewed[view] = source
        # The other updates need the old extents.
        updates = sorted(self.updates, key=lambda update: update.target in (trace.extents or ()))
        region.blocks.append((flag, trace.finish([], updates)[0]))


def truth(trace: Specializer, tensor: Lowered) -> LazyGrid:
    if tensor._spec.dims != ():
        raise NeedsHost("its condition is not a scalar")
    return trace.lowerer.converted(trace.grid_of(tensor), dtypes.bool_)


def holding(items: ListValue, array: Lowered) -> ListValue:
    grid = array.grid
    assert grid is not None
    return replace(items, element=grid.dims[1:], base=lambda dims: grid, changes=(), blank=False)

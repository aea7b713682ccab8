"""While in native code: one block that repeats, and ends by computing the next round's condition."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.inline import Listing
from rillet._src.compiler.lists import outgrow
from rillet._src.compiler.lowered import Lowered, NeedsHost
from rillet._src.compiler.poly import Varying, is_nonnegative, varying_in
from rillet._src.compiler.regions import Block, Region, holding, truth
from rillet._src.core import dtypes
from rillet._src.core.dims import Dim, Dims, differ
from rillet._src.core.signature import Attrs
from rillet._src.graph.graph import Graph

if TYPE_CHECKING:
    from rillet._src.compiler.specialize import Specializer


Place = tuple[int, int]
"""A loop variable's position, and one of its axes."""


def _needed_by_loop(cond: Listing, body: Graph, wanted: Collection[int]) -> tuple[list[int], Listing]:
    """The loop variables that the wanted ones, the condition and the body's effects depend on."""
    needed = {*wanted, *cond.alive(0)}
    while True:
        listing = Listing(body, (), sorted(needed))
        if needed.issuperset(listing.alive(0)):
            return sorted(needed), listing
        needed.update(listing.alive(0))


class _Extent:
    """The extent at some places, which changes from round to round. It may grow by the program's capacity."""

    def __init__(self, block: Block, initial: Dim, may_be_zero: bool) -> None:
        outer, trace = block.region.outer, block.trace
        if outer.extents is None or trace.extents is None or varying_in(initial):
            raise NeedsHost("a result's shape depends on data")
        self.block, self.limit, self.low = (
            block,
            initial + trace.capacity.poly,
            int(not may_be_zero and initial > 0),
        )
        start = outer.lowerer.map((), lambda _: outer.lowerer.number(initial, dtypes.int64))
        view = block.view(dtypes.int64, (), start)
        self._before = Lowered.of(trace.lowerer.of_buffer(view))
        self.inside = Varying(trace.capacity.guards, view, self.low, self.limit).poly
        trace.extents.append(view)

    def carry(self, following: Dim) -> Varying:
        """Gives the extent as the code after the loop sees it."""
        lowerer = self.block.trace.lowerer
        lowerer.check((), lambda _: lowerer.number(following - self.limit, dtypes.int64) > 0, [], outgrow)
        # Stored, so that each new extent is computed from the old ones.
        value = lowerer.stored(lowerer.map((), lambda _: lowerer.number(following, dtypes.int64)))
        cell = self.block.carry(self._before, Lowered.of(value))
        return Varying(self.block.trace.capacity.guards, cell, self.low, self.limit)


class _Loop:
    """One attempt at a loop's body. The places in `groups` have varying extents, equal within a group."""

    def __init__(
        self,
        region: Region,
        body: Listing,
        inputs: dict[int, Lowered],
        groups: dict[Place, Any],
        may_be_zero: bool,
    ) -> None:
        self.block = block = Block(region)
        initial = {group: inputs[position]._spec.dims[axis] for (position, axis), group in groups.items()}
        made = {group: _Extent(block, size, may_be_zero) for group, size in initial.items()}
        self.extents = {place: made[group] for place, group in groups.items()}
        self.before: dict[int, Lowered] = {}
        for (position, tensor), output in zip(inputs.items(), body.outputs, strict=True):
            dims = self.dims_of(
                position, tensor, {place: extent.inside for place, extent in self.extents.items()}
            )
            if dims is None:
                self.before[position] = block.enter(tensor, changes=output != position)
            else:
                view = block.view(tensor.dtype, dims, region.outer.grid_of(tensor))
                self.before[position] = Lowered.of(block.trace.lowerer.of_buffer(view))
        self.after = dict(zip(inputs, block.run(body, _listed(self.before)), strict=True))

    @staticmethod
    def dims_of(position: int, tensor: Lowered, sizes: Mapping[Place, Dim]) -> Dims | None:
        """Its extents with `sizes` put in, or None if there are none for it."""
        if all(position != place[0] for place in sizes):
            return None
        return tuple(sizes.get((position, axis), size) for axis, size in enumerate(tensor._spec.dims))

    def following(self, place: Place) -> Dim:
        return self.after[place[0]]._spec.dims[place[1]]

    def changes(self) -> dict[Place, Any]:
        """The places that turn out to change too, each with what it changes from and to."""
        found: dict[Place, Any] = {}
        for position, before in self.before.items():
            old, new = before._spec.dims, self.after[position]._spec.dims
            if len(old) != len(new):
                raise NeedsHost("a result's rank depends on data")
            for axis, (a, b) in enumerate(zip(old, new, strict=True)):
                if (position, axis) not in self.extents and a != b and (varying_in(a, b) or differ(a, b)):
                    found[position, axis] = a, b
        return found

    def final_extents(self) -> dict[Place, Varying]:
        following = {extent: self.following(place) for place, extent in self.extents.items()}
        if any(self.following(place) != following[extent] for place, extent in self.extents.items()):
            raise NeedsHost("extents that start equal do not stay so")
        finals = {extent: extent.carry(size) for extent, size in following.items()}
        return {place: finals[extent] for place, extent in self.extents.items()}


def _listed(tensors: dict[int, Lowered]) -> list[Lowered | None]:
    return [tensors.get(position) for position in range(max(tensors, default=-1) + 1)]


def _settled_loop(outer: Specializer, op: str, body: Listing, inputs: dict[int, Lowered]) -> _Loop:
    """Specialise the body again until all that is assumed of its extents holds after a round, too."""
    groups: dict[Place, Any] = {}
    may_be_zero = False
    while True:
        loop = _Loop(Region(outer, op), body, inputs, groups, may_be_zero)
        if changes := loop.changes():
            groups |= changes
        elif all(not e.low or is_nonnegative(loop.following(place) - 1) for place, e in loop.extents.items()):
            return loop
        else:
            may_be_zero = True


def lower_loop(
    outer: Specializer, op: str, inputs: Sequence[Lowered], attrs: Attrs, wanted: Collection[int]
) -> list[Any]:
    cond = Listing(attrs["cond"], ())
    needed, body = _needed_by_loop(cond, attrs["body"], wanted)
    starts = truth(outer, outer.run_listing(cond, inputs)[0])
    loop = _settled_loop(outer, op, body, {position: inputs[position] for position in needed})
    block, region = loop.block, loop.block.region
    flag = region.cell(dtypes.bool_, (), starts)
    block.write(flag, truth(block.trace, block.run(cond, _listed(loop.after))[0]))
    finals = loop.final_extents()
    cells: dict[int, tuple[Buffer | None, Buffer | None]] = {}
    for position, old in loop.before.items():
        new = loop.after[position]
        if old.items is None or new.items is None:
            dims = loop.dims_of(position, old, {place: extent.poly for place, extent in finals.items()})
            cells[position] = block.carry(old, new, dims), None
        else:
            length = block.carry(old.items.length, new.items.length)
            cells[position] = length, block.carry_items(old.items, new.items)
    block.finish(flag)
    region.close(repeats=True)
    if outer.extents is not None:
        outer.extents += [extent.cell for extent in finals.values()]
    results: list[Any] = list(inputs)
    for position, (cell, array) in cells.items():
        items = inputs[position].items
        if items is None:
            results[position] = inputs[position] if cell is None else region.result(cell)
        else:
            items = items if cell is None else replace(items, length=region.result(cell))
            if array is not None:
                items = replace(holding(items, region.result(array)), from_loop=True)
            results[position] = items.as_tensor()
    return results

"""If and Case in native code: one block per branch, each under its own flag."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.grids import LazyGrid
from rillet._src.compiler.inline import Listing
from rillet._src.compiler.lists import Lists, ListValue
from rillet._src.compiler.lowered import Lowered, NeedsHost
from rillet._src.compiler.poly import varying_in
from rillet._src.compiler.regions import Block, Region, holding, truth
from rillet._src.core import dtypes
from rillet._src.core.signature import Attrs
from rillet._src.transforms.narrowing import branches_of

if TYPE_CHECKING:
    from rillet._src.compiler.specialize import Specializer


def lower_branches(
    outer: Specializer, op: str, inputs: Sequence[Lowered], attrs: Attrs, wanted: Collection[int]
) -> list[Any]:
    selector, *arguments = inputs
    is_case = "branches" in attrs
    graphs = branches_of(attrs)[:: 1 if is_case else -1]  # so that false is 0 and true is 1
    listings = [Listing(graph, (), sorted(wanted)) for graph in graphs]
    if selector._spec.dims != ():
        raise NeedsHost("its selector is not a scalar")
    if (known := selector._spec.constant) is not None and selector.dtype is not dtypes.string:
        number = int(known) if is_case else int(bool(known))
        values = outer.run_listing(listings[number if 0 <= number < len(graphs) else -1], arguments)
    else:
        choice = (
            outer.grid_of(selector)
            if is_case
            else outer.lowerer.converted(truth(outer, selector), dtypes.int32)
        )
        values = _lower_blocks(Region(outer, op), choice, listings, arguments)
    results = dict(zip(sorted(wanted), values, strict=True))
    return [results.get(position) for position in range(len(graphs[0].outputs))]


def _lower_blocks(
    region: Region, choice: LazyGrid, listings: Sequence[Listing], arguments: Sequence[Lowered]
) -> list[Lowered]:
    outer, last = region.outer, len(listings) - 1
    blocks = [Block(region) for _ in listings]
    outputs = [
        block.run(
            listing, [block.enter(a) if at in listing.alive(0) else None for at, a in enumerate(arguments)]
        )
        for block, listing in zip(blocks, listings, strict=True)
    ]

    def merged(grids: Sequence[LazyGrid]) -> Buffer:
        if any(extent.cell not in (outer.extents or ()) for extent in varying_in(*grids[0].dims)):
            raise NeedsHost("a result's shape depends on data")
        cell = region.cell(grids[0].dtype, grids[0].dims, None)
        for block, grid in zip(blocks, grids, strict=True):
            block.write(cell, grid)
        return cell

    def numbers(tensors: Sequence[Lowered]) -> Buffer:
        return merged([block.trace.grid_of(tensor) for block, tensor in zip(blocks, tensors, strict=True)])

    cells: list[tuple[Buffer, ListValue | None, Buffer | None]] = []
    for tensors in zip(*outputs, strict=True):
        lists = [tensor.items for tensor in tensors if tensor.items is not None]
        if len(lists) < len(tensors):
            cells.append((numbers(tensors), None, None))
            continue
        if any(items.capacity != lists[0].capacity for items in lists):
            raise NeedsHost("its branches give lists of different sizes")
        element = next((items.element for items in lists if items.element is not None), None)
        arrays = [
            Lists(b.trace).dense(i.with_element(element), i.capacity)
            for b, i in zip(blocks, lists, strict=True)
        ]
        lengths = [items.length for items in lists]
        is_fixed = lists[0].capacity != outer.capacity.poly and all(
            n._spec.integers() == (lists[0].capacity,) for n in lengths
        )
        cells.append((merged(arrays), lists[0], None if is_fixed else numbers(lengths)))
    for number, block in enumerate(blocks):
        is_chosen = lambda _, n=number: (
            choice[()].equal(n) if n < last else (choice[()] < 0) | (choice[()] >= last)
        )
        block.finish(outer.lowerer.map((), is_chosen))
    region.close(repeats=False)
    return [
        region.result(cell)
        if items is None
        else holding(
            replace(items, length=region.result(length) if length else Lowered(items.length._spec)),
            region.result(cell),
        ).as_tensor()
        for cell, items, length in cells
    ]

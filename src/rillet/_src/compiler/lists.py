"""Tensor lists in native code: one array of equal-shaped items, and a length.

A list logs its changes until it is stacked, or carried by a loop that then writes only those items.
A list that grows has the program's `capacity`. A call that outgrows it starts again with more.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.grids import LazyGrid
from rillet._src.compiler.lowered import Lowered, NeedsExtent, NeedsHost, NeedsValue, is_known
from rillet._src.compiler.poly import Varying, varying_in
from rillet._src.core import dtypes
from rillet._src.core.backend import HOST_ONLY
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import UNKNOWN, BadInput, Dim, Dims, differ
from rillet._src.core.dtypes import DType
from rillet._src.core.lowering import Index
from rillet._src.core.scalar import Scalar, select
from rillet._src.core.spec import Array, Spec, integer_value
from rillet._src.ops.arithmetic import Maximum
from rillet._src.ops.lists import declared_extents

if TYPE_CHECKING:
    from rillet._src.compiler.specialize import Specializer

_MAX_CHANGES = 16


class Outgrown(Exception):
    """A list needs more than the capacity. No variable has changed."""


class Change(NamedTuple):
    """`items` take the place of as many rows, from `row` on."""

    row: LazyGrid
    items: LazyGrid


@dataclass(frozen=True)
class ListValue:
    dtype: DType
    element: Dims | None
    """None until something shows the items' extents."""
    capacity: Dim
    length: Lowered
    base: Callable[[Dims], LazyGrid] | None = None
    """Given the items' extents, the array before `changes`. None is all zeros."""
    changes: tuple[Change, ...] = ()
    """Oldest first."""
    blank: bool = False
    """Whether no item of `base` will ever be read."""
    declared: Dims | None = None
    """What its maker said of the items' extents, which a later item may still differ within."""
    from_loop: bool = False
    """Whether it is as a loop left it. Only then is it worth passing to Python as a whole array."""

    def as_tensor(self) -> Lowered:
        tensor = Lowered(Spec(dtypes.variant, (), None, Spec(self.dtype, self.element)))
        tensor.items = self
        return tensor

    def with_element(self, dims: Dims | None) -> ListValue:
        if dims is not None and varying_in(*dims):
            raise NeedsExtent
        if dims is None or self.element is None:
            return self if dims is None else replace(self, element=dims)
        if len(dims) != len(self.element) or any(map(differ, dims, self.element)):
            raise NeedsHost("a list's items differ in shape")
        return self

    @property
    def item_dims(self) -> Dims:
        if self.element is None:
            raise NeedsHost("the shape of a list's items is not known")
        return self.element


class Lists:
    """The list ops, under their names. Each takes the op's inputs and attributes."""

    def __init__(self, trace: Specializer) -> None:
        self.trace, self.lowerer = trace, trace.lowerer

    def _items(self, tensor: Lowered, dtype: DType | None = None, shape: Lowered | None = None) -> ListValue:
        if tensor.items is None or dtype not in (None, tensor.items.dtype):
            raise NeedsHost("it works on a list that is held in Python")
        return tensor.items if shape is None else tensor.items.with_element(_stated(shape))

    def _scalar(self, tensor: Any) -> LazyGrid:
        if tensor._spec.dims != () or tensor.dtype is not dtypes.int32:
            raise NeedsHost("a list's index is not an int32 scalar")
        return self.trace.grid_of(tensor)

    def _new(self, dtype: DType, shape: Lowered, capacity: Dim, length: Lowered) -> ListValue:
        if dtype.name in HOST_ONLY or dtype is dtypes.resource:
            raise NeedsHost(f"it makes a list of {dtype.name} values")
        if varying_in(capacity, *(_stated(shape) or ())):
            raise NeedsExtent
        said = declared_extents(shape._spec)
        declared = said and tuple(size if isinstance(size, int) else UNKNOWN for size in said)
        return ListValue(dtype, _stated(shape), capacity, length, declared=declared)

    def _needs_room(self, length: Lowered) -> Dim:
        """Check that a growing list can be this long. Gives the capacity."""
        capacity, size = self.trace.capacity.poly, self._scalar(length)
        self.lowerer.check((), lambda _: size[()] > self.lowerer.number(capacity, dtypes.int32), [], outgrow)
        return capacity

    def _check_row(self, row: LazyGrid, items: ListValue) -> None:
        length = self._scalar(items.length)
        self.lowerer.check((), lambda _: (row[()] < 0) | (row[()] >= length[()]), [row, length], _report_row)

    def element_at(self, items: ListValue, row: Scalar | Dim) -> Callable[[Index], Scalar]:
        """The elements of one item, by a row that is an element or an index."""
        lowerer = self.lowerer
        base = items.base and items.base(items.item_dims)

        def element(index: Index) -> Scalar:
            number = row if isinstance(row, Scalar) else lowerer.number(row, dtypes.int32)
            at = lowerer.position(row, items.capacity) if isinstance(row, Scalar) else row
            value: Scalar = lowerer.constant(0, items.dtype) if base is None else base[(at, *index)]
            for first, new in items.changes:
                count = new.dims[0]
                if count == 1 and first[()] is number:
                    value = new[(0, *index)]
                    continue
                offset = number - first[()]
                is_changed = (offset >= 0) & (offset < lowerer.number(count, dtypes.int32))
                value = select(is_changed, new[(lowerer.position(offset, count), *index)], value)
            return value

        return element

    def dense(self, items: ListValue, rows: Dim) -> LazyGrid:
        if items.base is not None:
            items.base(items.item_dims)  # made now, not while another grid is being looked at
        return self.lowerer.map((rows, *items.item_dims), lambda i: self.element_at(items, i[0])(i[1:]))

    def _item(self, items: ListValue, row: LazyGrid) -> LazyGrid:
        if items.base is not None:
            items.base(items.item_dims)
        return self.lowerer.map(items.item_dims, lambda index: self.element_at(items, row[()])(index))

    def _changed(self, items: ListValue, row: LazyGrid, new: LazyGrid, count: Dim = 1) -> ListValue:
        if len(items.changes) >= _MAX_CHANGES:
            whole = self.lowerer.stored(self.dense(items, items.capacity))
            items = replace(items, base=lambda dims: whole, changes=(), blank=False)
        change = Change(row, self.lowerer.reshape(new, (count, *items.item_dims)))
        return replace(items, changes=(*items.changes, change), from_loop=False)

    def EmptyTensorList(self, shape: Lowered, most: Lowered, element_dtype: DType) -> Lowered:
        if most._spec.constant is None or most._spec.constant >= 0:
            raise NeedsHost("it makes a list with a maximum length")
        items = self._new(element_dtype, shape, self.trace.capacity.poly, _number(0))
        return replace(items, blank=not self.trace.lists_resize).as_tensor()

    def TensorListReserve(self, shape: Lowered, count: Lowered, element_dtype: DType) -> Lowered:
        if is_known(count._spec) or count.inputs:
            length = _known_count(count)
            capacity = self._needs_room(count) if self.trace.lists_resize else length
            return self._new(element_dtype, shape, capacity, _number(length)).as_tensor()
        size = self._scalar(count)
        self.lowerer.check((), lambda _: size[()] < 0, [size], _report_count)
        return self._new(element_dtype, shape, self._needs_room(count), count).as_tensor()

    def TensorListFromTensor(self, tensor: Lowered, shape: Lowered) -> Lowered:
        grid = self.trace.grid_of(tensor)
        if not grid.dims:
            raise NeedsHost("it makes a list from a scalar")
        capacity, length, rows = grid.dims[0], _number(grid.dims[0]), grid
        if self.trace.lists_resize:
            capacity, lowerer, zero = (
                self._needs_room(length),
                self.lowerer,
                self.lowerer.constant(0, grid.dtype),
            )
            rows = lowerer.map(
                (capacity, *grid.dims[1:]),
                lambda i: lowerer.within([(i[0], 0, grid.dims[0])], lambda: grid[i], zero),
            )
        items = self._new(grid.dtype, shape, capacity, length).with_element(grid.dims[1:])
        return replace(items, base=lambda dims: rows).as_tensor()

    def TensorListLength(self, tensor: Lowered) -> Lowered:
        return self._items(tensor).length

    def TensorListElementShape(self, tensor: Lowered, shape_type: DType) -> Lowered:
        dims = self._items(tensor).item_dims
        return Lowered(Spec(shape_type, (len(dims),), integer_value(dims, shape_type)))

    def TensorListGetItem(
        self, tensor: Lowered, index: Lowered, shape: Lowered, element_dtype: DType
    ) -> Lowered:
        items, row = self._items(tensor, element_dtype, shape), self._scalar(index)
        self._check_row(row, items)
        return Lowered.of(self._item(items, row))

    def TensorListSetItem(
        self, tensor: Lowered, index: Lowered, item: Lowered, resize_if_index_out_of_bounds: bool
    ) -> Lowered:
        items, row = self._items(tensor, item.dtype).with_element(item._spec.dims), self._scalar(index)
        if resize_if_index_out_of_bounds:
            if items.capacity != self.trace.capacity.poly:
                raise NeedsHost("the list's size depends on data")
            last: Any = Maximum(items.length - 1, index)
            items = replace(items, length=_plus(last, 1))
            self._needs_room(items.length)
        self._check_row(row, items)
        return self._changed(items, row, self.trace.grid_of(item)).as_tensor()

    def TensorListPushBack(self, tensor: Lowered, item: Lowered) -> Lowered:
        items = self._items(tensor, item.dtype).with_element(item._spec.dims)
        if items.capacity != self.trace.capacity.poly:
            raise NeedsHost("it appends to a list of fixed size")
        length = _plus(items.length, 1)
        self._needs_room(length)
        changed = self._changed(items, self._scalar(items.length), self.trace.grid_of(item))
        return replace(changed, length=length).as_tensor()

    def TensorListPopBack(self, tensor: Lowered, shape: Lowered, element_dtype: DType) -> list[Lowered]:
        items = self._items(tensor, element_dtype, shape)
        length = _plus(items.length, -1)
        row = self._scalar(length)
        self.lowerer.check((), lambda _: row[()] < 0, [], _report_empty)
        rest = self._cleared(items, row, 1) if self.trace.lists_resize else items
        return [replace(rest, length=length).as_tensor(), Lowered.of(self._item(items, row))]

    def _cleared(self, items: ListValue, row: LazyGrid, count: Dim) -> ListValue:
        """A list that can be resized has zeros past its end."""
        zeros = self.lowerer.map((count, *items.item_dims), lambda _: self.lowerer.constant(0, items.dtype))
        return self._changed(items, row, zeros, count)

    def TensorListResize(self, tensor: Lowered, size: Lowered) -> Lowered:
        items, row = self._items(tensor), self._scalar(size)
        if items.capacity != self.trace.capacity.poly:
            raise NeedsHost("the list's size depends on data")
        self.lowerer.check((), lambda _: row[()] < 0, [row], _report_count)
        self._needs_room(size)
        dropped = self._as_extent(Maximum(items.length - size, 0), items.capacity)
        return replace(self._cleared(items, row, dropped), length=size).as_tensor()

    def TensorListStack(
        self, tensor: Lowered, shape: Lowered, element_dtype: DType, num_elements: int
    ) -> Lowered:
        items = self._items(tensor, element_dtype, shape)
        is_decided = is_known(items.length._spec) or items.length.inputs or num_elements != -1
        length = _known_count(items.length) if is_decided else self._as_extent(items.length, items.capacity)
        if num_elements != -1 and differ(length, num_elements):
            raise NeedsHost("the list has another length")
        return Lowered.of(self.dense(items, length))

    def _as_extent(self, count: Lowered, limit: Dim) -> Dim:
        """A count that only the running program knows, forced within `limit`."""
        lowerer, extents = self.lowerer, self.trace.extents
        if extents is None:
            raise NeedsValue(count)
        given, cell = self._scalar(count), Buffer(dtypes.int64, ())
        value = lowerer.map(
            (), lambda _: lowerer.number(lowerer.position(given[()], limit + 1), dtypes.int64)
        )
        lowerer.checks.append(
            lowerer.filled(dtypes.bool_, (), [(value, 1)], lambda _: lowerer.add_stage(value, cell))
        )
        extents.append(cell)
        return Varying(self.trace.capacity.guards, cell, 0, limit).poly

    def ZerosLike(self, tensor: Lowered) -> Lowered:
        return replace(self._items(tensor), base=None, changes=(), blank=False).as_tensor()

    def AddN(self, tensors: Sequence[Lowered]) -> Lowered:
        total, *others = sorted(map(self._items, tensors), key=lambda items: items.base is None)
        for other in others:
            total = self._sum(total.with_element(other.element), other.with_element(total.element))
        return total.as_tensor()

    def _sum(self, a: ListValue, b: ListValue) -> ListValue:
        lowerer = self.lowerer
        if a.dtype is not b.dtype or (
            a.capacity != b.capacity and self.trace.capacity.poly in (a.capacity, b.capacity)
        ):
            raise NeedsHost("it adds lists of different kinds")
        if differ(a.capacity, b.capacity):
            raise NeedsHost("it adds lists of different lengths")
        lengths = [self._scalar(items.length) for items in (a, b)]
        lowerer.check((), lambda _: lengths[0][()].not_equal(lengths[1][()]), lengths, _report_lengths)

        def added(x: LazyGrid, y: LazyGrid) -> LazyGrid:
            return lowerer.map(x.dims, lambda index: (x[index].widened() + y[index].widened()).cast(x.dtype))

        # Adding only the changed items keeps a loop's gradient linear in its length.
        if b.base is None and all(change.items.dims[0] == 1 for change in b.changes):
            total = a
            for row, _ in b.changes:
                total = self._changed(total, row, added(self._item(a, row), self._item(b, row)))
            return total
        whole = added(self.dense(a, a.capacity), self.dense(b, a.capacity))
        return replace(a, base=lambda dims: whole, changes=(), blank=False)


def entering(rows: LazyGrid, declared: Dims | None) -> Lowered:
    """A list that comes from Python as one array."""
    length = rows.dims[0]
    return ListValue(
        rows.dtype, rows.dims[1:], length, _number(length), lambda dims: rows, declared=declared
    ).as_tensor()


def _number(value: Dim) -> Lowered:
    return Lowered(Spec(dtypes.int32, (), integer_value(value, dtypes.int32)))


def _stated(shape: Lowered) -> Dims | None:
    """The extents that an `element_shape` argument gives, if it gives them all."""
    sizes = shape._spec.integers() if is_known(shape._spec) and shape._spec.rank == 1 else None
    return None if sizes is None or any(size < 0 for size in sizes) else sizes


def _known_count(count: Lowered) -> Dim:
    if not is_known(count._spec):
        raise NeedsValue(count)
    sizes = count._spec.integers() or ()
    if len(sizes) != 1 or sizes[0] < 0:
        raise NeedsHost("a list's length is not valid")
    return sizes[0] if varying_in(sizes[0]) or sizes[0] > 0 else 0


def _plus(length: Lowered, step: int) -> Lowered:
    result = length + as_tensor(step, dtypes.int32)
    assert isinstance(result, Lowered)
    return result


def _report_row(row: Array, length: Array) -> None:
    raise BadInput(f"needs an index in [0, {length}), got {row}")


def _report_count(count: Array) -> None:
    raise BadInput(f"needs num_elements to be non-negative, got {count}")


def _report_empty() -> None:
    raise BadInput("needs a list with items, got an empty one")


def _report_lengths(first: Array, second: Array) -> None:
    raise BadInput(f"needs lists of equal length, got {first} and {second}")


def outgrow() -> None:
    raise Outgrown

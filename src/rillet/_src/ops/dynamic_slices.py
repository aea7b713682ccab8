"""Slices that start at a position which compiled code computes, such as a loop's counter.

Each is a slice that is known beforehand, of a window that moves along the axes in question.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import UNKNOWN, BadInput, Dim, Dims, equal
from rillet._src.core.inference import infer
from rillet._src.core.lowering import Grid, Index, Lowering
from rillet._src.core.op import Op
from rillet._src.core.scalar import Scalar, select
from rillet._src.core.spec import Array
from rillet._src.core.tensor import Tensor
from rillet._src.ops import joining, shapes, slicing


@dataclass(eq=False, repr=False)
class _Part(Op):
    """Part of an op in compiled code. Errors name that op, and the table does not hold the part."""

    def __post_init__(self) -> None:
        pass


def _wide(grid: Grid) -> Scalar:
    return grid[()].cast(dtypes.int64)


def _from_front(L: Lowering, index: Grid, extent: Dim) -> Scalar:
    at = _wide(index)
    return select(at < 0, at + L.number(extent, dtypes.int64), at)


def _check(L: Lowering, bad: Callable[[], Scalar], operands: Sequence[Grid | Dim], message: str) -> None:
    def report(*arrays: Array) -> None:
        raise BadInput(message.format(*arrays))

    number: Callable[[Any], Grid] = lambda value: L.map((), lambda _: L.number(value, dtypes.int64))
    grids: list[Any] = [x if hasattr(x, "dims") else number(x) for x in operands]
    L.check((), lambda _: bad(), grids, report)


def _checked_row(L: Lowering, index: Grid, extent: Dim, axis: int) -> Callable[[], Dim]:
    size: Callable[[], Scalar] = lambda: L.number(extent, dtypes.int64)
    message = f"needs an index in [-{{1}}, {{1}}) for axis {axis}, got {{0}}"
    _check(L, lambda: (_wide(index) < -size()) | (_wide(index) >= size()), [index, extent], message)
    return lambda: L.position(_from_front(L, index, extent), extent)


def _lower_row(L: Lowering, x: Grid, index: Grid, axis: int) -> Grid:
    row = _checked_row(L, index, x.dims[axis], axis)
    return L.map(L.dims, lambda at: x[shapes.replaced(at, axis, row())])


def _lower_window(L: Lowering, x: Grid, start: Grid, count: Grid, axis: int) -> Grid:
    extent, size = x.dims[axis], L.dims[axis]
    bad = lambda: (_wide(start) < 0) | (_wide(start) > L.number(extent - size, dtypes.int64))
    message = f"needs a box inside the {{2}} elements of axis {axis}, got begin {{0}} and size {{1}}"
    _check(L, bad, [start, size, extent], message)
    first: Callable[[], Dim] = lambda: L.position(start[()], extent - size + 1)
    return L.map(L.dims, lambda at: x[shapes.replaced(at, axis, first() + at[axis])])


def _placed(L: Lowering, window: Grid, first: Callable[[], Scalar], axis: int) -> Grid:
    size = window.dims[axis]

    def element(at: Index) -> Scalar:
        offset = L.number(at[axis], dtypes.int64) - first()
        inside = (offset >= 0) & (offset < L.number(size, dtypes.int64))
        inner = 0 if size == 1 else L.position(offset, size)
        return select(inside, window[shapes.replaced(at, axis, inner)], L.constant(0, window.dtype))

    return L.map(L.dims, element)


def _lower_placed_row(L: Lowering, row: Grid, index: Grid, extent: Grid, axis: int) -> Grid:
    _checked_row(L, index, L.dims[axis], axis)
    return _placed(L, row, lambda: _from_front(L, index, L.dims[axis]), axis)


def _lower_placed_window(L: Lowering, window: Grid, start: Grid, stop: Grid, extent: Grid, axis: int) -> Grid:
    def clamped(bound: Grid) -> Scalar:
        at, size = _from_front(L, bound, L.dims[axis]), L.number(L.dims[axis], dtypes.int64)
        return select(at < 0, 0, select(at > size, size, at))

    bad = lambda: (clamped(stop) - clamped(start)).not_equal(L.number(window.dims[axis], dtypes.int64))
    message = f"needs the {{2}} elements of dy along axis {axis} to fill the range from {{0}} to {{1}}"
    _check(L, bad, [start, stop, window.dims[axis]], message)
    return _placed(L, window, lambda: clamped(start), axis)


def _part(name: str, operands: str, lower: Callable[..., Grid]) -> Op:
    """If it has an `extent`, that comes last and is the result's along the axis. Otherwise that is 1."""
    sized = "extent" in operands
    return _Part(
        name,
        f"x: T, {operands} -> y: T; T: type; I: type; axis: int",
        rule=lambda x, *rest, axis: shapes.replaced(
            x.dims, axis, shapes.single(rest[-1], "") if sized else 1
        ),
        static=("extent",),
        lower=lower,
    )


_Row = _part("StridedSlice", "index: I", _lower_row)
_Window = _part("Slice", "start: I, extent: I", _lower_window)
_PlacedRow = _part("StridedSliceGrad", "index: I, extent: I", _lower_placed_row)
_PlacedWindow = _part("StridedSliceGrad", "start: I, stop: I, extent: I", _lower_placed_window)


def _is_filled(dims: Sequence[Dim] | None) -> bool:
    """Nothing is generated for an empty result, so its checks are left to the host."""
    return dims is not None and not any(size is UNKNOWN or equal(size, 0) for size in dims)


def patched(vector: Tensor, values: dict[int, Any]) -> Tensor:
    entries = [values[at] if at in values else vector[at] for at in range(len(vector))]
    result: Tensor = joining.Pack([as_tensor(entry, vector.dtype) for entry in entries])
    return result


def slice_at(x: Tensor, begin: Tensor, size: Tensor) -> Any:
    dims = _result(slicing.Slice, x, begin, size)
    if not _is_filled(dims) or UNKNOWN in (size._spec.integers() or ()):
        return NotImplemented
    moving = [axis for axis, start in enumerate(begin._spec.integers() or ()) if start is UNKNOWN]
    if any(dims[axis] > x._spec.dims[axis] for axis in moving):
        return NotImplemented
    for axis in moving:
        x = _Window(x, begin[axis], size[axis], axis=axis)
    return slicing.Slice(x, patched(begin, dict.fromkeys(moving, 0)), size)


def _cleared(values: Dims) -> dict[int, int]:
    return {entry: 0 for entry, value in enumerate(values) if value is UNKNOWN}


class Moving:
    """The entries of a strided slice that are computed at run time, and the bounds without them."""

    def __init__(self, rank: int, begin: Tensor, end: Tensor, strides: Tensor, masks: dict[str, int]) -> None:
        starts, stops, steps = (bound._spec.integers() or () for bound in (begin, end, strides))
        key = slicing.decode_key(starts, stops, steps, **masks)
        spanned = rank - sum(item is not None and item is not ... for item in key)
        self.rows: dict[int, int] = {}
        """The input axis of each entry that is a computed index."""
        self.ranges: dict[int, tuple[int, int]] = {}
        """The input and output axes of each entry that is a computed range."""
        self.is_simple = UNKNOWN not in steps and spanned >= 0
        axis = output_axis = 0
        for entry, item in enumerate(key):
            if item is UNKNOWN:
                self.rows[entry] = axis
            elif isinstance(item, slice) and UNKNOWN in (item.start, item.stop):
                self.ranges[entry] = axis, output_axis
                self.is_simple &= item.step == 1 and None not in (item.start, item.stop)
            axis += spanned if item is ... else item is not None
            output_axis += spanned if item is ... else item is None or isinstance(item, slice)
        self.bounds = patched(begin, _cleared(starts)), patched(end, _cleared(stops)), strides
        whole = sum(1 << entry for entry in self.ranges)
        self.masks = {
            **masks,
            "begin_mask": masks["begin_mask"] | whole,
            "end_mask": masks["end_mask"] | whole,
        }


def strided_slice_at(x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, **masks: int) -> Any:
    dims: Dims = x._spec.dims
    if not _is_filled(dims) or not _is_filled(_result(slicing.StridedSlice, x, begin, end, strides, **masks)):
        return NotImplemented
    moving = Moving(len(dims), begin, end, strides, masks)
    if not moving.is_simple:
        return NotImplemented
    for entry, axis in moving.rows.items():
        x = _Row(x, begin[entry], axis=axis)
    return slicing.StridedSlice(x, *moving.bounds, **masks)


def strided_slice_grad_at(
    shape: Tensor, begin: Tensor, end: Tensor, strides: Tensor, dy: Tensor, **masks: int
) -> Any:
    dims = _result(slicing.StridedSliceGrad, shape, begin, end, strides, dy, **masks)
    if not _is_filled(dims) or not _is_filled(dy._spec.dims):
        return NotImplemented
    moving = Moving(len(dims), begin, end, strides, masks)
    if not moving.is_simple:
        return NotImplemented
    extents: dict[int, Any] = dict.fromkeys(moving.rows.values(), 1)
    extents |= {axis: shapes.Shape(dy, out_type=shape.dtype)[own] for axis, own in moving.ranges.values()}
    result = slicing.StridedSliceGrad(patched(shape, extents), *moving.bounds, dy, **moving.masks)
    for entry, axis in moving.rows.items():
        result = _PlacedRow(result, begin[entry], shape[axis], axis=axis)
    for entry, (axis, _) in moving.ranges.items():
        result = _PlacedWindow(result, begin[entry], end[entry], shape[axis], axis=axis)
    return result


def _result(op: Op, *inputs: Tensor, **masks: int) -> Any:
    return infer(op, [tensor._spec for tensor in inputs], masks)[0].extents

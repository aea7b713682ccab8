"""Slices whose position differs between examples, such as `logits[label]`, as formulas over gathers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rillet._src.core import dtypes
from rillet._src.core.dims import UNKNOWN
from rillet._src.core.op import Op
from rillet._src.core.tensor import Tensor
from rillet._src.ops import creation, gather, logic, reductions, shapes, slicing, views
from rillet._src.ops.dynamic_slices import Moving, patched


def _from_front(index: Tensor, extent: Any) -> Any:
    """As a vector of one element. An index out of range stays so."""
    index = reductions.converted(index, dtypes.int64)
    if isinstance(extent, Tensor):
        extent = reductions.converted(extent, dtypes.int64)
    return views.Reshape(logic.SelectV2(index < 0, index + extent, index), [1])


def _strided_slice(x: Tensor, begin: Tensor, end: Tensor, strides: Tensor, **masks: int) -> Any:
    moving = Moving(x._spec.rank, begin, end, strides, masks)
    if not moving.is_simple or moving.ranges or not moving.rows:
        return NotImplemented
    for entry, axis in moving.rows.items():
        x = gather.GatherV2(x, _from_front(begin[entry], shapes.extent(x, axis)), axis)
    return slicing.StridedSlice(x, *moving.bounds, **masks)


def _strided_slice_grad(
    shape: Tensor, begin: Tensor, end: Tensor, strides: Tensor, dy: Tensor, **masks: int
) -> Any:
    rank = len(shape)
    moving = Moving(rank, begin, end, strides, masks)
    if not moving.is_simple or moving.ranges or not moving.rows:
        return NotImplemented
    narrow = patched(shape, dict.fromkeys(moving.rows.values(), 1))
    result = slicing.StridedSliceGrad(narrow, *moving.bounds, dy, **masks)
    for entry, axis in moving.rows.items():
        extent = reductions.converted(shape[axis], dtypes.int32)
        chosen = creation.OneHot(_from_front(begin[entry], extent), extent, True, False)
        result = logic.SelectV2(views.Reshape(chosen, [extent, *[1] * (rank - 1 - axis)]), result, 0)
    return result


def _slice(x: Tensor, begin: Tensor, size: Tensor) -> Any:
    starts, counts = begin._spec.integers() or (), size._spec.integers() or ()
    moving = [axis for axis, start in enumerate(starts) if start is UNKNOWN]
    if not moving or not counts or not all(counts[axis] > 0 for axis in moving):
        return NotImplemented
    for axis in moving:
        x = gather.GatherV2(x, begin[axis] + [*range(counts[axis])], axis)
    return slicing.Slice(x, patched(begin, dict.fromkeys(moving, 0)), size)


FORMULAS: dict[Op, Callable[..., Any]] = {
    slicing.StridedSlice: _strided_slice,
    slicing.StridedSliceGrad: _strided_slice_grad,
    slicing.Slice: _slice,
}

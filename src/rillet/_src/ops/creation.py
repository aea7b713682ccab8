"""Ops that make tensors from a few numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor, literal
from rillet._src.core.dims import UNKNOWN, BadInput, Dim, Dims, canonical_axis, ceil_div
from rillet._src.core.dtypes import DType
from rillet._src.core.lowering import Grid, Index, Lowering
from rillet._src.core.op import Call, Op, no_gradient
from rillet._src.core.scalar import Scalar, select, working_dtype
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.core.tensor_list import holds_list, unboxed
from rillet._src.ops import logic, reductions, shapes, views

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch


def zeros_array(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Zeros, which for strings are empty."""
    return np.full(shape, b"", dtype) if dtype.hasobject else np.zeros(shape, dtype)


def uniform_grid(L: Lowering, value: int, dtype: DType) -> Grid:
    """A grid with the output's extents and one value."""
    return L.map(L.dims, lambda index: L.constant(value, dtype))


def _fill_rule(dims: Spec, value: Spec) -> Dims | None:
    if value.extents != (1,):  # old graphs hold scalars as vectors
        value.with_rank(0, "value")
    extents = dims.integers() if dims.extents == () else shapes.vector(dims, "dims")
    return None if extents is None else shapes.non_negative(extents, "dims")


def _fill_vjp(call: Call, upstream: Tensor) -> list[Any]:
    total = reductions.Sum(upstream, Range(0, shapes.rank_of(upstream), 1))
    return [None, total]


def _fill_batch(B: Batch, dims: Tensor, value: Tensor) -> Any:
    values = views.Reshape(B.stacked(value), [B.size, *[1] * B.outputs[0].rank])
    return views.BroadcastTo(values, B.prefixed(B.size, dims))


def _like_batch(B: Batch, x: Tensor) -> Any:
    if x.dtype is dtypes.variant:
        return B.leading(x)
    element = B.again(literal(EagerTensor(zeros_array((), x.dtype.numpy), x.dtype)))
    return B.shared(Fill(as_tensor(B.extents(x), dtypes.int32), element))


Fill = Op(
    "Fill",
    "dims: index_type, value: T -> output: T; T: type; index_type: {index} = int32",
    rule=_fill_rule,
    any_rank=True,
    static=("dims",),
    kernel=lambda dims, value: np.full(dims.tolist(), value.reshape(()), value.dtype),
    symbolic=True,
    lower=lambda L, dims, value: L.map(L.dims, lambda index: value[(0,) * len(value.dims)]),
    vjp=_fill_vjp,
    batch=_fill_batch,
    linear=True,
)
ZerosLike = Op(
    "ZerosLike",
    "x: T -> y: T; T: {numbertype, bool, string, variant}",
    rule=lambda x: Spec(x.dtype, x.dims, None, x.held),
    kernel=lambda x: unboxed(x).zeros().boxed() if holds_list(x) else zeros_array(x.shape, x.dtype),
    symbolic=lambda x: np.zeros(x.shape, int),
    lower=lambda L, x: uniform_grid(L, 0, x.dtype),
    batch=_like_batch,
    vjp=no_gradient,
)
OnesLike = Op(
    "OnesLike",
    "x: T -> y: T; T: {numbertype, bool}",
    rule=lambda x: x.dims,
    kernel=lambda x: np.ones(x.shape, x.dtype),
    symbolic=True,
    lower=lambda L, x: uniform_grid(L, 1, x.dtype),
    batch=_like_batch,
    vjp=no_gradient,
)


def _check_direction(start: Any, limit: Any, delta: Any) -> None:
    if (delta > 0 and start > limit) or (delta < 0 and start < limit) or delta == 0:
        raise BadInput(f"needs a delta that leads from start {start} to limit {limit}, got {delta}")


def _integer_count(start: Dim, limit: Dim, delta: Dim) -> Dim:
    if delta is UNKNOWN:
        return UNKNOWN
    step = int(delta)
    _check_direction(start, limit, step)
    return ceil_div(limit - start, step) if step > 0 else ceil_div(start - limit, -step)


def _real_count(start: Array, limit: Array, delta: Array) -> int:
    _check_direction(start, limit, delta)
    with np.errstate(all="ignore"):
        count = abs(float((limit - start) / delta))
    if not math.isfinite(count):
        raise BadInput(f"needs a finite number of steps, got start {start}, limit {limit} and delta {delta}")
    return math.ceil(count)


def _range_rule(start: Spec, limit: Spec, delta: Spec) -> Dims:
    bounds = [shapes.single(*pair) for pair in ((start, "start"), (limit, "limit"), (delta, "delta"))]
    if start.dtype.is_integer:
        return (_integer_count(*bounds),)
    if UNKNOWN in bounds:
        return (UNKNOWN,)
    return (_real_count(*(np.array(bound, start.dtype.numpy) for bound in bounds)),)


def _range_kernel(start: Array, limit: Array, delta: Array) -> Array:
    start, limit, delta = (bound.reshape(()) for bound in (start, limit, delta))
    if start.dtype.kind in "iu":
        count = int(_integer_count(start.item(), limit.item(), delta.item()))
    else:
        count = _real_count(start, limit, delta)
    working = working_dtype(dtypes.from_numpy(start.dtype)).numpy
    steps = np.arange(count).astype(working, copy=False)
    result: Array = start.astype(working) + steps * delta.astype(working)
    return result.astype(start.dtype, copy=False)


def _lower_range(L: Lowering, start: Grid, limit: Grid, delta: Grid) -> Grid:
    dtype = start.dtype

    def element(index: Index) -> Scalar:
        first, step = (bound[(0,) * len(bound.dims)].widened() for bound in (start, delta))
        return (first + L.number(index[0], first.dtype) * step).cast(dtype)

    return L.map(L.dims, element)


Range = Op(
    "Range",
    "start: Tidx, limit: Tidx, delta: Tidx -> output: Tidx; "
    "Tidx: {floating, signed, uint16, uint32, uint64} = int32",
    rule=_range_rule,
    any_rank=True,
    static=("start", "limit", "delta"),
    kernel=_range_kernel,
    lower=_lower_range,
    vjp=no_gradient,
)


def _one_hot_rule(indices: Spec, depth: Spec, on_value: Spec, off_value: Spec, axis: int) -> Dims:
    for spec, name in ((depth, "depth"), (on_value, "on_value"), (off_value, "off_value")):
        spec.with_rank(0, name)
    if axis < -1:
        raise BadInput(f"needs axis to be -1 or non-negative, got {axis}")
    axis = canonical_axis(axis, indices.rank + 1)
    classes = shapes.non_negative((shapes.single(depth, "depth"),), "depth")
    return (*indices.dims[:axis], *classes, *indices.dims[axis:])


def _one_hot_kernel(indices: Array, depth: Array, on_value: Array, off_value: Array, axis: int) -> Array:
    axis %= indices.ndim + 1
    before, after, classes = indices.shape[:axis], indices.shape[axis:], depth.item()
    flat = indices.reshape(math.prod(before), math.prod(after))
    result = np.full((len(flat), classes, flat.shape[1]), off_value, off_value.dtype)
    rows, columns = ((flat >= 0) & (flat < classes)).nonzero()
    result[rows, flat[rows, columns], columns] = on_value
    return result.reshape((*before, classes, *after))


def _lower_one_hot(L: Lowering, indices: Grid, depth: Grid, on: Grid, off: Grid, axis: int) -> Grid:
    axis %= len(L.dims)
    common = dtypes.int64 if indices.dtype is dtypes.int64 else dtypes.int32

    def element(index: Index) -> Scalar:
        chosen = indices[shapes.replaced(index, axis)].cast(common)
        return select(chosen.equal(L.number(index[axis], common)), on[()], off[()])

    return L.map(L.dims, element)


def _one_hot_batch(B: Batch, indices: Tensor, depth: Tensor, on: Tensor, off: Tensor, axis: int) -> Any:
    if B.varies(on) or B.varies(off):
        return B.each(
            lambda: views.StopGradient(logic.SelectV2(B.again(indices, depth, True, False), on, off))
        )
    return B.again(B.stacked(indices), depth, on, off, axis=axis + (axis >= 0))


OneHot = Op(
    "OneHot",
    "indices: TI, depth: int32, on_value: T, off_value: T -> output: T; "
    "axis: int = -1; T: type; TI: {uint8, int8, int32, int64} = int64",
    rule=_one_hot_rule,
    static=("depth",),
    kernel=_one_hot_kernel,
    lower=_lower_one_hot,
    batch=_one_hot_batch,
    vjp=no_gradient,
)

"""Ops that read or add up rows at positions that the data gives."""

from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import (
    UNKNOWN,
    BadInput,
    Dim,
    Dims,
    canonical_axis,
    differ,
    equal,
    is_static,
    merge,
    show,
)
from rillet._src.core.lowering import Grid, Index, Lowering
from rillet._src.core.op import Call, Op
from rillet._src.core.scalar import Scalar, select, working_dtype
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import Tensor
from rillet._src.ops import arithmetic, creation, indexed_slices, joining, logic, reductions, shapes, views

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch


def _check_positions(name: str, positions: Array, limit: Any, negatives_allowed: bool = False) -> None:
    bad = positions >= int(limit)
    if not negatives_allowed:
        bad |= positions < 0
    if bad.any():
        where = tuple(np.argwhere(bad)[0].tolist())
        raise BadInput(f"{name}{show(where) if where else ''} = {positions[where]} is not in [0, {limit})")


def _guard_positions(
    L: Lowering, name: str, positions: Grid, limit: Dim, negatives_allowed: bool = False
) -> None:
    """`_check_positions` in generated code."""

    def bad(index: Index) -> Scalar:
        position = positions[index].cast(dtypes.int64)
        beyond = position >= L.number(limit, dtypes.int64)
        return beyond if negatives_allowed else beyond | (position < 0)

    operands = [positions, L.map((), lambda index: L.number(limit, dtypes.int64))]
    report = functools.partial(_check_positions, name, negatives_allowed=negatives_allowed)
    L.check(positions.dims, bad, operands, report)


def _batch_rank(batch_dims: int, indices_rank: int) -> int:
    if abs(batch_dims) > indices_rank:
        raise BadInput(f"needs batch_dims in [{-indices_rank}, {indices_rank}], got {batch_dims}")
    return batch_dims + indices_rank if batch_dims < 0 else batch_dims


def _gather_axes(axis: Dim, batch_dims: int, params_rank: int, indices_rank: int) -> tuple[int, int]:
    """The gathered axis and the number of batch axes, both counted from the front."""
    along, batch = canonical_axis(axis, params_rank), _batch_rank(batch_dims, indices_rank)
    if batch > along:
        raise BadInput(f"needs batch_dims to be at most the axis {along}, got {batch}")
    return along, batch


def _gather_rule(params: Spec, indices: Spec, axis: Spec, batch_dims: int) -> Dims:
    if not params.rank:
        raise BadInput("needs params of rank 1 or more, got a scalar")
    axis.with_rank(0, "axis")
    along = shapes.single(axis, "axis")
    if along is UNKNOWN:
        return (UNKNOWN,) * (params.rank + indices.rank - 1 - _batch_rank(batch_dims, indices.rank))
    along, batch = _gather_axes(along, batch_dims, params.rank, indices.rank)
    pairs = zip(params.dims[:batch], indices.dims, strict=False)
    shared = [merge(a, b, "the batch extents of params and indices") for a, b in pairs]
    return (*shared, *shapes.replaced(params.dims, along, *indices.dims[batch:])[batch:])


def _gather_kernel(params: Array, indices: Array, axis: Array, batch_dims: int) -> Array:
    along, batch = _gather_axes(axis.item(), batch_dims, params.ndim, indices.ndim)
    shape = (*params.shape[:along], *indices.shape[batch:], *params.shape[along + 1 :])
    if 0 in shape:
        return np.empty(shape, params.dtype)
    _check_positions("indices", indices, params.shape[along])
    if not batch:
        return params.take(indices, along)
    batches, outer = math.prod(params.shape[:batch]), math.prod(params.shape[batch:along])
    rows = np.arange(batches * outer).reshape(batches, outer, 1) * params.shape[along]
    flat = params.reshape(-1, *params.shape[along + 1 :])
    taken: Array = flat.take(rows + indices.reshape(batches, 1, -1), 0)
    return taken.reshape(shape)


def _gather_extents(params: Array, indices: Array, axis: Array, batch_dims: int) -> Array:
    along, batch = _gather_axes(axis.item(), batch_dims, params.ndim, indices.ndim)
    positions = indices.ravel().tolist()
    if is_static(positions) and all(0 <= position < params.shape[along] for position in positions):
        return _gather_kernel(params, indices.astype(np.int64), axis, batch_dims)
    return np.full(
        (*params.shape[:along], *indices.shape[batch:], *params.shape[along + 1 :]), UNKNOWN, object
    )


def _lower_gather(L: Lowering, params: Grid, indices: Grid, axis: Grid, batch_dims: int) -> Grid:
    along, batch = _gather_axes(axis.integers()[0], batch_dims, len(params.dims), len(indices.dims))
    limit, end = params.dims[along], along + len(indices.dims) - batch
    _guard_positions(L, "indices", indices, limit)
    if equal(limit, 0):  # the check always fails
        return creation.uniform_grid(L, 0, params.dtype)

    def element(index: Index) -> Scalar:
        position = L.position(indices[(*index[:batch], *index[along:end])], limit)
        return params[(*index[:along], position, *index[end:])]

    return L.map(L.dims, element)


def _span(x: Tensor, start: Any, stop: Any) -> Any:
    """The product of a run of extents."""
    if x.ndim is None or isinstance(start, Tensor) or isinstance(stop, Tensor):
        return reductions.Prod(shapes.shape_of(x)[start:stop], 0)
    return functools.reduce(
        operator.mul, [shapes.extent(x, axis) for axis in range(x.ndim)[start:stop]] or [1]
    )


def _gather_vjp(call: Call, upstream: Tensor) -> list[Any]:
    params, indices, axis = call.inputs
    along, batch = shapes.known(axis), call.attrs["batch_dims"]
    if isinstance(along, int) and along == batch == 0:
        return [rows_gradient(upstream, indices, shapes.shape_of(params)), None, None]
    if isinstance(along, Tensor):
        along = arithmetic.Cast(along, DstT=dtypes.int32)
    along = along % shapes.rank_of(params)
    batch = batch + shapes.rank_of(indices) if batch < 0 else batch
    batches, outer = _span(params, 0, batch), _span(params, batch, along)
    limit, inner = shapes.extent(params, along), _span(params, along + 1, None)
    # Every row of every batch gets a segment of its own, so nothing has to be transposed.
    first_rows = views.Reshape(creation.Range(0, batches * outer, 1), [batches, outer, 1]) * limit
    picks = _span(indices, batch, None)
    segments = first_rows + views.Reshape(arithmetic.Cast(indices, DstT=dtypes.int32), [batches, 1, picks])
    rows = views.Reshape(upstream, [batches, outer, picks, inner])
    return [
        views.reshape_like(UnsortedSegmentSum(rows, segments, batches * outer * limit), params),
        None,
        None,
    ]


def rows_gradient(upstream: Tensor, indices: Tensor, dense_shape: Tensor) -> indexed_slices.IndexedSlices:
    """The gradient of a tensor of `dense_shape` whose rows were read at `indices`."""
    if indices.ndim != 1:
        count = [_span(indices, 0, None)]
        row = arithmetic.Cast(dense_shape[1:], DstT=dtypes.int32)
        upstream = views.Reshape(upstream, joining.ConcatV2([count, row], 0))
        indices = views.Reshape(indices, count)
    return indexed_slices.IndexedSlices(upstream, indices, dense_shape)


def _gather_batch(B: Batch, params: Tensor, indices: Tensor, axis: Tensor, batch_dims: int) -> Any:
    rank, along = params._spec.rank, shapes.known(axis)
    batch = _batch_rank(batch_dims, indices._spec.rank)
    if not batch and not B.varies(indices):
        return GatherV2(B.stacked(params), indices, B.axis(axis, rank))
    if not batch and not B.varies(params) and isinstance(along, int):
        return B.moved(GatherV2(params, B.stacked(indices), axis), along % rank, 0)
    return GatherV2(B.stacked(params), B.stacked(indices), B.axis(axis, rank), batch_dims=batch + 1)


GatherV2 = Op(
    "GatherV2",
    "params: Tparams, indices: Tindices, axis: Taxis -> output: Tparams; "
    "batch_dims: int = 0; Tparams: type; Tindices: {int16, int32, int64}; Taxis: {index}",
    rule=_gather_rule,
    static=("axis",),
    kernel=_gather_kernel,
    symbolic=_gather_extents,
    lower=_lower_gather,
    vjp=_gather_vjp,
    batch=_gather_batch,
    linear=True,
)
Gather = Op(
    "Gather",
    "params: Tparams, indices: Tindices -> output: Tparams; "
    "validate_indices: bool = True; Tparams: type; Tindices: {index}",
    # Indices are checked whatever `validate_indices` says, as in TensorFlow.
    formula=lambda params, indices, validate_indices: GatherV2(params, indices, 0),
)


def _segment_sum_rule(data: Spec, segment_ids: Spec, num_segments: Spec) -> Dims:
    num_segments.with_rank(0, "num_segments")
    if segment_ids.rank > data.rank or any(map(differ, data.dims, segment_ids.dims)):
        got = f"{show(segment_ids.dims)} and {show(data.dims)}"
        raise BadInput(f"needs the shape of segment_ids to begin the shape of data, got {got}")
    count = shapes.non_negative((shapes.single(num_segments, "num_segments"),), "num_segments")
    return (*count, *data.dims[segment_ids.rank :])


def _segment_sum_kernel(data: Array, segment_ids: Array, num_segments: Array) -> Array:
    working = working_dtype(dtypes.from_numpy(data.dtype)).numpy
    result = np.zeros((num_segments.item(), *data.shape[segment_ids.ndim :]), working)
    if data.size and result.size:
        _check_positions("segment_ids", segment_ids, len(result), negatives_allowed=True)
        ids = segment_ids.reshape(-1, 1).astype(np.intp)
        rows = data.reshape(len(ids), -1).astype(working, copy=False)
        if ids.min() < 0:
            kept = ids[:, 0] >= 0
            ids, rows = ids[kept], rows[kept]
        width = rows.shape[1]
        # `ufunc.at` is quick only on flat arrays.
        np.add.at(result.reshape(-1), (ids * width + np.arange(width)).ravel(), rows.ravel())
    return result.astype(data.dtype, copy=False)


def _lower_segment_sum(L: Lowering, data: Grid, segment_ids: Grid, num_segments: Grid) -> Grid:
    if any(equal(size, 0) for size in data.dims):
        return creation.uniform_grid(L, 0, data.dtype)
    limit, rank = L.dims[0], len(segment_ids.dims)
    _guard_positions(L, "segment_ids", segment_ids, limit, negatives_allowed=True)
    sums = L.scatter(
        "add",
        creation.uniform_grid(L, 0, working_dtype(data.dtype)),
        L.map(data.dims, lambda index: select(segment_ids[index[:rank]] >= 0, data[index].widened(), 0)),
        lambda index: (L.position(segment_ids[index[:rank]], limit), *index[rank:]),
    )
    return sums if sums.dtype is data.dtype else L.map(L.dims, lambda index: sums[index].cast(data.dtype))


def _segment_sum_vjp(call: Call, upstream: Tensor) -> list[Any]:
    data, ids, _ = call.inputs
    rows = GatherV2(upstream, arithmetic.Maximum(ids, 0), 0)
    ones = creation.Fill([shapes.rank_of(data) - shapes.rank_of(ids)], 1)
    kept = views.Reshape(ids >= 0, joining.ConcatV2([shapes.shape_of(ids), ones], 0))
    return [logic.SelectV2(kept, rows, 0), None, None]


def _segment_sum_batch(B: Batch, data: Tensor, segment_ids: Tensor, num_segments: Tensor) -> Any:
    rank = segment_ids._spec.rank
    if not B.varies(segment_ids):
        return B.moved(B.again(B.moved(B.stacked(data), 0, rank), segment_ids, num_segments), 1, 0)
    # Segment s of example e becomes s * size + e, so an id that is negative or too large stays so.
    ids, count, size = (
        reductions.converted(as_tensor(x), dtypes.int64)
        for x in (B.stacked(segment_ids), num_segments, B.size)
    )
    examples = views.Reshape(creation.Range(creation.ZerosLike(size), size, 1), [B.size, *[1] * rank])
    sums = B.again(B.stacked(data), arithmetic.ClipByValue(ids, -1, count) * size + examples, count * size)
    shape = [reductions.converted(num_segments, dtypes.int32), B.size, *B.extents(data)[rank:]]
    return B.moved(views.Reshape(sums, shape), 1, 0)


UnsortedSegmentSum = Op(
    "UnsortedSegmentSum",
    "data: T, segment_ids: Tindices, num_segments: Tnumsegments -> output: T; "
    "T: {numbertype}; Tindices: {int16, int32, int64}; Tnumsegments: {index} = int32",
    rule=_segment_sum_rule,
    static=("num_segments",),
    kernel=_segment_sum_kernel,
    lower=_lower_segment_sum,
    vjp=_segment_sum_vjp,
    batch=_segment_sum_batch,
    linear=True,
)


def boolean_mask(x: Tensor, mask: Tensor, axis: int = 0) -> Tensor:
    """The slices of `x` where `mask` is true. The mask spans the axes from `axis` on, which become one."""
    if not mask.ndim:
        raise ValueError(f"A mask needs a known rank of 1 or more, got shape {mask.shape}.")
    end = axis + mask.ndim
    x.shape[axis:end].assert_is_compatible_with(mask.shape)
    if mask.ndim > 1:
        shape = shapes.shape_of(x)
        x = views.Reshape(x, joining.ConcatV2([shape[:axis], [_span(x, axis, end)], shape[end:]], 0))
    positions = views.Squeeze(logic.Where(views.Reshape(mask, [-1])), squeeze_dims=(1,))
    result: Tensor = GatherV2(x, positions, axis)
    return result

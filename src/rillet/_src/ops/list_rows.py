"""Ops that read or write several elements of a tensor list at once."""

from __future__ import annotations

from typing import Any

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.dims import UNKNOWN, BadInput, Dims, show
from rillet._src.core.dtypes import DType
from rillet._src.core.op import Call, Op
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import Tensor
from rillet._src.core.tensor_list import TensorList, list_spec, unboxed
from rillet._src.ops import creation, gather, joining, lists, logic, shapes, views

_MADE = "element_dtype: type; shape_type: {index}"


def _gather(handle: Array, indices: Array, element_shape: Array, element_dtype: DType) -> Array:
    items, positions = unboxed(handle), indices.ravel().tolist()
    for index in positions:
        lists.check_index(index, items.length)
    return lists.joined(items, [*map(items.get, positions)], element_shape, element_dtype)


def _gather_vjp(call: Call, upstream: Tensor) -> list[Any]:
    handle, indices = call.inputs[0], views.Reshape(call.inputs[1], [-1])
    length = lists.TensorListLength(handle)
    sums = gather.GatherV2(gather.UnsortedSegmentSum(upstream, indices, length), indices, 0)  # for repeats
    return [TensorListScatterV2(sums, indices, lists.declared_shape(handle), length), None, None]


TensorListGather = lists.list_op(
    "TensorListGather",
    "input_handle: variant, indices: int32, element_shape: int32 -> values: element_dtype;"
    "element_dtype: type",
    rule=lambda handle, indices, shape, element_dtype: lists.stacked(
        indices.size, lists.read_rule(handle, shape, element_dtype)
    ),
    kernel=_gather,
    vjp=_gather_vjp,
    linear=True,
)


def _scattered(items: TensorList, tensor: Array, indices: Array, limit: int = -1) -> Array:
    if indices.ndim != 1 or not tensor.ndim or len(tensor) != len(indices):
        raise BadInput(f"needs one index per row, got shapes {show(indices.shape)} and {show(tensor.shape)}")
    for row, index in enumerate(indices.tolist()):
        if index < 0 or limit >= 0:
            lists.check_index(index, max(limit, items.length))
        items = items.with_element(index, lists.accepted(items, tensor[row, ...]))
    return items.boxed()


def _scatter(tensor: Array, indices: Array, element_shape: Array, num_elements: Array | None = None) -> Array:
    count = -1 if num_elements is None else lists.scalar(num_elements, "num_elements")
    if count < -1:
        raise BadInput(f"needs num_elements to be at least -1, got {count}")
    return _scattered(
        TensorList(lists.for_rows(tensor, element_shape), max(count, 0)), tensor, indices, count
    )


def _rows_gradient(upstream: Tensor, tensor: Tensor, indices: Tensor) -> Any:
    """Where an index is repeated, only the last of its rows stays in the list."""
    count = shapes.extent(indices, 0)
    order = creation.Range(0, count, 1)
    last = TensorListGather(TensorListScatter(order, indices, -1), indices, [], element_dtype=dtypes.int32)
    rows = TensorListGather(upstream, indices, lists.row_shape(tensor), element_dtype=tensor.dtype)
    return gather.UnsortedSegmentSum(rows, logic.SelectV2(logic.Equal(last, order), order, -1), count)


TensorListScatter, TensorListScatterV2 = (
    lists.list_op(
        name,
        f"tensor: element_dtype, indices: int32, element_shape: shape_type{more} -> output_handle: variant;"
        + _MADE,
        rule=lambda tensor, indices, shape, *count: lists.from_tensor_rule(tensor, shape),
        kernel=_scatter,
        vjp=lambda call, g: [_rows_gradient(g, *call.inputs[:2]), *[None] * (len(call.inputs) - 1)],
        linear=True,
    )
    for name, more in (("TensorListScatter", ""), ("TensorListScatterV2", ", num_elements: int32"))
)


def _scatter_into_vjp(call: Call, upstream: Tensor) -> list[Any]:
    handle, tensor, indices = call.inputs
    rest = None
    if call.needs[0]:
        rest = TensorListScatterIntoExistingList(upstream, creation.ZerosLike(tensor), indices)
        rest = lists.TensorListResize(rest, lists.TensorListLength(handle))
    return [rest, _rows_gradient(upstream, tensor, indices) if call.needs[1] else None, None]


TensorListScatterIntoExistingList = lists.list_op(
    "TensorListScatterIntoExistingList",
    "input_handle: variant, tensor: element_dtype, indices: int32 -> output_handle: variant;"
    "element_dtype: type",
    rule=lambda handle, tensor, indices: lists.write_rule(handle, lists.row_of(tensor)),
    kernel=lambda handle, tensor, indices: _scattered(unboxed(handle), tensor, indices),
    vjp=_scatter_into_vjp,
    linear=True,
)


def _any_length(extents: Dims | None) -> Dims | None:
    if extents == ():
        raise BadInput("needs elements of rank 1 or more, got scalars")
    return extents and (UNKNOWN, *extents[1:])


def _concat_rule(handle: Spec, element_shape: Spec, leading_dims: Spec, element_dtype: DType) -> list[Any]:
    return [_any_length(lists.read_rule(handle, element_shape, element_dtype).extents), (UNKNOWN,)]


def _concat(handle: Array, element_shape: Array, leading_dims: Array, element_dtype: DType) -> list[Array]:
    items = unboxed(handle)
    declared = lists.element_spec(items.held, element_dtype, lists.given_extents(element_shape)).extents
    elements, leading = items.elements(), leading_dims.ravel().tolist()
    extents = _any_length(declared)
    for _, element in items.items():
        extents = lists.merged(extents, _any_length(element.shape))
    row = lists.common_shape(extents and extents[1:], ())
    parts = [creation.zeros_array((0, *row), element_dtype.numpy)]
    for index, part in enumerate(elements):
        if part is None:
            lengths = {len(other) for _, other in items.items()}
            if declared and declared[0] is not UNKNOWN:
                lengths = {int(declared[0])}
            elif index < len(leading):
                lengths = {leading[index]}
            if len(lengths) != 1 or min(lengths) < 0:
                raise BadInput(f"needs leading_dims to give the length of element {index}, which is not set")
            part = creation.zeros_array((*lengths, *row), element_dtype.numpy)
        parts.append(part)
    return [np.concatenate(parts), np.array([*map(len, parts[1:])], np.int64)]


TensorListConcatV2 = lists.list_op(
    "TensorListConcatV2",
    "input_handle: variant, element_shape: shape_type, leading_dims: int64 ->"
    f"tensor: element_dtype, lengths: int64; {_MADE}",
    rule=_concat_rule,
    kernel=_concat,
    vjp=lambda call, upstream, _: [
        TensorListSplit(upstream, lists.declared_shape(call.inputs[0]), call.outputs[1]),
        None,
        None,
    ],
    linear=True,
)


def _split_rule(tensor: Spec, element_shape: Spec, lengths: Spec) -> Spec:
    extents = lists.declared_extents(element_shape)
    lists.merged(_any_length(extents), _any_length(tensor.extents))
    lengths.with_rank(1, "lengths")
    return list_spec(tensor.dtype, extents)


def _split(tensor: Array, element_shape: Array, lengths: Array) -> Array:
    if (lengths < 0).any() or sum(lengths.tolist()) != len(tensor):
        raise BadInput(
            f"needs non-negative lengths that add up to {len(tensor)}, got {show(lengths.tolist())}"
        )
    empty = TensorList(lists.for_rows(tensor, element_shape))
    parts = np.split(tensor, np.cumsum(lengths))[:-1]
    return TensorList.of(empty.held, (lists.accepted(empty, part) for part in parts)).boxed()


def _split_vjp(call: Call, upstream: Tensor) -> list[Any]:
    tensor, _, lengths = call.inputs
    shape = joining.ConcatV2([[-1], lists.row_shape(tensor)], 0)
    return [TensorListConcatV2(upstream, shape, lengths, element_dtype=tensor.dtype)[0], None, None]


TensorListSplit: Op = lists.list_op(
    "TensorListSplit",
    f"tensor: element_dtype, element_shape: shape_type, lengths: int64 -> output_handle: variant; {_MADE}",
    rule=_split_rule,
    kernel=_split,
    vjp=_split_vjp,
    linear=True,
)

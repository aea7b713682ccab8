"""Tensor lists.

A list's gradient is a list of the same length. An eager plan serves every list, so kernels check again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import UNKNOWN, BadInput, Dim, Dims, differ, is_static, merge, show
from rillet._src.core.dtypes import DType
from rillet._src.core.op import Call, Op, no_gradient
from rillet._src.core.scope import thread
from rillet._src.core.spec import Array, Spec, integer_value
from rillet._src.core.tensor import Tensor
from rillet._src.core.tensor_list import TensorList, holds_list, list_spec, unboxed
from rillet._src.graph.graph import GraphTensor
from rillet._src.ops import arithmetic, creation, shapes

# Element shapes


def shape_argument(extents: Dims | None) -> Tensor:
    """What is static in `extents`, as an `element_shape` input."""
    sizes = -1 if extents is None else [size if isinstance(size, int) else -1 for size in extents]
    return as_tensor(np.array(sizes, np.int32))


def _decoded(sizes: Sequence[Dim] | None, rank: int | None) -> Dims | None:
    if sizes is None or rank is None:
        return None
    if rank > 1 or (rank == 0 and differ(sizes[0], -1)) or any(size < -1 for size in sizes):
        raise BadInput(f"needs element_shape to be -1 or a vector of extents and -1s, got {show(sizes)}")
    return tuple(UNKNOWN if size == -1 else size for size in sizes) if rank else None


def declared_extents(element_shape: Spec) -> Dims | None:
    """What an `element_shape` input says."""
    return _decoded(element_shape.integers(), element_shape.shape.rank)


def given_extents(element_shape: Array) -> Dims | None:
    return _decoded(element_shape.ravel().tolist(), element_shape.ndim)


def merged(a: Dims | None, b: Dims | None) -> Dims | None:
    if a is None or b is None or a == b:
        return b if a is None else a
    if len(a) != len(b) or any(map(differ, a, b)):
        raise BadInput(f"needs elements of shape {show(a)}, got shape {show(b)}")
    return tuple(merge(x, y, "extents") for x, y in zip(a, b, strict=True))


def element_spec(held: Spec | None, dtype: DType, extents: Dims | None) -> Spec:
    """An element of this dtype and these extents, which must suit the list."""
    if held is None:
        return Spec(dtype, extents)
    if held.dtype is not dtype:
        raise BadInput(f"needs elements of the list's dtype {held.dtype.name}, got {dtype.name}")
    return Spec(dtype, merged(held.extents, extents), None, held.held)


def read_rule(handle: Spec, element_shape: Spec, dtype: DType) -> Spec:
    return element_spec(handle.held, dtype, declared_extents(element_shape))


def _same_list(handle: Spec) -> Spec:
    return Spec(dtypes.variant, (), None, handle.held)


def write_rule(handle: Spec, item: Spec) -> Spec:
    element_spec(handle.held, item.dtype, item.extents)
    return list_spec(item.dtype, None) if handle.held is None else _same_list(handle)


def row_of(tensor: Spec) -> Spec:
    if tensor.extents == ():
        raise BadInput("needs a tensor of rank 1 or more, got a scalar")
    return Spec(tensor.dtype, tensor.extents and tensor.extents[1:])


def stacked(count: Dim, element: Spec) -> Dims | None:
    return None if element.extents is None else (count, *element.extents)


def scalar(value: Array, name: str) -> int:
    if value.size != 1:
        raise BadInput(f"needs {name} to be a scalar, got shape {show(value.shape)}")
    return int(value.item())


def _count(value: Array, name: str) -> int:
    if (count := scalar(value, name)) < 0:
        raise BadInput(f"needs {name} to be non-negative, got {count}")
    return count


def check_index(index: int, length: int) -> None:
    if not 0 <= index < length:
        raise BadInput(f"needs an index in [0, {length}), got {index}")


def _dtype_of(array: Array, held: Spec) -> DType:
    if array.dtype.hasobject and held.dtype is dtypes.resource:
        return held.dtype
    return dtypes.variant if holds_list(array) else dtypes.from_numpy(array.dtype)


def accepted(items: TensorList, item: Array) -> Array:
    element_spec(items.held, _dtype_of(item, items.held), item.shape)
    return item


def common_shape(extents: Dims | None, elements: Iterable[Array | None]) -> tuple[int, ...]:
    for element in elements:
        if element is not None:
            extents = merged(extents, element.shape)
    if extents is None or not is_static(extents):
        raise BadInput(f"needs a fully known element_shape where no element is set, got {show(extents)}")
    return tuple(map(int, extents))


def _read(items: TensorList, index: int, element_shape: Array, dtype: DType) -> Array:
    check_index(index, items.length)
    extents = element_spec(items.held, dtype, given_extents(element_shape)).extents
    element = items.get(index)
    if element is not None:
        merged(extents, element.shape)
        return element
    others = () if is_static(extents) else (other for _, other in items.items())
    return creation.zeros_array(common_shape(extents, others), dtype.numpy)


def joined(items: TensorList, elements: Sequence[Array | None], element_shape: Array, dtype: DType) -> Array:
    shape = common_shape(element_spec(items.held, dtype, given_extents(element_shape)).extents, elements)
    result = creation.zeros_array((len(elements), *shape), dtype.numpy)
    for index, element in enumerate(elements):
        if element is not None:
            result[index, ...] = element
    return result


# What the derivatives share


def declared_shape(handle: Tensor) -> Tensor:
    held = handle._spec.held
    return shape_argument(held.extents if held else None)


def row_shape(tensor: Tensor) -> Tensor:
    extents = row_of(tensor._spec).extents
    return shape_argument(extents) if is_static(extents) else shapes.shape_of(tensor)[1:]


def _blank(handle: Tensor, dtype: DType) -> Any:
    """Zeros for a list, in no time."""
    if dtype is dtypes.variant:
        return creation.ZerosLike(handle)  # an unset element could not say how long the inner list is
    return TensorListReserve(declared_shape(handle), TensorListLength(handle), element_dtype=dtype)


def _plus(a: Tensor, b: Tensor) -> Tensor:
    return add_gradients(a, b) if a.dtype is dtypes.variant else a + b


def add_at(total: Tensor, index: Tensor, item: Tensor) -> Tensor:
    """The list with `item` added to one element."""
    old = TensorListGetItem(total, index, shapes.shape_of(item), element_dtype=item.dtype)
    result: Tensor = TensorListSetItem(total, index, _plus(old, item))
    return result


def add_gradients(a: Tensor, b: Tensor) -> Tensor:
    """The sum of two lists. Where one is the gradient of a single read, it touches only that element."""
    for total, term in (a, b), (b, a):
        if (
            isinstance(term, GraphTensor)
            and term.graph is thread.scope.trace
            and term.op.op is TensorListSetItem
        ):
            base, index, item = term.op.inputs
            # A recorder knows a captured tensor by another name than the node's input.
            if base.op.op is TensorListReserve and not thread.scope.recorders:
                return add_at(total, index, item)
    result: Tensor = arithmetic.AddN([a, b])
    return result


def list_op(name: str, notation: str, **parts: Any) -> Op:
    static = ("element_shape",) if "element_shape: " in notation else ()
    return Op(name, notation, any_rank=True, static=static, **parts)


# Making lists

_MADE = "element_dtype: type; shape_type: {index}"


def _new_rule(element_shape: Spec, count: Spec, element_dtype: DType) -> Spec:
    return list_spec(element_dtype, declared_extents(element_shape))


EmptyTensorList = list_op(
    "EmptyTensorList",
    f"element_shape: shape_type, max_num_elements: int32 -> handle: variant; {_MADE}",
    rule=_new_rule,
    kernel=lambda shape, limit, element_dtype: TensorList(
        Spec(element_dtype, given_extents(shape)), limit=scalar(limit, "max_num_elements")
    ).boxed(),
    vjp=no_gradient,
)
TensorListReserve = list_op(
    "TensorListReserve",
    f"element_shape: shape_type, num_elements: int32 -> handle: variant; {_MADE}",
    rule=_new_rule,
    kernel=lambda shape, count, element_dtype: TensorList(
        Spec(element_dtype, given_extents(shape)), _count(count, "num_elements")
    ).boxed(),
    vjp=no_gradient,
)


def spec_for(element: Spec) -> Spec:
    return list_spec(element.dtype, element.extents, element.held)


def empty_list(element: Spec) -> Tensor:
    """A list for such elements. If they are lists or handles, it remembers what those hold."""
    handle: Tensor = EmptyTensorList(shape_argument(element.extents), -1, element_dtype=element.dtype)
    if isinstance(handle, GraphTensor):
        handle._spec = spec_for(element)
    return handle


def from_tensor_rule(tensor: Spec, element_shape: Spec) -> Spec:
    extents = declared_extents(element_shape)
    merged(extents, row_of(tensor).extents)
    return list_spec(tensor.dtype, extents)


def for_rows(tensor: Array, element_shape: Array) -> Spec:
    return Spec(dtypes.from_numpy(tensor.dtype), given_extents(element_shape))


def stack_like(handle: Tensor, tensor: Tensor) -> Tensor:
    """A list's elements as the rows of a tensor of the same shape as `tensor`."""
    count = tensor.shape[0] if tensor.ndim else None
    attrs = {"element_dtype": tensor.dtype, "num_elements": -1 if count is None else count}
    result: Tensor = TensorListStack(handle, row_shape(tensor), **attrs)
    return result


TensorListFromTensor = list_op(
    "TensorListFromTensor",
    f"tensor: element_dtype, element_shape: shape_type -> output_handle: variant; {_MADE}",
    rule=from_tensor_rule,
    kernel=lambda tensor, shape: TensorList.of(
        for_rows(tensor, shape), (tensor[row, ...] for row in range(len(tensor)))
    ).boxed(),
    vjp=lambda call, upstream: [stack_like(upstream, call.inputs[0]), None],
    linear=True,
)

# One element at a time


def _push_back(handle: Array, item: Array) -> Array:
    items = unboxed(handle)
    if 0 <= items.limit <= items.length:
        raise BadInput(f"needs room in the list, which already has its {items.limit} elements")
    return items.with_element(items.length, accepted(items, item)).boxed()


def _push_back_vjp(call: Call, upstream: Tensor) -> Any:
    item = call.inputs[1]
    return TensorListPopBack(upstream, shapes.shape_of(item), element_dtype=item.dtype)


TensorListPushBack = list_op(
    "TensorListPushBack",
    "input_handle: variant, tensor: element_dtype -> output_handle: variant; element_dtype: type",
    rule=write_rule,
    kernel=_push_back,
    vjp=_push_back_vjp,
    linear=True,
)


def _pop_back(handle: Array, element_shape: Array, element_dtype: DType) -> list[Array]:
    items = unboxed(handle)
    if not items.length:
        raise BadInput("needs a list with an element to pop, got an empty one")
    last = items.length - 1
    return [items.resized(last).boxed(), _read(items, last, element_shape, element_dtype)]


def _pop_back_vjp(call: Call, rest: Tensor | None, item: Tensor | None) -> list[Any]:
    rest = _blank(call.outputs[0], call.attrs["element_dtype"]) if rest is None else rest
    return [TensorListPushBack(rest, creation.ZerosLike(call.outputs[1]) if item is None else item), None]


TensorListPopBack = list_op(
    "TensorListPopBack",
    "input_handle: variant, element_shape: int32 -> output_handle: variant, tensor: element_dtype;"
    "element_dtype: type",
    rule=lambda handle, shape, element_dtype: [_same_list(handle), read_rule(handle, shape, element_dtype)],
    kernel=_pop_back,
    vjp=_pop_back_vjp,
    linear=True,
)


def _get_item_vjp(call: Call, upstream: Tensor) -> list[Any]:
    handle, index, _ = call.inputs
    return [TensorListSetItem(_blank(handle, upstream.dtype), index, upstream), None, None]


TensorListGetItem = list_op(
    "TensorListGetItem",
    "input_handle: variant, index: int32, element_shape: Tshape -> item: element_dtype;"
    "element_dtype: type; Tshape: {index} = int32",
    rule=lambda handle, index, shape, element_dtype: read_rule(handle, shape, element_dtype),
    kernel=lambda handle, index, shape, element_dtype: _read(
        unboxed(handle), scalar(index, "index"), shape, element_dtype
    ),
    vjp=_get_item_vjp,
    linear=True,
)


def _set_item(handle: Array, index: Array, item: Array, resize_if_index_out_of_bounds: bool) -> Array:
    items, at = unboxed(handle), scalar(index, "index")
    if at < 0 or not resize_if_index_out_of_bounds:
        check_index(at, items.length)
    return items.with_element(at, accepted(items, item)).boxed()


def _set_item_vjp(call: Call, upstream: Tensor) -> list[Any]:
    handle, index, item = call.inputs
    rest = own = None
    if call.needs[2]:
        own = TensorListGetItem(upstream, index, shapes.shape_of(item), element_dtype=item.dtype)
    if call.needs[0]:
        rest = TensorListSetItem(upstream, index, creation.ZerosLike(item))
        if call.attrs.get("resize_if_index_out_of_bounds"):
            rest = TensorListResize(rest, TensorListLength(handle))
    return [rest, None, own]


TensorListSetItem = list_op(
    "TensorListSetItem",
    "input_handle: variant, index: int32, item: element_dtype -> output_handle: variant;"
    "element_dtype: type; resize_if_index_out_of_bounds: bool = False",
    rule=lambda handle, index, item, **attrs: write_rule(handle, item),
    kernel=_set_item,
    vjp=_set_item_vjp,
    linear=True,
)

# Whole lists

TensorListLength = list_op(
    "TensorListLength",
    "input_handle: variant -> length: int32",
    rule=lambda handle: (),
    kernel=lambda handle: np.array(unboxed(handle).length, np.int32),
    vjp=no_gradient,
)


def _element_shape(handle: Array, shape_type: DType) -> Array:
    extents = unboxed(handle).held.extents
    sizes = -1 if extents is None else [-1 if size is UNKNOWN else size for size in extents]
    return np.array(sizes, shape_type.numpy)


def _element_shape_rule(handle: Spec, shape_type: DType) -> Spec:
    extents = handle.held.extents if handle.held else None
    if extents is None:
        return Spec(shape_type, None)
    return Spec(shape_type, (len(extents),), integer_value(extents, shape_type))


TensorListElementShape = list_op(
    "TensorListElementShape",
    "input_handle: variant -> element_shape: shape_type; shape_type: {index}",
    rule=_element_shape_rule,
    kernel=_element_shape,
    vjp=no_gradient,
)
TensorListResize: Op = list_op(
    "TensorListResize",
    "input_handle: variant, size: int32 -> output_handle: variant",
    rule=lambda handle, size: _same_list(handle),
    kernel=lambda handle, size: unboxed(handle).resized(_count(size, "size")).boxed(),
    vjp=lambda call, upstream: [TensorListResize(upstream, TensorListLength(call.inputs[0])), None],
    linear=True,
)


def _stack(handle: Array, element_shape: Array, element_dtype: DType, num_elements: int) -> Array:
    items = unboxed(handle)
    if num_elements not in (-1, items.length):
        raise BadInput(f"needs a list of {num_elements} elements, got {items.length}")
    return joined(items, items.elements(), element_shape, element_dtype)


TensorListStack = list_op(
    "TensorListStack",
    "input_handle: variant, element_shape: int32 -> tensor: element_dtype;"
    "element_dtype: type; num_elements: int = -1",
    rule=lambda handle, shape, element_dtype, num_elements: stacked(
        UNKNOWN if num_elements < 0 else num_elements, read_rule(handle, shape, element_dtype)
    ),
    kernel=_stack,
    vjp=lambda call, upstream: [TensorListFromTensor(upstream, declared_shape(call.inputs[0])), None],
    linear=True,
)

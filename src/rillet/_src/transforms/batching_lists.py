"""Tensor lists under batching, and the loop over examples that stands in for a missing rule.

The examples' lists are one list of stacked elements, so they all have its length.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import is_static
from rillet._src.core.dispatch import dispatch
from rillet._src.core.dtypes import DType
from rillet._src.core.op import Op
from rillet._src.core.scope import thread
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.core.tensor_list import unboxed
from rillet._src.graph.graph import Graph, GraphTensor, replay
from rillet._src.ops import creation, gather, list_rows, lists, logic
from rillet._src.ops.batch import Batch, Example, Extent
from rillet._src.transforms import loops, subgraphs


def one_by_one(
    function: Callable[[list[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor], size: Extent
) -> list[Tensor]:
    """The function's results for each example in turn, along a new first axis."""
    graph = subgraphs.traced("example", subgraphs.specs_of(inputs), function)
    specs = subgraphs.specs_of(graph.outputs)

    def step(index: Tensor, *results: Tensor) -> list[Tensor]:
        example = [gather.GatherV2(x.value, index, 0) if isinstance(x, Example) else x for x in inputs]
        pairs = zip(results, replay(graph, [*example, *graph.captured]), strict=True)
        return [index + 1, *(lists.TensorListSetItem(handle, index, item) for handle, item in pairs)]

    blank = [
        lists.TensorListReserve(lists.shape_argument(s.extents), size, element_dtype=s.dtype) for s in specs
    ]
    _, *filled = loops.while_loop(lambda index, *results: index < size, step, [as_tensor(0), *blank])
    count = size if isinstance(size, int) else -1
    return [
        lists.TensorListStack(handle, _row_shape(spec, size), element_dtype=spec.dtype, num_elements=count)
        for handle, spec in zip(filled, specs, strict=True)
    ]


def _row_shape(spec: Spec, size: Extent) -> Any:
    """Without examples, an extent that only they could tell is zero."""
    shape = lists.shape_argument(spec.extents)
    if spec.extents is None or is_static(spec.extents) or (isinstance(size, int) and size):
        return shape
    return logic.SelectV2(logic.Equal(size, 0) & (shape < 0), 0, shape)


class MayNotStack(Exception):
    """An op's name and why it has no rule, where only a loop round the whole function can stand in."""


class Probe(subgraphs.Subgraph):
    """A graph that is traced only to see which of its values vary, and never runs."""


class BatchOfLists(Batch):
    """A `Batch` that can also give each example its own copy of a list that they shared."""

    def stacked(self, x: Tensor) -> Tensor:
        if x.dtype is not dtypes.variant or self.varies(x):
            return super().stacked(x)
        graph = thread.scope.trace
        while isinstance(graph, Graph):
            if isinstance(graph, Probe):
                return graph.placeholder(self.stacked_spec(x._spec))
            graph = graph.outer
        if isinstance(x, GraphTensor):
            node = subgraphs.source_of(x).op
            if node.op is creation.ZerosLike:
                return as_tensor(creation.ZerosLike(self.stacked(node.inputs[0])))
            if node.op is lists.EmptyTensorList or node.op is lists.TensorListReserve:
                shape = _element_shape(self, node.inputs[0], node.attrs["element_dtype"])
                return dispatch(node.op, [shape, node.inputs[1]], node.attrs)[0]
            return self._copied(x, has_element=node.op in _WRITES)
        items = unboxed(x._materialized()._array)
        if next(items.items(), None) is None:
            return EagerTensor(
                dataclasses.replace(items, held=self.stacked_spec(items.held)).boxed(), x.dtype
            )
        return self._copied(x, has_element=True)

    def _copied(self, handle: Tensor, has_element: bool) -> Tensor:
        """To read an element that was never set, a list must know its shape or have another."""
        held, length = handle._spec.held, lists.TensorListLength(handle)
        if held is None or not (has_element or is_static(held.extents)):
            raise MayNotStack(self.op.name, "a shared list of unknown element shape comes to differ")
        shape = lists.shape_argument(held.extents)

        def step(index: Tensor, copy: Tensor) -> list[Tensor]:
            item = lists.TensorListGetItem(handle, index, shape, element_dtype=held.dtype)
            return [index + 1, lists.TensorListSetItem(copy, index, self.stacked(item))]

        blank = lists.TensorListReserve(
            _element_shape(self, shape, held.dtype), length, element_dtype=held.dtype
        )
        return as_tensor(loops.while_loop(lambda index, copy: index < length, step, [as_tensor(0), blank])[1])


_WRITES = lists.TensorListFromTensor, lists.TensorListPushBack, lists.TensorListSetItem


def _element_shape(B: Batch, shape: Tensor, dtype: DType) -> Tensor:
    """The scalar -1 stands for any shape. An element that is itself a list has no batch axis."""
    return shape if shape.ndim == 0 or dtype is dtypes.variant else B.prefixed(B.size, shape)


def _rows(B: Batch, tensor: Tensor) -> Tensor:
    return B.moved(B.stacked(tensor), 0, 1)


def _pop_back(B: Batch, handle: Tensor, shape: Tensor, element_dtype: DType) -> Any:
    return B.again(B.stacked(handle), _element_shape(B, shape, element_dtype))


def _get_item(B: Batch, handle: Tensor, index: Tensor, shape: Tensor, element_dtype: DType) -> Any:
    if not B.varies(index):
        return B.again(B.stacked(handle), index, _element_shape(B, shape, element_dtype))
    held = handle._spec.held
    if held is None or not is_static(held.extents) or element_dtype is dtypes.variant or index.ndim:
        return NotImplemented  # the elements may not stack
    return B.each(lambda: gather.GatherV2(lists.TensorListStack(handle, shape, **B.attrs), index, 0))


def _set_item(B: Batch, handle: Tensor, index: Tensor, item: Tensor, **attrs: Any) -> Any:
    return NotImplemented if B.varies(index) else B.again(B.stacked(handle), index, B.stacked(item))


def _resize(B: Batch, handle: Tensor, size: Tensor) -> Any:
    return NotImplemented if B.varies(size) else B.again(B.stacked(handle), size)


def _read_rows(B: Batch, handle: Tensor, *others: Tensor, element_dtype: DType, **attrs: Any) -> Any:
    *indices, shape = others
    if any(map(B.varies, indices)):
        return NotImplemented
    return B.moved(B.again(B.stacked(handle), *indices, _element_shape(B, shape, element_dtype)), 1, 0)


def _from_tensor(B: Batch, tensor: Tensor, shape: Tensor) -> Any:
    return B.again(_rows(B, tensor), _element_shape(B, shape, tensor.dtype))


def _scatter(B: Batch, tensor: Tensor, indices: Tensor, shape: Tensor, *count: Tensor) -> Any:
    if any(map(B.varies, (indices, *count))):
        return NotImplemented
    return B.again(_rows(B, tensor), indices, _element_shape(B, shape, tensor.dtype), *count)


def _scatter_into(B: Batch, handle: Tensor, tensor: Tensor, indices: Tensor) -> Any:
    return NotImplemented if B.varies(indices) else B.again(B.stacked(handle), _rows(B, tensor), indices)


RULES: dict[Op, Callable[..., Any]] = {
    lists.TensorListFromTensor: _from_tensor,
    lists.TensorListPushBack: lambda B, handle, item: B.leading(handle, item),
    lists.TensorListPopBack: _pop_back,
    lists.TensorListGetItem: _get_item,
    lists.TensorListSetItem: _set_item,
    lists.TensorListLength: lambda B, handle: B.shared(B.leading(handle)),
    lists.TensorListElementShape: lambda B, handle, shape_type: B.shared(B.leading(handle)[1:]),
    lists.TensorListResize: _resize,
    lists.TensorListStack: _read_rows,
    list_rows.TensorListGather: _read_rows,
    list_rows.TensorListScatter: _scatter,
    list_rows.TensorListScatterV2: _scatter,
    list_rows.TensorListScatterIntoExistingList: _scatter_into,
}

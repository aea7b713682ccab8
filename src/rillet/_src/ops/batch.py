"""What an op's `batch` rule works with, and the rules that whole families share.

Op definitions import this module only for type checking: a `Batch` is handed to them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import UNKNOWN, is_static
from rillet._src.core.op import Op
from rillet._src.core.scope import Trace, tracing
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import Tensor
from rillet._src.graph.graph import Graph, replay
from rillet._src.ops import arithmetic, joining, logic, padding, shapes, views

Extent = int | Tensor


class Example(Tensor):
    """One example's view of a value. `value` holds them all along a new first axis if it `varies`."""

    __slots__ = ("_spec", "value", "varies")
    _spec: Spec

    def __init__(self, value: Tensor, varies: bool = True) -> None:
        self.dtype, self.value, self.varies = value.dtype, value, varies
        spec = value._spec
        self._spec = _without_batch(spec) if varies else spec


def _without_batch(spec: Spec) -> Spec:
    """In a tensor list it is the elements that have the batch axis."""
    if spec.dtype is dtypes.variant:
        return Spec(spec.dtype, (), None, spec.held and _without_batch(spec.held))
    return Spec(spec.dtype, spec.extents and spec.extents[1:])


def extents(x: Tensor) -> list[Extent]:
    return [shapes.extent(x, axis) for axis in range(x._spec.rank)]


def vector(items: Sequence[Extent], dtype: dtypes.DType = dtypes.int32) -> Tensor:
    fitted = [
        arithmetic.Cast(i, DstT=dtype) if isinstance(i, Tensor) and i.dtype is not dtype else i for i in items
    ]
    return as_tensor(fitted, dtype)


@dataclass(frozen=True)
class Batch:
    """One call of an op, for `size` examples at once.

    A rule's inputs have one example's shape. Those that vary hold no values, so it passes them through
    `stacked` before it applies any op. Their ranks are known, and the op's static inputs do not vary.
    """

    new_trace: Callable[[], Trace]
    """Makes a trace that batches ops into the present scope."""
    size: Extent
    op: Op
    attrs: Attrs
    outputs: Sequence[Spec]
    """For one example."""

    def again(self, *arguments: Any, **changes: Any) -> Any:
        """The op on other inputs, with these attributes changed."""
        return self.op(*arguments, **{**self.attrs, **changes})

    def each(self, formula: Callable[[], Any]) -> Any:
        """The result of a formula that is written for one example, on the rule's inputs as they came."""
        with tracing(self.new_trace()):
            result = formula()
        if isinstance(result, list | tuple):
            return [*map(self.marked, result)]
        return self.marked(result) if isinstance(result, Tensor) else result

    def replay(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        """One example's outputs of a graph, of the same kind as a rule's inputs."""
        with tracing(self.new_trace()):
            return replay(graph, inputs)

    def marked(self, x: Tensor) -> Tensor:
        """Something of the same kind as a rule's inputs, as its result."""
        return x if isinstance(x, Example) else self.shared(x)

    @staticmethod
    def varies(x: Tensor) -> bool:
        return isinstance(x, Example) and x.varies

    @staticmethod
    def shared(x: Tensor) -> Tensor:
        """Mark a result as the same for every example, so that it has no batch axis."""
        return Example(x, varies=False)

    def stacked(self, x: Tensor) -> Tensor:
        """Every example's `x` along a new first axis."""
        return stacked(x, self.size)

    def stacked_spec(self, spec: Spec) -> Spec:
        if spec.dtype is dtypes.variant:
            return Spec(spec.dtype, (), None, spec.held and self.stacked_spec(spec.held))
        size = self.size if isinstance(self.size, int) else UNKNOWN
        return Spec(spec.dtype, None if spec.extents is None else (size, *spec.extents))

    def aligned(self, x: Tensor, rank: int) -> Tensor:
        """`x`, made to broadcast against stacked examples of this rank."""
        if not isinstance(x, Example):
            return x
        value = x.value
        for _ in range(rank - x._spec.rank):
            value = views.ExpandDims(value, 1)
        return value

    def expanded(self, x: Tensor, dims: Sequence[Extent]) -> Tensor:
        """`stacked`, with each example broadcast to these extents."""
        return as_tensor(views.BroadcastTo(self.aligned(x, len(dims)), [self.size, *dims]))

    @staticmethod
    def extents(x: Tensor) -> list[Extent]:
        """One example's shape."""
        return extents(x.value)[x.varies :] if isinstance(x, Example) else extents(x)

    @staticmethod
    def prefixed(first: Extent, rest: Tensor) -> Tensor:
        """An argument that has an entry (or a row) per axis, with `first` for the batch axis."""
        known = rest._spec.constant
        if known is not None and isinstance(first, int):
            return as_tensor(np.insert(np.atleast_1d(known), 0, first, axis=0), rest.dtype)
        if rest.ndim == 2:
            return as_tensor(padding.PadV2(rest, [[1, 0], [0, 0]], first))
        return as_tensor(joining.ConcatV2([vector([first], rest.dtype), views.Reshape(rest, [-1])], 0))

    @staticmethod
    def axis(axes: Tensor, rank: int) -> Tensor:
        """Axes of an example of this rank, as axes of the stacked tensor. Those out of range stay so."""
        known = axes._spec.constant
        if known is not None:
            return as_tensor(np.asarray(known + (known >= 0), known.dtype))
        return as_tensor(logic.SelectV2(axes >= 0, axes + 1, logic.SelectV2(axes < -rank, axes - 1, axes)))

    @staticmethod
    def moved(x: Tensor, source: int, target: int) -> Tensor:
        """`x` with one axis in another place."""
        order = [axis for axis in range(x._spec.rank) if axis != source]
        order.insert(target, source)
        return x if source == target else views.Transpose(x, order)

    def merged(self, x: Tensor, axis: int = 0) -> Tensor:
        """A stacked tensor with the examples one after another along one of their own axes."""
        size, *dims = extents(x)
        dims[axis] = size * dims[axis]
        return as_tensor(views.Reshape(self.moved(x, 0, axis), dims))

    def parted(self, x: Tensor, count: Extent, length: Extent, axis: int = 0) -> Tensor:
        """The reverse of `merged`, for `count` examples of this `length` along the axis."""
        dims = extents(x)
        dims[axis : axis + 1] = count, length
        return self.moved(views.Reshape(x, dims), axis, 0)

    @property
    def at_least_one(self) -> Extent:
        """How many examples `never_empty` gives."""
        return (
            max(self.size, 1) if isinstance(self.size, int) else as_tensor(arithmetic.Maximum(self.size, 1))
        )

    def never_empty(self, x: Tensor) -> Tensor:
        """`stacked`, with one example of zeros if there is no other, for ops that refuse an empty axis."""
        value = self.stacked(x)
        if isinstance(self.size, int) and self.size:
            return value
        missing = self.at_least_one - self.size
        return as_tensor(padding.Pad(value, [[0, missing], *[[0, 0]] * x._spec.rank]))

    def trimmed(self, x: Tensor) -> Tensor:
        """A stacked result without the example that `never_empty` may have added."""
        return x if isinstance(self.size, int) and self.size else x[: self.size]

    # Whole rules

    def broadcasting(self, *inputs: Tensor) -> Any:
        """For an op whose inputs broadcast against each other."""
        rank = max(x._spec.rank for x in inputs)
        return self.again(*(self.aligned(x, rank) for x in inputs))

    def leading(self, *inputs: Tensor) -> Any:
        """For an op that treats any leading axes alike, and does not broadcast."""
        return self.again(*map(self.stacked, inputs))

    def along(self, x: Tensor, axes: Tensor) -> Any:
        """For an op that works along the axes that its second input names."""
        return self.again(self.stacked(x), self.axis(axes, x._spec.rank))

    def rowwise(self, *inputs: Tensor) -> Any:
        """For an op whose inputs and outputs share a first axis of independent rows."""
        rows = self.extents(inputs[0])[0]
        result = self.again(*(self.merged(self.stacked(x)) for x in inputs))
        if isinstance(result, list):
            return [self.parted(y, self.size, rows) for y in result]
        return self.parted(result, self.size, rows)

    def reshaping(self, x: Tensor, shape: Tensor | None = None) -> Any:
        """For an op that keeps the elements in order. `shape` is needed unless the output's is static."""
        dims = self.outputs[0].dims
        if is_static(dims):
            return views.Reshape(self.stacked(x), [self.size, *dims])
        if shape is None:
            return NotImplemented
        return views.Reshape(self.stacked(x), self.prefixed(self.size, shape))


def stacked(x: Tensor, size: Extent) -> Tensor:
    """The values of `x` for `size` examples, along a new first axis."""
    if isinstance(x, Example):
        return x.value if x.varies else stacked(x.value, size)
    return as_tensor(views.BroadcastTo(x, Batch.prefixed(size, shapes.shape_of(x))))

"""What a `for` statement can count through inside a graph."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from rillet._src.core import dtypes, errors
from rillet._src.core.convert import as_tensor
from rillet._src.core.tensor import Tensor
from rillet._src.graph.graph import GraphTensor
from rillet._src.ops import arithmetic, checks, creation, lists, shapes, views
from rillet._src.transforms.vspace import INEXACT


@dataclass(frozen=True)
class Counted:
    length: Tensor
    """An integer scalar. Below zero it counts as zero."""
    item: Callable[[Tensor], Any]
    """From a position of that dtype."""

    def __iter__(self) -> NoReturn:
        raise errors.OperatorNotAllowedInGraphError(
            "Only a `for` statement can iterate over a traced tensor of unknown length."
        )


def cast(tensor: Tensor, dtype: dtypes.DType) -> Tensor:
    return tensor if tensor.dtype is dtype else arithmetic.Cast(tensor, DstT=dtype)


def counted(value: Any) -> Counted:
    """The rows of a tensor or a variable."""
    if isinstance(value, Counted):
        return value
    tensor = as_tensor(value)
    if tensor.shape.rank == 0:
        raise TypeError("A scalar tensor cannot be iterated over. To count up to it, use tf.range.")
    is_range = isinstance(tensor, GraphTensor) and tensor.op.op is creation.Range
    if is_range and isinstance(tensor, GraphTensor) and all(bound.ndim == 0 for bound in tensor.op.inputs):
        if tensor.dtype in (dtypes.int32, dtypes.int64):
            return _integer_range(*tensor.op.inputs)
        if tensor.dtype in (dtypes.float32, dtypes.float64):
            return _real_range(*tensor.op.inputs)
    length = as_tensor(shapes.extent(tensor, 0))
    if tensor.dtype not in INEXACT:
        return Counted(length, lambda position: tensor[position])
    # The gradient of a row of a list is just that row, where that of a slice is as large as the tensor.
    row = None if tensor._spec.extents is None else tensor._spec.extents[1:]
    rows = lists.TensorListFromTensor(tensor, lists.shape_argument(row))
    read = lambda at: lists.TensorListGetItem(rows, at, lists.shape_argument(row), element_dtype=tensor.dtype)
    return Counted(length, read)


def _is(tensor: Tensor, number: int) -> bool:
    return tensor._spec.constant is not None and bool(tensor._spec.constant == number)


def _check_step(delta: Tensor) -> None:
    if delta._spec.constant is None:
        checks.Assert(delta != 0, ["The step of a range must not be zero."])


def _integer_range(start: Tensor, limit: Tensor, delta: Tensor) -> Counted:
    _check_step(delta)
    if _is(delta, 1) and _is(start, 0):
        return Counted(limit, lambda position: position)
    if _is(delta, 1):
        return Counted(limit - start, lambda position: start + position)
    return Counted(-((start - limit) // delta), lambda position: start + position * delta)


def _real_range(start: Tensor, limit: Tensor, delta: Tensor) -> Counted:
    _check_step(delta)
    start, limit, delta = map(views.StopGradient, (start, limit, delta))
    length = cast(arithmetic.Ceil((limit - start) / delta), dtypes.int32)
    return Counted(length, lambda position: start + cast(position, start.dtype) * delta)

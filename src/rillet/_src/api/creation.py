"""Functions that make tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.arrays import to_array
from rillet._src.core.composite import CompositeTensor
from rillet._src.core.convert import as_tensor, literal
from rillet._src.core.dtypes import DType, as_dtype
from rillet._src.core.scope import init_scope
from rillet._src.core.shape import TensorShape
from rillet._src.core.tensor import EagerTensor, Operand, Tensor, from_array
from rillet._src.ops import arithmetic, creation, joining, shapes, views


def _optional_dtype(dtype: Any) -> DType | None:
    return None if dtype is None else as_dtype(dtype)


def _refuse_layout(layout: Any) -> None:
    if layout is not None:
        raise NotImplementedError(f"The argument `layout` is not supported, got {layout!r}.")


def convert_to_tensor(
    value: Any, dtype: Any = None, dtype_hint: Any = None, name: str | None = None
) -> Tensor:
    """`value` as a tensor: of `dtype` if one is given, and otherwise of `dtype_hint` if it fits."""
    return as_tensor(value, _optional_dtype(dtype), _optional_dtype(dtype_hint))


def constant(value: Any, dtype: Any = None, shape: Any = None, name: str | None = "Const") -> Tensor:
    """A tensor that holds `value`, reshaped or repeated to `shape` if one is given."""
    dtype = _optional_dtype(dtype)
    if isinstance(value, Tensor):
        if dtype not in (None, value.dtype):
            raise TypeError(f"Expected a tensor of dtype {dtype.name}, got one of dtype {value.dtype.name}.")
        tensor = value._materialized()
    else:
        tensor = from_array(to_array(value, dtype))
    if shape is not None:
        dims = TensorShape(shape).as_list()
        if None in dims:
            raise ValueError(f"A constant needs a fully known shape, got {shape}.")
        count = tensor._array.size
        if count != 1 and count != TensorShape(dims).num_elements():
            raise TypeError(f"A constant of shape {dims} cannot be made from {count} elements.")
        with init_scope():
            tensor = (
                creation.Fill(dims, views.Reshape(tensor, ())) if count == 1 else views.Reshape(tensor, dims)
            )
    return literal(tensor)


def is_tensor(x: Any) -> bool:
    """Whether ops take `x` as it is: a tensor, a variable or a composite of tensors."""
    return isinstance(x, Operand | CompositeTensor) or bool(getattr(x, "is_tensor_like", False))


def get_static_value(tensor: Any, partial: bool = False) -> Any:
    """The value of a tensor if it is known without running a graph, and otherwise None.

    With `partial`, an integer tensor that is partly known has None for its other elements.
    """
    if not isinstance(tensor, Tensor):
        return None if is_tensor(tensor) else tensor
    spec = tensor._spec
    if spec.constant is not None:
        return EagerTensor(spec.constant, spec.dtype).numpy()
    if not partial or spec.value is None or not spec.value.ndim:
        return None
    elements = [element if isinstance(element, int) else None for element in spec.value.ravel().tolist()]
    return np.array(elements, object).reshape(spec.value.shape)


def fill(dims: Any, value: Any, name: str | None = None, layout: Any = None) -> Tensor:
    """A tensor of shape `dims` whose every element is `value`."""
    _refuse_layout(layout)
    return as_tensor(creation.Fill(dims, value))


def _scalar(one: bool, dtype: DType) -> Tensor:
    if dtype is dtypes.string and not one:
        return as_tensor(b"")
    if not (dtype.is_numeric or dtype.is_bool):
        raise TypeError(f"There is no {'one' if one else 'zero'} of dtype {dtype.name}.")
    return literal(EagerTensor(np.array(one, dtype.numpy), dtype))


def _uniform(shape: Any, one: bool, dtype: Any, layout: Any) -> Tensor:
    if isinstance(shape, list | tuple) and any(size is None for size in shape):
        raise ValueError(f"Every extent must be known, got {shape}. Use tf.shape for those that vary.")
    dims = as_tensor(shape)
    if dims.dtype is not dtypes.int32 and dims.dtype is not dtypes.int64:
        dims = as_tensor(shape, dtypes.int32)
    return fill(
        dims if dims.ndim == 1 else views.Reshape(dims, [-1]), _scalar(one, as_dtype(dtype)), layout=layout
    )


def zeros(shape: Any, dtype: Any = dtypes.float32, name: str | None = None, layout: Any = None) -> Tensor:
    """A tensor of zeros."""
    return _uniform(shape, False, dtype, layout)


def ones(shape: Any, dtype: Any = dtypes.float32, name: str | None = None, layout: Any = None) -> Tensor:
    """A tensor of ones."""
    return _uniform(shape, True, dtype, layout)


def zeros_like(input: Any, dtype: Any = None, name: str | None = None, layout: Any = None) -> Tensor:
    """Zeros with the shape of `input`, and its dtype unless another is given."""
    x = as_tensor(input)
    return zeros(shapes.shape_of(x), x.dtype if dtype is None else dtype, layout=layout)


def ones_like(input: Any, dtype: Any = None, name: str | None = None, layout: Any = None) -> Tensor:
    """Ones with the shape of `input`, and its dtype unless another is given."""
    x = as_tensor(input)
    return ones(shapes.shape_of(x), x.dtype if dtype is None else dtype, layout=layout)


_RANGE_ORDER = (dtypes.int32, dtypes.int64, dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)


def _cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else arithmetic.Cast(x, DstT=dtype)


def _counts_in_integers(bounds: list[Any]) -> bool:
    """Whether the bounds are all integers, and one of them is only known when the graph runs."""
    tensors = [bound for bound in bounds if not isinstance(bound, int)]
    return all(isinstance(x, Tensor) and x.dtype.is_integer for x in tensors) and any(
        x._spec.constant is None for x in tensors
    )


def range(
    start: Any, limit: Any = None, delta: Any = 1, dtype: Any = None, name: str | None = "range"
) -> Tensor:
    """The numbers from `start` to just short of `limit`, `delta` apart. One bound alone is the limit."""
    given: list[Any] = [0, start, delta] if limit is None else [start, limit, delta]
    dtype = _optional_dtype(dtype)
    if dtype in (dtypes.float32, dtypes.float64) and _counts_in_integers(given):
        # The compiler follows a length through integers, but not through floats.
        return _cast(range(*given), dtype)
    bounds = [as_tensor(bound, None if isinstance(bound, Tensor) else dtype) for bound in given]
    if dtype is None:
        for bound in bounds:
            if bound.dtype not in _RANGE_ORDER:
                raise TypeError(f"tf.range cannot infer its dtype from a bound of dtype {bound.dtype.name}.")
        dtype = max((bound.dtype for bound in bounds), key=_RANGE_ORDER.index)
    return as_tensor(creation.Range(*(_cast(bound, dtype) for bound in bounds)))


def one_hot(
    indices: Any,
    depth: Any,
    on_value: Any = None,
    off_value: Any = None,
    axis: int | None = None,
    dtype: Any = None,
    name: str | None = None,
) -> Tensor:
    """A new axis of extent `depth` that holds `on_value` at each index, and `off_value` elsewhere."""
    dtype = _optional_dtype(dtype)
    on, off = (None if value is None else as_tensor(value, hint=dtype) for value in (on_value, off_value))
    for label, value in (("on_value", on), ("off_value", off)):
        if value is not None:
            dtype = dtype or value.dtype
            if value.dtype is not dtype:
                raise TypeError(f"tf.one_hot needs {label} of dtype {dtype.name}, got {value.dtype.name}.")
    dtype = dtype or dtypes.float32
    on = as_tensor(1, dtype) if on is None else on
    off = as_tensor(0, dtype) if off is None else off
    return as_tensor(creation.OneHot(indices, depth, on, off, axis=-1 if axis is None else axis))


def eye(
    num_rows: Any,
    num_columns: Any = None,
    batch_shape: Any = None,
    dtype: Any = dtypes.float32,
    name: str | None = None,
) -> Tensor:
    """A matrix with ones on its diagonal, or a batch of them."""
    dtype = as_dtype(dtype)
    sizes = [num_rows, num_rows if num_columns is None else num_columns]
    for size in sizes:
        if not isinstance(size, Operand | int | np.integer):
            raise TypeError(f"tf.eye needs whole numbers of rows and columns, got {size!r}.")
    rows, columns = (_cast(as_tensor(size), dtypes.int32) for size in sizes)
    matrix = creation.OneHot(creation.Range(0, rows, 1), columns, _scalar(True, dtype), _scalar(False, dtype))
    if batch_shape is None:
        return as_tensor(matrix)
    batch = _cast(as_tensor(batch_shape, hint=dtypes.int32), dtypes.int32)
    return as_tensor(views.BroadcastTo(matrix, joining.ConcatV2([batch, [rows, columns]], 0)))

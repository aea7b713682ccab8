"""Gradients and tangents as vectors: their zeros, sums and shapes.

That of a variable's handle is a dense tensor like its value, and that of a tensor list is a list.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import is_static
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.ops import arithmetic, creation, lists, shapes, variable_ops, views
from rillet._src.ops.indexed_slices import IndexedSlices

Gradient: TypeAlias = Tensor | IndexedSlices

INEXACT = frozenset(
    {dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64, dtypes.complex64, dtypes.complex128}
)
DIFFERENTIABLE = INEXACT | {dtypes.resource, dtypes.variant}


def is_variable(value: Any) -> bool:
    """Other libraries' variables count too, if they have a handle."""
    handle = getattr(value, "handle", None)
    return isinstance(handle, Tensor) and handle.dtype is dtypes.resource


def as_tracked(value: Any, argument: str) -> Tensor:
    """The tensor by which tapes and accumulators know a tensor or a variable."""
    if isinstance(value, Tensor):
        return value
    if is_variable(value):
        return value.handle  # type: ignore[no-any-return]
    raise TypeError(f"`{argument}` must hold tensors or variables, got {type(value).__name__} {value!r}.")


def vector_spec(tensor: Tensor) -> Spec:
    """Describes any gradient or tangent of `tensor`."""
    spec = tensor._spec
    if tensor.dtype is dtypes.resource and spec.held is not None:
        spec = spec.held
    return Spec(spec.dtype, spec.extents, None, spec.held)


def _value_of(tensor: Tensor) -> Tensor:
    if tensor.dtype is not dtypes.resource:
        return tensor
    return variable_ops.ReadVariableOp(tensor, dtype=vector_spec(tensor).dtype)  # type: ignore[no-any-return]


def zeros_for(tensor: Tensor) -> Tensor:
    return creation.ZerosLike(_value_of(tensor))  # type: ignore[no-any-return]


def ones_for(tensor: Tensor) -> Tensor:
    return creation.OnesLike(_value_of(tensor))  # type: ignore[no-any-return]


def add(a: Tensor, b: Tensor) -> Tensor:
    total: Tensor = lists.add_gradients(a, b) if a.dtype is dtypes.variant else arithmetic.AddV2(a, b)
    return total


def spread(vector: Tensor, like: Tensor) -> Tensor:
    """`vector`, broadcast to the shape of the value of `like`."""
    if type(vector) is EagerTensor and type(like) is EagerTensor and like.dtype is vector.dtype:
        same = vector._array.shape == like._array.shape
    else:
        extents = vector._spec.extents
        same = is_static(extents) and extents == vector_spec(like).extents
    return vector if same else views.BroadcastTo(vector, shapes.shape_of(_value_of(like)))


def fitted(given: Any, like: Tensor, what: str) -> Gradient:
    """A gradient that the user gave for `like`, in its dtype and shape."""
    spec = vector_spec(like)
    if (
        isinstance(given, IndexedSlices)
        and given.dtype is spec.dtype
        and given.shape.is_compatible_with(spec.shape)
    ):
        if given.dense_shape is None:
            return IndexedSlices(given.values, given.indices, shapes.shape_of(_value_of(like)))
        return given
    gradient = as_tensor(given, hint=spec.dtype)
    if gradient.dtype is not spec.dtype:
        if isinstance(given, Tensor | IndexedSlices):
            raise ValueError(f"{what} must have dtype {spec.dtype.name}, got {gradient.dtype.name}.")
        gradient = as_tensor(given, spec.dtype)
    if spec.dtype is dtypes.variant:
        return gradient
    wanted, got = spec.shape.as_tuple(), gradient.shape.as_tuple()
    if wanted is not None and got is not None:
        pairs = zip(got[::-1], wanted[::-1], strict=False)
        if len(got) > len(wanted) or any(b is not None and a not in (1, b, None) for a, b in pairs):
            raise ValueError(f"{what} must broadcast to the shape {wanted}, got {got}.")
    return spread(gradient, like)

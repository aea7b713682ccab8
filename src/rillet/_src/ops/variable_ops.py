"""The ops on a variable's handle.

An eager plan serves every handle, so a kernel checks the buffer again with the same code as its rule.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rillet._src.core import dtypes, errors
from rillet._src.core.dims import BadInput, BadType, Dims, differ, show
from rillet._src.core.dtypes import DType
from rillet._src.core.op import Op, no_gradient
from rillet._src.core.resources import VariableBuffer
from rillet._src.core.shape import TensorShape
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import Tensor, handle_of
from rillet._src.ops import arithmetic, gather

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch

_ANONYMOUS = ("", "cd2c89b7-88b7-44c8-ad83-06c2a9158347")  # the second is TensorFlow's reserved name
_shared: dict[tuple[str, str], VariableBuffer] = {}


def _buffer(resource: Array) -> VariableBuffer:
    buffer = resource.item() if resource.ndim == 0 else None
    if not isinstance(buffer, VariableBuffer):
        raise BadInput("needs the handle of one variable, got another kind of resource")
    return buffer


def _check_dtype(held: Spec | None, dtype: DType) -> None:
    if held is not None and held.dtype is not dtype:
        raise BadType(f"needs the variable's dtype {held.dtype.name}, got {dtype.name}")


def _check_shape(wanted: Dims | None, given: Dims | None) -> None:
    if wanted is None or given is None or wanted == given:
        return
    if len(wanted) != len(given) or any(map(differ, wanted, given)):
        raise BadInput(f"needs a value of the variable's shape {show(wanted)}, got shape {show(given)}")


def _check_value(held: Spec | None, dtype: DType, extents: Dims | None) -> None:
    _check_dtype(held, dtype)
    _check_shape(None if held is None else held.extents, extents)


def _write_rule(resource: Spec, value: Spec, **attrs: Any) -> None:
    _check_value(resource.held, value.dtype, value.extents)


def _batch_once(B: Batch, *handles: Tensor, **attrs: Any) -> Tensor:
    return B.shared(B.again(*handles))


def _new_handle(
    container: str, shared_name: str, debug_name: str, dtype: DType, shape: TensorShape, **hints: Any
) -> Array:
    if shared_name in _ANONYMOUS:
        return handle_of(VariableBuffer(debug_name or "Variable", Spec.of(dtype, shape)))._array
    buffer = VariableBuffer(shared_name, Spec.of(dtype, shape))
    return handle_of(_shared.setdefault((container, shared_name), buffer))._array


VarHandleOp = Op(
    "VarHandleOp",
    "-> resource: resource; container: string = ''; shared_name: string = ''; debug_name: string = '';"
    "dtype: type; shape: shape; allowed_devices: list(string) = []",
    rule=lambda dtype, shape, **names: Spec(dtypes.resource, (), None, Spec.of(dtype, shape)),
    kernel=_new_handle,
    batch=_batch_once,
    stateful=True,
    vjp=no_gradient,
)


def _read_rule(resource: Spec, dtype: DType) -> Spec:
    _check_dtype(resource.held, dtype)
    return Spec(dtype, None if resource.held is None else resource.held.extents)


def _read(resource: Array, dtype: DType) -> Array:
    buffer = _buffer(resource)
    _check_dtype(buffer.held, dtype)
    return buffer.read()


ReadVariableOp = Op(
    "ReadVariableOp",
    "resource: resource -> value: dtype; dtype: type",
    rule=_read_rule,
    any_rank=True,
    kernel=_read,
    stateful=True,
    access="read",
    batch=_batch_once,
    vjp=lambda call, upstream: [upstream],
    jvp=lambda call, tangent: [tangent],
)


def _assign(resource: Array, value: Array, validate_shape: bool) -> None:
    buffer = _buffer(resource)
    _check_value(buffer.held, dtypes.from_numpy(value.dtype), value.shape)
    with buffer.lock:
        if validate_shape and buffer.array is not None:
            _check_shape(buffer.array.shape, value.shape)
        buffer.assign(value)


AssignVariableOp = Op(
    "AssignVariableOp",
    "resource: resource, value: dtype -> ; dtype: type; validate_shape: bool = False",
    rule=_write_rule,
    any_rank=True,
    kernel=_assign,
    stateful=True,
    access="write",
    vjp=no_gradient,
)


def _update_op(name: str, ufunc: np.ufunc, combine: Callable[[Tensor, Tensor], Tensor]) -> Op:
    def kernel(resource: Array, value: Array) -> None:
        def updated(old: Array) -> Array:
            _check_shape(old.shape, value.shape)
            return np.asarray(ufunc(old, value))

        buffer = _buffer(resource)
        _check_dtype(buffer.held, dtypes.from_numpy(value.dtype))
        buffer.update(updated)

    def formula(resource: Tensor, value: Tensor) -> None:
        old = ReadVariableOp(resource, dtype=value.dtype)
        _check_shape(old._spec.extents, value._spec.extents)
        AssignVariableOp(resource, combine(old, value))

    return Op(
        name,
        "resource: resource, value: dtype -> ; dtype: numbertype",
        rule=_write_rule,
        any_rank=True,
        kernel=kernel,
        formula=formula,
        stateful=True,
        vjp=no_gradient,
    )


AssignAddVariableOp = _update_op("AssignAddVariableOp", np.add, lambda a, b: arithmetic.AddV2(a, b))
AssignSubVariableOp = _update_op("AssignSubVariableOp", np.subtract, lambda a, b: arithmetic.Sub(a, b))

VarIsInitializedOp = Op(
    "VarIsInitializedOp",
    "resource: resource -> is_initialized: bool",
    rule=lambda resource: (),
    any_rank=True,
    kernel=lambda resource: np.array(_buffer(resource).array is not None),
    batch=_batch_once,
    stateful=True,
    vjp=no_gradient,
)


def _destroy(resource: Array, ignore_lookup_error: bool) -> None:
    buffer = _buffer(resource)
    with buffer.lock:
        if buffer.array is None and not ignore_lookup_error:
            raise errors.NotFoundError(None, None, f"DestroyResourceOp: {buffer.name} does not exist.")
        buffer.assign(None)


DestroyResourceOp = Op(
    "DestroyResourceOp",
    "resource: resource -> ; ignore_lookup_error: bool = True",
    rule=lambda resource, ignore_lookup_error: None,
    any_rank=True,
    kernel=_destroy,
    stateful=True,
    vjp=no_gradient,
)


def _gather(resource: Tensor, indices: Tensor, batch_dims: int, validate_indices: bool, dtype: DType) -> Any:
    if batch_dims < 0:
        raise BadInput(f"needs batch_dims to be at least 0, got {batch_dims}")
    return gather.GatherV2(ReadVariableOp(resource, dtype=dtype), indices, batch_dims, batch_dims=batch_dims)


ResourceGather = Op(
    "ResourceGather",
    "resource: resource, indices: Tindices -> output: dtype; batch_dims: int = 0;"
    "validate_indices: bool = True; dtype: type; Tindices: {int16, int32, int64}",
    any_rank=True,
    formula=_gather,
    batch=lambda B, *inputs, **attrs: B.each(lambda: _gather(*inputs, **attrs)),
    stateful=True,
)

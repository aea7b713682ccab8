"""Ops that read shapes, and the helpers with which rules and derivatives ask about them.

Their rules give the result's value, so the compiler needs no lowering for them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.convert import literal
from rillet._src.core.dims import UNKNOWN, BadInput, Dim, Dims, broadcast, equal, is_static, merge, show
from rillet._src.core.dtypes import DType
from rillet._src.core.op import Op, no_gradient
from rillet._src.core.shape import TensorShape
from rillet._src.core.spec import Array, Spec, extents_of, integer_value
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.ops import reductions, slicing, views


def vector(spec: Spec, name: str) -> Dims | None:
    """The elements of the static input called `name`, which must be a vector."""
    spec.with_rank(1, name)
    return spec.integers()


def single(spec: Spec, name: str) -> Dim:
    """The only element of the static input called `name`."""
    values = spec.integers()
    if values is not None and len(values) != 1:
        raise BadInput(f"needs {name} to be a single value, got shape {show(spec.extents)}")
    return values[0] if values else UNKNOWN


def non_negative(values: Dims, name: str) -> Dims:
    if any(value < 0 for value in values):
        raise BadInput(f"needs {name} to be non-negative, got {show(values)}")
    return values


def replaced(dims: Sequence[Dim], axis: int, *new: Dim) -> Dims:
    """Extents or an index, with any number of entries in place of the one at `axis`."""
    return (*dims[:axis], *new, *dims[axis + 1 :])


def _holding(values: Dims, dtype: DType, dims: Dims) -> Spec:
    if any(isinstance(value, int) and value > dtype.max for value in values):
        raise BadInput(f"needs a result that fits in {dtype.name}, got {show(values)}")
    return Spec(dtype, dims, integer_value(values if dims else values[0], dtype))


def _shape_rule(x: Spec, out_type: DType) -> Spec:
    return Spec(out_type, (UNKNOWN,)) if x.extents is None else _holding(x.dims, out_type, (x.rank,))


_OUT_TYPE = "T: type; out_type: {index} = int32"

Shape = Op(
    "Shape",
    f"input: T -> output: out_type; {_OUT_TYPE}",
    rule=_shape_rule,
    any_rank=True,
    kernel=lambda x, out_type: np.array(x.shape, out_type.numpy),
    batch=lambda B, x, out_type: B.shared(B.leading(x)[1:]),
    vjp=no_gradient,
)
ShapeN = Op(
    "ShapeN",
    f"input: N * T -> output: N * out_type; N: int >= 1; {_OUT_TYPE}",
    rule=lambda xs, out_type: [_shape_rule(x, out_type) for x in xs],
    any_rank=True,
    kernel=lambda xs, out_type: [np.array(x.shape, out_type.numpy) for x in xs],
    batch=lambda B, xs, out_type: B.each(lambda: [Shape(x, out_type=out_type) for x in xs]),
    vjp=no_gradient,
)
Size = Op(
    "Size",
    f"input: T -> output: out_type; {_OUT_TYPE}",
    rule=lambda x, out_type: _holding((x.size,), out_type, ()),
    any_rank=True,
    kernel=lambda x, out_type: np.array(x.size, out_type.numpy),
    batch=lambda B, x, out_type: B.each(lambda: reductions.Prod(Shape(x, out_type=out_type), 0)),
    vjp=no_gradient,
)
Rank = Op(
    "Rank",
    "input: T -> output: int32; T: type",
    rule=lambda x: () if x.extents is None else _holding((x.rank,), dtypes.int32, ()),
    any_rank=True,
    kernel=lambda x: np.array(x.ndim, np.int32),
    batch=lambda B, x: B.shared(B.leading(x) - 1),
    vjp=no_gradient,
)


def _stretched_axes(first: Dims, second: Dims) -> list[Dims]:
    """For each of two shapes, the axes of the broadcast result along which it is 1 or missing."""
    rank = len(broadcast(first, second))
    if first == second:
        return [(), ()]
    first, second = ((1,) * (rank - len(dims)) + dims for dims in (first, second))
    # Summing an axis of 1 changes nothing, so a symbol that both sides share need not be asked.
    return [
        tuple(
            axis
            for axis, (size, other) in enumerate(zip(own, others, strict=True))
            if size == 1 or ((other == 1 or not equal(size, other)) and equal(size, 1))
        )
        for own, others in ((first, second), (second, first))
    ]


def _gradient_args_rule(s0: Spec, s1: Spec) -> list[Any]:
    first, second = vector(s0, "s0"), vector(s1, "s1")
    if first is None or second is None or any(size is UNKNOWN for size in first + second):
        return [(UNKNOWN,), (UNKNOWN,)]
    return [_holding(axes, s0.dtype, (len(axes),)) for axes in _stretched_axes(first, second)]


def _gradient_args_kernel(s0: Array, s1: Array) -> list[Array]:
    return [np.array(axes, s0.dtype) for axes in _stretched_axes(tuple(s0.tolist()), tuple(s1.tolist()))]


BroadcastGradientArgs = Op(
    "BroadcastGradientArgs",
    "s0: T, s1: T -> r0: T, r1: T; T: {index} = int32",
    rule=_gradient_args_rule,
    any_rank=True,
    static=("s0", "s1"),
    kernel=_gradient_args_kernel,
    vjp=no_gradient,
)


def _broadcast_args_rule(s0: Spec, s1: Spec) -> Spec | Dims:
    first, second = vector(s0, "s0"), vector(s1, "s1")
    if first is None or second is None:
        return (UNKNOWN,)
    dims = broadcast(first, second)
    return _holding(dims, s0.dtype, (len(dims),))


BroadcastArgs = Op(
    "BroadcastArgs",
    "s0: T, s1: T -> r0: T; T: {index} = int32",
    rule=_broadcast_args_rule,
    any_rank=True,
    static=("s0", "s1"),
    kernel=lambda s0, s1: np.array(broadcast(tuple(s0.tolist()), tuple(s1.tolist())), s0.dtype),
    vjp=no_gradient,
)


def _ensure_shape_rule(x: Spec, shape: TensorShape) -> Spec:
    wanted = extents_of(shape)
    if wanted is None or x.extents is None:
        return Spec(x.dtype, x.extents if wanted is None else wanted, x.value, x.held)
    if len(wanted) != x.rank or any(equal(a, b) is False for a, b in zip(x.dims, wanted, strict=True)):
        raise BadInput(f"needs a tensor of shape {show(wanted)}, got shape {show(x.dims)}")
    dims = tuple(merge(a, b, "extents") for a, b in zip(x.dims, wanted, strict=True))
    return Spec(x.dtype, dims, x.value, x.held)


def _placeholder_rule(default: Spec, shape: TensorShape) -> Dims | None:
    """A feed may replace the default, so the output says nothing of the default's own shape or value."""
    _ensure_shape_rule(default, shape)
    return extents_of(shape)


EnsureShape = Op(
    "EnsureShape",
    "input: T -> output: T; shape: shape; T: type",
    rule=_ensure_shape_rule,
    any_rank=True,
    kernel=lambda x, shape: x,
    lower=lambda L, x, shape: L.map(L.dims, lambda index: x[index]),
    batch=lambda B, x, shape: B.again(B.stacked(x), shape=TensorShape([None]).concatenate(shape)),
    vjp=lambda call, upstream: [upstream],
    linear=True,
)

PlaceholderWithDefault = Op(
    "PlaceholderWithDefault",
    "input: dtype -> output: dtype; dtype: type; shape: shape",
    rule=_placeholder_rule,
    any_rank=True,
    formula=lambda x, shape: x,
    vjp=lambda call, upstream: [upstream],
    linear=True,
)


def shape_of(x: Tensor, dtype: DType = dtypes.int32) -> Tensor:
    """The shape as a tensor: a constant if it is static."""
    dims = x._array.shape if type(x) is EagerTensor else x._spec.extents
    if dims is not None and is_static(dims) and max(dims, default=0) < 2**31:
        return literal(EagerTensor(np.array(dims, dtype.numpy), dtype))
    shape: Tensor = Shape(x, out_type=dtype)
    return shape


def rank_of(x: Tensor) -> Any:
    """The rank: an int if it is static, and otherwise a tensor."""
    rank = x.ndim
    return Rank(x) if rank is None else rank


def extent(x: Tensor, axis: int | Tensor) -> int | Tensor:
    """The size of one axis: an int if it is static, and otherwise a tensor."""
    dims = x._spec.extents
    if dims is not None and isinstance(axis, int) and isinstance(size := dims[axis], int):
        return size
    return slicing.getitem(Shape(x), axis)


def known(x: Tensor) -> Any:
    """The contents of an axis or shape argument as Python ints if they are static, and otherwise `x`."""
    value = x._spec.constant
    return x if value is None else value.tolist()


def _provably_stretched(dims: Dims, target: Dims) -> list[int] | None:
    """The axes along which `target` was broadcast to give `dims`; None if only a run can tell."""
    axes = []
    for axis, size in enumerate(target, len(dims) - len(target)):
        same = equal(size, dims[axis])
        if same is False or (same is None and size == 1):
            axes.append(axis)
        elif size is UNKNOWN and dims[axis] != 1:
            return None
    return axes


def sum_to(gradient: Tensor, like: Tensor) -> Tensor:
    """Undo broadcasting: sum `gradient` down to the shape of `like`."""
    if (
        type(gradient) is EagerTensor
        and type(like) is EagerTensor
        and gradient._array.shape == like._array.shape
    ):
        return gradient
    dims, target = gradient._spec.extents, like._spec.extents
    axes: Any
    if dims is None or target is None or (inner := _provably_stretched(dims, target)) is None:
        axes = BroadcastGradientArgs(shape_of(like), shape_of(gradient))[0]
    else:
        axes = [*range(len(dims) - len(target)), *inner]
        if not inner or axes == inner:
            return reductions.Sum(gradient, axes, keep_dims=bool(inner)) if axes else gradient
    return views.reshape_like(reductions.Sum(gradient, axes), like)

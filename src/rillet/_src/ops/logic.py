"""Comparisons, truth values, bits and selection."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from rillet._src.core import dims, dtypes
from rillet._src.core.dims import UNKNOWN, BadInput, Dims, show
from rillet._src.core.lowering import Grid, Index, Lowering
from rillet._src.core.op import Call, Op, no_gradient
from rillet._src.core.scalar import Scalar, select
from rillet._src.core.spec import Array, Spec
from rillet._src.core.table import lookup
from rillet._src.core.tensor import Tensor
from rillet._src.ops.pointwise import (
    Formula,
    binary,
    broadcast_shape,
    is_large,
    lower_formula,
    pointwise,
    same_shape,
    unary,
    vjp_from,
)

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch

_ORDERING = "x: T, y: T -> z: bool; T: {realnumbertype}"
Less = pointwise("Less", _ORDERING, operator.lt, [None, None], kernel=np.less)
LessEqual = pointwise("LessEqual", _ORDERING, operator.le, [None, None], kernel=np.less_equal)
Greater = pointwise("Greater", _ORDERING, operator.gt, [None, None], kernel=np.greater)
GreaterEqual = pointwise("GreaterEqual", _ORDERING, operator.ge, [None, None], kernel=np.greater_equal)


def _equality_rule(x: Spec, y: Spec, incompatible_shape_error: bool) -> Dims | None:
    if incompatible_shape_error or x.extents is None or y.extents is None:
        return broadcast_shape(x, y)
    try:
        shape = dims.broadcast(x.dims, y.dims)
    except BadInput:
        return ()
    pairs = zip(reversed(x.dims), reversed(y.dims), strict=False)
    return None if any(UNKNOWN in pair and 1 not in pair for pair in pairs) else shape


def _equality_batch(B: Batch, x: Tensor, y: Tensor, incompatible_shape_error: bool) -> Any:
    if B.outputs[0].rank < max(x._spec.rank, y._spec.rank):
        return B.shared(B.again([0, 0], [0, 0, 0]))  # the shapes do not broadcast
    return B.broadcasting(x, y)


def _equality(name: str, formula: Formula, ufunc: np.ufunc, mismatch: bool) -> Op:
    """`mismatch` is the one answer for shapes that do not broadcast, where those are not an error."""

    def kernel(x: Array, y: Array, incompatible_shape_error: bool) -> Any:
        try:
            return ufunc(x, y)
        except ValueError:
            return mismatch

    def lower(lowering: Lowering, x: Grid, y: Grid, incompatible_shape_error: bool) -> Grid:
        if x.dims and not lowering.dims:
            return lowering.map((), lambda index: lowering.constant(mismatch, dtypes.bool_))
        return lower_formula(formula)(lowering, x, y)

    return Op(
        name,
        "x: T, y: T -> z: bool; T: {numbertype, bool, string}; incompatible_shape_error: bool = True",
        rule=_equality_rule,
        any_rank=True,
        kernel=kernel,
        lower=lower,
        vjp=no_gradient,
        batch=_equality_batch,
    )


Equal = _equality("Equal", Scalar.equal, np.equal, False)
NotEqual = _equality("NotEqual", Scalar.not_equal, np.not_equal, True)

_TEST = "x: T -> y: bool; T: {floating}"
IsNan = pointwise("IsNan", _TEST, lambda x: ~x.equal(x), [None], kernel=np.isnan)
IsInf = pointwise("IsInf", _TEST, lambda x: abs(x).equal(math.inf), [None], kernel=np.isinf)
IsFinite = pointwise("IsFinite", _TEST, lambda x: abs(x) < math.inf, [None], kernel=np.isfinite)

_CONNECTIVE = "x: bool, y: bool -> z: bool"
LogicalAnd = pointwise("LogicalAnd", _CONNECTIVE, operator.and_, [None, None], kernel=np.logical_and)
LogicalOr = pointwise("LogicalOr", _CONNECTIVE, operator.or_, [None, None], kernel=np.logical_or)
LogicalNot = pointwise("LogicalNot", "x: bool -> y: bool", operator.invert, [None], kernel=np.logical_not)

BitwiseAnd = pointwise("BitwiseAnd", binary("integer"), operator.and_, [None, None], kernel=np.bitwise_and)
BitwiseOr = pointwise("BitwiseOr", binary("integer"), operator.or_, [None, None], kernel=np.bitwise_or)
BitwiseXor = pointwise("BitwiseXor", binary("integer"), operator.xor, [None, None], kernel=np.bitwise_xor)
Invert = pointwise("Invert", unary("integer"), operator.invert, [None], kernel=np.invert)

_SELECTION = "condition: bool, t: T, e: T -> output: T; T: type"
_SELECT_PARTIALS = [
    None,
    lambda g, condition, t, e, z: SelectV2(condition, g, 0),
    lambda g, condition, t, e, z: SelectV2(condition, 0, g),
]


def _select_v2_lower(lowering: Lowering, *inputs: Grid) -> Grid:
    return lowering.map(lowering.dims, lambda index: select(*(grid.broadcast_at(index) for grid in inputs)))


SelectV2: Op = Op(
    "SelectV2",
    _SELECTION,
    rule=broadcast_shape,
    any_rank=True,
    kernel=np.where,
    lower=_select_v2_lower,
    native=is_large,
    vjp=vjp_from(_SELECT_PARTIALS, broadcasts=True),
    batch=lambda B, *inputs: B.broadcasting(*inputs),
    partials=_SELECT_PARTIALS,
)


def _select_rule(condition: Spec, t: Spec, e: Spec) -> Dims | None:
    """The older op does not broadcast. Its condition picks the whole tensor, rows or elements."""
    shape = same_shape(t, e)
    if shape is None or not condition.extents:
        return shape
    leading = shape[:1] if condition.rank == 1 else shape
    if len(leading) != condition.rank or any(map(dims.differ, leading, condition.dims)):
        raise BadInput(
            f"needs a condition that is a scalar, a vector of one entry per row or of shape {show(shape)}, "
            f"got shape {show(condition.dims)}"
        )
    return shape


def _select_kernel(condition: Array, t: Array, e: Array) -> Array:
    return np.where(condition.reshape(condition.shape + (1,) * (t.ndim - condition.ndim)), t, e)


def _select_lower(lowering: Lowering, condition: Grid, t: Grid, e: Grid) -> Grid:
    def element(index: Index) -> Scalar:
        return select(condition[index[: len(condition.dims)]], t[index], e[index])

    return lowering.map(lowering.dims, element)


def _select_vjp(call: Call, g: Tensor) -> list[Tensor | None]:
    condition, zeros = call.inputs[0], lookup("ZerosLike")(g)
    return [
        None,
        Select(condition, g, zeros) if call.needs[1] else None,
        Select(condition, zeros, g) if call.needs[2] else None,
    ]


def _select_batch(B: Batch, condition: Tensor, t: Tensor, e: Tensor) -> Any:
    chosen = B.stacked(condition)
    for _ in range(t._spec.rank - condition._spec.rank):
        chosen = chosen[..., None]
    return SelectV2(chosen, B.aligned(t, 0), B.aligned(e, 0))


Select: Op = Op(
    "Select",
    _SELECTION,
    rule=_select_rule,
    any_rank=True,
    kernel=_select_kernel,
    lower=_select_lower,
    native=is_large,
    vjp=_select_vjp,
    batch=_select_batch,
    linear=True,
)


def _where_rule(x: Spec) -> Dims:
    if x.extents == ():
        raise BadInput("needs an input of rank at least 1, got a scalar")
    return UNKNOWN, UNKNOWN if x.extents is None else x.rank


Where = Op(
    "Where",
    "input: T -> index: int64; T: {numbertype, bool} = bool",
    rule=_where_rule,
    any_rank=True,
    kernel=lambda x: np.argwhere(x).astype(np.int64, copy=False),
    vjp=no_gradient,
)

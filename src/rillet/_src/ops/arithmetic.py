"""Sums, products, quotients, powers, rounding and casts.

In a partial, `g` is the factor, and the op's inputs and output follow it. A factor of 0 gives 0 even where
the slope is infinite or NaN, so that the branch which `tf.where` rejects puts no NaN in a gradient.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rillet._src.core import dims, dtypes, errors
from rillet._src.core.dims import UNKNOWN, BadType, Dims
from rillet._src.core.dtypes import DType
from rillet._src.core.lowering import Grid, Index, Lowering
from rillet._src.core.op import Call, Op
from rillet._src.core.scalar import Scalar, select
from rillet._src.core.spec import Array, Spec
from rillet._src.core.table import lookup
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.core.tensor_list import add_lists
from rillet._src.ops.exponents import power_of_arrays, power_of_elements
from rillet._src.ops.logic import Equal, SelectV2
from rillet._src.ops.pointwise import (
    Formula,
    Guard,
    binary,
    choose,
    copysign,
    either,
    equal,
    floor,
    is_integer,
    is_large,
    lower_formula,
    not_equal,
    pointwise,
    remainder,
    rounded_once,
    same_shape,
    unary,
)

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch

OUTPUT_GRADIENT = "y: T, dy: T -> z: T; T: {inexact}"
"""The signature of the ops that give a function's gradient from its output."""


def _passed(g: Tensor, *operands: Tensor) -> Tensor:
    return g


def _negated(g: Tensor, *operands: Tensor) -> Tensor:
    return -g


def zero_partial(g: Tensor, *operands: Tensor, **attrs: Any) -> Tensor:
    zeros: Tensor = lookup("ZerosLike")(g)
    return zeros


def _unless_zero(operand: Any, result: Any) -> Any:
    """`result`, but 0 where `operand` is: an unused gradient stays 0 even at a pole."""
    if not isinstance(operand, Scalar) and np.count_nonzero(operand) == operand.size:
        return result
    return choose(equal(operand, 0), 0, result)


def _is_ordinary(x: Tensor) -> bool:
    """Whether it is a traced scalar that is known to be finite and not 0."""
    value = None if type(x) is EagerTensor else x._spec.constant
    return value is not None and value.size == 1 and 0 < abs(value.item()) < math.inf


def times(g: Tensor, slope: Tensor) -> Tensor:
    """`g * slope`, but 0 where `g` is."""
    product: Tensor = Mul(g, slope) if _is_ordinary(slope) or _is_ordinary(g) else MulNoNan(slope, g)
    return product


def over(g: Tensor, divisor: Tensor) -> Tensor:
    """`g / divisor`, but 0 where `g` is."""
    quotient: Tensor = RealDiv(g, divisor) if _is_ordinary(divisor) or _is_ordinary(g) else Xdivy(g, divisor)
    return quotient


# Sums and products

AddV2, Add = (
    pointwise(name, binary(types), operator.add, [_passed, _passed], kernel=np.add, symbolic=operator.add)
    for name, types in [("AddV2", "numbertype"), ("Add", "inexact, signed, uint8, string")]
)
Sub = pointwise(
    "Sub", binary("numbertype"), operator.sub, [_passed, _negated], kernel=np.subtract, symbolic=operator.sub
)
Neg = pointwise(
    "Neg", unary("inexact, signed"), operator.neg, [_negated], kernel=np.negative, symbolic=operator.neg
)
Mul: Op = pointwise(
    "Mul",
    binary("numbertype"),
    operator.mul,
    [lambda g, x, y, z: times(g, y), lambda g, x, y, z: times(g, x)],
    kernel=np.multiply,
    symbolic=operator.mul,
)
MulNoNan: Op = pointwise(
    "MulNoNan",
    binary("inexact"),
    lambda x, y: _unless_zero(y, x * y),
    [lambda g, x, y, z: times(y, g), lambda g, x, y, z: times(g, x)],
)
Square = pointwise(
    "Square", unary("numbertype"), lambda x: x * x, [lambda g, x, y: times(g, x * 2)], kernel=np.square
)

_conjugated = either(lambda x: x, lambda x: x.conj())
SquaredDifference = pointwise(
    "SquaredDifference",
    binary("inexact, index"),
    lambda x, y: (difference := x - y) * _conjugated(difference),
    [  # the result is real, so only the real part of a complex `g` counts
        lambda g, x, y, z: times(g + _conjugate(g), _conjugate(x - y)),
        lambda g, x, y, z: times(g + _conjugate(g), _conjugate(y - x)),
    ],
)


def _total(*terms: Any) -> Any:
    return functools.reduce(operator.add, terms)


AddN = Op(
    "AddN",
    "inputs: N * T -> sum: T; N: int >= 1; T: {numbertype, variant}",
    rule=lambda inputs: Spec(inputs[0].dtype, same_shape(*inputs), None, inputs[0].held),
    any_rank=True,
    kernel=lambda inputs: add_lists(inputs) if inputs[0].dtype.hasobject else rounded_once(_total)(*inputs),
    lower=lambda lowering, inputs: lower_formula(_total)(lowering, *inputs),
    native=lambda inputs: len(inputs) > 2 and is_large(*inputs),
    vjp=lambda call, g: [g if needed else None for needed in call.needs],
    batch=lambda B, inputs: B.again([*map(B.stacked, inputs)]),
    linear=True,
)

# Quotients

_DIVISOR = Guard(lambda y: equal(y, 0), "needs a divisor other than 0, got an integer division by zero")
_QUOTIENT_PARTIALS = [lambda g, x, y, z: over(g, y), lambda g, x, y, z: times(g, -z / y)]
_truncated_quotient = either(operator.truediv, lambda x, y: (x - np.fmod(x, y)) // y)


def _div(x: Any, y: Any) -> Any:
    return _truncated_quotient(x, y) if is_integer(x) else x / y


def _truncate_div(x: Any, y: Any) -> Any:
    quotient = _div(x, y)
    return quotient if is_integer(x) else copysign(floor(abs(quotient)), quotient)


def _overshoots(rest: Any, y: Any) -> Any:
    """Whether a division that truncated and left `rest` rounded up."""
    return not_equal(rest, 0) & ((rest < 0) ^ (y < 0))


def _floor_div(x: Any, y: Any) -> Any:
    if not is_integer(x):
        return floor(x / y)
    if not isinstance(x, Scalar):
        return x // y
    quotient = x / y
    return select(_overshoots(x - quotient * y, y), quotient - 1, quotient)


def _floor_mod(x: Any, y: Any) -> Any:
    rest = remainder(x, y)
    return choose(_overshoots(rest, y), rest + y, rest)


RealDiv: Op = pointwise("RealDiv", binary("inexact"), operator.truediv, _QUOTIENT_PARTIALS, kernel=np.divide)
Div = pointwise("Div", binary("numbertype"), _div, _QUOTIENT_PARTIALS, guard=_DIVISOR)
TruncateDiv = pointwise("TruncateDiv", binary("realnumbertype"), _truncate_div, [None, None], guard=_DIVISOR)
TruncateMod, Mod = (
    pointwise(name, binary("floating, index"), remainder, None, kernel=np.fmod, guard=_DIVISOR)
    for name in ("TruncateMod", "Mod")
)
FloorDiv = pointwise(
    "FloorDiv",
    binary("realnumbertype"),
    _floor_div,
    [None, None],
    symbolic=lambda x, y: x // y if y > 0 else UNKNOWN,
    guard=_DIVISOR,
)
FloorMod = pointwise(
    "FloorMod",
    binary("realnumbertype"),
    _floor_mod,
    [_passed, lambda g, x, y, z: times(g, -(x // y))],
    symbolic=lambda x, y: x % y if y > 0 else UNKNOWN,
    guard=_DIVISOR,
)
DivNoNan: Op = pointwise(
    "DivNoNan",
    binary("inexact"),
    lambda x, y: _unless_zero(y, x / y),
    [
        lambda g, x, y, z: SelectV2(Equal(y, 0), 0, over(g, SelectV2(Equal(y, 0), 1, y))),
        lambda g, x, y, z: times(g, DivNoNan(-z, y)),
    ],
)
Xdivy: Op = pointwise(
    "Xdivy",
    binary("inexact"),
    lambda x, y: _unless_zero(x, x / y),
    [
        lambda g, x, y, z: over(SelectV2(Equal(x, 0) & Equal(y, 0), 0, g), y),
        lambda g, x, y, z: over(over(times(x, g), y), -y),
    ],
)


def _with_gradient_op(
    name: str, formula: Formula, kernel: Formula, backward: Formula, curvature: Callable[..., Tensor]
) -> tuple[Op, Op]:
    """A function with a pole, and the op that is `backward(y, dy)`, whose partial in `y` is `curvature`.

    As in TensorFlow, that op conjugates a complex `y`, and gives 0 for a `dy` of 0 even at the pole.
    """
    gradient: Op = pointwise(
        f"{name}Grad",
        OUTPUT_GRADIENT,
        lambda y, dy: _unless_zero(dy, backward(_conjugated(y), dy)),
        [
            lambda g, y, dy, z: _conjugate(curvature(g, _conjugate(y), dy, z)),
            lambda g, y, dy, z: gradient(y, g),
        ],
        rule=same_shape,
    )
    partials = [lambda g, x, y: gradient(_conjugate(y), g)]
    return pointwise(name, unary("inexact"), formula, partials, kernel=kernel), gradient


(Reciprocal, ReciprocalGrad), (Inv, InvGrad) = (
    _with_gradient_op(
        name,
        lambda x: 1 / x,
        np.reciprocal,
        lambda y, dy: -dy * (y * y),
        lambda g, y, dy, z: times(dy, times(g, -2 * y)),
    )
    for name in ("Reciprocal", "Inv")
)

# Powers

Sqrt, SqrtGrad = _with_gradient_op(
    "Sqrt", Scalar.sqrt, np.sqrt, lambda y, dy: 0.5 * dy / y, lambda g, y, dy, z: times(z, over(g, -y))
)
Rsqrt, RsqrtGrad = _with_gradient_op(
    "Rsqrt",
    lambda x: 1 / x.sqrt(),
    rounded_once(lambda x: 1 / np.sqrt(x)),
    lambda y, dy: -0.5 * (dy * y) * (y * y),
    lambda g, y, dy, z: times(dy, times(g, -1.5 * Square(y))),
)


def _base_partial(g: Tensor, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    exponents = y._spec.constant
    if exponents is None or not exponents.all():
        x = SelectV2(Equal(x, 0) & Equal(y, 0), 1, x)  # x ** 0 is flat at 0 too, where 0 * x ** -1 is NaN
    return times(g, y * x ** (y - 1))


def _exponent_partial(g: Tensor, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    logarithm: Tensor = lookup("Log")(SelectV2(x != 0 if x.dtype.is_complex else x > 0, x, 1))
    return times(g, z * logarithm)


Pow = pointwise(
    "Pow",
    binary("inexact, signed"),
    power_of_elements,
    [_base_partial, _exponent_partial],
    kernel=rounded_once(power_of_arrays),
    native=lambda x, y: y.rank > 0 and is_large(x, y),  # only the kernel sees the value of an eager exponent
    guard=Guard(lambda y: y < 0, "needs integer exponents of at least 0, got a negative one"),
)

# Order, sign and rounding. At a tie, the first input gets the gradient.

Maximum = pointwise(
    "Maximum",
    binary("realnumbertype"),
    Scalar.maximum,
    [lambda g, x, y, z: SelectV2(x >= y, g, 0), lambda g, x, y, z: SelectV2(x >= y, 0, g)],
    kernel=np.maximum,
    native=is_large,
    symbolic=dims.greatest,
)
Minimum = pointwise(
    "Minimum",
    binary("realnumbertype"),
    Scalar.minimum,
    [lambda g, x, y, z: SelectV2(x <= y, g, 0), lambda g, x, y, z: SelectV2(x <= y, 0, g)],
    kernel=np.minimum,
    native=is_large,
    symbolic=dims.least,
)


def _clip(t: Any, low: Any, high: Any) -> Any:
    capped = choose(t > high, high, t)
    return choose(capped < low, low, capped)


def _clip_rule(t: Spec, *bounds: Spec) -> Dims | None:
    return same_shape(t, *(bound for bound in bounds if bound.extents != ()))


def _clip_batch(B: Batch, t: Tensor, *bounds: Tensor) -> Any:
    """A bound is one scalar, or has the whole shape."""
    whole = B.stacked(t)

    def fitted(bound: Tensor) -> Any:
        if not bound.ndim and not B.varies(bound):
            return bound
        return B.expanded(bound, B.extents(t))

    return B.again(whole, *map(fitted, bounds))


ClipByValue = pointwise(
    "ClipByValue",
    "t: T, clip_value_min: T, clip_value_max: T -> output: T; T: {realnumbertype}",
    _clip,
    [
        lambda g, t, low, high, z: SelectV2((Minimum(t, high) < low) | (t > high), 0, g),
        lambda g, t, low, high, z: SelectV2(Minimum(t, high) < low, g, 0),
        lambda g, t, low, high, z: SelectV2((t > high) & (high >= low), g, 0),
    ],
    rule=_clip_rule,
    batch=_clip_batch,
)
Abs = pointwise("Abs", unary("floating, signed"), abs, [lambda g, x, y: times(g, Sign(x))], kernel=np.abs)
Sign: Op = pointwise(
    "Sign",
    unary("inexact, signed"),
    lambda x: select(x > 0, 1, select(x < 0, -1, abs(x))),
    [zero_partial],
    kernel=np.sign,
)
Floor = pointwise("Floor", unary("floating"), Scalar.floor, [None], kernel=np.floor)
Ceil = pointwise("Ceil", unary("floating"), Scalar.ceil, [None], kernel=np.ceil)
Rint = pointwise("Rint", unary("floating"), Scalar.rint, [None], kernel=np.rint)
_rint = either(Scalar.rint, np.rint)
Round = pointwise("Round", unary("floating, signed"), lambda x: x if is_integer(x) else _rint(x), [None])

# Complex numbers, which only NumPy computes on

Conj: Op = Op(
    "Conj",
    "input: T -> output: T; T: {complex} = complex64",
    rule=same_shape,
    any_rank=True,
    kernel=np.conjugate,
    vjp=lambda call, g: [Conj(g)],
    batch=lambda B, x: B.leading(x),
    linear=True,
)


def _conjugate(x: Tensor) -> Tensor:
    return Conj(x) if x.dtype.is_complex else x


def real_part_rule(x: Spec, Tout: DType) -> Dims | None:
    if Tout is not x.dtype.real_dtype:
        raise BadType(f"needs Tout to be {x.dtype.real_dtype.name} for {x.dtype.name}, got {Tout.name}")
    return x.extents


def _complex_abs_vjp(call: Call, g: Tensor) -> list[Tensor]:
    (x,), (y,) = call.inputs, call.outputs
    return [times(Cast(g, DstT=x.dtype), DivNoNan(x, Cast(y, DstT=x.dtype)))]


ComplexAbs = Op(
    "ComplexAbs",
    "x: T -> y: Tout; T: {complex} = complex64; Tout: {float32, float64} = float32",
    rule=real_part_rule,
    any_rank=True,
    kernel=lambda x, Tout: np.abs(x),
    vjp=_complex_abs_vjp,
    batch=lambda B, x, **attrs: B.leading(x),
)

# Casts

_FRACTION_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}


def _truncation(source: DType, target: DType) -> tuple[DType, int] | None:
    """For a cast that narrows floats: the integer dtype of the source's bits, and the mask of those kept."""
    source, target = source.real_dtype, target.real_dtype
    if not (source.is_floating and target.is_floating and source.size > target.size):
        return None
    bits = dtypes.int64 if source is dtypes.float64 else dtypes.int32
    return bits, -1 << (_FRACTION_BITS[source.name] - _FRACTION_BITS[target.name])


def _cast_rule(x: Spec, DstT: DType, Truncate: bool) -> Dims | None:
    if x.dtype is not DstT and not all(dtype.is_numeric or dtype.is_bool for dtype in (x.dtype, DstT)):
        message = f"Cast: needs numeric or bool dtypes, got a cast from {x.dtype.name} to {DstT.name}"
        raise errors.UnimplementedError(None, None, message)
    return x.extents


def _cast_kernel(x: Array, DstT: DType, Truncate: bool) -> Array:
    if x.dtype.kind == "c" and not DstT.is_complex:
        x = x.real
    if Truncate and (truncation := _truncation(dtypes.from_numpy(x.dtype), DstT)):
        bits, mask = truncation
        x = np.where(x != x, x, (x.ravel().view(bits.numpy) & mask).view(x.dtype).reshape(x.shape))
    return x.astype(DstT.numpy, copy=False)


def _cast_lower(lowering: Lowering, x: Grid, DstT: DType, Truncate: bool) -> Grid:
    def element(index: Index) -> Scalar:
        value = x[index]
        if Truncate and (truncation := _truncation(x.dtype, DstT)):
            bits, mask = truncation
            value = select(value.equal(value), (value.bitcast(bits) & mask).bitcast(x.dtype), value)
        return value.cast(DstT)

    return lowering.map(lowering.dims, element)


def _cast_vjp(call: Call, g: Tensor) -> list[Tensor | None]:
    source = call.inputs[0].dtype
    flows = source.real_dtype.is_floating and g.dtype.real_dtype.is_floating
    return [Cast(g, DstT=source) if flows else None]


Cast: Op = Op(
    "Cast",
    "x: SrcT -> y: DstT; SrcT: type; DstT: type; Truncate: bool = False",
    rule=_cast_rule,
    any_rank=True,
    kernel=_cast_kernel,
    symbolic=lambda x, DstT, Truncate: x,
    lower=_cast_lower,
    native=lambda x, DstT, Truncate: (
        dtypes.float16 in (x.dtype, DstT) and not DstT.is_complex and is_large(x)
    ),
    vjp=_cast_vjp,
    batch=lambda B, x, **attrs: B.leading(x),
    linear=True,
)

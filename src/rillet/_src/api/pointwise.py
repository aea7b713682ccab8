"""TensorFlow's elementwise functions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.op import Op
from rillet._src.core.tensor import Operand, Tensor
from rillet._src.ops import activations, arithmetic, logic, operators, transcendental
from rillet._src.ops.indexed_slices import IndexedSlices


def _run(op: Op, *arguments: Any, **attrs: Any) -> Tensor:
    result: Tensor = op(*arguments, **attrs)
    return result


def _pair(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    """Two operands as tensors. The second takes the dtype of the first if it can."""
    x = as_tensor(x)
    return x, as_tensor(y, hint=x.dtype)


def _dividend(x: Any, y: Any) -> Any:
    dtype = getattr(y, "dtype", None)
    return operators.operand(x, dtype) if isinstance(dtype, dtypes.DType) else x


# Arithmetic


def add(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x + y`, which joins strings."""
    return operators.add(*_pair(x, y))


def add_n(inputs: Iterable[Any], name: str | None = None) -> Tensor:
    """The sum of tensors of one shape."""
    terms = list(inputs) if isinstance(inputs, Iterable) else []
    if not terms:
        raise ValueError(f"add_n needs a sequence of at least one tensor, got {inputs!r}.")
    tensors = [as_tensor(term) for term in terms]
    return tensors[0] if len(tensors) == 1 else _run(arithmetic.AddN, tensors)


def subtract(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x - y`."""
    return _run(arithmetic.Sub, x, y)


def negative(x: Any, name: str | None = None) -> Tensor:
    """`-x`."""
    return _run(arithmetic.Neg, x)


def multiply(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x * y`."""
    return _run(arithmetic.Mul, x, y)


def multiply_no_nan(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x * y`, but 0 wherever `y` is 0, whatever `x` is."""
    x = as_tensor(x)
    return _run(arithmetic.MulNoNan, x, as_tensor(y, x.dtype))


def divide(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x / y`, which is a float even for integers."""
    return truediv(_dividend(x, y), y)


def truediv(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x / y`, which is a float even for integers."""
    return operators.true_divide(*_pair(x, y))


def divide_no_nan(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x / y`, but 0 wherever `y` is 0."""
    return _run(arithmetic.DivNoNan, *operators.for_division(*_pair(_dividend(x, y), y)))


def realdiv(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x / y` for floating-point or complex numbers."""
    return _run(arithmetic.RealDiv, x, y)


def floordiv(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x // y`: the quotient, rounded down."""
    return _run(arithmetic.FloorDiv, x, y)


def floormod(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x % y`: the remainder, which has the sign of `y`."""
    return _run(arithmetic.FloorMod, x, y)


def truncatediv(x: Any, y: Any, name: str | None = None) -> Tensor:
    """The quotient, rounded towards 0."""
    return _run(arithmetic.TruncateDiv, x, y)


def truncatemod(x: Any, y: Any, name: str | None = None) -> Tensor:
    """The remainder that has the sign of `x`."""
    return _run(arithmetic.TruncateMod, x, y)


def reciprocal(x: Any, name: str | None = None) -> Tensor:
    """`1 / x`."""
    return _run(arithmetic.Reciprocal, x)


def square(x: Any, name: str | None = None) -> Tensor:
    """`x * x`."""
    return _run(arithmetic.Square, x)


def squared_difference(x: Any, y: Any, name: str | None = None) -> Tensor:
    """The squared magnitude of `x - y`."""
    return _run(arithmetic.SquaredDifference, x, y)


def sqrt(x: Any, name: str | None = None) -> Tensor:
    """The square root."""
    return _run(arithmetic.Sqrt, x)


def rsqrt(x: Any, name: str | None = None) -> Tensor:
    """One over the square root."""
    return _run(arithmetic.Rsqrt, x)


def pow(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x ** y`."""
    return _run(arithmetic.Pow, x, y)


# Order, sign, rounding and casts


def maximum(x: Any, y: Any, name: str | None = None) -> Tensor:
    """The greater of each pair, or NaN if either is."""
    return _run(arithmetic.Maximum, x, y)


def minimum(x: Any, y: Any, name: str | None = None) -> Tensor:
    """The lesser of each pair, or NaN if either is."""
    return _run(arithmetic.Minimum, x, y)


def clip_by_value(t: Any, clip_value_min: Any, clip_value_max: Any, name: str | None = None) -> Any:
    """`t`, limited to a range whose bounds broadcast to its shape."""
    if isinstance(t, IndexedSlices):
        return IndexedSlices(
            clip_by_value(t.values, clip_value_min, clip_value_max), t.indices, t.dense_shape
        )
    values = as_tensor(t)
    clipped = maximum(minimum(values, clip_value_max), clip_value_min)
    if not values.shape.is_compatible_with(clipped.shape):
        raise ValueError(
            f"clip_by_value needs bounds that broadcast to shape {values.shape}, got some that widen it to "
            f"{clipped.shape}."
        )
    return clipped


def abs(x: Any, name: str | None = None) -> Tensor:
    """The magnitude, which is real for a complex number."""
    return operators.absolute(x)


def sign(x: Any, name: str | None = None) -> Tensor:
    """`x / abs(x)`, and 0 at 0."""
    return _run(arithmetic.Sign, x)


def floor(x: Any, name: str | None = None) -> Tensor:
    """The nearest whole number that is not greater."""
    return _run(arithmetic.Floor, x)


def ceil(x: Any, name: str | None = None) -> Tensor:
    """The nearest whole number that is not less."""
    return _run(arithmetic.Ceil, x)


def rint(x: Any, name: str | None = None) -> Tensor:
    """The nearest whole number, with halves going to the even one."""
    return _run(arithmetic.Rint, x)


def round(x: Any, name: str | None = None) -> Tensor:
    """As `rint`, but it takes integers too."""
    tensor = as_tensor(x)
    if tensor.dtype.is_complex:
        raise TypeError(f"round needs real numbers, got {tensor.dtype.name}.")
    return tensor if tensor.dtype.is_integer else _run(arithmetic.Round, tensor)


def cast(x: Any, dtype: Any, name: str | None = None) -> Any:
    """`x` in another dtype. Floats become integers by dropping the fraction."""
    target = dtypes.as_dtype(dtype)
    if isinstance(x, IndexedSlices):
        return IndexedSlices(cast(x.values, target), x.indices, x.dense_shape)
    if not isinstance(x, Operand):
        x = as_tensor(x)
    return x if x.dtype is target else _run(arithmetic.Cast, x, DstT=target)


# Elementary functions


def exp(x: Any, name: str | None = None) -> Tensor:
    """e to the power `x`."""
    return _run(transcendental.Exp, x)


def expm1(x: Any, name: str | None = None) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return _run(transcendental.Expm1, x)


def log(x: Any, name: str | None = None) -> Tensor:
    """The natural logarithm."""
    return _run(transcendental.Log, x)


def log1p(x: Any, name: str | None = None) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return _run(transcendental.Log1p, x)


def sin(x: Any, name: str | None = None) -> Tensor:
    """The sine of an angle in radians."""
    return _run(transcendental.Sin, x)


def cos(x: Any, name: str | None = None) -> Tensor:
    """The cosine of an angle in radians."""
    return _run(transcendental.Cos, x)


def tan(x: Any, name: str | None = None) -> Tensor:
    """The tangent of an angle in radians."""
    return _run(transcendental.Tan, x)


def asin(x: Any, name: str | None = None) -> Tensor:
    """The inverse sine."""
    return _run(transcendental.Asin, x)


def acos(x: Any, name: str | None = None) -> Tensor:
    """The inverse cosine."""
    return _run(transcendental.Acos, x)


def atan(x: Any, name: str | None = None) -> Tensor:
    """The inverse tangent."""
    return _run(transcendental.Atan, x)


def atan2(y: Any, x: Any, name: str | None = None) -> Tensor:
    """The angle of the point (x, y), from -pi to pi."""
    return _run(transcendental.Atan2, y, x)


def sinh(x: Any, name: str | None = None) -> Tensor:
    """The hyperbolic sine."""
    return _run(transcendental.Sinh, x)


def cosh(x: Any, name: str | None = None) -> Tensor:
    """The hyperbolic cosine."""
    return _run(transcendental.Cosh, x)


def tanh(x: Any, name: str | None = None) -> Tensor:
    """The hyperbolic tangent."""
    return _run(activations.Tanh, x)


def asinh(x: Any, name: str | None = None) -> Tensor:
    """The inverse hyperbolic sine."""
    return _run(transcendental.Asinh, x)


def acosh(x: Any, name: str | None = None) -> Tensor:
    """The inverse hyperbolic cosine."""
    return _run(transcendental.Acosh, x)


def atanh(x: Any, name: str | None = None) -> Tensor:
    """The inverse hyperbolic tangent."""
    return _run(transcendental.Atanh, x)


def erf(x: Any, name: str | None = None) -> Tensor:
    """The error function."""
    return _run(transcendental.Erf, x)


def erfc(x: Any, name: str | None = None) -> Tensor:
    """`1 - erf(x)`, accurate for large `x`."""
    return _run(transcendental.Erfc, x)


def sigmoid(x: Any, name: str | None = None) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _run(activations.Sigmoid, x)


def softplus(features: Any, name: str | None = None) -> Tensor:
    """`log(1 + exp(features))`, without overflow."""
    return _run(activations.Softplus, features)


def xlogy(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x * log(y)`, but 0 wherever `x` is 0."""
    return _run(transcendental.Xlogy, x, y)


# Comparisons and logic


def equal(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x == y`."""
    return _run(logic.Equal, x, y)


def not_equal(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x != y`."""
    return _run(logic.NotEqual, x, y)


def less(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x < y`."""
    return _run(logic.Less, x, y)


def less_equal(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x <= y`."""
    return _run(logic.LessEqual, x, y)


def greater(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x > y`."""
    return _run(logic.Greater, x, y)


def greater_equal(x: Any, y: Any, name: str | None = None) -> Tensor:
    """`x >= y`."""
    return _run(logic.GreaterEqual, x, y)


def is_nan(x: Any, name: str | None = None) -> Tensor:
    """Which elements are NaN."""
    return _run(logic.IsNan, x)


def is_inf(x: Any, name: str | None = None) -> Tensor:
    """Which elements are infinite."""
    return _run(logic.IsInf, x)


def is_finite(x: Any, name: str | None = None) -> Tensor:
    """Which elements are neither NaN nor infinite."""
    return _run(logic.IsFinite, x)


def logical_and(x: Any, y: Any, name: str | None = None) -> Tensor:
    """Where both are true."""
    return _run(logic.LogicalAnd, x, y)


def logical_or(x: Any, y: Any, name: str | None = None) -> Tensor:
    """Where either is true."""
    return _run(logic.LogicalOr, x, y)


def logical_xor(x: Any, y: Any, name: str | None = "LogicalXor") -> Tensor:
    """Where exactly one is true."""
    return operators.logical_xor(*_pair(x, y))


def logical_not(x: Any, name: str | None = None) -> Tensor:
    """Where `x` is false."""
    return _run(logic.LogicalNot, x)


def where(condition: Any, x: Any = None, y: Any = None, name: str | None = None) -> Tensor:
    """`x` where `condition` holds and `y` elsewhere; without those, the indices at which it holds."""
    if x is None and y is None:
        return _run(logic.Where, condition)
    if x is None or y is None:
        raise ValueError("where needs both x and y, or neither.")
    return _run(logic.SelectV2, condition, x, y)

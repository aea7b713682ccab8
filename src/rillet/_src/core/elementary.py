"""Elementary functions of float32 and float64 elements."""

from __future__ import annotations

from rillet._src.core import dtypes
from rillet._src.core.scalar import Scalar, elementary


def _from_c(name: str, x: Scalar, *others: Scalar) -> Scalar:
    return x.patched(x.constant(True, dtypes.bool_), name, x, *others)


@elementary
def exp(x: Scalar) -> Scalar:
    return _from_c("exp", x)


@elementary
def expm1(x: Scalar) -> Scalar:
    return _from_c("expm1", x)


@elementary
def log(x: Scalar) -> Scalar:
    return _from_c("log", x)


@elementary
def log1p(x: Scalar) -> Scalar:
    return _from_c("log1p", x)


@elementary
def tanh(x: Scalar) -> Scalar:
    return _from_c("tanh", x)


@elementary
def erf(x: Scalar) -> Scalar:
    return _from_c("erf", x)


@elementary
def erfc(x: Scalar) -> Scalar:
    return _from_c("erfc", x)


@elementary
def sin(x: Scalar) -> Scalar:
    return _from_c("sin", x)


@elementary
def cos(x: Scalar) -> Scalar:
    return _from_c("cos", x)


@elementary
def tan(x: Scalar) -> Scalar:
    return _from_c("tan", x)


@elementary
def asin(x: Scalar) -> Scalar:
    return _from_c("asin", x)


@elementary
def acos(x: Scalar) -> Scalar:
    return _from_c("acos", x)


@elementary
def atan(x: Scalar) -> Scalar:
    return _from_c("atan", x)


@elementary
def sinh(x: Scalar) -> Scalar:
    return _from_c("sinh", x)


@elementary
def cosh(x: Scalar) -> Scalar:
    return _from_c("cosh", x)


@elementary
def asinh(x: Scalar) -> Scalar:
    return _from_c("asinh", x)


@elementary
def acosh(x: Scalar) -> Scalar:
    return _from_c("acosh", x)


@elementary
def atanh(x: Scalar) -> Scalar:
    return _from_c("atanh", x)


@elementary
def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + _from_c("exp", -x))


@elementary
def atan2(y: Scalar, x: Scalar) -> Scalar:
    return _from_c("atan2", y, x)


@elementary
def power(x: Scalar, y: Scalar) -> Scalar:
    return _from_c("pow", x, y)

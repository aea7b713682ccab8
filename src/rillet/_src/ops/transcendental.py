"""Exponentials, logarithms, and the trigonometric, hyperbolic and error functions."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from rillet._src.core import elementary
from rillet._src.core.op import Op
from rillet._src.core.tensor import Tensor
from rillet._src.ops.arithmetic import Sqrt, Square, Xdivy, over, times
from rillet._src.ops.pointwise import Formula, binary, choose, either, equal, is_large, pointwise, unary


def _function(name: str, formula: Formula, ufunc: np.ufunc, partial: Callable[..., Tensor]) -> Op:
    return pointwise(name, unary("inexact"), formula, [partial], kernel=ufunc, native=is_large)


Exp = _function("Exp", elementary.exp, np.exp, lambda g, x, y: times(g, y))
Expm1 = _function("Expm1", elementary.expm1, np.expm1, lambda g, x, y: times(g, Exp(x)))
Log = _function("Log", elementary.log, np.log, lambda g, x, y: over(g, x))
Log1p = _function("Log1p", elementary.log1p, np.log1p, lambda g, x, y: over(g, 1 + x))

Sin: Op = _function("Sin", elementary.sin, np.sin, lambda g, x, y: times(g, Cos(x)))
Cos: Op = _function("Cos", elementary.cos, np.cos, lambda g, x, y: times(g, -Sin(x)))
Tan = _function("Tan", elementary.tan, np.tan, lambda g, x, y: times(g, 1 + Square(y)))
Asin = _function("Asin", elementary.asin, np.arcsin, lambda g, x, y: over(g, Sqrt(1 - Square(x))))
Acos = _function("Acos", elementary.acos, np.arccos, lambda g, x, y: over(-g, Sqrt(1 - Square(x))))
Atan = _function("Atan", elementary.atan, np.arctan, lambda g, x, y: over(g, 1 + Square(x)))
Atan2 = pointwise(
    "Atan2",
    "y: T, x: T -> z: T; T: {floating}",
    elementary.atan2,
    [
        lambda g, y, x, z: times(g, x / (Square(x) + Square(y))),
        lambda g, y, x, z: times(g, -y / (Square(x) + Square(y))),
    ],
    kernel=np.arctan2,
)

Sinh: Op = _function("Sinh", elementary.sinh, np.sinh, lambda g, x, y: times(g, Cosh(x)))
Cosh: Op = _function("Cosh", elementary.cosh, np.cosh, lambda g, x, y: times(g, Sinh(x)))
Asinh = _function("Asinh", elementary.asinh, np.arcsinh, lambda g, x, y: over(g, Cosh(y)))
Acosh = _function("Acosh", elementary.acosh, np.arccosh, lambda g, x, y: over(g, Sinh(y)))
Atanh = _function("Atanh", elementary.atanh, np.arctanh, lambda g, x, y: over(g, 1 - Square(x)))

_ERF_SLOPE = 2 / math.sqrt(math.pi)
Erf = pointwise(
    "Erf",
    unary("floating"),
    elementary.erf,
    [lambda g, x, y: times(g, _ERF_SLOPE * Exp(-Square(x)))],
    kernel=None,
)
Erfc = pointwise(
    "Erfc",
    unary("floating"),
    elementary.erfc,
    [lambda g, x, y: times(g, -_ERF_SLOPE * Exp(-Square(x)))],
    kernel=None,
)

_log = either(elementary.log, np.log)
Xlogy = pointwise(
    "Xlogy",
    binary("inexact"),
    lambda x, y: choose(equal(x, 0), x, x * _log(y)),
    [lambda g, x, y, z: times(g, Log(y)), lambda g, x, y, z: times(g, Xdivy(x, y))],
)

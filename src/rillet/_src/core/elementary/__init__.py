"""Elementary functions of float32 and float64 elements, as branch-free formulas.

Each reduces its argument to a short interval and evaluates a polynomial there. NaN, infinities, signed
zeros and overflow are as in C. Denormal inputs and results may count as zero. The error bounds are in
tests/core/test_elementary.py. Without fused multiply-add, they may be passed by a fraction of an ulp.
"""

from rillet._src.core.elementary.error_function import erf, erfc
from rillet._src.core.elementary.exponential import cosh, exp, expm1, sigmoid, sinh, tanh
from rillet._src.core.elementary.logarithmic import acosh, asinh, atanh, log, log1p
from rillet._src.core.elementary.powers import power
from rillet._src.core.elementary.trigonometric import acos, asin, atan, atan2, cos, sin, tan

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "log",
    "log1p",
    "power",
    "sigmoid",
    "sin",
    "sinh",
    "tan",
    "tanh",
]

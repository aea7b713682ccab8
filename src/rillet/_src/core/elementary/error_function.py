"""The error function and its complement."""

from __future__ import annotations

import math

from rillet._src.core import dtypes
from rillet._src.core.elementary import coefficients
from rillet._src.core.elementary.exponential import exp_parts
from rillet._src.core.elementary.floats import at_most, format_of, from_library, polynomial
from rillet._src.core.scalar import Scalar, elementary, select


def _erf_below_one(x: Scalar) -> Scalar:
    return x.fma(polynomial(x * x, coefficients.ERF), x)


def _erfc_above_half(a: Scalar) -> Scalar:
    limit = math.sqrt(-math.log(format_of(a).smallest_normal))
    vanishes = a > limit
    square = a * a
    scale, q = exp_parts(-square)
    ratio = polynomial((a - 3) / (a + 3), coefficients.ERFC) / (a + 0.5)
    # The exponential magnifies the rounding of the square, so take that back out.
    q = (-a).fma(a, square).fma(q + 1, q)
    return select(vanishes, 0, ratio.fma(q, ratio) * scale)


def _erf_from_odds(a: Scalar) -> Scalar:
    """As u / (u + c), which cannot pass 1 and damps the error of u as it gets there.

    u grows like exp(a^2), too fast for a short polynomial, so three quadratic steps supply the growth.
    """
    a = at_most(a, 4)
    u = a * polynomial(a, coefficients.ERF_ODDS)
    for _ in range(3):
        u = u.fma(u, u)
    return u / (u + coefficients.ERF_ODDS_SCALE)


@elementary
def erf(x: Scalar) -> Scalar:
    a = abs(x)
    if x.dtype is dtypes.float32:
        return _erf_from_odds(a).copysign(x)
    if not x.has_fma:
        return from_library("erf", x)
    return select(a < 1, _erf_below_one(a), 1 - _erfc_above_half(a)).copysign(x)


@elementary
def erfc(x: Scalar) -> Scalar:
    if not x.has_fma:
        return from_library("erfc", x)
    a = abs(x)
    tail = _erfc_above_half(a)
    return select(a < 0.5, 1 - _erf_below_one(x), select(x < 0, 2 - tail, tail))

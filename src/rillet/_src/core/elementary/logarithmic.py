"""The logarithm, and the inverse hyperbolic functions."""

from __future__ import annotations

import math

from rillet._src.core import dtypes
from rillet._src.core.elementary import coefficients
from rillet._src.core.elementary.floats import LN2, format_of, polynomial
from rillet._src.core.scalar import Scalar, elementary, select


def log_parts(x: Scalar) -> tuple[Scalar, Scalar]:
    """e and f such that x = 2^e (1 + f), with 1 + f between sqrt(1/2) and sqrt(2). For normal x > 0."""
    form = format_of(x)
    one = 1 << form.fraction_bits
    root_half_bits = (form.bias - 2) * one + round(math.sqrt(2) * one)
    offset = x.bitcast(form.integer) - root_half_bits
    # Through int32, because AVX2 cannot convert 64-bit integers.
    exponent = (offset >> form.fraction_bits).cast(dtypes.int32).cast(x.dtype)
    return exponent, ((offset & (one - 1)) + root_half_bits).bitcast(x.dtype) - 1


def with_log_limits(x: Scalar, logarithm: Scalar) -> Scalar:
    """`logarithm` where x is normal and positive, and log(x) elsewhere."""
    logarithm = select(x < math.inf, logarithm, x)
    logarithm = select(x < format_of(x).smallest_normal, -math.inf, logarithm)
    return select(x < 0, math.nan, logarithm)


def _log_of_normal(x: Scalar) -> Scalar:
    exponent, f = log_parts(x)
    if x.dtype is dtypes.float32:
        return exponent.fma(LN2, f * polynomial(f, coefficients.LOG1P))
    # log1p(f) = 2 atanh(s) needs a third of the terms. As 2 s = f - s f, the rounding of s hardly counts.
    s = f / (f + 2)
    z = s * s
    return exponent.fma(LN2, s.fma(z.fma(polynomial(z, coefficients.ATANH), -f), f))


@elementary
def log(x: Scalar) -> Scalar:
    return with_log_limits(x, _log_of_normal(x))


@elementary
def log1p(x: Scalar) -> Scalar:
    rounded = x + 1
    lost = x - (rounded - 1)
    return select(x.equal(0), x, with_log_limits(rounded, _log_of_normal(rounded) + lost / rounded))


def _log_of_sum_with_root(a: Scalar, sum_minus_one: Scalar) -> Scalar:
    """log(a + sqrt(a^2 +- 1)). For large a, whose square may overflow, that is log(2 a)."""
    large = a > 1 / format_of(a).epsilon
    logarithm = log1p(select(large, a, sum_minus_one))
    return select(large, logarithm + LN2, logarithm)


@elementary
def asinh(x: Scalar) -> Scalar:
    a = abs(x)
    return _log_of_sum_with_root(a, a.fma(a / (1 + a.fma(a, 1).sqrt()), a)).copysign(x)


@elementary
def acosh(x: Scalar) -> Scalar:
    t = x - 1
    return select(x < 1, math.nan, _log_of_sum_with_root(x, t + t.fma(t, t + t).sqrt()))


@elementary
def atanh(x: Scalar) -> Scalar:
    a = abs(x)
    return (0.5 * log1p((a + a) / (1 - a))).copysign(x)

"""x^y as exp(y log x). The exponential magnifies the logarithm's error, so that needs extra precision."""

from __future__ import annotations

import math
from fractions import Fraction

from rillet._src.core import dtypes
from rillet._src.core.elementary import coefficients
from rillet._src.core.elementary.exponential import exp
from rillet._src.core.elementary.floats import (
    LN2,
    LOG2_E,
    at_least,
    at_most,
    format_of,
    from_library,
    nearest_power_of_two,
    polynomial,
)
from rillet._src.core.elementary.logarithmic import log, log_parts, with_log_limits
from rillet._src.core.scalar import Scalar, elementary, select

# A number held as a rounded value and what the rounding lost.
Pair = tuple[Scalar, Scalar]

_TWO_THIRDS_LOST = float(Fraction(2, 3) - Fraction(2 / 3))


def _exact_sum(larger: Scalar, smaller: Scalar) -> Pair:
    total = larger + smaller
    return total, (larger - total) + smaller


def _exact_product(a: Scalar, b: Scalar) -> Pair:
    product = a * b
    return product, a.fma(b, -product)


def _log_as_pair(x: Scalar) -> Pair:
    """e ln 2 + 2 s + s^3 (2/3 + s^2 P(s^2)) with s = f / (2 + f), to about 64 bits."""
    exponent, f = log_parts(x)
    divisor, divisor_lost = _exact_sum(f.like(2), f)
    reciprocal = 1 / divisor
    s = f * reciprocal
    s_lost = (-s).fma(divisor_lost, (-s).fma(divisor, f)) * reciprocal

    z, z_lost = _exact_product(s, s)
    cube, cube_lost = _exact_product(z, s)
    series, series_lost = _exact_sum(z.like(2 / 3), z * polynomial(z, coefficients.ATANH_TAIL))
    term, lost = _exact_product(cube, series)
    lost = cube.fma(series_lost + _TWO_THIRDS_LOST, lost)
    lost = z_lost.fma(s, cube_lost).fma(series, lost)
    lost = (s_lost + s_lost).fma(z.fma(z, z) + 1, lost)  # The slope of 2 atanh is 2 / (1 - z).

    ln2_high, ln2_low = format_of(x).ln2
    total, first_lost = _exact_sum(exponent * ln2_high, s + s)
    total, second_lost = _exact_sum(total, term)
    return _exact_sum(total, exponent.fma(ln2_low, lost + first_lost + second_lost))


def _exp_of_pair(x: Scalar, x_lost: Scalar) -> Scalar:
    """Its error before the last rounding is so small that results such as 10^2 are exact."""
    form = format_of(x)
    limit = (form.bias + form.fraction_bits + 2) * LN2
    x_lost = select(abs(x) < limit, x_lost, 0)
    x = at_least(at_most(x, limit), -limit)
    n = (x * LOG2_E).rint()
    r, r_lost = _exact_sum(n.fma(-form.ln2[0], x), n.fma(-form.ln2[1], x_lost))
    head, lost = _exact_sum(r.like(1), r)
    fraction = head + (r * r).fma(polynomial(r, coefficients.EXPM1), r_lost.fma(head, lost))
    # 2^n itself may be out of range.
    half, first_scale = nearest_power_of_two(n, 0.5)
    _, second_scale = nearest_power_of_two(n - half)
    return fraction * first_scale * second_scale


def _power_of_magnitude(a: Scalar, y: Scalar) -> Scalar:
    if a.dtype is dtypes.float32:
        return exp(y.cast(dtypes.float64) * log(a.cast(dtypes.float64))).cast(dtypes.float32)
    if not a.has_fma:
        return from_library("pow", a, y)
    logarithm, logarithm_lost = _log_as_pair(a)
    product, lost = _exact_product(y, with_log_limits(a, logarithm))
    return _exp_of_pair(product, y.fma(logarithm_lost, lost))


@elementary
def power(x: Scalar, y: Scalar) -> Scalar:
    a = abs(x)
    magnitude = select(y.equal(0) | x.equal(1), 1, _power_of_magnitude(a, y))
    # Infinity counts as an even integer.
    magnitude = select(a.equal(1) & abs(y).equal(math.inf), 1, magnitude)
    whole = y.rint().equal(y)
    odd = whole & (2 * (0.5 * y).rint()).not_equal(y)
    signed = select(odd, magnitude.copysign(x), magnitude)
    return select((x < 0) & (a < math.inf) & ~whole, math.nan, signed)

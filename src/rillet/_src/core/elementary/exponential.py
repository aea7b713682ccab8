"""The exponential, and the functions that are ratios of exponentials."""

from __future__ import annotations

from rillet._src.core.elementary import coefficients
from rillet._src.core.elementary.floats import (
    LN2,
    LOG2_E,
    at_least,
    at_most,
    format_of,
    minus_ln2_times,
    nearest_power_of_two,
    polynomial,
)
from rillet._src.core.scalar import Scalar, elementary, select


def _exp_factors(x: Scalar) -> tuple[Scalar, Scalar]:
    form = format_of(x)
    x = at_least(at_most(x, (form.bias + 1.5) * LN2), (0.5 - form.bias) * LN2)
    # Rounding n down makes it the result's own exponent, so 2^n overflows and underflows just when the result
    # does. The nudge, half an ulp of the largest n, settles the ties at both ends, and keeps n at 0 for tiny
    # negative x, whose result must be exactly 1.
    nudge = (form.bias + 1) * form.epsilon / 4
    n, scale = nearest_power_of_two(x.fma(LOG2_E, nudge - 0.5))
    return polynomial(minus_ln2_times(x, n), coefficients.EXP), scale


@elementary
def exp(x: Scalar) -> Scalar:
    fraction, scale = _exp_factors(x)
    return fraction * scale


def exp_parts(x: Scalar, shift: int = 0) -> tuple[Scalar, Scalar]:
    """A power of two s and a small q, with 2^shift exp(x) = s (1 + q). The caller keeps s in range."""
    n, scale = nearest_power_of_two(x, LOG2_E, shift)
    r = minus_ln2_times(x, n)
    return scale, (r * r).fma(polynomial(r, coefficients.EXPM1), r)


def _quarter_exp_minus(x: Scalar, offset: float) -> Scalar:
    """(exp(x) - offset) / 4, which is finite for as long as sinh and cosh are."""
    scale, q = exp_parts(at_most(x, (format_of(x).bias + 2.25) * LN2), shift=-2)
    return scale.fma(q, scale - offset / 4 if offset else scale)


def _itself_if_tiny(x: Scalar, otherwise: Scalar) -> Scalar:
    """Keeps the sign of zero, and the numbers whose quarter would underflow."""
    return select(abs(x) < format_of(x).epsilon / 4, x, otherwise)


@elementary
def expm1(x: Scalar) -> Scalar:
    saturation = -(format_of(x).fraction_bits + 4) * LN2
    return _itself_if_tiny(x, 4 * _quarter_exp_minus(at_least(x, saturation), 1))


@elementary
def sinh(x: Scalar) -> Scalar:
    # With t = expm1(|x|), 2 sinh |x| = t + t / (t + 1), in which nothing cancels.
    quarter = _quarter_exp_minus(abs(x), 1)
    return _itself_if_tiny(x, quarter.fma(2, 0.5 * (quarter / (quarter + 0.25))).copysign(x))


@elementary
def cosh(x: Scalar) -> Scalar:
    quarter = _quarter_exp_minus(abs(x), 0)
    return quarter.fma(2, 0.125 / quarter)


@elementary
def tanh(x: Scalar) -> Scalar:
    # The addition formula on |x| = n ln(2) / 2 + r, where the first term's tanh is (2^n - 1) / (2^n + 1).
    # It is as short as one rational function of x, without that one's rounding noise near 1.
    a = at_most(abs(x), (format_of(x).fraction_bits + 4) * LN2 / 2)
    n, scale = nearest_power_of_two(a, 2 * LOG2_E)
    r = n.fma(-LN2 / 2, a)
    t = r * polynomial(r * r, coefficients.TANH)
    below, above = scale - 1, scale + 1
    return (t.fma(above, below) / t.fma(below, above)).copysign(x)


@elementary
def sigmoid(x: Scalar) -> Scalar:
    fraction, scale = _exp_factors(-x)
    return 1 / fraction.fma(scale, 1)

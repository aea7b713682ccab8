"""The circular functions and their inverses."""

from __future__ import annotations

import math

from rillet._src.core import dtypes
from rillet._src.core.elementary import coefficients
from rillet._src.core.elementary.floats import format_of, from_library, polynomial
from rillet._src.core.scalar import Scalar, elementary, select

# Each sums to pi / 2. The parts are all positive, so that subtracting none of them keeps -0 as it is.
_HALF_PI = {
    dtypes.float32: (1.570796251296997, 7.549789415861596e-08, 5.390302953474238e-15),
    dtypes.float64: (1.5707963267948966, 6.123233995736765e-17, 1.082856673921914e-32),
}
# Larger angles need more digits of pi, and go to the C library.
_LARGEST_ANGLE = {dtypes.float32: 2.0**17, dtypes.float64: 2.0**40}


def _reduce(x: Scalar, quarter_turns: int = 0) -> tuple[Scalar, Scalar, Scalar]:
    """With x = n pi/2 + r: an integer whose low bits are those of n + quarter_turns, sin r and cos r."""
    form = format_of(x)
    rounder = form.rounder + quarter_turns
    rounded = x.fma(2 / math.pi, rounder)
    n, r = rounded - rounder, x
    for part in _HALF_PI[x.dtype]:
        r = n.fma(-part, r)
    z = r * r
    return rounded.bitcast(form.integer), r * polynomial(z, coefficients.SIN), polynomial(z, coefficients.COS)


def _sine(x: Scalar, quarter_turns: int) -> Scalar:
    quadrant, sine, cosine = _reduce(x, quarter_turns)
    value = select((quadrant & 1).equal(0), sine, cosine)
    width = 8 * x.dtype.size
    sign = (quadrant << (width - 2)) & -(1 << (width - 1))
    return (value.bitcast(sign.dtype) ^ sign).bitcast(x.dtype)


def _patch_inexact_reduction(result: Scalar, name: str, x: Scalar) -> Scalar:
    if not x.has_fma:
        return from_library(name, x)
    return result.patched(abs(x) > _LARGEST_ANGLE[x.dtype], name, x)


@elementary
def sin(x: Scalar) -> Scalar:
    return _patch_inexact_reduction(_sine(x, 0), "sin", x)


@elementary
def cos(x: Scalar) -> Scalar:
    return _patch_inexact_reduction(_sine(x, 1), "cos", x)


@elementary
def tan(x: Scalar) -> Scalar:
    quadrant, sine, cosine = _reduce(x)
    even = (quadrant & 1).equal(0)
    return _patch_inexact_reduction(select(even, sine, -cosine) / select(even, cosine, sine), "tan", x)


def _reduced_asin(x: Scalar) -> tuple[Scalar, Scalar]:
    """Whether |x| > 1/2; and acos |x| / 2 if so, asin |x| if not."""
    a = abs(x)
    steep = a > 0.5
    z = select(steep, a.fma(-0.5, 0.5), a * a)
    s = select(steep, z.sqrt(), a)
    return steep, (s * z).fma(polynomial(z, coefficients.ASIN), s)


@elementary
def asin(x: Scalar) -> Scalar:
    steep, angle = _reduced_asin(x)
    return select(steep, angle.fma(-2, math.pi / 2), angle).copysign(x)


@elementary
def acos(x: Scalar) -> Scalar:
    steep, angle = _reduced_asin(x)
    from_end = select(x < 0, angle.fma(-2, math.pi), angle + angle)
    return select(steep, from_end, math.pi / 2 - angle.copysign(x))


def _first_quadrant_angle(slope: Scalar, steep: Scalar) -> Scalar:
    """The angle of a slope of at most 1, which is measured from the vertical where `steep`."""
    z = slope * slope
    angle = (slope * z).fma(polynomial(z, coefficients.ATAN), slope)
    return select(steep, math.pi / 2 - angle, angle)


@elementary
def atan(x: Scalar) -> Scalar:
    a = abs(x)
    steep = a > 1
    return _first_quadrant_angle(select(steep, 1 / a, a), steep).copysign(x)


@elementary
def atan2(y: Scalar, x: Scalar) -> Scalar:
    rise, run = abs(y), abs(x)
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    # Two zeros or two infinities have no quotient.
    slope = select(rise.equal(run), select(run.equal(0), 0, x.like(1)), slope)
    angle = _first_quadrant_angle(slope, steep)
    leftward = x.bitcast(format_of(x).integer) < 0
    return select(leftward, math.pi - angle, angle).copysign(y)

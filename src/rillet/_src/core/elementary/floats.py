"""The layout of a float, and the steps that the elementary functions share."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rillet._src.core import dtypes
from rillet._src.core.dtypes import DType
from rillet._src.core.elementary.coefficients import Table
from rillet._src.core.scalar import Scalar, select

LN2 = math.log(2)
LOG2_E = 1 / LN2


@dataclass(frozen=True)
class Format:
    integer: DType
    fraction_bits: int
    bias: int
    ln2: tuple[float, float]
    """Its sum is ln 2. The first part is short enough that its product with any exponent is exact."""

    @property
    def epsilon(self) -> float:
        return 2.0**-self.fraction_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, which the sum then holds in its low bits."""
        return 1.5 * 2.0**self.fraction_bits


_FORMATS = {
    dtypes.float32: Format(dtypes.int32, 23, 127, (0.693145751953125, 1.428606765330187e-06)),
    dtypes.float64: Format(dtypes.int64, 52, 1023, (0.6931471805598903, 5.497923018708371e-14)),
}


def format_of(x: Scalar) -> Format:
    return _FORMATS[x.dtype]


def polynomial(x: Scalar, table: Table) -> Scalar:
    *lower, highest = table[x.dtype]
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = total.fma(x, coefficient)
    return total


def from_library(name: str, x: Scalar, *others: Scalar) -> Scalar:
    """The C function, for processors without the exact products that some formulas get from `fma`."""
    return x.patched(x.constant(True, dtypes.bool_), name, x, *others)


def at_most(x: Scalar, limit: float) -> Scalar:
    """One instruction, and NaN stays NaN."""
    return select(x > limit, limit, x)


def at_least(x: Scalar, limit: float) -> Scalar:
    return select(x < limit, limit, x)


def nearest_power_of_two(x: Scalar, factor: float = 1, shift: int = 0) -> tuple[Scalar, Scalar]:
    """The integer n nearest to `x * factor`, and 2^(n + shift).

    One step past either end of the normal exponents, the power is zero or infinity. Further out it is junk.
    """
    form = format_of(x)
    rounder = form.rounder + form.bias + shift
    biased = x + rounder if factor == 1 else x.fma(factor, rounder)
    return biased - rounder, (biased.bitcast(form.integer) << form.fraction_bits).bitcast(x.dtype)


def minus_ln2_times(x: Scalar, n: Scalar) -> Scalar:
    high, low = format_of(x).ln2
    return n.fma(-low, n.fma(-high, x))

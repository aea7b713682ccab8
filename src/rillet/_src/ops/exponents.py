"""How Pow computes, on elements and on arrays. Both take short cuts for a known exponent."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from rillet._src.core import elementary, scalar
from rillet._src.core.scalar import Scalar, select
from rillet._src.core.spec import Array

_SHORT_PRODUCTS = (1, 2, 3, 4)
"""Longer ones would lose accuracy."""


def _repeated_product(x: Any, count: int) -> Any:
    if count < 2:
        return x
    half = _repeated_product(x, count // 2)
    return half * half * x if count % 2 else half * half


@scalar.elementary
def _integer_power(x: Scalar, y: Scalar) -> Scalar:
    result = x.like(1)
    for bit in range(8 * x.dtype.size - 1):
        result = select((y & (1 << bit)).not_equal(0), result * x, result)
        x = x * x
    return result


def power_of_elements(x: Scalar, y: Scalar) -> Any:
    known = y.known
    if known == 0:
        return x.like(1)
    if known is not None and (x.dtype.is_integer or known in _SHORT_PRODUCTS):
        return _repeated_product(x, int(known))
    if x.dtype.is_integer:
        return _integer_power(x, y)
    if known == -1:
        return 1 / x
    if known in (0.5, -0.5):
        root = select(x.equal(-math.inf), math.inf, abs(x.sqrt()))
        return root if known == 0.5 else 1 / root
    return elementary.power(x, y)


def power_of_arrays(x: Array, y: Array) -> Any:
    if x.dtype.kind != "f":
        return np.power(x, y)
    if not y.ndim and (known := float(y)).is_integer():  # NumPy is 40 times slower on negative bases
        if known in _SHORT_PRODUCTS:
            return _repeated_product(x, int(known))
        magnitude = np.power(abs(x), y)
        return np.copysign(magnitude, x) if known % 2 else magnitude
    result = np.power(x, y)
    if (y == 0.5).any():  # NumPy may take a square root, which differs at -0 and -inf
        return np.where((y == 0.5) & ((x == 0) | (x == -math.inf)), abs(x), result)
    return result

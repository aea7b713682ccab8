"""The ways in which terms are combined."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from rillet._src.core.dtypes import DType
from rillet._src.core.scalar import Number

COMBINERS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "mul": operator.mul,
    "max": lambda a, b: a.maximum(b),
    "min": lambda a, b: a.minimum(b),
    "and": operator.and_,
    "or": operator.or_,
}


def identity_of(how: str, dtype: DType) -> Number:
    if how in ("max", "min"):
        low, high = (-math.inf, math.inf) if dtype.is_floating else (int(dtype.min), int(dtype.max))
        return low if how == "max" else high
    return how in ("mul", "and")

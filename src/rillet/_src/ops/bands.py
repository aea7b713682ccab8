"""Ops that keep the elements near a diagonal."""

from __future__ import annotations

from typing import Any

from rillet._src.core.dims import UNKNOWN, BadInput, Dims, show
from rillet._src.core.op import Op
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import Tensor
from rillet._src.ops import arithmetic, creation, logic, shapes, views


def _positions(size: int | Tensor, trailing: int) -> Any:
    return views.Reshape(creation.Range(0, size, 1), [size] + [1] * trailing)


def offsets(size_a: int | Tensor, size_b: int | Tensor, a: int, b: int) -> Any:
    """An element's index along axis `a` less that along `b`, ready to broadcast. The axes are negative."""
    return _positions(size_a, -1 - a) - _positions(size_b, -1 - b)


def zero_unless(condition: Tensor, x: Tensor) -> Tensor:
    result: Tensor = logic.SelectV2(condition, x, creation.ZerosLike(x))
    return result


def _band_rule(x: Spec, num_lower: Spec, num_upper: Spec) -> Dims:
    if x.rank < 2:
        raise BadInput(f"needs an input of rank at least 2, got shape {show(x.dims)}")
    for name, count, size in ("num_lower", num_lower, x.dims[-2]), ("num_upper", num_upper, x.dims[-1]):
        count.with_rank(0, name)
        (number,) = count.integers() or (UNKNOWN,)
        if number > size:
            raise BadInput(f"needs {name} of at most {size} for shape {show(x.dims)}, got {number}")
    return x.dims


def _band(x: Tensor, num_lower: Any, num_upper: Any) -> Tensor:
    below = offsets(shapes.extent(x, -2), shapes.extent(x, -1), -2, -1)
    below = arithmetic.Cast(below, DstT=num_lower.dtype)
    kept = ((num_lower < 0) | (below <= num_lower)) & ((num_upper < 0) | (-below <= num_upper))
    return zero_unless(kept, x)


MatrixBandPart: Op = Op(
    "MatrixBandPart",
    "input: T, num_lower: Tindex, num_upper: Tindex -> band: T; T: type; Tindex: {int32, int64} = int64",
    rule=_band_rule,
    static=("num_lower", "num_upper"),
    formula=_band,
    vjp=lambda call, upstream: [MatrixBandPart(upstream, *call.inputs[1:]), None, None],
    linear=True,
)

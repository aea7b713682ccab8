"""Running sums and products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.dims import UNKNOWN, Dims, canonical_axis
from rillet._src.core.op import Call, Op
from rillet._src.core.scalar import working_dtype
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import Tensor
from rillet._src.ops import arithmetic, logic, reductions, shapes


def _rule(x: Spec, axis: Spec, exclusive: bool, reverse: bool) -> Dims:
    axis.with_rank(0, "axis")
    if (along := shapes.single(axis, "axis")) is not UNKNOWN:
        canonical_axis(along, x.rank)
    return x.dims


def _scan(name: str, ufunc: np.ufunc, vjp: Callable[[Call, Tensor], list[Any]], linear: bool) -> Op:
    def kernel(x: Array, axis: Array, exclusive: bool, reverse: bool) -> Array:
        result = np.empty(x.shape, working_dtype(dtypes.from_numpy(x.dtype)).numpy)
        source, target = (np.moveaxis(a, axis.item(), 0)[:: -1 if reverse else 1] for a in (x, result))
        if exclusive:
            target[:1] = ufunc.identity
            source, target = source[:-1], target[1:]
        ufunc.accumulate(source.astype(result.dtype, copy=False), 0, result.dtype, target)
        return result.astype(x.dtype, copy=False)

    return Op(
        name,
        "x: T, axis: Tidx -> out: T; exclusive: bool = False; reverse: bool = False; "
        "T: {numbertype}; Tidx: {index} = int32",
        rule=_rule,
        static=("axis",),
        kernel=kernel,
        vjp=vjp,
        batch=lambda B, x, axis, **attrs: B.along(x, axis),
        linear=linear,
    )


def _sum_back(call: Call, terms: Tensor) -> Any:
    """For each input element, the sum of `terms` over the outputs that it is part of."""
    return Cumsum(terms, call.inputs[1], exclusive=call.attrs["exclusive"], reverse=not call.attrs["reverse"])


def _cumprod_vjp(call: Call, upstream: Tensor) -> list[Any]:
    """An element's gradient comes from the products without it.

    Dividing it out gives those, unless it is zero. The first two zeros of a line are left out one at a time.
    Any later one has two zeros among its other factors, so its gradient vanishes to second order.
    """
    x, y, wide = map(reductions.widened, (call.inputs[0], call.outputs[0], upstream))
    if x.dtype.is_complex:
        x, y = arithmetic.Conj(x), arithmetic.Conj(y)
    axis, zero = call.inputs[1], logic.Equal(x, 0)
    gradient = logic.SelectV2(zero, 0, _sum_back(call, wide * y) / logic.SelectV2(zero, 1, x))
    count = Cumsum(reductions.converted(zero, dtypes.int32), axis, reverse=call.attrs["reverse"])
    for nth in (1, 2):
        apart = zero & logic.Equal(count, nth)
        others = Cumprod(logic.SelectV2(apart, 1, x), axis, **call.attrs)
        gradient = logic.SelectV2(apart, _sum_back(call, wide * others), gradient)
    return [reductions.converted(gradient, upstream.dtype), None]


Cumsum = _scan("Cumsum", np.add, lambda call, upstream: [_sum_back(call, upstream), None], linear=True)
Cumprod = _scan("Cumprod", np.multiply, _cumprod_vjp, linear=False)

"""Sums, extremes and statistics along axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.op import Op
from rillet._src.core.tensor import Tensor
from rillet._src.ops import arithmetic, creation, logic, reductions, scans, shapes, transcendental, views


def _reduce(op: Op, input_tensor: Any, axis: Any, keepdims: bool | None) -> Tensor:
    x = as_tensor(input_tensor, hint=op.signature.inputs[0].dtype)
    if keepdims is not None and not isinstance(keepdims, bool | np.bool_):
        raise TypeError(f"{op.name} needs keepdims to be a bool, got {keepdims!r}.")
    if axis is None:
        if (rank := x.shape.rank) is not None:
            axis = np.arange(rank, dtype=np.int32)
        elif keepdims:
            axis = creation.Range(0, shapes.Rank(x), 1)
        else:
            x, axis = views.Reshape(x, [-1]), 0  # so that the result is known to be a scalar
    return as_tensor(op(x, as_tensor(axis, hint=dtypes.int32), keep_dims=bool(keepdims)))


def reduce_sum(
    input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The sum along `axis`: one axis, several, or None for all."""
    return _reduce(reductions.Sum, input_tensor, axis, keepdims)


def reduce_mean(
    input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The mean along `axis`. That of integers is rounded towards zero."""
    return _reduce(reductions.Mean, input_tensor, axis, keepdims)


def reduce_prod(
    input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The product along `axis`."""
    return _reduce(reductions.Prod, input_tensor, axis, keepdims)


def reduce_max(
    input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The largest element along `axis`, or NaN if there is one."""
    return _reduce(reductions.Max, input_tensor, axis, keepdims)


def reduce_min(
    input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The smallest element along `axis`, or NaN if there is one."""
    return _reduce(reductions.Min, input_tensor, axis, keepdims)


def reduce_all(
    input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """Whether every element along `axis` is true."""
    return _reduce(reductions.All, input_tensor, axis, keepdims)


def reduce_any(
    input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """Whether some element along `axis` is true."""
    return _reduce(reductions.Any, input_tensor, axis, keepdims)


def reduce_logsumexp(
    input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """`log(sum(exp(x)))` along `axis`, without overflow."""
    x = as_tensor(input_tensor)
    wide = reductions.widened(x)
    peak = reduce_max(views.StopGradient(wide), axis, keepdims=True)
    shift = logic.SelectV2(logic.IsFinite(peak), peak, 0)
    result = transcendental.Log(reduce_sum(transcendental.Exp(wide - shift), axis, keepdims=True)) + shift
    return reductions.converted(result if keepdims else without_axes(result, axis), x.dtype)


def without_axes(x: Tensor, axis: Any) -> Tensor:
    """Drop the axes that a reduction with `keepdims` left."""
    axes = None if axis is None else as_tensor(axis, hint=dtypes.int32)._spec.constant
    if axes is None or not axes.size:
        return reduce_sum(x, axis)  # Squeeze takes only known axes, and reads none as all
    return as_tensor(views.Squeeze(x, squeeze_dims=tuple(axes.ravel().tolist())))


def _wide_variance(x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    if not (x.dtype.is_floating or x.dtype.is_complex):
        raise TypeError(f"A variance needs floating-point or complex input, got {x.dtype.name}.")
    wide = reductions.widened(x)
    deviation = wide - reduce_mean(wide, axis, keepdims=True)
    if x.dtype.is_complex:
        deviation = arithmetic.ComplexAbs(deviation, Tout=x.dtype.real_dtype)
    return reduce_mean(arithmetic.Square(deviation), axis, keepdims)


def reduce_variance(
    input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The mean squared distance from the mean along `axis`."""
    x = as_tensor(input_tensor)
    return reductions.converted(_wide_variance(x, axis, keepdims), x.dtype.real_dtype)


def reduce_std(
    input_tensor: Any, axis: Any = None, keepdims: bool = False, name: str | None = None
) -> Tensor:
    """The square root of `reduce_variance`."""
    x = as_tensor(input_tensor)
    return reductions.converted(arithmetic.Sqrt(_wide_variance(x, axis, keepdims)), x.dtype.real_dtype)


def argmax(input: Any, axis: Any = None, output_type: Any = dtypes.int64, name: str | None = None) -> Tensor:
    """The position of the first largest element along `axis` (by default 0). NaNs are passed over."""
    if isinstance(axis, list | tuple):
        raise TypeError(f"argmax needs one axis, got {axis!r}.")
    return as_tensor(reductions.ArgMax(input, 0 if axis is None else axis, output_type=output_type))


def argmin(input: Any, axis: Any = None, output_type: Any = dtypes.int64, name: str | None = None) -> Tensor:
    """The position of the first smallest element along `axis` (by default 0). NaNs are passed over."""
    return as_tensor(reductions.ArgMin(input, 0 if axis is None else axis, output_type=output_type))


def cumsum(
    x: Any, axis: Any = 0, exclusive: bool = False, reverse: bool = False, name: str | None = None
) -> Tensor:
    """The running sum along `axis`. An `exclusive` one leaves each element out of its own sum."""
    return as_tensor(scans.Cumsum(as_tensor(x), axis, exclusive=exclusive, reverse=reverse))


def cumprod(
    x: Any, axis: Any = 0, exclusive: bool = False, reverse: bool = False, name: str | None = None
) -> Tensor:
    """The running product along `axis`. An `exclusive` one leaves each element out of its own product."""
    return as_tensor(scans.Cumprod(as_tensor(x), axis, exclusive=exclusive, reverse=reverse))

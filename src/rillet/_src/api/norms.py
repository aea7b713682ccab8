"""Norms of vectors and matrices."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

from rillet._src.api.reductions import reduce_max, reduce_sum, without_axes
from rillet._src.core import errors
from rillet._src.core.convert import as_tensor
from rillet._src.core.tensor import Tensor
from rillet._src.ops import arithmetic, logic, reductions


def norm(
    tensor: Any,
    ord: Any = "euclidean",
    axis: Any = None,
    keepdims: bool | None = None,
    name: str | None = None,
) -> Tensor:
    """The norm of the whole, of vectors along one axis, or of matrices along two. Its gradient at 0 is 0."""
    of_matrices = _check(ord, axis)
    x = as_tensor(tensor)
    wide = reductions.widened(x)
    if ord in ("euclidean", "fro", 2):
        squares = arithmetic.Square(abs(wide) if x.dtype.is_complex else wide)
        result, dtype = _except_at_zero(arithmetic.Sqrt, reduce_sum(squares, axis, keepdims=True)), x.dtype
    else:
        sizes, dtype = abs(wide), x.dtype.real_dtype
        if of_matrices:
            summed, compared = axis if ord == 1 else axis[::-1]
            result = reduce_max(reduce_sum(sizes, summed, keepdims=True), compared, keepdims=True)
        elif ord in (1, math.inf):
            result = (reduce_sum if ord == 1 else reduce_max)(sizes, axis, keepdims=True)
        else:
            total = reduce_sum(_except_at_zero(lambda size: size**ord, sizes), axis, keepdims=True)
            result = _except_at_zero(lambda total: total ** (1 / ord), total)
    return reductions.converted(result if keepdims else without_axes(result, axis), dtype)


def _except_at_zero(power: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A positive power of `x`, without its slope at zero, which may be infinite."""
    zero = logic.Equal(x, 0)
    return as_tensor(logic.SelectV2(zero, 0, power(logic.SelectV2(zero, 1, x))))


def _check(ord: Any, axis: Any) -> bool:
    """Whether these arguments ask for the norms of matrices."""
    if axis is None or isinstance(axis, numbers.Integral):
        if ord != "euclidean" and not (isinstance(ord, numbers.Real) and float(ord) > 0):
            raise ValueError(
                f"A vector norm needs `ord` to be 'euclidean' or a positive number, got {ord!r}."
            )
        return False
    is_pair = isinstance(axis, list | tuple) and len(axis) == 2
    if not is_pair or not all(isinstance(item, numbers.Integral) for item in axis) or axis[0] == axis[1]:
        raise ValueError(f"norm needs `axis` to be None, an integer or two different integers, got {axis!r}.")
    if ord == 2:
        raise errors.UnimplementedError(
            None, None, "norm does not support ord=2 for matrices: it needs the op Svd."
        )
    if ord not in ("euclidean", "fro", 1, math.inf):
        raise ValueError(f"A matrix norm needs `ord` to be 'euclidean', 'fro', 1, 2 or inf, got {ord!r}.")
    return True

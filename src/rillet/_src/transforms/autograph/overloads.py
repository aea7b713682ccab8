"""What Python's builtins mean on traced tensors. On anything else each is itself."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from rillet._src.core import dtypes
from rillet._src.core.composite import CompositeTensor
from rillet._src.core.convert import as_tensor
from rillet._src.core.tensor import Tensor
from rillet._src.ops import arithmetic, creation, logic, reductions, shapes
from rillet._src.transforms.autograph.branching import truth
from rillet._src.transforms.autograph.iteration import Counted, cast, counted
from rillet._src.transforms.autograph.options import set_loop_options
from rillet._src.transforms.autograph.switch import is_staged


def _has_unknown_length(value: Any) -> bool:
    if is_staged(value):
        return value.shape.rank is None or (value.shape.rank > 0 and value.shape[0] is None)
    return isinstance(value, Counted)


def _len(value: Any, /) -> Any:
    if is_staged(value) and _has_unknown_length(value):
        return shapes.extent(as_tensor(value), 0)
    is_tensor_array = isinstance(value, CompositeTensor) and hasattr(value, "_joined")
    return value.size() if is_tensor_array else len(value)


def _range(*bounds: Any) -> Any:
    staged = [bound for bound in bounds if is_staged(bound)]
    if not staged or len(bounds) > 3:
        return range(*bounds)
    for bound in staged:
        if not bound.dtype.is_integer:
            raise TypeError(f"range needs integers, got a tensor of dtype {bound.dtype.name}. Use tf.range.")
    dtype = dtypes.int64 if any(bound.dtype.size > 4 for bound in staged) else dtypes.int32
    given = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    start, limit, step = (cast(as_tensor(bound, hint=dtype), dtype) for bound in given)
    # Where Range is an error, Python's range is empty.
    limit = logic.SelectV2(step > 0, arithmetic.Maximum(limit, start), arithmetic.Minimum(limit, start))
    return creation.Range(start, limit, step)


def _number(builtin: Callable[..., Any], dtype: dtypes.DType) -> Callable[..., Any]:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and is_staged(args[0]):
            return cast(as_tensor(args[0]), dtype)
        return builtin(*args, **kwargs)

    return convert


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    if not _has_unknown_length(iterable):
        return enumerate(iterable, start)
    rows = counted(iterable)
    return Counted(rows.length, lambda position: (position + start, rows.item(position)))


def _zip(*iterables: Any, strict: bool = False) -> Any:
    all_staged = all(is_staged(each) or isinstance(each, Counted) for each in iterables)
    if strict or not all_staged or not any(map(_has_unknown_length, iterables)):
        return zip(*iterables, strict=strict)
    columns = [*map(counted, iterables)]
    length = functools.reduce(arithmetic.Minimum, [cast(column.length, dtypes.int32) for column in columns])
    return Counted(length, lambda at: tuple(c.item(cast(at, c.length.dtype)) for c in columns))


def _extreme(builtin: Callable[..., Any], pairwise: Any, reduce: Any) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        values: Any = args[0] if len(args) == 1 else args
        if not kwargs and is_staged(values) and values.shape.rank == 1:
            return reduce(values, 0)
        if not kwargs and isinstance(values, list | tuple) and any(map(is_staged, values)):
            hint = next(value.dtype for value in values if is_staged(value))
            tensors: list[Tensor] = [as_tensor(value, hint=hint) for value in values]
            if all(tensor.shape.rank in (0, None) for tensor in tensors):
                return functools.reduce(pairwise, tensors)
        return builtin(*args, **kwargs)

    return extreme


def _locals() -> dict[str, Any]:
    return {name: value for name, value in sys._getframe(1).f_locals.items() if not name.startswith("<")}


def _misplaced_options(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("set_loop_options must be called by that name, as the first statement of a loop.")


OVERLOADS: dict[int, Callable[..., Any]] = {
    id(len): _len,
    id(range): _range,
    id(int): _number(int, dtypes.int32),
    id(float): _number(float, dtypes.float32),
    id(bool): lambda value=False, /: truth(value),
    id(enumerate): _enumerate,
    id(zip): _zip,
    id(max): _extreme(max, arithmetic.Maximum, reductions.Max),
    id(min): _extreme(min, arithmetic.Minimum, reductions.Min),
    id(locals): _locals,
    id(set_loop_options): _misplaced_options,
}
"""By the id of what they replace, since a callee need not be hashable."""

"""Ops that cut a box out of a tensor, and the indexing operator over them."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import UNKNOWN, BadInput, Dim, Dims, ceil_div, differ, equal, greatest, least, show
from rillet._src.core.lowering import Grid, Index, Lowering
from rillet._src.core.op import Call, Op
from rillet._src.core.scalar import Scalar
from rillet._src.core.scope import thread
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import EagerTensor, Operand, Tensor
from rillet._src.ops import arithmetic, creation, dynamic_slices, gather, joining, padding, shapes

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch


def _slice_rule(x: Spec, begin: Spec, size: Spec) -> Dims | None:
    starts, counts = shapes.vector(begin, "begin"), shapes.vector(size, "size")
    dims = x.extents
    if dims is None:
        if counts is None:
            return None
        dims = (UNKNOWN,) * len(counts)
    starts, counts = ((UNKNOWN,) * len(dims) if given is None else given for given in (starts, counts))
    if len(starts) == len(counts) == len(dims):
        axes = list(zip(dims, starts, counts, strict=True))
        result = tuple(extent - start if count == -1 else count for extent, start, count in axes)
        if not any(
            start < 0 or count < 0 or start + count > extent
            for extent, start, count in zip(dims, starts, result, strict=True)
        ):
            return result
    raise BadInput(f"needs a box inside shape {show(dims)}, got begin {show(starts)} and size {show(counts)}")


def _slice_kernel(x: Array, begin: Array, size: Array) -> Array:
    box = zip(begin.tolist(), size.tolist(), strict=True)
    return x[tuple(slice(start, None if count == -1 else start + count) for start, count in box) or ...]


def _lower_slice(L: Lowering, x: Grid, begin: Grid, size: Grid) -> Grid:
    starts = begin.integers()
    return L.map(L.dims, lambda index: x[[at + start for at, start in zip(index, starts, strict=True)]])


def _slice_vjp(call: Call, upstream: Tensor) -> list[Any]:
    x, begin, _ = call.inputs
    if begin._spec.constant is None:  # the shape of a padded tensor would not be known beforehand
        end = begin + shapes.shape_of(call.outputs[0], begin.dtype)
        shape = shapes.shape_of(x, begin.dtype)
        return [StridedSliceGrad(shape, begin, end, creation.OnesLike(begin), upstream), None, None]
    after = shapes.shape_of(x, begin.dtype) - shapes.shape_of(call.outputs[0], begin.dtype) - begin
    return [padding.Pad(upstream, joining.Pack([begin, after], axis=1)), None, None]


Slice = Op(
    "Slice",
    "input: T, begin: Index, size: Index -> output: T; T: type; Index: {index}",
    rule=_slice_rule,
    any_rank=True,
    static=("begin", "size"),
    kernel=_slice_kernel,
    symbolic=True,
    lower=_lower_slice,
    when_dynamic=lambda *inputs: dynamic_slices.slice_at(*inputs),
    vjp=_slice_vjp,
    batch=lambda B, x, begin, size: B.again(B.stacked(x), B.prefixed(0, begin), B.prefixed(-1, size)),
    linear=True,
)


def decode_key(
    begin: Sequence[Dim],
    end: Sequence[Dim],
    strides: Sequence[Dim],
    begin_mask: int,
    end_mask: int,
    ellipsis_mask: int,
    new_axis_mask: int,
    shrink_axis_mask: int,
) -> tuple[Any, ...]:
    """A strided slice as the Python index that it encodes, with exactly one ellipsis."""
    if not len(begin) == len(end) == len(strides):
        got = f"{show(begin)}, {show(end)} and {show(strides)}"
        raise BadInput(f"needs begin, end and strides of one length, got {got}")
    if ellipsis_mask & (ellipsis_mask - 1):
        raise BadInput("needs an index with at most one ellipsis, got several")
    key: list[Any] = []
    for position, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        bit = 1 << position
        if ellipsis_mask & bit:
            key.append(...)
        elif new_axis_mask & bit:
            key.append(None)
        elif step == 0 or (shrink_axis_mask & bit and step < 0):
            raise BadInput(f"needs strides that are not zero, and positive for an index, got {show(strides)}")
        elif shrink_axis_mask & bit:
            key.append(start)
        else:
            key.append(slice(None if begin_mask & bit else start, None if end_mask & bit else stop, step))
    return tuple(key) if ellipsis_mask & ((1 << len(key)) - 1) else (*key, ...)


class _Run(NamedTuple):
    """What a strided slice takes from one axis. `start` is in range unless `count` is zero."""

    start: Dim
    step: int
    count: Dim  # type: ignore[assignment]
    output_axis: int | None
    """None where an index drops the axis."""


def _run(extent: Dim, item: slice, output_axis: int) -> _Run:
    if item.step is UNKNOWN:
        return _Run(UNKNOWN, 1, UNKNOWN, output_axis)
    start, stop, step = item.start, item.stop, 1 if item.step is None else int(item.step)
    if step > 0:
        start = 0 if start is None else greatest(start + extent, 0) if start < 0 else start
        stop = extent if stop is None else stop + extent if stop < 0 else least(stop, extent)
        span = stop - start
    else:
        start = extent - 1 if start is None else start + extent if start < 0 else least(start, extent - 1)
        stop = -1 if stop is None else greatest(stop + extent, -1) if stop < 0 else stop
        span = start - stop
    return _Run(start, step, ceil_div(greatest(span, 0), abs(step)), output_axis)


def _geometry(dims: Dims, key: Sequence[Any]) -> tuple[list[_Run], Dims]:
    """One run per input axis, and the output's extents."""
    used = sum(item is not None and item is not ... for item in key)
    if used > len(dims):
        raise BadInput(f"needs at most {len(dims)} indices for shape {show(dims)}, got {used}")
    runs: list[_Run] = []
    result: list[Dim] = []
    for given in key:
        for item in [slice(None)] * (len(dims) - used) if given is ... else [given]:
            if item is None:
                result.append(1)
                continue
            extent = dims[len(runs)]
            if isinstance(item, slice):
                runs.append(_run(extent, item, len(result)))
                result.append(runs[-1].count)
            elif item < -extent or item >= extent:
                raise BadInput(f"needs an index in [{-extent}, {extent}) for axis {len(runs)}, got {item}")
            else:
                runs.append(_Run(item + extent if item < 0 else item, 1, 1, None))
    return runs, tuple(result)


def _source(runs: Sequence[_Run], index: Index) -> Index:
    return tuple(
        run.start if run.output_axis is None else run.start + index[run.output_axis] * run.step
        for run in runs
    )


def _sliced_dims(dims: Dims, begin: Spec, end: Spec, strides: Spec, masks: dict[str, int]) -> Dims | None:
    starts, stops = shapes.vector(begin, "begin"), shapes.vector(end, "end")
    steps = shapes.vector(strides, "strides")
    if starts is None or stops is None or steps is None:
        return None
    return _geometry(dims, decode_key(starts, stops, steps, **masks))[1]


def _strided_slice_kernel(x: Array, begin: Array, end: Array, strides: Array, **masks: int) -> Array:
    view: Array = x[decode_key(begin.tolist(), end.tolist(), strides.tolist(), **masks)]
    return view


def _lower_strided_slice(L: Lowering, x: Grid, begin: Grid, end: Grid, strides: Grid, **masks: int) -> Grid:
    runs, _ = _geometry(x.dims, decode_key(begin.integers(), end.integers(), strides.integers(), **masks))
    return L.map(L.dims, lambda index: x[_source(runs, index)])


def _strided_slice_vjp(call: Call, upstream: Tensor) -> list[Any]:
    x, *bounds = call.inputs
    if bounds[0].dtype is dtypes.int16:
        bounds = [arithmetic.Cast(bound, DstT=dtypes.int32) for bound in bounds]
    shape = shapes.shape_of(x, bounds[0].dtype)
    return [StridedSliceGrad(shape, *bounds, upstream, **call.attrs), None, None, None]


def _whole_batch(
    B: Batch, bounds: Sequence[Tensor], masks: dict[str, int]
) -> tuple[list[Tensor], dict[str, int]]:
    """A strided slice's arguments with `:` in front."""
    shifted = {name: mask << 1 | (name in ("begin_mask", "end_mask")) for name, mask in masks.items()}
    return [*map(B.prefixed, (0, 0, 1), bounds)], shifted


def _strided_slice_batch(B: Batch, x: Tensor, *bounds: Tensor, **masks: int) -> Any:
    arguments, masks = _whole_batch(B, bounds, masks)
    return B.again(B.stacked(x), *arguments, **masks)


_MASKS = (
    "begin_mask: int = 0; end_mask: int = 0; ellipsis_mask: int = 0; new_axis_mask: int = 0; "
    "shrink_axis_mask: int = 0"
)

StridedSlice = Op(
    "StridedSlice",
    "input: T, begin: Index, end: Index, strides: Index -> output: T; "
    f"T: type; Index: {{int16, int32, int64}}; {_MASKS}",
    rule=lambda x, begin, end, strides, **masks: _sliced_dims(x.dims, begin, end, strides, masks),
    static=("begin", "end", "strides"),
    kernel=_strided_slice_kernel,
    symbolic=True,
    lower=_lower_strided_slice,
    when_dynamic=lambda *inputs, **masks: dynamic_slices.strided_slice_at(*inputs, **masks),
    vjp=_strided_slice_vjp,
    batch=_strided_slice_batch,
    linear=True,
)


def _grad_rule(shape: Spec, begin: Spec, end: Spec, strides: Spec, dy: Spec, **masks: int) -> Dims | None:
    dims = shapes.vector(shape, "shape")
    if dims is None:
        return None
    wanted = _sliced_dims(shapes.non_negative(dims, "shape"), begin, end, strides, masks)
    if wanted is not None and any(map(differ, wanted, dy.with_rank(len(wanted), "dy"))):
        raise BadInput(f"needs dy of shape {show(wanted)}, got shape {show(dy.extents)}")
    return dims


def _grad_kernel(shape: Array, begin: Array, end: Array, strides: Array, dy: Array, **masks: int) -> Array:
    result = creation.zeros_array(shape.tolist(), dy.dtype)
    _strided_slice_kernel(result, begin, end, strides, **masks)[...] = dy
    return result


def _lower_grad(
    L: Lowering, shape: Grid, begin: Grid, end: Grid, strides: Grid, dy: Grid, **masks: int
) -> Grid:
    runs, _ = _geometry(L.dims, decode_key(begin.integers(), end.integers(), strides.integers(), **masks))
    if any(equal(size, 0) for size in dy.dims):
        return creation.uniform_grid(L, 0, dy.dtype)
    if any(abs(run.step) > 1 for run in runs):
        return L.scatter(None, creation.uniform_grid(L, 0, dy.dtype), dy, lambda index: _source(runs, index))

    def element(index: Index) -> Scalar:
        inner: list[Dim] = [0] * len(dy.dims)
        ranges = []
        for at, extent, run in zip(index, L.dims, runs, strict=True):
            if run.output_axis is not None:
                inner[run.output_axis] = (at - run.start) * run.step
            if run.count != extent:
                first = run.start if run.step > 0 else run.start - run.count + 1
                ranges.append((at, first, first + run.count))
        return L.within(ranges, lambda: dy[inner], L.constant(0, dy.dtype)) if ranges else dy[inner]

    return L.map(L.dims, element)


def _grad_batch(
    B: Batch, shape: Tensor, begin: Tensor, end: Tensor, strides: Tensor, dy: Tensor, **masks: int
) -> Any:
    arguments, masks = _whole_batch(B, (begin, end, strides), masks)
    return B.again(B.prefixed(B.size, shape), *arguments, B.stacked(dy), **masks)


StridedSliceGrad = Op(
    "StridedSliceGrad",
    "shape: Index, begin: Index, end: Index, strides: Index, dy: T -> output: T; "
    f"T: type; Index: {{index}}; {_MASKS}",
    rule=_grad_rule,
    any_rank=True,
    static=("shape", "begin", "end", "strides"),
    kernel=_grad_kernel,
    lower=_lower_grad,
    when_dynamic=lambda *inputs, **masks: dynamic_slices.strided_slice_grad_at(*inputs, **masks),
    batch=_grad_batch,
    vjp=lambda call, upstream: [*[None] * 4, StridedSlice(upstream, *call.inputs[1:4], **call.attrs)],
    linear=True,
)


def _bound(value: Any) -> int | Tensor:
    """An index or a slice's bound, as an int or a scalar integer tensor."""
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, Operand | np.ndarray):
        tensor = as_tensor(value)
        if tensor.dtype in (dtypes.int16, dtypes.int32, dtypes.int64) and not tensor.ndim:
            return tensor
    raise TypeError(
        "Only integers, slices (`:`), ellipsis (`...`), tf.newaxis (`None`) and scalar tf.int32/tf.int64 "
        f"tensors are valid indices, got {value!r}."
    )


def encode_key(key: Any) -> tuple[list[Tensor], dict[str, int]]:
    """A Python index as the begin, end and strides of a strided slice, and its masks."""
    masks = dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0)
    columns: list[list[Any]] = [[], [], []]
    for position, item in enumerate(key if isinstance(key, tuple | list) else (key,)):
        bit = 1 << position
        entry: tuple[Any, ...] = (0, 0, 1)
        if isinstance(item, slice):
            masks["begin_mask"] |= bit if item.start is None else 0
            masks["end_mask"] |= bit if item.stop is None else 0
            given = zip((item.start, item.stop, item.step), entry, strict=True)
            entry = tuple(default if value is None else _bound(value) for value, default in given)
        elif item is ...:
            masks["ellipsis_mask"] |= bit
        elif item is None:
            masks["new_axis_mask"] |= bit
        else:
            masks["shrink_axis_mask"] |= bit
            index = _bound(item)
            entry = (index, index + 1, 1)
        for column, value in zip(columns, entry, strict=True):
            column.append(value)
    wide = any(
        value.dtype is dtypes.int64 if isinstance(value, Tensor) else not -(2**31) <= value < 2**31
        for column in columns
        for value in column
    )
    dtype = dtypes.int64 if wide else dtypes.int32

    def fitted(value: int | Tensor) -> Any:
        if isinstance(value, Tensor):
            return value if value.dtype is dtype else arithmetic.Cast(value, DstT=dtype)
        return min(max(value, -(2**63)), 2**63 - 1)

    return [as_tensor([*map(fitted, column)], dtype) for column in columns], masks


_PLAIN_BOUNDS = frozenset({int, type(None)})


def _is_plain(key: Sequence[Any]) -> bool:
    """Whether NumPy reads this index as TensorFlow does."""
    for item in key:
        if type(item) is slice:
            if not {type(item.start), type(item.stop), type(item.step)} <= _PLAIN_BOUNDS:
                return False
        elif type(item) not in _PLAIN_BOUNDS and item is not ...:
            return False
    return True


def getitem(x: Any, key: Any) -> Tensor:
    """`x[key]`, for a tensor or a variable."""
    scope = thread.scope
    if type(x) is EagerTensor and scope.trace is None and not scope.recorders:
        # Nothing is listening, so the index need not be encoded as tensors only to be decoded again.
        items = key if type(key) is tuple else (key,)
        if _is_plain(items):
            try:
                return EagerTensor(x._array[items if ... in items else (*items, ...)], x.dtype)
            except (IndexError, ValueError, OverflowError):
                pass  # the op words the error
    x = as_tensor(x)
    if isinstance(key, bool) or (isinstance(key, Operand | np.ndarray) and key.dtype == np.bool_):  # type: ignore[union-attr]
        return gather.boolean_mask(x, as_tensor(key))
    bounds, masks = encode_key(key)
    result: Tensor = StridedSlice(x, *bounds, **masks)
    return result

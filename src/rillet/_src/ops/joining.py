"""Ops that join tensors along an axis, and that take them apart again."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.dims import UNKNOWN, BadInput, Dim, Dims, canonical_axis, differ, merge, show
from rillet._src.core.lowering import Grid, Index, Lowering
from rillet._src.core.op import Call, Op
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import Tensor
from rillet._src.ops import arithmetic, creation, shapes, slicing


def _agreed(known: Sequence[Dims], free: int | None = None) -> Dims:
    """The extents that all the shapes share. They may differ along the axis `free`."""
    result = known[0]
    for dims in known[1:]:
        pairs = list(enumerate(zip(result, dims, strict=False)))
        if len(dims) != len(result) or any(axis != free and differ(a, b) for axis, (a, b) in pairs):
            where = "" if free is None else f" except along axis {free}"
            raise BadInput(f"needs values of one shape{where}, got {show(known[0])} and {show(dims)}")
        result = tuple(a if axis == free else merge(a, b, "extents") for axis, (a, b) in pairs)
    return result


def _concat_rule(values: Sequence[Spec], axis: Spec) -> Dims | None:
    along = shapes.single(axis, "axis")
    known = [value.dims for value in values if value.extents is not None]
    if not known:
        return None
    if along is UNKNOWN:
        return (UNKNOWN,) * len(known[0])
    if not known[0]:
        raise BadInput("needs values of rank 1 or more, got a scalar. Use tf.stack for scalars")
    along = canonical_axis(along, len(known[0]))
    shared = _agreed(known, along)
    total = sum(dims[along] for dims in known) if len(known) == len(values) else UNKNOWN
    return shapes.replaced(shared, along, total)


def _shifted(axis: int, offset: Dim, index: Index) -> Index:
    return shapes.replaced(index, axis, index[axis] + offset)


def concatenated(L: Lowering, grids: Sequence[Grid], axis: int) -> Grid:
    pieces = []
    offset: Dim = 0
    for grid in grids:
        if grid.dims[axis] != 0:
            pieces.append((grid, functools.partial(_shifted, axis, offset)))
            offset = offset + grid.dims[axis]
    if len(pieces) == 1:
        return pieces[0][0]
    return L.assemble(shapes.replaced(grids[0].dims, axis, offset), pieces)


def _as_int32(x: Tensor) -> Any:
    value = shapes.known(x)
    return arithmetic.Cast(x, DstT=dtypes.int32) if value is x and x.dtype is not dtypes.int32 else value


def _concat_vjp(call: Call, upstream: Tensor) -> list[Any]:
    *values, axis = call.inputs
    along = _as_int32(axis if axis.ndim == 0 else axis[0])
    sizes = [shapes.extent(value, along) for value in values]
    return [*SplitV(upstream, sizes, along, num_split=len(values)), None]


ConcatV2 = Op(
    "ConcatV2",
    "values: N * T, axis: Tidx -> output: T; N: int >= 2; T: type; Tidx: {index} = int32",
    rule=_concat_rule,
    any_rank=True,
    static=("axis",),
    kernel=lambda values, axis: np.concatenate(values, axis.item()),
    symbolic=True,
    lower=lambda L, values, axis: concatenated(L, values, canonical_axis(axis.integers()[0], len(L.dims))),
    vjp=_concat_vjp,
    batch=lambda B, values, axis: B.again([*map(B.stacked, values)], B.axis(axis, B.outputs[0].rank)),
    linear=True,
)


def _inserted(axis: int, entry: Dim, dims: Dims) -> Dims:
    return (*dims[:axis], entry, *dims[axis:])


def _pack_rule(values: Sequence[Spec], axis: int) -> Dims | None:
    known = [value.dims for value in values if value.extents is not None]
    if not known:
        return None
    return _inserted(canonical_axis(axis, len(known[0]) + 1), len(values), _agreed(known))


def _lower_pack(L: Lowering, values: Sequence[Grid], axis: int) -> Grid:
    if len(values) == 1:
        return L.reshape(values[0], L.dims)
    axis %= len(L.dims)
    return L.assemble(L.dims, [(x, functools.partial(_inserted, axis, at)) for at, x in enumerate(values)])


Pack: Op = Op(
    "Pack",
    "values: N * T -> output: T; N: int >= 1; T: type; axis: int = 0",
    rule=_pack_rule,
    any_rank=True,
    kernel=lambda values, axis: np.stack(values, axis),
    symbolic=True,
    lower=_lower_pack,
    batch=lambda B, values, axis: B.again([*map(B.stacked, values)], axis=axis + (axis >= 0)),
    vjp=lambda call, upstream: Unpack(upstream, num=len(call.inputs), axis=call.attrs["axis"]),
    linear=True,
)


def _unpack_rule(value: Spec, num: int, axis: int) -> list[Dims]:
    axis = canonical_axis(axis, value.rank)
    if differ(value.dims[axis], num):
        raise BadInput(f"needs axis {axis} to have extent {num}, got shape {show(value.dims)}")
    return [shapes.replaced(value.dims, axis)] * num


def _along(axis: int, key: Any) -> tuple[Any, ...]:
    """An index that applies `key` to one axis, whatever the rank."""
    if axis < 0:
        return (..., key, *[slice(None)] * (-1 - axis))
    return (*[slice(None)] * axis, key, ...)


def _with_zeros(call: Call, upstream: Sequence[Tensor | None]) -> list[Tensor]:
    pairs = zip(upstream, call.outputs, strict=True)
    return [creation.ZerosLike(output) if given is None else given for given, output in pairs]


Unpack: Op = Op(
    "Unpack",
    "value: T -> output: num * T; num: int >= 0; T: type; axis: int = 0",
    rule=_unpack_rule,
    kernel=lambda value, num, axis: [value[_along(axis, at)] for at in range(num)],
    symbolic=True,
    formula=lambda value, num, axis: [slicing.getitem(value, _along(axis, at)) for at in range(num)],
    vjp=lambda call, *upstream: [Pack(_with_zeros(call, upstream), axis=call.attrs["axis"])],
    batch=lambda B, value, num, axis: B.again(B.stacked(value), axis=axis + (axis >= 0)),
    linear=True,
)


def _rejoined(call: Call, upstream: Sequence[Tensor | None], axis: Tensor) -> Any:
    parts = _with_zeros(call, upstream)
    return parts[0] if len(parts) == 1 else ConcatV2(parts, axis)


def _cut_array(value: Array, axis: int, sizes: Sequence[Dim]) -> list[Array]:
    bounds = itertools.pairwise(itertools.accumulate(map(int, sizes), initial=0))
    return [value[_along(axis, slice(start, stop))] for start, stop in bounds]


def _cut_tensor(value: Tensor, split_dim: Tensor, sizes: Sequence[Any]) -> list[Tensor]:
    rank = value._spec.rank
    axis = _static_axis(split_dim)
    starts = itertools.accumulate(sizes[:-1], initial=0)
    before, after = axis % rank, rank - 1 - axis % rank
    return [
        slicing.Slice(value, [*[0] * before, start, *[0] * after], [*[-1] * before, size, *[-1] * after])
        for start, size in zip(starts, sizes, strict=True)
    ]


def _static_axis(split_dim: Tensor) -> int:
    return int(shapes.single(split_dim._spec, "split_dim"))


def _split_rule(split_dim: Spec, value: Spec, num_split: int) -> list[Dims]:
    split_dim.with_rank(0, "split_dim")
    axis = shapes.single(split_dim, "split_dim")
    if axis is UNKNOWN:
        return [(UNKNOWN,) * value.rank] * num_split
    axis = canonical_axis(axis, value.rank)
    if differ(value.dims[axis] % num_split, 0):
        raise BadInput(f"needs axis {axis} to divide evenly by {num_split}, got shape {show(value.dims)}")
    return [shapes.replaced(value.dims, axis, value.dims[axis] // num_split)] * num_split


def _split_kernel(split_dim: Array, value: Array, num_split: int) -> list[Array]:
    axis = split_dim.item()
    return _cut_array(value, axis, [value.shape[axis] // num_split] * num_split)


def _split_formula(split_dim: Tensor, value: Tensor, num_split: int) -> list[Tensor]:
    size = shapes.extent(value, _static_axis(split_dim)) // num_split
    return _cut_tensor(value, split_dim, [size] * num_split)


Split = Op(
    "Split",
    "split_dim: int32, value: T -> output: num_split * T; num_split: int >= 1; T: type",
    rule=_split_rule,
    static=("split_dim",),
    kernel=_split_kernel,
    symbolic=True,
    formula=_split_formula,
    batch=lambda B, axis, value, num_split: B.again(B.axis(axis, value._spec.rank), B.stacked(value)),
    vjp=lambda call, *upstream: [None, _rejoined(call, upstream, call.inputs[0])],
    linear=True,
)


def _resolved(sizes: Dims, total: Dim) -> Dims:
    """The sizes of a split, with their -1 worked out."""
    result = sizes
    if -1 in sizes:
        free = sizes.index(-1)
        result = shapes.replaced(sizes, free, total - sum(shapes.replaced(sizes, free)))
    if any(size < 0 for size in result) or differ(sum(result), total):
        raise BadInput(f"needs non-negative sizes, or one -1, that add up to {total}, got {show(sizes)}")
    return result


def _split_v_rule(value: Spec, size_splits: Spec, split_dim: Spec, num_split: int) -> list[Dims]:
    axis = shapes.single(split_dim, "split_dim")
    sizes = shapes.vector(size_splits, "size_splits")
    if sizes is not None and len(sizes) != num_split:
        raise BadInput(f"needs {num_split} sizes, got {show(sizes)}")
    if axis is UNKNOWN:
        return [(UNKNOWN,) * value.rank] * num_split
    axis = canonical_axis(axis, value.rank)
    sizes = _resolved(sizes or (UNKNOWN,) * num_split, value.dims[axis])
    return [shapes.replaced(value.dims, axis, size) for size in sizes]


def _split_v_kernel(value: Array, size_splits: Array, split_dim: Array, num_split: int) -> list[Array]:
    axis = split_dim.item()
    return _cut_array(value, axis, _resolved(tuple(size_splits.tolist()), value.shape[axis]))


def _split_v_formula(value: Tensor, size_splits: Tensor, split_dim: Tensor, num_split: int) -> list[Tensor]:
    given = size_splits._spec.integers() or (UNKNOWN,) * num_split
    narrow = _as_int32(size_splits)
    sizes = [size if isinstance(size, int) else narrow[at] for at, size in enumerate(given)]
    if -1 in given:
        free = given.index(-1)
        sizes[free] = shapes.extent(value, _static_axis(split_dim)) - sum(sizes[:free] + sizes[free + 1 :])
    return _cut_tensor(value, split_dim, sizes)


SplitV = Op(
    "SplitV",
    "value: T, size_splits: Tlen, split_dim: int32 -> output: num_split * T; "
    "num_split: int >= 1; T: type; Tlen: {int8, int32, int64} = int64",
    rule=_split_v_rule,
    static=("size_splits", "split_dim"),
    kernel=_split_v_kernel,
    symbolic=True,
    formula=_split_v_formula,
    batch=lambda B, x, sizes, axis, num_split: B.again(B.stacked(x), sizes, B.axis(axis, x._spec.rank)),
    vjp=lambda call, *upstream: [_rejoined(call, upstream, call.inputs[2]), None, None],
    linear=True,
)

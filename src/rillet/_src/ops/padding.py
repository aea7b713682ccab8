"""Ops that put a border around a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rillet._src.core.dims import UNKNOWN, BadInput, Dim, Dims, differ, equal, show
from rillet._src.core.lowering import Grid, Index, Lowering
from rillet._src.core.op import Call, Op
from rillet._src.core.scalar import Scalar
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import Tensor
from rillet._src.ops import creation, joining, logic, reductions, shapes, slicing

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch

Borders: TypeAlias = Sequence[tuple[Dim, Dim]]


def _pairs(flat: Dims) -> Borders:
    return list(zip(flat[::2], flat[1::2], strict=True))


def _checked(x: Spec, paddings: Spec) -> list[tuple[Dim, Dim, Dim]] | None:
    """Per axis: the extent, and the borders before and after it."""
    rows, columns = paddings.with_rank(2, "paddings")
    if differ(columns, 2) or (x.extents is not None and differ(rows, x.rank)):
        got = f"shape {show(paddings.extents)} for an input of shape {show(x.extents)}"
        raise BadInput(f"needs paddings with one pair per axis, got {got}")
    if x.extents is None and rows is UNKNOWN:
        return None
    dims = (UNKNOWN,) * int(rows) if x.extents is None else x.dims
    flat = shapes.non_negative(paddings.integers() or (UNKNOWN,) * (2 * len(dims)), "paddings")
    return [(size, *border) for size, border in zip(dims, _pairs(flat), strict=True)]


def _pad_rule(x: Spec, paddings: Spec, fill: Spec | None = None) -> Dims | None:
    if fill is not None:
        fill.with_rank(0, "constant_values")
    axes = _checked(x, paddings)
    return None if axes is None else tuple(size + before + after for size, before, after in axes)


def _pad_kernel(x: Array, paddings: Array, fill: Array | None = None) -> Array:
    axes = list(zip(x.shape, paddings.tolist(), strict=True))
    shape = [size + before + after for size, (before, after) in axes]
    result = creation.zeros_array(shape, x.dtype) if fill is None else np.full(shape, fill, x.dtype)
    result[tuple(slice(before, before + size) for size, (before, _) in axes) or ...] = x
    return result


def _pad_extents(x: Array, paddings: Array, fill: Array | None = None) -> Array:
    return _pad_kernel(x, paddings, np.array(0) if fill is None else fill)


def _lower_pad(L: Lowering, x: Grid, paddings: Grid, fill: Grid | None = None) -> Grid:
    borders = _pairs(paddings.integers())
    if all(border == (0, 0) for border in borders):
        return x
    empty = any(equal(size, 0) for size in x.dims)

    def element(index: Index) -> Scalar:
        outside = L.constant(0, x.dtype) if fill is None else fill[()]
        axes = list(zip(index, x.dims, borders, strict=True))
        ranges = [
            (at, before, before + size) for at, size, (before, after) in axes if (before, after) != (0, 0)
        ]
        inner = [at - before for at, _, (before, _) in axes]
        return outside if empty else L.within(ranges, lambda: x[inner], outside)

    return L.map(L.dims, element)


def _pad_vjp(call: Call, upstream: Tensor) -> list[Any]:
    x, paddings, *fill = call.inputs
    gradients = [None] * len(call.inputs)
    if call.needs[0]:
        gradients[0] = slicing.Slice(upstream, paddings[:, 0], shapes.shape_of(x, paddings.dtype))
    if fill and call.needs[2]:
        border = PadV2(creation.Fill(shapes.shape_of(x), False), paddings, True)
        outside = logic.SelectV2(border, upstream, creation.ZerosLike(upstream))
        gradients[2] = reductions.Sum(outside, creation.Range(0, shapes.rank_of(x), 1))
    return gradients


def _pad_batch(B: Batch, x: Tensor, paddings: Tensor, *fill: Tensor) -> Any:
    if not any(map(B.varies, fill)):
        return B.again(B.stacked(x), B.prefixed(0, paddings), *fill)
    return B.each(
        lambda: logic.SelectV2(
            Pad(creation.Fill(shapes.shape_of(x), True), paddings), Pad(x, paddings), *fill
        )
    )


def _constant_pad(name: str, fill: str) -> Op:
    return Op(
        name,
        f"input: T, paddings: Tpaddings{fill} -> output: T; T: type; Tpaddings: {{index}} = int32",
        rule=_pad_rule,
        any_rank=True,
        static=("paddings",),
        kernel=_pad_kernel,
        symbolic=_pad_extents,
        lower=_lower_pad,
        vjp=_pad_vjp,
        batch=_pad_batch,
        linear=True,
    )


Pad = _constant_pad("Pad", "")
PadV2 = _constant_pad("PadV2", ", constant_values: T")

# How many elements at the edge a mirror leaves out.
_SKIPPED = {"REFLECT": 1, "SYMMETRIC": 0}


def _check_mirror(size: Dim, before: Dim, after: Dim, mode: str) -> None:
    limit = size - _SKIPPED[mode]
    if before > limit or after > limit:
        raise BadInput(
            f"needs {mode} paddings of at most {limit} for extent {size}, got {before} and {after}"
        )


def _mirror_rule(x: Spec, paddings: Spec, mode: str) -> Dims | None:
    for axis in _checked(x, paddings) or ():
        _check_mirror(*axis, mode)
    return _pad_rule(x, paddings)


def _mirror_kernel(x: Array, paddings: Array, mode: str) -> Array:
    method: Any = mode.lower()
    return np.pad(x, paddings, method) if x.ndim else x


def _mirrored(L: Lowering, x: Grid, axis: int, before: Dim, after: Dim, skipped: int) -> Grid:
    def border(width: Dim, first: Dim) -> Grid:
        dims = shapes.replaced(x.dims, axis, width)
        return L.map(dims, lambda index: x[shapes.replaced(index, axis, first - index[axis])])

    left = [] if equal(before, 0) else [border(before, before - 1 + skipped)]
    right = [] if equal(after, 0) else [border(after, x.dims[axis] - 1 - skipped)]
    return joining.concatenated(L, [*left, x, *right], axis)


def _lower_mirror(L: Lowering, x: Grid, paddings: Grid, mode: str) -> Grid:
    for axis, (before, after) in enumerate(_pairs(paddings.integers())):
        x = _mirrored(L, x, axis, before, after, _SKIPPED[mode])
    return x


def _mirror_batch(B: Batch, x: Tensor, paddings: Tensor, mode: str) -> Any:
    return B.trimmed(B.again(B.never_empty(x), B.prefixed(0, paddings)))


_MIRROR = (
    "input: T, paddings: Tpaddings -> output: T; "
    "T: type; Tpaddings: {index} = int32; mode: {'REFLECT', 'SYMMETRIC'}"
)

MirrorPad: Op = Op(
    "MirrorPad",
    _MIRROR,
    rule=_mirror_rule,
    any_rank=True,
    static=("paddings",),
    kernel=_mirror_kernel,
    lower=_lower_mirror,
    batch=_mirror_batch,
    vjp=lambda call, upstream: [MirrorPadGrad(upstream, call.inputs[1], **call.attrs), None],
    linear=True,
)


def _fold_rule(x: Spec, paddings: Spec, mode: str) -> Dims | None:
    axes = _checked(x, paddings)
    for size, before, after in axes or ():
        _check_mirror(size - before - after, before, after, mode)
    return None if axes is None else tuple(size - before - after for size, before, after in axes)


def _fold_kernel(x: Array, paddings: Array, mode: str) -> Array:
    skipped = _SKIPPED[mode]
    for axis, (before, after) in enumerate(paddings.tolist()):
        if before or after:
            padded = x.swapaxes(0, axis)
            size = len(padded) - before - after
            inner = padded[before : before + size].copy("K")
            inner[skipped : skipped + before] += padded[:before][::-1]
            inner[size - skipped - after : size - skipped] += padded[before + size :][::-1]
            x = inner.swapaxes(0, axis)
    return x


def _folded(L: Lowering, x: Grid, axis: int, before: Dim, after: Dim, skipped: int) -> Grid:
    size = x.dims[axis] - before - after

    def element(index: Index) -> Scalar:
        at = index[axis]

        def read(position: Dim) -> Scalar:
            return x[shapes.replaced(index, axis, position)].widened()

        total = read(at + before)
        zero = total.like(0)
        if not equal(before, 0):
            start = [(at, skipped, skipped + before)]
            total += L.within(start, lambda: read(before - 1 + skipped - at), zero)
        if not equal(after, 0):
            end = [(at, size - skipped - after, size - skipped)]
            total += L.within(end, lambda: read(before + 2 * size - 1 - skipped - at), zero)
        return total.cast(x.dtype)

    return L.map(shapes.replaced(x.dims, axis, size), element)


def _lower_fold(L: Lowering, x: Grid, paddings: Grid, mode: str) -> Grid:
    for axis, (before, after) in enumerate(_pairs(paddings.integers())):
        if (before, after) != (0, 0):
            x = _folded(L, x, axis, before, after, _SKIPPED[mode])
    return x


MirrorPadGrad: Op = Op(
    "MirrorPadGrad",
    _MIRROR.replace("T: type", "T: {numbertype}"),
    rule=_fold_rule,
    any_rank=True,
    static=("paddings",),
    kernel=_fold_kernel,
    lower=_lower_fold,
    batch=_mirror_batch,
    vjp=lambda call, upstream: [MirrorPad(upstream, call.inputs[1], **call.attrs), None],
    linear=True,
)

"""Ops that show the same elements in another arrangement."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rillet._src.core.dims import (
    UNKNOWN,
    BadInput,
    Dim,
    Dims,
    canonical_axis,
    differ,
    equal,
    is_static,
    product,
    show,
)
from rillet._src.core.lowering import Grid, Index, Lowering
from rillet._src.core.op import Call, Op, no_gradient
from rillet._src.core.scalar import Scalar
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import Tensor
from rillet._src.ops import creation, joining, reductions, shapes

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch


def _pass_through(name: str, notation: str, **parts: Any) -> Op:
    return Op(
        name,
        notation,
        rule=lambda x: x,
        any_rank=True,
        kernel=lambda x: x,
        lower=lambda L, x: x,
        batch=lambda B, x: B.leading(x),
        **parts,
    )


_UNARY = "input: T -> output: T; T: type"

Identity = _pass_through("Identity", _UNARY, vjp=lambda call, upstream: [upstream], linear=True)
Snapshot = _pass_through("Snapshot", _UNARY, vjp=lambda call, upstream: [upstream], linear=True)
StopGradient = _pass_through("StopGradient", _UNARY, vjp=no_gradient)
IdentityN = Op(
    "IdentityN",
    "input: T -> output: T; T: list(type) >= 1",
    rule=lambda xs: xs,
    any_rank=True,
    kernel=lambda xs: xs,
    formula=lambda xs: [Identity(x) for x in xs],
    vjp=lambda call, *upstream: upstream,
    jvp=lambda call, *tangents: tangents,
    linear=True,
)


def reshape_like(x: Tensor, like: Tensor) -> Tensor:
    reshaped: Tensor = Reshape(x, shapes.shape_of(like))
    return reshaped


def _reshaping(name: str, notation: str, **parts: Any) -> Op:
    """An op that keeps the elements in their order."""
    return Op(
        name,
        notation,
        symbolic=True,
        lower=lambda L, x, *others, **attrs: L.reshape(x, L.dims),
        vjp=lambda call, upstream: [reshape_like(upstream, call.inputs[0]), None][: len(call.inputs)],
        linear=True,
        **parts,
    )


def _quotient(dividend: Sequence[Dim], divisor: Sequence[Dim]) -> Dim:
    """One product over another. Shared factors cancel first, so that symbols stay simple."""
    above, below = list(dividend), []
    for size in divisor:
        if size is not UNKNOWN and size in above:
            above.remove(size)
        else:
            below.append(size)
    return product(above) // product(below)


def _reshaped(dims: Dims | None, target: Dims) -> Dims:
    """`target` with its -1 worked out."""
    free = [axis for axis, size in enumerate(target) if size < 0]
    if len(free) > 1 or any(differ(target[axis], -1) for axis in free):
        raise BadInput(f"needs a shape of non-negative extents and at most one -1, got {show(target)}")
    if dims is None:
        return shapes.replaced(target, free[0], UNKNOWN) if free else target
    if not free and target.count(UNKNOWN) == 1 and 0 not in target:
        free = [target.index(UNKNOWN)]
    result = target
    if free:
        others = shapes.replaced(target, free[0])
        factors = dims
        if any(equal(size, 0) for size in others):  # any extent would do: zeros cancel, as in TensorFlow
            factors, others = (tuple(size for size in side if not equal(size, 0)) for side in (dims, others))
        result = shapes.replaced(target, free[0], _quotient(factors, others))
    if differ(product(dims), product(result)):
        raise BadInput(
            f"needs a shape that holds the {product(dims)} elements of {show(dims)}, got {show(target)}"
        )
    return result


def _reshape_rule(x: Spec, shape: Spec) -> Dims | None:
    target = shape.integers() if shape.extents == () else shapes.vector(shape, "shape")
    return None if target is None else _reshaped(x.extents, target)


def _reshape_kernel(x: Array, shape: Array) -> Array:
    return x.reshape(shape.tolist() if x.size else _reshaped(x.shape, tuple(shape.ravel().tolist())))


Reshape = _reshaping(
    "Reshape",
    "tensor: T, shape: Tshape -> output: T; T: type; Tshape: {index} = int32",
    rule=_reshape_rule,
    any_rank=True,
    static=("shape",),
    kernel=_reshape_kernel,
    batch=lambda B, x, shape: B.reshaping(x, shape),
)


def _expand_dims_rule(x: Spec, dim: Spec) -> Dims:
    axis = shapes.single(dim, "dim")
    if axis is UNKNOWN:
        return (UNKNOWN,) * (x.rank + 1)
    axis = canonical_axis(axis, x.rank + 1)
    return (*x.dims[:axis], 1, *x.dims[axis:])


def _expand_dims_kernel(x: Array, dim: Array) -> Array:
    axis = dim.item() % (x.ndim + 1)
    return x.reshape((*x.shape[:axis], 1, *x.shape[axis:]))


ExpandDims = _reshaping(
    "ExpandDims",
    "input: T, dim: Tdim -> output: T; T: type; Tdim: {index} = int32",
    rule=_expand_dims_rule,
    static=("dim",),
    kernel=_expand_dims_kernel,
    batch=lambda B, x, dim: B.again(B.stacked(x), B.axis(dim, x._spec.rank + 1)),
)


def _squeeze_rule(x: Spec, squeeze_dims: Sequence[int]) -> Dims | None:
    if not squeeze_dims:
        return None if UNKNOWN in x.dims else tuple(size for size in x.dims if differ(size, 1))
    axes = {canonical_axis(axis, x.rank) for axis in squeeze_dims}
    for axis in axes:
        if differ(x.dims[axis], 1):
            raise BadInput(f"needs axis {axis} to have extent 1, got shape {show(x.dims)}")
    return tuple(size for axis, size in enumerate(x.dims) if axis not in axes)


def _squeeze_batch(B: Batch, x: Tensor, squeeze_dims: Sequence[int]) -> Any:
    if not squeeze_dims:
        return B.reshaping(x)
    return B.again(B.stacked(x), squeeze_dims=tuple(axis + (axis >= 0) for axis in squeeze_dims))


Squeeze = _reshaping(
    "Squeeze",
    "input: T -> output: T; T: type; squeeze_dims: list(int) >= 0 = []",
    rule=_squeeze_rule,
    batch=_squeeze_batch,
    kernel=lambda x, squeeze_dims: x.squeeze(tuple({axis % x.ndim for axis in squeeze_dims}) or None),
)


def _permutation(axes: Dims, rank: int) -> list[int]:
    order = [canonical_axis(axis, rank) for axis in axes]
    if sorted(order) != list(range(rank)):
        raise BadInput(f"needs a permutation of {rank} axes, got {show(axes)}")
    return order


def _transpose_rule(x: Spec, perm: Spec) -> Dims | None:
    axes = shapes.vector(perm, "perm")
    if axes is None:
        return None if x.extents is None else (UNKNOWN,) * x.rank
    dims = x.with_rank(len(axes), "x")
    if UNKNOWN in axes:
        return (UNKNOWN,) * len(dims)
    return tuple(dims[axis] for axis in _permutation(axes, len(dims)))


def _lower_transpose(L: Lowering, x: Grid, perm: Grid) -> Grid:
    order = _permutation(perm.integers(), len(x.dims))
    return L.map(L.dims, lambda index: x[[index[order.index(axis)] for axis in range(len(order))]])


def _transpose_vjp(call: Call, upstream: Tensor) -> list[Any]:
    perm = call.inputs[1]
    order = perm._spec.constant
    if order is None:
        return [Transpose(upstream, InvertPermutation(perm % shapes.Size(perm, out_type=perm.dtype))), None]
    return [Transpose(upstream, np.argsort(order % max(order.size, 1)).astype(np.int32)), None]


Transpose = Op(
    "Transpose",
    "x: T, perm: Tperm -> y: T; T: type; Tperm: {index} = int32",
    rule=_transpose_rule,
    any_rank=True,
    static=("perm",),
    kernel=lambda x, perm: x.transpose(perm.tolist()),
    symbolic=True,
    lower=_lower_transpose,
    vjp=_transpose_vjp,
    batch=lambda B, x, perm: B.again(B.stacked(x), B.prefixed(0, B.axis(perm, x._spec.rank))),
    linear=True,
)


def _invert_permutation_kernel(x: Array) -> Array:
    inverse = np.argsort(x)
    if (x[inverse] != np.arange(x.size)).any():
        raise BadInput(f"needs each of 0 to {x.size - 1} exactly once, got {x}")
    return inverse.astype(x.dtype)


InvertPermutation = Op(
    "InvertPermutation",
    "x: T -> y: T; T: {index} = int32",
    rule=lambda x: x.with_rank(1, "x"),
    any_rank=True,
    kernel=_invert_permutation_kernel,
    vjp=no_gradient,
)


def _broadcast_to_rule(x: Spec, shape: Spec) -> Dims | None:
    target = shapes.vector(shape, "shape")
    if target is None:
        return None
    result, dims = list(shapes.non_negative(target, "shape")), x.extents or ()
    for axis, size in enumerate(dims, len(target) - len(dims)):
        if axis < 0 or (size != 1 and differ(size, target[axis]) and differ(size, 1)):
            raise BadInput(f"needs an input that broadcasts to {show(target)}, got shape {show(dims)}")
        if target[axis] is UNKNOWN and size != 1:
            result[axis] = size
    return tuple(result)


BroadcastTo = Op(
    "BroadcastTo",
    "input: T, shape: Tidx -> output: T; T: type; Tidx: {index} = int32",
    rule=_broadcast_to_rule,
    any_rank=True,
    static=("shape",),
    kernel=lambda x, shape: np.full(shape.tolist(), x, x.dtype),
    symbolic=True,
    lower=lambda L, x, shape: L.map(L.dims, x.broadcast_at),
    vjp=lambda call, upstream: [shapes.sum_to(upstream, call.inputs[0]), None],
    batch=lambda B, x, shape: B.again(B.aligned(x, B.outputs[0].rank), B.prefixed(B.size, shape)),
    linear=True,
)


def _tile_rule(x: Spec, multiples: Spec) -> Dims | None:
    counts = shapes.vector(multiples, "multiples")
    if counts is None:
        return None if x.extents is None else (UNKNOWN,) * x.rank
    dims = x.with_rank(len(counts), "input")
    return tuple(map(product, zip(dims, shapes.non_negative(counts, "multiples"), strict=True)))


def _tile_kernel(x: Array, multiples: Array) -> Array:
    return np.tile(x, multiples.tolist()) if x.ndim else x


def _lower_tile(L: Lowering, x: Grid, multiples: Grid) -> Grid:
    def element(index: Index) -> Scalar:
        axes = zip(index, x.dims, multiples.integers(), strict=True)
        return x[[at if count == 1 else 0 if size == 1 else at % size for at, size, count in axes]]

    return L.map(L.dims, element)


def _tile_vjp(call: Call, upstream: Tensor) -> list[Any]:
    x, multiples = call.inputs
    interleaved = Reshape(joining.Pack([multiples, shapes.shape_of(x, multiples.dtype)], axis=1), [-1])
    copies = creation.Range(0, 2 * shapes.rank_of(x), 2)
    return [reductions.Sum(Reshape(upstream, interleaved), copies), None]


Tile = Op(
    "Tile",
    "input: T, multiples: Tmultiples -> output: T; T: type; Tmultiples: {index} = int32",
    rule=_tile_rule,
    any_rank=True,
    static=("multiples",),
    kernel=_tile_kernel,
    symbolic=True,
    lower=_lower_tile,
    vjp=_tile_vjp,
    batch=lambda B, x, multiples: B.again(B.stacked(x), B.prefixed(1, multiples)),
    linear=True,
)


def _reversed_axes(axes: Dims, rank: int) -> set[int]:
    chosen = {canonical_axis(axis, rank) for axis in axes} if rank else set()
    if rank and len(chosen) < len(axes):
        raise BadInput(f"needs each axis at most once, got {show(axes)}")
    return chosen


def _reverse_rule(x: Spec, axis: Spec) -> Dims | None:
    axes = shapes.vector(axis, "axis")
    if x.extents is not None and axes is not None and is_static(axes):
        _reversed_axes(axes, x.rank)
    return x.extents


def _lower_reverse(L: Lowering, x: Grid, axis: Grid) -> Grid:
    flipped = _reversed_axes(axis.integers(), len(x.dims))
    return L.map(
        L.dims, lambda index: x[[x.dims[k] - 1 - at if k in flipped else at for k, at in enumerate(index)]]
    )


ReverseV2: Op = Op(
    "ReverseV2",
    "tensor: T, axis: Tidx -> output: T; Tidx: {index} = int32; T: {numbertype, bool, string}",
    rule=_reverse_rule,
    any_rank=True,
    static=("axis",),
    kernel=lambda x, axis: np.flip(x, axis.tolist()) if x.ndim else x,
    symbolic=True,
    lower=_lower_reverse,
    vjp=lambda call, upstream: [ReverseV2(upstream, call.inputs[1]), None],
    batch=lambda B, x, axis: B.along(x, axis) if x.ndim else x,
    linear=True,
)

# DepthToSpace and SpaceToDepth both see an image as six axes: batch, row, row within a block, column,
# column within a block, and channel.


def _laid_out(nhwc: Sequence[Dim], data_format: str) -> Dims:
    return tuple(nhwc["NHWC".index(letter)] for letter in data_format)


def _as_nhwc(dims: Sequence[Dim], data_format: str) -> Dims:
    return tuple(dims[data_format.index(letter)] for letter in "NHWC")


def _blocks(dims: Dims, block: int, data_format: str, deep: bool) -> Dims:
    """The six extents of an image whose blocks lie along its channels (`deep`) or its rows and columns."""
    batch, height, width, depth = _as_nhwc(dims, data_format)
    if deep:
        if differ(depth % block**2, 0):
            raise BadInput(f"needs a depth that is a multiple of {block**2}, got shape {show(dims)}")
        return batch, height, block, width, block, depth // block**2
    if differ(height % block, 0) or differ(width % block, 0):
        raise BadInput(f"needs a height and width that are multiples of {block}, got shape {show(dims)}")
    return batch, height // block, block, width // block, block, depth


def _block_op(name: str, from_depth: bool) -> Op:
    def rule(x: Spec, block_size: int, data_format: str) -> Dims:
        n, h, _, w, _, c = _blocks(x.with_rank(4, "input"), block_size, data_format, from_depth)
        nhwc = (n, h * block_size, w * block_size, c) if from_depth else (n, h, w, c * block_size**2)
        return _laid_out(nhwc, data_format)

    def kernel(x: Array, block_size: int, data_format: str) -> Array:
        n, h, b, w, _, c = map(int, _blocks(x.shape, block_size, data_format, from_depth))
        image = x.transpose([data_format.index(letter) for letter in "NHWC"])
        if from_depth:
            image = image.reshape(n, h, w, b, b, c).swapaxes(2, 3).reshape(n, h * b, w * b, c)
        else:
            image = image.reshape(n, h, b, w, b, c).swapaxes(2, 3).reshape(n, h, w, b * b * c)
        return image.transpose(["NHWC".index(letter) for letter in data_format])

    def lower(L: Lowering, x: Grid, block_size: int, data_format: str) -> Grid:
        blocks = _blocks(x.dims, block_size, data_format, from_depth)

        def place(index: Index, deep: bool) -> Dims:
            n, h, i, w, j, c = index
            if deep:
                return _laid_out((n, h, w, (i * block_size + j) * blocks[-1] + c), data_format)
            return _laid_out((n, h * block_size + i, w * block_size + j, c), data_format)

        # Looping over the six axes keeps both indices free of divisions.
        source = L.map(blocks, lambda index: x[place(index, from_depth)])
        return L.assemble(L.dims, [(source, lambda index: place(index, not from_depth))])

    return Op(
        name,
        "input: T -> output: T; T: type; block_size: int >= 2; data_format: {'NHWC', 'NCHW'} = 'NHWC'",
        rule=rule,
        any_rank=True,
        kernel=kernel,
        lower=lower,
        vjp=lambda call, upstream: [(SpaceToDepth if from_depth else DepthToSpace)(upstream, **call.attrs)],
        batch=lambda B, x, **attrs: B.rowwise(x),
        linear=True,
    )


DepthToSpace: Op = _block_op("DepthToSpace", from_depth=True)
SpaceToDepth: Op = _block_op("SpaceToDepth", from_depth=False)

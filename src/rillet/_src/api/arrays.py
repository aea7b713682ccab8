"""Functions that ask about, rearrange, cut and join tensors."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np

from rillet._src.core import dtypes, nest
from rillet._src.core.composite import CompositeTensor
from rillet._src.core.convert import as_tensor
from rillet._src.core.shape import TensorShape
from rillet._src.core.tensor import Operand, Tensor
from rillet._src.ops import creation, joining, padding, shapes, slicing, views
from rillet._src.ops import gather as gathering


def shape(input: Any, out_type: Any = None, name: str | None = None) -> Tensor:
    """The extents of `input`, as a vector."""
    x = as_tensor(input)
    return shapes.shape_of(x) if out_type is None else shapes.Shape(x, out_type=out_type)


def shape_n(input: Any, out_type: Any = dtypes.int32, name: str | None = None) -> list[Tensor]:
    """The shape of each tensor in a list."""
    return list(shapes.ShapeN(input, out_type=out_type))


def size(input: Any, out_type: Any = None, name: str | None = None) -> Tensor:
    """The number of elements in `input`."""
    return as_tensor(shapes.Size(input, out_type=out_type))


def rank(input: Any, name: str | None = None) -> Tensor:
    """The number of axes of `input`."""
    return as_tensor(shapes.Rank(input))


def ensure_shape(x: Any, shape: Any, name: str | None = None) -> Tensor:
    """`x`, checked against a shape that may be partly known."""
    return as_tensor(shapes.EnsureShape(x, shape=TensorShape(shape)))


def identity(input: Any, name: str | None = None) -> Any:
    """A new tensor, or composite of tensors, with the value of `input`."""
    if isinstance(input, CompositeTensor) and not isinstance(input, Operand):
        return nest.map_structure(identity, input, expand_composites=True)
    return views.Identity(input)


def identity_n(input: Any, name: str | None = None) -> list[Tensor]:
    """New tensors with the values of those in a list."""
    return list(views.IdentityN(input))


def stop_gradient(input: Any, name: str | None = None) -> Any:
    """The value of `input`, which derivatives treat as a constant."""
    if isinstance(input, CompositeTensor) and not isinstance(input, Operand):
        return nest.map_structure(stop_gradient, input, expand_composites=True)
    return views.StopGradient(input)


def reshape(tensor: Any, shape: Any, name: str | None = None) -> Tensor:
    """The same elements in another shape, where one extent may be -1 for whatever fits."""
    return as_tensor(views.Reshape(tensor, shape))


def expand_dims(input: Any, axis: Any, name: str | None = None) -> Tensor:
    """`input` with a new axis of extent 1."""
    return as_tensor(views.ExpandDims(input, axis))


def squeeze(input: Any, axis: Any = None, name: str | None = None) -> Tensor:
    """`input` without the given axes of extent 1, or without all of them."""
    axes = () if axis is None else (axis,) if np.isscalar(axis) else tuple(axis)
    return as_tensor(views.Squeeze(input, squeeze_dims=axes))


def transpose(a: Any, perm: Any = None, conjugate: bool = False, name: str | None = "transpose") -> Tensor:
    """`a` with its axes in the order `perm`, or reversed."""
    x = as_tensor(a)
    if conjugate and x.dtype.is_complex:
        raise NotImplementedError("tf.transpose does not support `conjugate=True` on complex tensors.")
    if perm is None:
        perm = creation.Range(shapes.Rank(x) - 1, -1, -1) if x.ndim is None else [*range(x.ndim)][::-1]
    return as_tensor(views.Transpose(x, perm))


def broadcast_to(input: Any, shape: Any, name: str | None = None) -> Tensor:
    """`input` repeated along its missing axes and those of extent 1, to fill `shape`."""
    return as_tensor(views.BroadcastTo(input, shape))


def tile(input: Any, multiples: Any, name: str | None = None) -> Tensor:
    """`input` repeated `multiples[axis]` times along each axis."""
    return as_tensor(views.Tile(input, multiples))


def reverse(tensor: Any, axis: Any, name: str | None = None) -> Tensor:
    """`tensor` in the opposite order along each axis in a list."""
    return as_tensor(views.ReverseV2(tensor, axis))


def depth_to_space(input: Any, block_size: int, data_format: str = "NHWC", name: str | None = None) -> Tensor:
    """Images with their channels spread into square blocks of pixels."""
    return as_tensor(views.DepthToSpace(input, block_size=block_size, data_format=data_format))


def space_to_depth(input: Any, block_size: int, data_format: str = "NHWC", name: str | None = None) -> Tensor:
    """Images with each square block of pixels moved into the channels."""
    return as_tensor(views.SpaceToDepth(input, block_size=block_size, data_format=data_format))


def slice(input_: Any, begin: Any, size: Any, name: str | None = None) -> Tensor:
    """The box that starts at `begin` and has the extents `size`, where -1 runs to the end."""
    return as_tensor(slicing.Slice(input_, begin, size))


def strided_slice(
    input_: Any,
    begin: Any,
    end: Any,
    strides: Any = None,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    var: Any = None,
    name: str | None = None,
) -> Tensor:
    """Python's indexing, with bit `i` of each mask saying how to read entry `i` of the bounds."""
    if var is not None:
        raise NotImplementedError("tf.strided_slice does not support the argument `var`.")
    return as_tensor(
        slicing.StridedSlice(
            input_,
            begin,
            end,
            creation.OnesLike(begin) if strides is None else strides,
            begin_mask=begin_mask,
            end_mask=end_mask,
            ellipsis_mask=ellipsis_mask,
            new_axis_mask=new_axis_mask,
            shrink_axis_mask=shrink_axis_mask,
        )
    )


def concat(values: Any, axis: Any, name: str | None = "concat") -> Tensor:
    """Tensors joined along an axis that they have."""
    if not isinstance(values, list | tuple):
        values = [values]
    return as_tensor(views.Identity(values[0]) if len(values) == 1 else joining.ConcatV2(values, axis))


def _check_axis(axis: int, rank: int) -> None:
    if not -rank <= axis < rank:
        raise ValueError(f"Argument `axis` must be in [{-rank}, {rank}), got {axis}.")


def stack(values: Any, axis: int = 0, name: str | None = "stack") -> Tensor:
    """Tensors of one shape joined along a new axis."""
    if not isinstance(values, list | tuple):
        whole = as_tensor(values)
        return whole if axis == 0 else stack(list(whole), axis)
    if axis == 0 and not any(isinstance(value, Operand) for value in values):
        return as_tensor(values)
    if values and (first_rank := as_tensor(values[0]).ndim) is not None:
        _check_axis(axis, first_rank + 1)
    return as_tensor(joining.Pack(values, axis=axis))


def unstack(value: Any, num: int | None = None, axis: int = 0, name: str | None = "unstack") -> list[Tensor]:
    """The slices of `value` along an axis, which they lose."""
    x = as_tensor(value)
    if num is None and x.ndim is not None:
        _check_axis(axis, x.ndim)
        num = x.shape[axis]
    if num is None:
        raise ValueError(f"Cannot infer argument `num` from shape {x.shape}.")
    return list(joining.Unpack(x, num=num, axis=axis))


def split(
    value: Any, num_or_size_splits: Any, axis: Any = 0, num: int | None = None, name: str | None = "split"
) -> list[Tensor]:
    """`value` cut along an axis into so many equal parts, or into parts of the given sizes."""
    if isinstance(num_or_size_splits, numbers.Integral):
        return list(joining.Split(axis, value, num_split=num_or_size_splits))
    sizes = as_tensor(num_or_size_splits)
    if sizes.ndim == 0:
        raise ValueError(
            "Argument `num_or_size_splits` must be a Python int or a vector, got a scalar tensor."
        )
    if num is None and (num := sizes.shape[0]) is None:
        raise ValueError(f"Cannot infer argument `num` from sizes of shape {sizes.shape}.")
    return list(joining.SplitV(value, sizes, axis, num_split=num))


def pad(
    tensor: Any, paddings: Any, mode: str = "CONSTANT", constant_values: Any = 0, name: str | None = None
) -> Tensor:
    """`tensor` with a border of `paddings[axis]` elements before and after each axis."""
    mode = mode.upper()
    if mode in ("REFLECT", "SYMMETRIC"):
        return as_tensor(padding.MirrorPad(tensor, paddings, mode=mode))
    if mode != "CONSTANT":
        raise ValueError(f'Argument `mode` must be "CONSTANT", "REFLECT" or "SYMMETRIC", got {mode!r}.')
    if isinstance(constant_values, int | float) and constant_values == 0:
        return as_tensor(padding.Pad(tensor, paddings))
    return as_tensor(padding.PadV2(as_tensor(tensor), paddings, constant_values))


def gather(
    params: Any,
    indices: Any,
    validate_indices: Any = None,
    axis: Any = None,
    batch_dims: int = 0,
    name: str | None = None,
) -> Tensor:
    """The slices of `params` at `indices` along an axis. Indices are always validated."""
    if axis is None:
        axis = batch_dims
    if isinstance(axis, int) and axis == batch_dims == 0 and hasattr(params, "sparse_read"):
        return as_tensor(params.sparse_read(indices))
    return as_tensor(gathering.GatherV2(params, indices, axis, batch_dims=batch_dims))


def boolean_mask(
    tensor: Any, mask: Any, axis: int | None = None, name: str | None = "boolean_mask"
) -> Tensor:
    """The slices of `tensor` where `mask` is true. The mask spans the axes from `axis` on."""
    return gathering.boolean_mask(as_tensor(tensor), as_tensor(mask), 0 if axis is None else int(axis))


def unsorted_segment_sum(data: Any, segment_ids: Any, num_segments: Any, name: str | None = None) -> Tensor:
    """For each segment, the sum of the slices of `data` that have its id. Negative ids are dropped."""
    return as_tensor(gathering.UnsortedSegmentSum(data, segment_ids, num_segments))

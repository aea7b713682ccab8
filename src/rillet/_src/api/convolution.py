"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.tensor import Tensor
from rillet._src.ops import convolution, pooling, shapes, views
from rillet._src.ops.windows import Layout


def _per_axis(value: Any, spatial: int, data_format: str, name: str) -> tuple[Any, ...]:
    """One number for every axis, from one for all the spatial axes, one for each, or the full list."""
    given = tuple(value) if isinstance(value, list | tuple) else tuple(np.ravel(value).tolist())
    if len(given) == spatial + 2:
        return given
    if len(given) not in (1, spatial):
        lengths = ", ".join(map(str, sorted({1, spatial})))
        raise ValueError(f"{name} must have length {lengths} or {spatial + 2}, got {list(given)}.")
    return Layout(data_format.startswith("NC")).outward((1, *given * (spatial // len(given)), 1))


def _padding(padding: Any) -> dict[str, Any]:
    if not isinstance(padding, list | tuple):
        if padding == "EXPLICIT":
            raise ValueError("padding cannot be 'EXPLICIT'. Give the amounts, as one pair per axis.")
        return {"padding": padding}
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in padding):
        raise ValueError(f"padding must be 'SAME', 'VALID' or one pair of amounts per axis, got {padding}.")
    return {"padding": "EXPLICIT", "explicit_paddings": tuple(amount for pair in padding for amount in pair)}


def _placement(strides: Any, padding: Any, data_format: str | None, **per_axis: Any) -> dict[str, Any]:
    """The attributes that place a window on an image."""
    data_format = data_format or "NHWC"
    lists = {
        name: _per_axis(1 if value is None else value, 2, data_format, name)
        for name, value in {"strides": strides, **per_axis}.items()
    }
    return {**lists, **_padding(padding), "data_format": data_format}


def _over_batches(apply: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Apply an op that takes one batch dimension to images that may have several."""
    rank = images.ndim
    if rank is None or rank <= 4:
        return apply(images)
    extents = [shapes.extent(images, axis) for axis in range(rank)]
    flat = apply(views.Reshape(images, [math.prod(extents[:-3]), *extents[-3:]]))
    result: Tensor = views.Reshape(flat, [*extents[:-3], *(shapes.extent(flat, axis) for axis in (1, 2, 3))])
    return result


def _operands(input: Any, filters: Any) -> tuple[Tensor, Tensor]:
    """Both as tensors. One that has no dtype of its own takes the other's."""
    if isinstance(getattr(filters, "dtype", None), dtypes.DType):
        return as_tensor(input, hint=filters.dtype), as_tensor(filters)
    images = as_tensor(input)
    return images, as_tensor(filters, hint=images.dtype)


def conv2d(
    input: Any,
    filters: Any,
    strides: Any,
    padding: Any,
    data_format: str | None = "NHWC",
    dilations: Any = None,
    name: str | None = None,
) -> Tensor:
    """Correlate images with filters of [height, width, input channels per group, output channels]."""
    images, weights = _operands(input, filters)
    attrs = _placement(strides, padding, data_format, dilations=dilations)
    return _over_batches(lambda batch: convolution.Conv2D(batch, weights, **attrs), images)


def conv1d(
    input: Any,
    filters: Any,
    stride: Any,
    padding: Any,
    data_format: str | None = "NWC",
    dilations: Any = None,
    name: str | None = None,
) -> Tensor:
    """Correlate sequences with filters of [width, input channels per group, output channels]."""
    if data_format not in (None, "NWC", "NHWC", "NCW", "NCHW"):
        raise ValueError(f"data_format must be 'NWC' or 'NCW', got {data_format!r}.")
    if isinstance(padding, list | tuple):
        raise TypeError(f"conv1d needs padding to be 'SAME' or 'VALID', got {padding}.")
    layout, height_axis = ("NCHW", -2) if data_format in ("NCW", "NCHW") else ("NHWC", -3)

    def with_height(value: Any, name: str) -> tuple[Any, ...]:
        numbers = _per_axis(1 if value is None else value, 1, layout, name)
        return *numbers[: height_axis + 1], 1, *numbers[height_axis + 1 :]

    sequences, weights = _operands(input, filters)
    images, weights = views.ExpandDims(sequences, height_axis), views.ExpandDims(weights, 0)
    rows = conv2d(
        images, weights, with_height(stride, "stride"), padding, layout, with_height(dilations, "dilations")
    )
    result: Tensor = views.Squeeze(rows, squeeze_dims=(height_axis,))
    return result


def conv2d_transpose(
    input: Any,
    filters: Any,
    output_shape: Any,
    strides: Any,
    padding: Any = "SAME",
    data_format: str | None = "NHWC",
    dilations: Any = None,
    name: str | None = None,
) -> Tensor:
    """The transpose of the `conv2d` that takes images of `output_shape` to ones shaped like `input`."""
    sizes = as_tensor(output_shape, hint=dtypes.int32)
    if not sizes.shape.is_compatible_with([4]):
        raise ValueError(f"output_shape must have four elements, got a tensor of shape {sizes.shape}.")
    images, weights = _operands(input, filters)
    attrs = _placement(strides, padding, data_format, dilations=dilations)
    result: Tensor = convolution.Conv2DBackpropInput(sizes, weights, images, **attrs)
    return result


def depthwise_conv2d(
    input: Any,
    filter: Any,
    strides: Any,
    padding: Any,
    data_format: str | None = None,
    dilations: Any = None,
    name: str | None = None,
) -> Tensor:
    """Correlate each channel with its own filters, given as [height, width, channels, multiplier]."""
    attrs = _placement(strides, padding, data_format, dilations=dilations)
    result: Tensor = convolution.DepthwiseConv2dNative(input, filter, **attrs)
    return result


def max_pool2d(
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str | None = "NHWC",
    name: str | None = None,
) -> Tensor:
    """The largest element of each window."""
    result: Tensor = pooling.MaxPool(input, **_placement(strides, padding, data_format, ksize=ksize))
    return result


def avg_pool2d(
    input: Any,
    ksize: Any,
    strides: Any,
    padding: Any,
    data_format: str | None = "NHWC",
    name: str | None = None,
) -> Tensor:
    """The mean of each window, in which padding does not count."""
    if isinstance(padding, list | tuple):
        raise TypeError(f"avg_pool2d needs padding to be 'SAME' or 'VALID', got {padding}.")
    result: Tensor = pooling.AvgPool(input, **_placement(strides, padding, data_format, ksize=ksize))
    return result

"""Convolutions. A forward op and its two gradient ops differentiate in terms of each other."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import UNKNOWN, BadInput, Dim, Dims, differ, merge
from rillet._src.core.lowering import Factor, Grid, Index, Lowering
from rillet._src.core.op import Call, Op
from rillet._src.core.scalar import Scalar
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import Tensor
from rillet._src.ops import shapes, windows
from rillet._src.ops.windows import Coverage, Layout, Window, optional

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch


class _Convolution:
    """One call's geometry. Each of `groups` groups maps `fan_in` channels to `fan_out` channels."""

    GROUP_AXIS = -1
    """The axis of the filter along which groups follow each other."""

    def __init__(self, image: Dims, filter: Dims, attrs: Attrs) -> None:
        self.window = Window(image, filter[:-2], attrs)
        self.groups, self.fan_in, self.fan_out, channels = self.split_channels(*filter[-2:])
        self.output = self.window.output(channels)

    def split_channels(self, depth: Dim, filters: Dim) -> tuple[Dim, Dim, Dim, Dim]:
        """Groups, fan in, fan out and output channels, from the filter's last two dimensions."""
        channels = self.window.channels
        if depth < 1:
            raise BadInput(f"needs a filter with at least one input channel, got {depth}")
        if not differ(channels, depth):
            return 1, depth, filters, filters
        channels, depth = int(channels), int(depth)
        if channels < depth or channels % depth:
            raise BadInput(
                f"needs input channels that are a multiple of the filter's {depth}, got {channels}"
            )
        groups = channels // depth
        if differ(filters % groups, 0):
            raise BadInput(f"needs output channels that divide into {groups} groups, got {filters}")
        return groups, depth, filters // groups, filters

    def weight(self, group: Dim, source: Dim, target: Dim) -> Index:
        """The last two entries of a filter index."""
        return source, group * self.fan_out + target

    @property
    def is_channelwise(self) -> bool:
        """Whether each output reads one channel. Vectors then run across groups, with no register tile."""
        return self.fan_in == 1 and self.groups != 1

    def channel_axes(self, within_group: Dim) -> tuple[Dim | None, Dim | None]:
        return optional(self.groups), optional(within_group) if self.is_channelwise else within_group

    def sum_of_products(
        self,
        L: Lowering,
        axes: Sequence[Dim | None],
        summed: Sequence[Dim | None],
        left: Factor,
        right: Factor,
    ) -> Grid:
        dims, outer = windows.present(axes)
        extents, inner = windows.present(summed)

        def completed(factor: Factor) -> Factor:
            grid, place = factor
            return grid, lambda i, j: place(outer(i), inner(j))

        (a, at_a), (b, at_b) = completed(left), completed(right)
        if not self.is_channelwise:
            return L.contract(dims, extents, (a, at_a), (b, at_b))

        def term(i: Index, j: Index) -> Scalar:
            return a[at_a(i, j)].widened() * b[at_b(i, j)].widened()

        return windows.combined(L, "add", dims, extents, term, a.dtype)

    def forward(self, L: Lowering, image: Grid, filter: Grid) -> Grid:
        window = self.window

        def in_image(index: Index, inner: Index) -> Index:
            n, *steps, group, _ = index
            return n, *window.padded_positions(steps, inner[:-1]), group * self.fan_in + inner[-1]

        result = self.sum_of_products(
            L,
            (window.batch, *window.steps, *self.channel_axes(self.fan_out)),
            (*window.taps, self.channel_axes(self.fan_in)[1]),
            (window.padded(L, window.layout.entering(L, image)), in_image),
            (filter, lambda index, inner: (*inner[:-1], *self.weight(index[-2], inner[-1], index[-1]))),
        )
        return window.layout.leaving(L, windows.reshaped(L, result, window.layout.inward(L.dims)))

    def filter_gradient(self, L: Lowering, image: Grid, upstream: Grid) -> Grid:
        window = self.window

        def in_image(index: Index, inner: Index) -> Index:
            *taps, source, group, _ = index
            return inner[0], *window.padded_positions(inner[1:], taps), group * self.fan_in + source

        result = self.sum_of_products(
            L,
            (*window.taps, self.channel_axes(self.fan_in)[1], *self.channel_axes(self.fan_out)),
            (window.batch, *window.steps),
            (window.padded(L, window.layout.entering(L, image)), in_image),
            (window.layout.entering(L, upstream), lambda i, inner: (*inner, i[-2] * self.fan_out + i[-1])),
        )
        return windows.reshaped(L, result, L.dims)

    def input_gradient(self, L: Lowering, filter: Grid, upstream: Grid) -> Grid:
        window, coverage = self.window, Coverage(self.window)

        def in_upstream(index: Index, inner: Index) -> Index:
            n, *split, group, _ = index
            return n, *coverage.padded_steps(split, inner[:-1]), group * self.fan_out + inner[-1]

        def in_filter(index: Index, inner: Index) -> Index:
            _, *split, group, source = index
            return *coverage.slots(split, inner[:-1]), *self.weight(group, source, inner[-1])

        result = self.sum_of_products(
            L,
            (window.batch, *coverage.dims, *self.channel_axes(self.fan_in)),
            (*coverage.counts, self.channel_axes(self.fan_out)[1]),
            (coverage.padded(L, window.layout.entering(L, upstream)), in_upstream),
            (_in_slots(L, filter, coverage), in_filter),
        )
        return coverage.joined(L, result)


class _Depthwise(_Convolution):
    """One group per channel, with a filter of [*taps, channels, multiplier]."""

    GROUP_AXIS = -2

    def split_channels(self, depth: Dim, filters: Dim) -> tuple[Dim, Dim, Dim, Dim]:
        channels = merge(self.window.channels, depth, "the channels of the input and of the filter")
        multiplier = filters if filters is UNKNOWN else int(filters)
        return channels, 1, multiplier, channels * multiplier

    def weight(self, group: Dim, source: Dim, target: Dim) -> Index:
        return group, target


def _in_slots(L: Lowering, filter: Grid, coverage: Coverage) -> Grid:
    """The filter with zeros in its empty slots."""
    slots = tuple(axis.count * axis.stride for axis in coverage.axes)
    if slots == coverage.window.taps:
        return filter

    def element(index: Index) -> Scalar:
        taps = [slot // axis.gap for slot, axis in zip(index[:-2], coverage.axes, strict=True)]
        zero = L.constant(0, filter.dtype)
        return windows.guarded(L, coverage.filled(index[:-2]), lambda: filter[*taps, *index[-2:]], zero)

    return L.map((*slots, *filter.dims[-2:]), element)


class _Family:
    """The three ops of one kind of convolution."""

    def __init__(
        self, name: str, geometry: type[_Convolution], rank: int, types: str, attributes: str
    ) -> None:
        self.geometry = geometry
        self.rank = rank

        def define(suffix: str, inputs: str, types: str, rule: Callable[..., Dims], **parts: Any) -> Op:
            notation = f"{inputs} -> output: T; T: {{{types}}}; {attributes}"
            rule = windows.checked_rule(name + suffix, rule)
            return Op(name + suffix, notation, rule=rule, any_rank=True, multilinear=True, **parts)

        self.forward = define(
            "", "input: T, filter: T", types, self._rule, lower=self._lower, vjp=self._vjp, batch=self._batch
        )
        self.to_input = define(
            "BackpropInput",
            "input_sizes: int32, filter: T, out_backprop: T",
            types,
            self._to_input_rule,
            static=("input_sizes",),
            lower=self._lower_to_input,
            vjp=self._to_input_vjp,
            batch=self._to_input_batch,
        )
        self.to_filter = define(
            "BackpropFilter",
            "input: T, filter_sizes: int32, out_backprop: T",
            "floating",
            self._to_filter_rule,
            static=("filter_sizes",),
            lower=self._lower_to_filter,
            vjp=self._to_filter_vjp,
            batch=self._to_filter_batch,
        )

    def _rule(self, image: Spec, filter: Spec, **attrs: Any) -> Dims:
        dims = image.with_rank(self.rank, "input"), filter.with_rank(self.rank, "filter")
        return self.geometry(*dims, attrs).output

    def _lower(self, L: Lowering, image: Grid, filter: Grid, **attrs: Any) -> Grid:
        return self.geometry(image.dims, filter.dims, attrs).forward(L, image, filter)

    def _vjp(self, call: Call, upstream: Tensor) -> list[Tensor | None]:
        (image, filter), attrs = call.inputs, call.attrs
        return [
            self.to_input(shapes.shape_of(image), filter, upstream, **attrs) if call.needs[0] else None,
            self.to_filter(image, shapes.shape_of(filter), upstream, **attrs) if call.needs[1] else None,
        ]

    def _to_input_rule(self, sizes: Spec, filter: Spec, upstream: Spec, **attrs: Any) -> Dims:
        filter_dims = filter.with_rank(self.rank, "filter")
        if sizes.size == self.rank - 2:
            spatial = windows.shape_argument(sizes, self.rank - 2, "input_sizes")
            batch = upstream.with_rank(self.rank, "out_backprop")[0]
            image = Layout.of(attrs).outward((batch, *spatial, filter_dims[-2]))
        else:
            image = windows.shape_argument(sizes, self.rank, "input_sizes")
        output = windows.matching(upstream, self.geometry(image, filter_dims, attrs).output, "out_backprop")
        return output[0], *image[1:]

    def _lower_to_input(self, L: Lowering, sizes: Grid, filter: Grid, upstream: Grid, **attrs: Any) -> Grid:
        return self.geometry(L.dims, filter.dims, attrs).input_gradient(L, filter, upstream)

    def _to_input_vjp(self, call: Call, image: Tensor) -> list[Tensor | None]:
        (_, filter, upstream), attrs = call.inputs, call.attrs
        return [
            None,
            self.to_filter(image, shapes.shape_of(filter), upstream, **attrs) if call.needs[1] else None,
            self.forward(image, filter, **attrs) if call.needs[2] else None,
        ]

    def _to_filter_rule(self, image: Spec, sizes: Spec, upstream: Spec, **attrs: Any) -> Dims:
        filter = windows.shape_argument(sizes, self.rank, "filter_sizes")
        geometry = self.geometry(image.with_rank(self.rank, "input"), filter, attrs)
        windows.matching(upstream, geometry.output, "out_backprop")
        return *geometry.window.taps, *filter[-2:]

    def _lower_to_filter(self, L: Lowering, image: Grid, sizes: Grid, upstream: Grid, **attrs: Any) -> Grid:
        return self.geometry(image.dims, L.dims, attrs).filter_gradient(L, image, upstream)

    def _to_filter_vjp(self, call: Call, filter: Tensor) -> list[Tensor | None]:
        (image, _, upstream), attrs = call.inputs, call.attrs
        return [
            self.to_input(shapes.shape_of(image), filter, upstream, **attrs) if call.needs[0] else None,
            None,
            self.forward(image, filter, **attrs) if call.needs[2] else None,
        ]

    # Examples that share a filter join the images' own batch. Otherwise each becomes a group of channels.

    def _channel_axes(self, attrs: Attrs) -> tuple[int, int]:
        """Of an image, and of a filter."""
        return 1 if Layout.of(attrs).channels_first else self.rank - 1, self.rank + self.geometry.GROUP_AXIS

    def _batch(self, B: Batch, image: Tensor, filter: Tensor, **attrs: Any) -> Any:
        if not B.varies(filter):
            return B.parted(B.again(B.merged(B.stacked(image)), filter), B.size, B.extents(image)[0])
        channels, groups = self._channel_axes(attrs)
        result = B.again(_grouped(B, image, channels), _grouped(B, filter, groups))
        return _ungrouped(B, result, math.prod(B.extents(filter)[groups:]), channels)

    def _to_input_batch(self, B: Batch, sizes: Tensor, filter: Tensor, upstream: Tensor, **attrs: Any) -> Any:
        if sizes._spec.size == self.rank - 2:
            whole = B.extents(upstream)[0], *sizes, B.extents(filter)[-2]
            sizes = as_tensor(Layout.of(attrs).outward(whole))
        if not B.varies(filter):
            return windows.batch_backwards(B, sizes, upstream, filter)
        channels, groups = self._channel_axes(attrs)
        operands = _grouped(B, filter, groups), _grouped(B, upstream, channels)
        return _ungrouped(B, B.again(self._widened(B, sizes, channels), *operands), sizes[channels], channels)

    def _to_filter_batch(self, B: Batch, image: Tensor, sizes: Tensor, upstream: Tensor, **attrs: Any) -> Any:
        channels, groups = self._channel_axes(attrs)
        result = B.again(
            _grouped(B, image, channels), self._widened(B, sizes, groups), _grouped(B, upstream, channels)
        )
        return _ungrouped(B, result, sizes[groups], groups)

    def _widened(self, B: Batch, sizes: Tensor, axis: int) -> Tensor:
        return sizes * [B.at_least_one if at == axis else 1 for at in range(self.rank)]


def _grouped(B: Batch, x: Tensor, axis: int) -> Tensor:
    return B.merged(B.never_empty(x), axis)


def _ungrouped(B: Batch, x: Tensor, length: int | Tensor, axis: int) -> Tensor:
    return B.trimmed(B.parted(x, B.at_least_one, length, axis))


_PLACEMENT = (
    "padding: {'SAME', 'VALID', 'EXPLICIT'}; explicit_paddings: list(int) = [];"
    "data_format: {'NHWC', 'NCHW'} = 'NHWC'; dilations: list(int) = [1, 1, 1, 1]"
)
_dense = _Family(
    "Conv2D",
    _Convolution,
    4,
    "floating, int32",
    f"strides: list(int); use_cudnn_on_gpu: bool = True; {_PLACEMENT}",
)
Conv2D = _dense.forward
Conv2DBackpropInput = _dense.to_input
Conv2DBackpropFilter = _dense.to_filter

_depthwise = _Family("DepthwiseConv2dNative", _Depthwise, 4, "floating", f"strides: list(int); {_PLACEMENT}")
DepthwiseConv2dNative = _depthwise.forward
DepthwiseConv2dNativeBackpropInput = _depthwise.to_input
DepthwiseConv2dNativeBackpropFilter = _depthwise.to_filter

"""The geometry of sliding windows over any number of spatial axes, shared by convolution and pooling.

Everything here is channels-last: [batch, *spatial, channels]. Other layouts enter and leave as views.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from rillet._src.core import errors
from rillet._src.core.dims import UNKNOWN, BadInput, Dim, Dims, ceil_div, differ, greatest, merge, show
from rillet._src.core.dtypes import DType
from rillet._src.core.lowering import Combiner, Grid, Index, Lowering
from rillet._src.core.scalar import Scalar
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import Tensor

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch

T = TypeVar("T")
Range = tuple[Dim, Dim, Dim]
"""An index, and the start and stop that it must lie between."""


@dataclass(frozen=True)
class Layout:
    channels_first: bool

    @staticmethod
    def of(attrs: Attrs) -> Layout:
        return Layout(attrs["data_format"].startswith("NC"))

    def inward(self, items: Sequence[T]) -> tuple[T, ...]:
        """One item per axis, from the op's order to channels-last."""
        return (items[0], *items[2:], items[1]) if self.channels_first else tuple(items)

    def outward(self, items: Sequence[T]) -> tuple[T, ...]:
        return (items[0], items[-1], *items[1:-1]) if self.channels_first else tuple(items)

    def entering(self, L: Lowering, grid: Grid) -> Grid:
        return L.map(self.inward(grid.dims), lambda i: grid[self.outward(i)]) if self.channels_first else grid

    def leaving(self, L: Lowering, grid: Grid) -> Grid:
        return L.map(self.outward(grid.dims), lambda i: grid[self.inward(i)]) if self.channels_first else grid

    def spatial(self, values: Sequence[int], rank: int, name: str) -> tuple[int, ...]:
        """The spatial entries of an attribute that has one per axis."""
        if len(values) != rank or min(values) < 1:
            raise BadInput(f"needs {name} to be {rank} positive numbers, got {list(values)}")
        batch, *spatial, channels = self.inward(values)
        if batch != 1 or channels != 1:
            raise Unsupported(f"needs {name} of 1 on the batch and channel axes, got {list(values)}")
        return tuple(spatial)


class Unsupported(Exception):
    """A meaningful request that no kernel serves."""


def checked_rule(name: str, rule: Callable[..., Dims]) -> Callable[..., Dims]:
    """`rule`, reporting `Unsupported` with the op's name and the class that TensorFlow raises."""

    def checked(*inputs: Spec, **attrs: object) -> Dims:
        try:
            return rule(*inputs, **attrs)
        except Unsupported as fault:
            raise errors.UnimplementedError(None, None, f"{name}: {fault}") from None

    return checked


@dataclass(frozen=True)
class Axis:
    """How a window slides along one spatial axis."""

    size: Dim
    taps: Dim
    stride: int
    dilation: int
    before: Dim
    after: Dim
    steps: Dim
    """The output's extent."""

    @property
    def is_padded(self) -> bool:
        return not (self.before == 0 and self.after == 0)

    def padded_position(self, step: Dim, tap: Dim) -> Dim:
        return step * self.stride + tap * self.dilation


def _slide(size: Dim, taps: Dim, stride: int, dilation: int, padding: tuple[int, int] | None) -> Axis:
    """A `padding` of None means SAME."""
    span = (taps - 1) * dilation + 1
    if padding is None:
        steps = ceil_div(size, stride)
        # The overhang is between span - stride and span - 1. Saying so keeps symbolic borders simple.
        overhang = (steps - 1) * stride + span - size
        total = 0 if span == 1 else overhang if span >= stride else greatest(overhang, 0)
        return Axis(size, taps, stride, dilation, total // 2, total - total // 2, steps)
    room = size + sum(padding) - span + stride
    if room <= -stride:
        raise BadInput(f"needs a window that fits its input, got one of {span} on an axis of {size}")
    return Axis(size, taps, stride, dilation, *padding, 0 if room < 0 else room // stride)


def _paddings(attrs: Attrs, rank: int) -> Sequence[tuple[int, int] | None]:
    mode, amounts = attrs["padding"], attrs.get("explicit_paddings", ())
    if mode != "EXPLICIT":
        if amounts:
            raise BadInput(f"needs no explicit_paddings with {mode} padding, got {list(amounts)}")
        return [None if mode == "SAME" else (0, 0)] * (rank - 2)
    if len(amounts) != 2 * rank or min(amounts) < 0:
        raise BadInput(f"needs explicit_paddings to be {2 * rank} non-negative numbers, got {list(amounts)}")
    batch, *spatial, channels = Layout.of(attrs).inward(list(zip(amounts[::2], amounts[1::2], strict=True)))
    if any(batch + channels):
        raise BadInput(f"needs no padding on the batch and channel axes, got {list(amounts)}")
    return spatial


class Window:
    """A window of these taps on an image of these dimensions, placed by an op's attributes."""

    def __init__(self, image: Dims, taps: Sequence[Dim], attrs: Attrs) -> None:
        rank = len(image)
        self.layout = Layout.of(attrs)
        self.batch, *sizes, self.channels = self.layout.inward(image)
        # Code is generated for one window size.
        self.taps: Dims = tuple(count if count is UNKNOWN else int(count) for count in taps)
        if any(count < 1 for count in self.taps):
            raise BadInput(f"needs a window that is not empty, got one of {show(self.taps)}")
        strides = self.layout.spatial(attrs["strides"], rank, "strides")
        dilations = self.layout.spatial(attrs.get("dilations", (1,) * rank), rank, "dilations")
        self.axes = [*map(_slide, sizes, self.taps, strides, dilations, _paddings(attrs, rank))]
        self.sizes: Dims = tuple(sizes)
        self.steps: Dims = tuple(axis.steps for axis in self.axes)

    def output(self, channels: Dim) -> Dims:
        """The output's dimensions, in the op's layout."""
        return self.layout.outward((self.batch, *self.steps, channels))

    def padded(self, L: Lowering, image: Grid) -> Grid:
        """The image with its border of zeros, to be read at `padded_positions`."""
        return _with_border(L, image, [(axis.before, axis.after) for axis in self.axes])

    def padded_positions(self, steps: Sequence[Dim], taps: Sequence[Dim]) -> Index:
        return tuple(map(Axis.padded_position, self.axes, steps, taps))

    def read(
        self, L: Lowering, index: Index, taps: Index, element: Callable[[Index], Scalar], outside: Scalar
    ) -> Scalar:
        """`element` of the image index under one tap of the window at an output index, if there is one."""
        padded = self.padded_positions(index[1:-1], taps)
        places = [position - axis.before for position, axis in zip(padded, self.axes, strict=True)]
        ranges = [(at, 0, axis.size) for at, axis in zip(places, self.axes, strict=True) if axis.is_padded]
        return guarded(L, ranges, lambda: element((index[0], *places, index[-1])), outside)


class Phases:
    """One axis of a window, seen from the image: which windows cover a position, and with which taps.

    A padded position is `block * stride + phase`. Every position of a block is covered by the same
    `count` windows at most, so gradients are gathered with no division and no scatter. The filter is
    taken as `count * stride` slots, of which those past its end or between dilated taps are empty.
    """

    def __init__(self, axis: Axis) -> None:
        self.axis = axis
        self.stride = stride = axis.stride
        # With a stride of 1, dilation just spaces the covering windows out, and no slot is empty.
        self.spacing, self.gap = (axis.dilation, 1) if stride == 1 else (1, axis.dilation)
        self.span = (axis.taps - 1) * self.gap + 1
        self.count = ceil_div(self.span, stride)
        self.skipped: Dim = 0 if stride == 1 else axis.before % stride
        """The padding at the start of the first block."""
        self.blocks = ceil_div(self.skipped + axis.size, stride)
        first_block = axis.before // stride
        self.first_step = first_block - (self.count - 1) * self.spacing
        self.border = greatest(-self.first_step, 0), greatest(first_block + self.blocks - axis.steps, 0)
        """How many steps that do not exist are asked for, at each end."""

    def step(self, block: Dim, cover: Dim) -> Dim:
        """The output position of one of a block's `count` covering windows. It rises with `cover`."""
        return self.first_step + block + cover * self.spacing

    def slot(self, phase: Dim, cover: Dim) -> Dim:
        return (self.count - 1 - cover) * self.stride + phase

    def filled(self, slot: Dim) -> list[Range]:
        """The conditions for a slot to hold a tap, which is then tap `slot // gap`."""
        ranges: list[Range] = [] if self.count * self.stride == self.span else [(slot, 0, self.span)]
        return ranges if self.gap == 1 else [*ranges, (slot % self.gap, 0, 1)]


class Coverage:
    """`Phases` for every axis. A gradient is computed over [batch, block, phase, ..., channels]."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self.axes = [Phases(axis) for axis in window.axes]
        self.counts: Dims = tuple(axis.count for axis in self.axes)
        self.dims: list[Dim | None] = [d for axis in self.axes for d in (axis.blocks, optional(axis.stride))]

    def steps(self, split: Sequence[Dim], covers: Sequence[Dim]) -> Index:
        return tuple(map(Phases.step, self.axes, split[::2], covers))

    def slots(self, split: Sequence[Dim], covers: Sequence[Dim]) -> Index:
        return tuple(map(Phases.slot, self.axes, split[1::2], covers))

    def existing(self, steps: Index) -> list[Range]:
        pairs = zip(steps, self.axes, strict=True)
        return [(step, 0, phases.axis.steps) for step, phases in pairs if phases.border != (0, 0)]

    def filled(self, slots: Sequence[Dim]) -> list[Range]:
        return [r for slot, axis in zip(slots, self.axes, strict=True) for r in axis.filled(slot)]

    def padded(self, L: Lowering, output: Grid) -> Grid:
        """An output with zeros at the steps that do not exist, to be read at `padded_steps`."""
        return _with_border(L, output, [axis.border for axis in self.axes])

    def padded_steps(self, split: Sequence[Dim], covers: Sequence[Dim]) -> Index:
        pairs = zip(self.steps(split, covers), self.axes, strict=True)
        return tuple(step + axis.border[0] for step, axis in pairs)

    def joined(self, L: Lowering, grid: Grid) -> Grid:
        """A gradient over blocks and phases as an image in the op's layout."""
        window = self.window
        whole = tuple(axis.blocks * axis.stride for axis in self.axes)
        blocks = image = reshaped(L, grid, (window.batch, *whole, window.channels))
        if whole != window.sizes:
            skipped = (0, *(axis.skipped for axis in self.axes), 0)
            image = L.map(
                (window.batch, *window.sizes, window.channels),
                lambda index: blocks[[at + skip for at, skip in zip(index, skipped, strict=True)]],
            )
        return window.layout.leaving(L, image)


def optional(extent: Dim) -> Dim | None:
    """An axis that is left out where its extent is 1, so that the usual case needs no reshape."""
    return None if extent == 1 else extent


def present(dims: Sequence[Dim | None]) -> tuple[Dims, Callable[[Index], Index]]:
    """The axes that are there, and what turns an index into them into one with 0 for the others."""

    def complete(index: Index) -> Index:
        entries = iter(index)
        return tuple(0 if extent is None else next(entries) for extent in dims)

    return tuple(extent for extent in dims if extent is not None), complete


def reshaped(L: Lowering, grid: Grid, dims: Dims) -> Grid:
    return grid if grid.dims == dims else L.reshape(grid, dims)


def guarded(L: Lowering, ranges: Sequence[Range], inside: Callable[[], Scalar], outside: Scalar) -> Scalar:
    return L.within(ranges, inside, outside) if ranges else inside()


def combined(
    L: Lowering,
    how: Combiner,
    dims: Dims,
    extents: Dims,
    term: Callable[[Index, Index], Scalar],
    dtype: DType,
) -> Grid:
    """`L.reduce` with its result rounded to `dtype`, and a plain map if there is only one term."""
    if all(extent == 1 for extent in extents):
        return L.map(dims, lambda index: term(index, (0,) * len(extents)).cast(dtype))
    grid = L.reduce(how, dims, extents, term)
    return grid if grid.dtype is dtype else L.map(dims, lambda index: grid[index].cast(dtype))


def _with_border(L: Lowering, grid: Grid, borders: Sequence[tuple[Dim, Dim]]) -> Grid:
    if all(border == (0, 0) for border in borders):
        return grid
    return L.padded(grid, [(0, 0), *borders, (0, 0)], L.constant(0, grid.dtype))


def shape_argument(sizes: Spec, rank: int, name: str) -> Dims:
    """The dimensions that an input of a gradient op spells out."""
    sizes.with_rank(1, name)
    dims = sizes.integers()
    if dims is None:
        return (UNKNOWN,) * rank
    if len(dims) != rank or any(size < 0 for size in dims):
        raise BadInput(f"needs {name} to be {rank} non-negative numbers, got {show(dims)}")
    return dims


def matching(given: Spec, wanted: Dims, name: str) -> Dims:
    """The dimensions of an input whose shape follows from the others."""
    dims = given.with_rank(len(wanted), name)
    if any(map(differ, dims, wanted)):
        raise BadInput(f"needs {name} of shape {show(wanted)}, got {show(dims)}")
    return tuple(merge(a, b, name) for a, b in zip(wanted, dims, strict=True))


def batch_backwards(B: Batch, sizes: Tensor, upstream: Tensor, *shared: Tensor) -> Tensor:
    """The batch rule of an op from (image shape, *shared, output gradient) to the image's gradient."""
    rows = sizes[0]
    result = B.again(B.prefixed(B.size * rows, sizes[1:]), *shared, B.merged(B.stacked(upstream)))
    return B.parted(result, B.size, rows)

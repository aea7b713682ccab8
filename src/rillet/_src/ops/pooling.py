"""Max and average pooling, and their gradients."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from rillet._src.core import dtypes
from rillet._src.core.dims import BadInput, Dim, Dims, greatest, least
from rillet._src.core.dtypes import DType
from rillet._src.core.lowering import Grid, Index, Lowering
from rillet._src.core.op import Call, Op
from rillet._src.core.scalar import Scalar, select, working_dtype
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import Tensor
from rillet._src.ops import creation, padding, shapes, windows
from rillet._src.ops.windows import Coverage, Layout, Window

_RANK = 4


def _window(image: Dims, attrs: Attrs) -> Window:
    window = Window(image, Layout.of(attrs).spatial(attrs["ksize"], len(image), "ksize"), attrs)
    for axis in window.axes if attrs["padding"] == "EXPLICIT" else ():
        if axis.before >= axis.taps or axis.after >= axis.taps:
            raise BadInput(
                f"needs padding smaller than its window of {axis.taps}, got {axis.before} and {axis.after}"
            )
    return window


def _pooled_dims(image: Dims, attrs: Attrs) -> Dims:
    window = _window(image, attrs)
    return window.output(window.channels)


def _pool_rule(image: Spec, **attrs: Any) -> Dims:
    return _pooled_dims(image.with_rank(_RANK, "input"), attrs)


def _gathered(L: Lowering, coverage: Coverage, share: Callable[[Index, Index], Scalar], dtype: DType) -> Grid:
    """At each image position, the sum of `share(output index, slots)` over the windows that may cover it."""
    window = coverage.window
    dims, complete = windows.present((window.batch, *coverage.dims, window.channels))

    def term(index: Index, covers: Index) -> Scalar:
        n, *split, channel = complete(index)
        steps, slots = coverage.steps(split, covers), coverage.slots(split, covers)
        zero = L.constant(0, working_dtype(dtype))
        return windows.guarded(L, coverage.existing(steps), lambda: share((n, *steps, channel), slots), zero)

    return coverage.joined(L, windows.combined(L, "add", dims, coverage.counts, term, dtype))


def _pooling_op(name: str, arguments: str, attributes: str, rule: Callable[..., Dims], **parts: Any) -> Op:
    notation = f"{arguments} -> output: T; ksize: list(int) >= 4; strides: list(int) >= 4; {attributes}"
    parts.setdefault("batch", lambda B, *images, **attrs: B.rowwise(*images))
    return Op(name, notation, rule=windows.checked_rule(name, rule), any_rank=True, **parts)


_FORMAT = "data_format: {'NHWC', 'NCHW'} = 'NHWC'"
_IMPLICIT = f"padding: {{'SAME', 'VALID'}}; {_FORMAT}"
_EXPLICIT = f"padding: {{'SAME', 'VALID', 'EXPLICIT'}}; explicit_paddings: list(int) = []; {_FORMAT}"


# Max pooling.


def _lowest(L: Lowering, dtype: DType) -> Scalar:
    return L.constant(float(dtype.min) if dtype.is_floating else int(dtype.min), working_dtype(dtype))


def _contender(L: Lowering, element: Scalar) -> Scalar:
    """An element as it competes. TensorFlow's pool starts at the lowest finite number, and NaN never wins."""
    value, lowest = element.widened(), _lowest(L, element.dtype)
    return select(value > lowest, value, lowest) if element.dtype.is_floating else value


def _lower_max(L: Lowering, image: Grid, **attrs: Any) -> Grid:
    window = _window(image.dims, attrs)
    source = window.layout.entering(L, image)

    def term(index: Index, taps: Index) -> Scalar:
        return window.read(L, index, taps, lambda at: _contender(L, source[at]), _lowest(L, image.dtype))

    pooled = windows.combined(L, "max", window.layout.inward(L.dims), window.taps, term, image.dtype)
    return window.layout.leaving(L, pooled)


class _Winners:
    """Which tap of each window holds the first of its maxima."""

    def __init__(self, L: Lowering, image: Grid, pooled: Grid, attrs: Attrs) -> None:
        self.L = L
        self.window = window = _window(image.dims, attrs)
        self.coverage = Coverage(window)
        source, maxima = window.layout.entering(L, image), window.layout.entering(L, pooled)
        nowhere = L.constant(dtypes.int32.max, dtypes.int32)

        def term(index: Index, taps: Index) -> Scalar:
            def candidate(at: Index) -> Scalar:
                is_maximum = _contender(L, source[at]).equal(maxima[index].widened())
                return select(is_maximum, self._number(taps), nowhere)

            return window.read(L, index, taps, candidate, nowhere)

        self.first = windows.combined(L, "min", maxima.dims, window.taps, term, dtypes.int32)

    def _number(self, slots: Sequence[Dim]) -> Scalar:
        """Row-major, over all slots, so that one past the window's end never stands for a real tap."""
        number: Dim = 0
        for slot, axis in zip(slots, self.coverage.axes, strict=True):
            number = number * (axis.count * axis.stride) + slot
        return self.L.number(number, dtypes.int32)

    def keep(self, value: Scalar, index: Index, slots: Index) -> Scalar:
        """`value` if that slot won the window at an output index, and otherwise zero."""
        return select(self.first[index].equal(self._number(slots)), value.widened(), 0)


def _lower_max_grad(L: Lowering, image: Grid, pooled: Grid, upstream: Grid, **attrs: Any) -> Grid:
    winners = _Winners(L, image, pooled, attrs)
    source = winners.window.layout.entering(L, upstream)
    share = lambda index, slots: winners.keep(source[index], index, slots)
    return _gathered(L, winners.coverage, share, upstream.dtype)


def _lower_max_grad_grad(L: Lowering, image: Grid, pooled: Grid, upstream: Grid, **attrs: Any) -> Grid:
    winners = _Winners(L, image, pooled, attrs)
    window = winners.window
    source = window.layout.entering(L, upstream)
    zero = L.constant(0, working_dtype(upstream.dtype))

    def term(index: Index, taps: Index) -> Scalar:
        return window.read(L, index, taps, lambda at: winners.keep(source[at], index, taps), zero)

    picked = windows.combined(L, "add", window.layout.inward(L.dims), window.taps, term, upstream.dtype)
    return window.layout.leaving(L, picked)


def _max_grad_rule(image: Spec, pooled: Spec, upstream: Spec, **attrs: Any) -> Dims:
    dims = image.with_rank(_RANK, "orig_input")
    windows.matching(upstream, windows.matching(pooled, _pooled_dims(dims, attrs), "orig_output"), "grad")
    return dims


def _max_grad_grad_rule(image: Spec, pooled: Spec, upstream: Spec, **attrs: Any) -> Dims:
    dims = windows.matching(upstream, image.with_rank(_RANK, "orig_input"), "grad")
    return windows.matching(pooled, _pooled_dims(dims, attrs), "orig_output")


def _max_vjp(call: Call, upstream: Tensor) -> list[Tensor]:
    return [MaxPoolGrad(call.inputs[0], call.outputs[0], upstream, **call.attrs)]


def _routing_vjp(transpose: Callable[..., Tensor]) -> Callable[[Call, Tensor], list[Tensor | None]]:
    """For an op that routes its third input by the first two, in which it is piecewise constant."""

    def vjp(call: Call, upstream: Tensor) -> list[Tensor | None]:
        image, pooled, _ = call.inputs
        return [
            creation.ZerosLike(image) if call.needs[0] else None,
            creation.ZerosLike(pooled) if call.needs[1] else None,
            transpose(image, pooled, upstream, **call.attrs) if call.needs[2] else None,
        ]

    return vjp


def _at_maxima(image: Tensor, pooled: Tensor, values: Tensor, explicit_paddings: Any, **attrs: Any) -> Any:
    if explicit_paddings:  # MaxPoolGradGrad has no such attribute
        amounts = list(zip(explicit_paddings[::2], explicit_paddings[1::2], strict=True))
        image, values = padding.PadV2(image, amounts, -math.inf), padding.Pad(values, amounts)
        attrs["padding"] = "VALID"
    return MaxPoolGradGrad(image, pooled, values, **attrs)


MaxPool = _pooling_op(
    "MaxPool",
    "input: T",
    f"T: {{floating, signed, uint8, uint16}} = float32; {_EXPLICIT}",
    _pool_rule,
    lower=_lower_max,
    vjp=_max_vjp,
)
MaxPoolGrad = _pooling_op(
    "MaxPoolGrad",
    "orig_input: T, orig_output: T, grad: T",
    f"{_EXPLICIT}; T: realnumbertype = float32",
    _max_grad_rule,
    lower=_lower_max_grad,
    vjp=_routing_vjp(_at_maxima),
)
MaxPoolGradGrad = _pooling_op(
    "MaxPoolGradGrad",
    "orig_input: T, orig_output: T, grad: T",
    f"{_IMPLICIT}; T: realnumbertype",
    _max_grad_grad_rule,
    lower=_lower_max_grad_grad,
    vjp=_routing_vjp(MaxPoolGrad),
)


# Average pooling.


def _per_element(L: Lowering, window: Window, value: Scalar, index: Index) -> Scalar:
    """`value` over the number of real elements in the window at an output index."""
    counts = []
    for axis, step in zip(window.axes, index[1:-1], strict=True):
        start = step * axis.stride - axis.before
        counts.append(
            least(start + axis.taps, axis.size) - greatest(start, 0) if axis.is_padded else axis.taps
        )
    return value / functools.reduce(operator.mul, (L.number(count, value.dtype) for count in counts))


def _lower_average(L: Lowering, image: Grid, **attrs: Any) -> Grid:
    window = _window(image.dims, attrs)
    source = window.layout.entering(L, image)
    dims, wide = window.layout.inward(L.dims), working_dtype(image.dtype)

    def term(index: Index, taps: Index) -> Scalar:
        return window.read(L, index, taps, lambda at: source[at].widened(), L.constant(0, wide))

    sums = windows.combined(L, "add", dims, window.taps, term, wide)
    means = L.map(dims, lambda index: _per_element(L, window, sums[index], index).cast(image.dtype))
    return window.layout.leaving(L, means)


def _lower_average_grad(L: Lowering, sizes: Grid, upstream: Grid, **attrs: Any) -> Grid:
    window = _window(L.dims, attrs)
    coverage = Coverage(window)
    source = window.layout.entering(L, upstream)
    shares = L.map(source.dims, lambda index: _per_element(L, window, source[index].widened(), index))

    def share(index: Index, slots: Index) -> Scalar:
        return windows.guarded(L, coverage.filled(slots), lambda: shares[index], L.constant(0, shares.dtype))

    return _gathered(L, coverage, share, upstream.dtype)


def _average_grad_rule(sizes: Spec, upstream: Spec, **attrs: Any) -> Dims:
    dims = windows.shape_argument(sizes, _RANK, "orig_input_shape")
    windows.matching(upstream, _pooled_dims(dims, attrs), "grad")
    return dims


AvgPool: Op = _pooling_op(
    "AvgPool",
    "value: T",
    f"{_IMPLICIT}; T: floating",
    _pool_rule,
    lower=_lower_average,
    vjp=lambda call, upstream: [AvgPoolGrad(shapes.shape_of(call.inputs[0]), upstream, **call.attrs)],
    linear=True,
)
AvgPoolGrad: Op = _pooling_op(
    "AvgPoolGrad",
    "orig_input_shape: int32, grad: T",
    f"{_IMPLICIT}; T: floating",
    _average_grad_rule,
    static=("orig_input_shape",),
    lower=_lower_average_grad,
    batch=lambda B, sizes, upstream, **attrs: windows.batch_backwards(B, sizes, upstream),
    vjp=lambda call, upstream: [None, AvgPool(upstream, **call.attrs)],
    linear=True,
)

"""Activations, normalisation and losses."""

from __future__ import annotations

import math
from typing import Any

from rillet._src.api.reductions import reduce_mean, without_axes
from rillet._src.core import dtypes, errors
from rillet._src.core.convert import as_tensor
from rillet._src.core.op import Op
from rillet._src.core.tensor import Tensor
from rillet._src.ops import (
    activations,
    arithmetic,
    checks,
    creation,
    logic,
    losses,
    normalization,
    reductions,
    shapes,
    transcendental,
    views,
)
from rillet._src.ops.reductions import converted, widened


def relu(features: Any, name: str | None = None) -> Tensor:
    """`max(x, 0)`."""
    return as_tensor(activations.Relu(features))


def relu6(features: Any, name: str | None = None) -> Tensor:
    """`min(max(x, 0), 6)`."""
    return as_tensor(activations.Relu6(features))


def leaky_relu(features: Any, alpha: float = 0.2, name: str | None = None) -> Tensor:
    """`x` where it is positive, else `alpha * x`. Integers become float32."""
    x = as_tensor(features)
    return as_tensor(
        activations.LeakyRelu(converted(x, dtypes.float32) if x.dtype.is_integer else x, alpha=alpha)
    )


def elu(features: Any, name: str | None = None) -> Tensor:
    """`x` where it is positive, else `exp(x) - 1`."""
    return as_tensor(activations.Elu(features))


def selu(features: Any, name: str | None = None) -> Tensor:
    """`elu`, scaled on both sides so that it keeps a mean of 0 and a variance of 1."""
    return as_tensor(activations.Selu(features))


def softsign(features: Any, name: str | None = None) -> Tensor:
    """`x / (1 + abs(x))`."""
    return as_tensor(activations.Softsign(features))


def silu(features: Any, beta: Any = 1.0) -> Tensor:
    """`x * sigmoid(beta * x)`."""
    x = as_tensor(features)
    wide = widened(x)
    unscaled = isinstance(beta, int | float) and beta == 1
    gate = wide if unscaled else wide * converted(as_tensor(beta, hint=wide.dtype), wide.dtype)
    return converted(wide * activations.Sigmoid(gate), x.dtype)


def gelu(features: Any, approximate: bool = False, name: str | None = None) -> Tensor:
    """`x` times the normal distribution's cumulative probability at `x`, or its approximation by tanh."""
    given = as_tensor(features)
    if not given.dtype.is_floating:
        raise ValueError(f"gelu needs floating-point features, got {given.dtype.name}.")
    x = widened(given)
    if approximate:
        gate = 1 + activations.Tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x)))
    else:
        gate = transcendental.Erfc(x * -math.sqrt(0.5))
    return converted(0.5 * x * gate, given.dtype)


def bias_add(value: Any, bias: Any, data_format: str | None = None, name: str | None = None) -> Tensor:
    """Add a vector along the channels: the last axis, or the second with a format such as "NCHW"."""
    if data_format is None or (data_format.startswith("N") and data_format.endswith("C")):
        layout = "NHWC"
    elif data_format.startswith("NC"):
        layout = "NCHW"
    else:
        raise ValueError(f"bias_add needs a data_format like 'N...C' or 'NC...', got {data_format!r}.")
    return as_tensor(activations.BiasAdd(value, bias, data_format=layout))


def _static_axis(op: Op, x: Tensor, axis: Any) -> int | None:
    """`axis` counted from the end, if that is known."""
    given = -1 if axis is None else axis if isinstance(axis, int) else as_tensor(axis)._spec.constant
    rank = x.shape.rank
    if given is None or rank is None:
        return -1 if given == -1 else None
    if given != -1 and not -rank <= given < rank:
        raise errors.InvalidArgumentError(
            None, None, f"{op.name}: needs an axis in [{-rank}, {rank}), got {given}"
        )
    return int(given) - rank if given >= 0 else int(given)


def _move_axis(op: Op, x: Tensor, axis: Any, back: bool = False) -> Tensor:
    """Move `axis` to the end, where `op` works, or from there `back` to its place."""
    place, rank = _static_axis(op, x, axis), x.shape.rank
    if place == -1:
        return x
    if place is not None and rank is not None:
        order = list(range(rank))
        order.insert(rank + place if back else rank, order.pop(-1 if back else place))
        return as_tensor(views.Transpose(x, order))
    count, at = shapes.Rank(x), converted(as_tensor(axis), dtypes.int32)
    axes, at = creation.Range(0, count, 1), logic.SelectV2((at < 0) & (at >= -count), at + count, abs(at))
    if back:
        after = logic.SelectV2(logic.Equal(axes, at), count - 1, axes - 1)
    else:
        after = logic.SelectV2(logic.Equal(axes, count - 1), at, axes + 1)
    # An axis out of range stays so, for Transpose to refuse.
    order = logic.SelectV2(axes < at, logic.SelectV2(at < count, axes, at), after)
    return as_tensor(views.Transpose(x, order))


def _along_axis(op: Op, logits: Any, axis: Any) -> Tensor:
    x = as_tensor(logits)
    result = _move_axis(op, op(_move_axis(op, x, axis)), axis, back=True)
    result.set_shape(x.shape)
    return result


def softmax(logits: Any, axis: Any = None, name: str | None = None) -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis` (by default the last), without overflow."""
    return _along_axis(normalization.Softmax, logits, axis)


def log_softmax(logits: Any, axis: Any = None, name: str | None = None) -> Tensor:
    """The logarithm of `softmax`, which stays accurate where that underflows."""
    return _along_axis(normalization.LogSoftmax, logits, axis)


def moments(
    x: Any, axes: Any, shift: Any = None, keepdims: bool = False, name: str | None = None
) -> tuple[Tensor, Tensor]:
    """The mean and the variance along `axes`. The mean serves in place of the accuracy hint `shift`."""
    given = as_tensor(x)
    wide = widened(given)
    mean = reduce_mean(wide, axes, keepdims=True)
    deviation = wide - views.StopGradient(mean)
    # The deviations' own mean is the rounding error of the first pass.
    drift = arithmetic.Square(reduce_mean(deviation, axes, keepdims))
    variance = arithmetic.Maximum(reduce_mean(arithmetic.Square(deviation), axes, keepdims) - drift, 0)
    return converted(mean if keepdims else without_axes(mean, axes), given.dtype), converted(
        variance, given.dtype
    )


def batch_normalization(
    x: Any, mean: Any, variance: Any, offset: Any, scale: Any, variance_epsilon: Any, name: str | None = None
) -> Tensor:
    """`(x - mean) / sqrt(variance + variance_epsilon) * scale + offset`. The last two may be None."""
    x = as_tensor(x)
    factor = arithmetic.Rsqrt(arithmetic.AddV2(as_tensor(variance, hint=x.dtype), variance_epsilon))
    if scale is not None:
        factor = factor * scale
    constant = -(factor * mean) if offset is None else offset - factor * mean
    return as_tensor(x * converted(factor, x.dtype) + converted(constant, x.dtype))


def l2_loss(t: Any, name: str | None = None) -> Tensor:
    """Half the sum of the squares."""
    return as_tensor(normalization.L2Loss(t))


def sigmoid_cross_entropy_with_logits(
    labels: Any = None, logits: Any = None, name: str | None = None
) -> Tensor:
    """The logistic loss of each element, without overflow."""
    if labels is None or logits is None:
        raise ValueError("sigmoid_cross_entropy_with_logits needs both labels and logits.")
    given = as_tensor(logits)
    wanted = as_tensor(labels, hint=given.dtype)
    if not wanted.shape.is_compatible_with(given.shape):
        raise ValueError(f"Needs labels and logits of one shape, got {wanted.shape} and {given.shape}.")
    x = widened(given)
    # Choosing a side, unlike Relu and Abs, gives the right gradient at zero.
    positive = x >= 0
    hinge = logic.SelectV2(positive, x, 0) - x * widened(wanted)
    return converted(
        hinge + transcendental.Log1p(transcendental.Exp(logic.SelectV2(positive, -x, x))), given.dtype
    )


def _leading_shape(x: Tensor) -> Any:
    """The shape of `x` without its last axis."""
    rank = x.shape.rank
    return shapes.shape_of(x)[:-1] if rank is None else [shapes.extent(x, axis) for axis in range(rank - 1)]


def _as_rows(x: Tensor) -> Tensor:
    if x.shape.rank == 2:
        return x
    leading = _leading_shape(x)
    rows = reductions.Prod(leading, 0) if isinstance(leading, Tensor) else math.prod(leading)
    return as_tensor(views.Reshape(x, [rows, shapes.extent(x, -1)]))


def _per_row(loss: Tensor, logits: Tensor) -> Tensor:
    if logits.shape.rank == 2:
        return loss
    return as_tensor(views.Reshape(loss, as_tensor(_leading_shape(logits), hint=dtypes.int32)))


def _with_classes(x: Tensor, name: str) -> Tensor:
    if x.shape.rank == 0:
        raise ValueError(f"A softmax cross-entropy needs {name} of rank at least 1, got a scalar.")
    return x


def softmax_cross_entropy_with_logits(
    labels: Any, logits: Any, axis: int = -1, name: str | None = None
) -> Tensor:
    """The cross-entropy between the distributions `labels` and `softmax(logits)`, which lie along `axis`."""
    op, given = losses.SoftmaxCrossEntropyWithLogits, _with_classes(as_tensor(logits), "logits")
    x = _move_axis(op, widened(given), axis)
    wanted = _with_classes(as_tensor(labels, hint=x.dtype), "labels")
    wanted = _move_axis(op, converted(wanted, x.dtype), axis)
    loss, _ = op(_as_rows(x), _as_rows(wanted))
    return converted(_per_row(loss, x), given.dtype)


def sparse_softmax_cross_entropy_with_logits(labels: Any, logits: Any, name: str | None = None) -> Tensor:
    """Minus the log of the probability that `softmax(logits)` gives to each class number in `labels`."""
    x, classes = _with_classes(as_tensor(logits), "logits"), as_tensor(labels, hint=dtypes.int32)
    if not classes.shape.is_compatible_with(x.shape[:-1]):
        raise ValueError(
            f"Needs labels shaped as logits less the last axis, got {classes.shape} and {x.shape}."
        )
    if x.shape.rank != 2:
        if not (classes.shape.is_fully_defined() and x.shape[:-1].is_fully_defined()):
            _check_labels_shape(classes, x)
        classes = views.Reshape(classes, [-1])
    loss, _ = losses.SparseSoftmaxCrossEntropyWithLogits(_as_rows(x), classes)
    return _per_row(loss, x)


def _check_labels_shape(labels: Tensor, logits: Tensor) -> None:
    """Once flattened, transposed labels would pass for the right ones."""
    got, needed = shapes.shape_of(labels), shapes.shape_of(logits)[:-1]
    agree = reductions.All(logic.Equal(got, needed), 0)
    checks.Assert(agree, ["Needs labels of shape", needed, "got", got], summarize=-1)

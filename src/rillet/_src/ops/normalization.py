"""Softmax, batch normalisation and the squared norm: formulas over reductions."""

from __future__ import annotations

import math

import numpy as np

from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import BadInput, Dims, merge, show
from rillet._src.core.op import Call, Op
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import Tensor
from rillet._src.ops import arithmetic, reductions, shapes, transcendental, views


def row_sum(x: Tensor) -> Tensor:
    return as_tensor(reductions.Sum(x, -1, keep_dims=True))


def shifted(logits: Tensor) -> Tensor:
    """Each row less its largest element, so that no exponential overflows."""
    wide = reductions.widened(logits)
    return wide - as_tensor(reductions.Max(wide, -1, keep_dims=True))


def _rows_rule(logits: Spec) -> Dims:
    if logits.rank == 0:
        raise BadInput("needs logits of rank at least 1, got a scalar")
    return logits.dims


def _softmax(logits: Tensor) -> Tensor:
    weights = transcendental.Exp(shifted(logits))
    return reductions.converted(weights / row_sum(weights), logits.dtype)


def through_softmax(probabilities: Tensor, upstream: Tensor) -> Tensor:
    """The gradient for the logits, from that for their softmax."""
    p, wide = reductions.widened(probabilities), reductions.widened(upstream)
    return reductions.converted(
        arithmetic.times(wide - row_sum(arithmetic.times(wide, p)), p), upstream.dtype
    )


def _log_softmax(logits: Tensor) -> Tensor:
    x = shifted(logits)
    return reductions.converted(x - transcendental.Log(row_sum(transcendental.Exp(x))), logits.dtype)


def _log_softmax_vjp(call: Call, upstream: Tensor) -> list[Tensor]:
    p, wide = transcendental.Exp(reductions.widened(call.outputs[0])), reductions.widened(upstream)
    return [reductions.converted(wide - arithmetic.times(row_sum(wide), p), upstream.dtype)]


Softmax = Op(
    "Softmax",
    "logits: T -> softmax: T; T: {floating}",
    rule=_rows_rule,
    formula=_softmax,
    native=True,
    vjp=lambda call, upstream: [through_softmax(call.outputs[0], upstream)],
    batch=lambda B, logits: B.leading(logits),
    jvp=lambda call, tangent: [through_softmax(call.outputs[0], tangent)],  # the Jacobian is symmetric
)
LogSoftmax = Op(
    "LogSoftmax",
    "logits: T -> logsoftmax: T; T: {floating}",
    rule=_rows_rule,
    formula=_log_softmax,
    native=True,
    vjp=_log_softmax_vjp,
    batch=lambda B, logits: B.leading(logits),
)


def _l2_loss(t: Tensor) -> Tensor:
    total = reductions.Sum(arithmetic.Square(reductions.widened(t)), np.arange(t._spec.rank, dtype=np.int32))
    return reductions.converted(total * 0.5, t.dtype)


L2Loss = Op(
    "L2Loss",
    "t: T -> output: T; T: {floating}",
    rule=lambda t: (),
    any_rank=True,
    formula=_l2_loss,
    vjp=lambda call, upstream: [arithmetic.times(upstream, call.inputs[0])],
)


def _batch_norm_rule(
    x: Spec,
    *vectors: Spec,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
    epsilon: float,
) -> list[Dims]:
    dims = x.dims if x.extents is not None and x.rank == 4 else x.with_rank(len(data_format), "x")
    channels = dims[1 if data_format.startswith("NC") else -1]
    for name, vector in zip(("scale", "offset", "mean", "variance"), vectors, strict=True):
        (length,) = vector.with_rank(1, name)
        if name in ("scale", "offset") or not is_training or exponential_avg_factor != 1:
            channels = merge(channels, length, f"the channels of x {show(dims)} and the length of {name}")
    return [dims, *[(channels,)] * 4]


def _unbiased(variance: Tensor, x: Tensor, axes: list[int]) -> Tensor:
    count: int | Tensor = math.prod(shapes.extent(x, axis) for axis in axes)
    if not isinstance(count, Tensor):
        return variance * (count / max(count - 1, 1))
    count = reductions.converted(count, variance.dtype)
    return variance * (count / as_tensor(arithmetic.Maximum(count - 1, 1)))


def _batch_norm(
    x: Tensor,
    *vectors: Tensor,
    exponential_avg_factor: float,
    data_format: str,
    is_training: bool,
    epsilon: float,
) -> list[Tensor]:
    rank = x.shape.rank or len(data_format)
    channel_axis = 1 if data_format.startswith("NC") else rank - 1

    def per_channel(vector: Tensor) -> Tensor:
        return views.Reshape(vector, [-1] + [1] * (rank - 2)) if channel_axis == 1 else vector

    wide, scale, offset, *running = map(reductions.widened, (x, *vectors))
    # As in TensorFlow, no gradient flows into the given statistics or out of the returned ones.
    running = [views.StopGradient(statistic) for statistic in running]
    if is_training:
        axes = [axis for axis in range(rank) if axis != channel_axis]
        mean = reductions.Mean(wide, axes)
        centered = wide - per_channel(mean)
        variance = reductions.Mean(arithmetic.Square(centered), axes)
        used = [views.StopGradient(mean), views.StopGradient(variance)]
        updated = [used[0], _unbiased(used[1], x, axes)]
        if (rate := exponential_avg_factor) != 1:
            updated = [old * (1 - rate) + new * rate for old, new in zip(running, updated, strict=True)]
    else:
        mean, variance = used = updated = running
        centered = wide - per_channel(mean)
    y = centered * per_channel(scale * arithmetic.Rsqrt(variance + epsilon)) + per_channel(offset)
    statistics = [reductions.converted(statistic, vectors[0].dtype) for statistic in (*updated, *used)]
    return [reductions.converted(y, x.dtype), *statistics]


def _batch_norm_notation(u: str, types: str, formats: str = "", extra_output: str = "") -> str:
    return (
        f"x: T, scale: {u}, offset: {u}, mean: {u}, variance: {u} -> y: T, batch_mean: {u}, "
        f"batch_variance: {u}, reserve_space_1: {u}, reserve_space_2: {u}{extra_output}; {types}; "
        "epsilon: float = 0.0001; exponential_avg_factor: float = 1.0; "
        f"data_format: {{'NHWC', 'NCHW'{formats}}} = 'NHWC'; is_training: bool = True"
    )


FusedBatchNorm = Op(
    "FusedBatchNorm",
    _batch_norm_notation("T", "T: {float32}"),
    rule=_batch_norm_rule,
    any_rank=True,
    formula=_batch_norm,
    native=True,
)
FusedBatchNormV2 = Op(
    "FusedBatchNormV2",
    _batch_norm_notation("U", "T: {float16, bfloat16, float32}; U: {float32}"),
    rule=_batch_norm_rule,
    any_rank=True,
    formula=_batch_norm,
    native=True,
)
# The last output is scratch space for a GPU's backward pass. It is empty here.
FusedBatchNormV3 = Op(
    "FusedBatchNormV3",
    _batch_norm_notation(
        "U",
        "T: {float16, bfloat16, float32}; U: {bfloat16, float32}",
        formats=", 'NDHWC', 'NCDHW'",
        extra_output=", reserve_space_3: U",
    ),
    rule=lambda *inputs, **attrs: [*_batch_norm_rule(*inputs, **attrs), (0,)],
    any_rank=True,
    formula=lambda *inputs, **attrs: [*_batch_norm(*inputs, **attrs), as_tensor([], inputs[1].dtype)],
    native=True,
)

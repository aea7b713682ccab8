"""Activation functions, the ops that give their gradients, and bias addition."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rillet._src.core import dims, elementary
from rillet._src.core.dims import UNKNOWN, BadInput, Dims
from rillet._src.core.lowering import Grid, Index, Lowering
from rillet._src.core.op import Call, Op
from rillet._src.core.scalar import Scalar
from rillet._src.core.scope import executing_eagerly
from rillet._src.core.spec import Array, Spec
from rillet._src.core.table import lookup
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.ops.arithmetic import OUTPUT_GRADIENT, Minimum, Sign, times, zero_partial
from rillet._src.ops.logic import SelectV2
from rillet._src.ops.pointwise import Formula, choose, either, is_large, pointwise, same_shape, unary
from rillet._src.ops.transcendental import Exp

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch

_exp = either(elementary.exp, np.exp)
_expm1 = either(elementary.expm1, np.expm1)
_log1p = either(elementary.log1p, np.log1p)
_sigmoid = either(elementary.sigmoid, lambda x: 1 / (1 + np.exp(-x)))


def _activation(types: str) -> str:
    return f"features: T -> activations: T; {types}"


def _gradient(
    name: str, second: str, types: str, formula: Formula, curvature: Callable[..., Tensor] = zero_partial
) -> Op:
    """An activation's gradient op. It is linear in `gradients`; `curvature` is its other partial."""
    op: Op = pointwise(
        name,
        f"gradients: T, {second}: T -> backprops: T; {types}",
        formula,
        [lambda g, dy, x, z, **attrs: op(g, x, **attrs), curvature],
        rule=same_shape,
    )
    return op


# Saturating functions


def _scaled(g: Tensor, gradient: Callable[[Tensor], Tensor]) -> Tensor:
    """`gradient(g)` for a gradient op, but 0 where `g` is, even if the op's other input is NaN there."""
    if executing_eagerly():  # one op is quicker than three, and NaN is rare
        result = gradient(g)
        if type(result) is EagerTensor and not np.count_nonzero(np.isnan(result._array)):
            return result
    return times(g, gradient(lookup("OnesLike")(g)))


Sigmoid = pointwise(
    "Sigmoid", unary("inexact"), _sigmoid, [lambda g, x, y: _scaled(g, lambda dy: SigmoidGrad(y, dy))]
)
SigmoidGrad: Op = pointwise(
    "SigmoidGrad",
    OUTPUT_GRADIENT,
    lambda y, dy: y * (1 - y) * dy,
    [
        lambda g, y, dy, z: times(dy, times(g, 1 - 2 * y)),
        lambda g, y, dy, z: _scaled(g, lambda dy: SigmoidGrad(y, dy)),
    ],
    rule=same_shape,
)
Tanh = pointwise(
    "Tanh",
    unary("inexact"),
    elementary.tanh,
    [lambda g, x, y: _scaled(g, lambda dy: TanhGrad(y, dy))],
    kernel=np.tanh,
)
TanhGrad: Op = pointwise(
    "TanhGrad",
    OUTPUT_GRADIENT,
    lambda y, dy: dy * (1 - y * y),
    [
        lambda g, y, dy, z: times(dy, times(g, -2 * y)),
        lambda g, y, dy, z: _scaled(g, lambda dy: TanhGrad(y, dy)),
    ],
    rule=same_shape,
)

_REAL, _FLOATING = "T: {realnumbertype}", "T: {floating}"

Softsign = pointwise(
    "Softsign",
    _activation(_FLOATING),
    lambda x: x / (abs(x) + 1),
    [lambda g, x, y: _scaled(g, lambda dy: SoftsignGrad(dy, x))],
)
SoftsignGrad: Op = _gradient(
    "SoftsignGrad",
    "features",
    _FLOATING,
    lambda dy, x: dy / ((abs(x) + 1) * (abs(x) + 1)),
    lambda g, dy, x, z: times(z, times(g, -2 * Sign(x) / (abs(x) + 1))),
)

# Rectifiers. Where the output tells the slope, the gradient uses it, so that the input need not be kept.


def _relu(x: Any) -> Any:
    return choose(x <= 0, 0, x)


Relu = pointwise(
    "Relu",
    _activation(_REAL),
    _relu,
    [lambda g, x, y: ReluGrad(g, y)],
    kernel=lambda x: np.maximum(x, x.dtype.type(0)),
)
ReluGrad: Op = _gradient("ReluGrad", "features", _REAL, lambda dy, x: choose(x > 0, dy, dy * 0))
Relu6 = pointwise(
    "Relu6", _activation(_REAL), lambda x: choose(x > 6, 6, _relu(x)), [lambda g, x, y: Relu6Grad(g, y)]
)
Relu6Grad: Op = _gradient("Relu6Grad", "features", _REAL, lambda dy, x: choose((x > 0) & (x < 6), dy, dy * 0))

_LEAKY = "alpha: float = 0.2; T: {floating} = float32"
LeakyRelu = pointwise(
    "LeakyRelu",
    _activation(_LEAKY),
    lambda x, alpha: choose(x > 0, x, x * alpha),
    [lambda g, x, y, alpha: LeakyReluGrad(g, y if alpha >= 0 else x, alpha=alpha)],
)
LeakyReluGrad: Op = _gradient(
    "LeakyReluGrad", "features", _LEAKY, lambda dy, x, alpha: choose(x > 0, dy, dy * alpha)
)

# Smooth rectifiers


def _decay(x: Tensor) -> Tensor:
    """The slope of Elu. The output plus 1 would lose it far below 0."""
    return Exp(Minimum(x, 0))  # type: ignore[no-any-return]


def _negative_part_partial(g: Tensor, dy: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return SelectV2(y < 0, times(g, dy), 0)  # type: ignore[no-any-return]


Elu = pointwise(
    "Elu",
    _activation(_FLOATING),
    lambda x: choose(x < 0, _expm1(x), x),
    [lambda g, x, y: times(g, _decay(x))],
)
EluGrad = _gradient(
    "EluGrad", "outputs", _FLOATING, lambda dy, y: choose(y < 0, dy * (y + 1), dy), _negative_part_partial
)

_SELU_SCALE = 1.0507009873554805
_SELU_DEPTH = 1.7580993408473768
Selu = pointwise(
    "Selu",
    _activation(_FLOATING),
    lambda x: choose(x < 0, _SELU_DEPTH * _expm1(x), _SELU_SCALE * x),
    [lambda g, x, y: times(g, SelectV2(x >= 0, _SELU_SCALE, _SELU_DEPTH * _decay(x)))],
)
SeluGrad = _gradient(
    "SeluGrad",
    "outputs",
    _FLOATING,
    lambda dy, y: dy * choose(y >= 0, _SELU_SCALE, y + _SELU_DEPTH),
    _negative_part_partial,
)
Softplus = pointwise(
    "Softplus",
    _activation(_FLOATING),
    lambda x: _relu(x) + _log1p(_exp(-abs(x))),
    [lambda g, x, y: times(g, Sigmoid(x))],
)
SoftplusGrad = _gradient(
    "SoftplusGrad",
    "features",
    _FLOATING,
    lambda dy, x: dy * _sigmoid(x),
    lambda g, dy, x, z: times(z, times(g, Sigmoid(-x))),
)

# Biases

_LAYOUT = "T: {numbertype}; data_format: {'NHWC', 'NCHW'} = 'NHWC'"


def _channel_axis(data_format: str) -> int:
    return 1 if data_format == "NCHW" else -1


def _with_channels(x: Spec) -> Dims:
    if x.rank < 2:
        raise BadInput(f"needs an input of rank at least 2, got shape {dims.show(x.dims)}")
    return x.dims


def _bias_add_rule(value: Spec, bias: Spec, data_format: str) -> Dims | None:
    (length,) = bias.with_rank(1, "bias")
    if value.extents is None:
        return None
    shape, axis = list(_with_channels(value)), _channel_axis(data_format)
    shape[axis] = dims.merge(shape[axis], length, "the numbers of channels and of biases")
    return tuple(shape)


def _bias_add_kernel(value: Array, bias: Array, data_format: str) -> Any:
    return value + (bias.reshape(bias.shape + (1,) * (value.ndim - 2)) if data_format == "NCHW" else bias)


def _bias_add_lower(lowering: Lowering, value: Grid, bias: Grid, data_format: str) -> Grid:
    def element(index: Index) -> Scalar:
        total = value[index].widened() + bias[(index[_channel_axis(data_format)],)].widened()
        return total.cast(value.dtype)

    return lowering.map(lowering.dims, element)


def _bias_add_batch(B: Batch, value: Tensor, bias: Tensor, data_format: str) -> Any:
    if data_format == "NHWC" and not B.varies(bias):
        return B.again(B.stacked(value), bias)
    channels = B.extents(value)[_channel_axis(data_format)]
    trailing = [1] * (value._spec.rank - 2) if data_format == "NCHW" else []
    return B.each(lambda: value + lookup("Reshape")(bias, [channels, *trailing]))


BiasAdd: Op = Op(
    "BiasAdd",
    f"value: T, bias: T -> output: T; {_LAYOUT}",
    rule=_bias_add_rule,
    any_rank=True,
    kernel=_bias_add_kernel,
    lower=_bias_add_lower,
    native=is_large,
    vjp=lambda call, g: [g, BiasAddGrad(g, **call.attrs) if call.needs[1] else None],
    batch=_bias_add_batch,
    linear=True,
)


def _bias_add_grad_rule(x: Spec, data_format: str) -> Dims:
    return (UNKNOWN if x.extents is None else _with_channels(x)[_channel_axis(data_format)],)


def _sum_per_channel(x: Tensor, data_format: str) -> Tensor:
    rank = x._spec.rank
    axes = [axis for axis in range(rank) if axis != _channel_axis(data_format) % rank]
    return lookup("Sum")(x, axes)  # type: ignore[no-any-return]


def _bias_add_grad_vjp(call: Call, g: Tensor) -> list[Tensor]:
    return [BiasAdd(lookup("ZerosLike")(call.inputs[0]), g, **call.attrs)]


BiasAddGrad: Op = Op(
    "BiasAddGrad",
    f"out_backprop: T -> output: T; {_LAYOUT}",
    rule=_bias_add_grad_rule,
    any_rank=True,
    formula=_sum_per_channel,
    vjp=_bias_add_grad_vjp,
    linear=True,
)

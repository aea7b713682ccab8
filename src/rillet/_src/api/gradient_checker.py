"""Derivatives by central differences, to check others against."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rillet._src.core import nest
from rillet._src.core.convert import as_tensor
from rillet._src.core.spec import Array
from rillet._src.core.tensor import Tensor
from rillet._src.transforms.tape import GradientTape
from rillet._src.transforms.vspace import INEXACT

STEP = 1 / 1024


def _reals(tensor: Any) -> Array:
    """A flat copy, in which each complex number is its two parts."""
    array = np.array(as_tensor(tensor).numpy(), order="C").ravel()
    return array.view(array.real.dtype)


def _like(reals: Array, like: Tensor) -> Tensor:
    return as_tensor(reals.view(like.dtype.numpy).reshape(like.shape.as_list()))


def _differences(f: Callable[..., Any], inputs: Sequence[Tensor], position: int, delta: float) -> list[Array]:
    """The slope of the flat result along each real number of one input."""
    centre, slopes = _reals(inputs[position]), []

    def at(index: int, step: float) -> Array:
        moved = centre.copy()
        moved[index] += step
        result = f(*inputs[:position], _like(moved, inputs[position]), *inputs[position + 1 :])
        return _reals(result).astype(np.float64)

    for index in range(centre.size):
        slopes.append((at(index, delta) - at(index, -delta)) / (2 * delta))
    return slopes


def _inexact(value: Any, what: str) -> Tensor:
    tensor = as_tensor(value)
    if tensor.dtype not in INEXACT:
        raise ValueError(f"{what} must be floating-point or complex, got {tensor.dtype.name}.")
    return tensor


def compute_gradient(
    f: Callable[..., Any], x: Sequence[Any], delta: float | None = None
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    """The Jacobians of `f(*x)` for each input, as [output size, input size]: by the tape, and numerically."""
    if not isinstance(x, list | tuple):
        raise ValueError(f"`x` must be a list or a tuple of the arguments of `f`, got {type(x).__name__}.")
    # Each is a tensor of its own, even if one is passed twice.
    inputs = [_like(_reals(tensor), tensor) for tensor in (_inexact(value, "An input") for value in x)]
    with GradientTape(persistent=True) as tape:
        tape.watch(inputs)
        y = _inexact(f(*inputs), "The result")
    template = _reals(y)
    analytic = tuple(np.zeros((template.size, (flat := _reals(t)).size), flat.dtype) for t in inputs)
    for row in range(template.size):
        seed = np.zeros_like(template)
        seed[row] = 1
        for jacobian, gradient in zip(
            analytic, tape.gradient(y, inputs, _like(seed, y), "zero"), strict=True
        ):
            jacobian[row] = _reals(gradient)
    numeric = tuple(np.zeros_like(jacobian) for jacobian in analytic)
    for position, jacobian in enumerate(numeric):
        for column, slope in enumerate(_differences(f, inputs, position, STEP if delta is None else delta)):
            jacobian[:, column] = slope
    return analytic, numeric


def numeric_gradient(f: Callable[..., Any], x: Sequence[Any], position: int, delta: float = STEP) -> Tensor:
    """The gradient of the sum of all that `f(*x)` returns, for one real input. `f` may be a `tf.function`."""
    inputs = [as_tensor(value) for value in x]
    source = _inexact(inputs[position], "The input")

    def total(*arguments: Tensor) -> Any:
        return np.float64(
            sum(as_tensor(y).numpy().real.astype(np.float64).sum() for y in nest.flatten(f(*arguments)))
        )

    return _like(np.array(_differences(total, inputs, position, delta), _reals(source).dtype).ravel(), source)

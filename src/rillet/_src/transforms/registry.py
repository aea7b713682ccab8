"""Gradients that users register by name: `tf.RegisterGradient` and `tf.no_gradient`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from rillet._src.core import op as ops
from rillet._src.core import table
from rillet._src.core.op import Call
from rillet._src.core.tensor import Tensor
from rillet._src.transforms import vspace
from rillet._src.transforms.vspace import DIFFERENTIABLE, Gradient

F = TypeVar("F", bound=Callable[..., Any])


class ForwardOp:
    """The op that a registered gradient function is asked about."""

    def __init__(self, call: Call, registered_as: str) -> None:
        self.inputs = list(call.inputs)
        self.outputs = list(call.outputs)
        self.type = self.name = registered_as
        self.skip_input_indices = {at for at, needed in enumerate(call.needs) if not needed}
        self._attrs = call.attrs

    def get_attr(self, name: str) -> Any:
        """The value of an attribute, with strings as bytes."""
        attrs = self._attrs
        if name not in attrs and (op := table.find(self.type)) is not None:
            attrs = op.signature.bind([tensor.dtype for tensor in self.inputs], attrs)
        if name not in attrs:
            raise ValueError(f"The op {self.type} has no attribute {name!r}.")
        value = attrs[name]
        return [*map(_public, value)] if isinstance(value, tuple) else _public(value)


def _public(value: Any) -> Any:
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def _register(op_type: str, vjp: Callable[..., Sequence[Any]]) -> None:
    op = table.find(op_type)
    built_in = op is not None and (op.vjp is not None or op.formula is not None)
    if built_in or op_type in table.registered_gradients:
        raise KeyError(f"A gradient is already registered for {op_type!r}.")
    table.registered_gradients[op_type] = vjp


def _checked_name(op_type: Any) -> str:
    if not isinstance(op_type, str):
        raise TypeError(f"op_type must be a string, got {op_type!r}.")
    return op_type


def _vjp(
    op_type: str, function: Callable[..., Any], call: Call, *upstream: Tensor | None
) -> list[Gradient | None]:
    filled = [
        vspace.zeros_for(output) if gradient is None and output.dtype in DIFFERENTIABLE else gradient
        for output, gradient in zip(call.outputs, upstream, strict=True)
    ]
    result = function(ForwardOp(call, op_type), *filled)
    gradients = result if isinstance(result, list | tuple) else [result]
    if len(gradients) != len(call.inputs):
        raise ValueError(
            f"The gradient function of {op_type} must return one gradient per input: {len(call.inputs)}, "
            f"got {len(gradients)}."
        )
    return [
        vspace.fitted(gradient, x, f"The gradient of {op_type}") if needed and gradient is not None else None
        for x, needed, gradient in zip(call.inputs, call.needs, gradients, strict=True)
    ]


class RegisterGradient:
    """Decorates `function(op, *upstream)`, which returns a gradient per input of the op called `op_type`."""

    def __init__(self, op_type: str) -> None:
        self._op_type = _checked_name(op_type)

    def __call__(self, f: F) -> F:
        _register(self._op_type, functools.partial(_vjp, self._op_type, f))
        return f


def no_gradient(op_type: str) -> None:
    """Declare that no gradient flows through the op called `op_type`."""
    _register(_checked_name(op_type), ops.no_gradient)

"""Turning Python values into tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.arrays import to_array
from rillet._src.core.dtypes import DType
from rillet._src.core.scope import thread
from rillet._src.core.signature import REQUIRED, Argument
from rillet._src.core.table import lookup
from rillet._src.core.tensor import EagerTensor, Operand, Tensor, from_array

if TYPE_CHECKING:
    from rillet._src.core.op import Op

_PLAIN = frozenset({int, float, bool, complex, str, bytes, np.ndarray})
_conversions: list[tuple[int, Any, Callable[..., Any]]] = []


def register_tensor_conversion_function(
    base_type: Any, conversion_func: Callable[..., Any], priority: int = 100
) -> None:
    """Let `conversion_func(value, dtype, name, as_ref)` convert a type. Lower priorities go first."""
    if not callable(conversion_func):
        raise TypeError(f"conversion_func must be callable, got {conversion_func!r}.")
    _conversions.append((priority, base_type, conversion_func))
    _conversions.sort(key=lambda entry: entry[0])


def _first_operand(value: Any) -> Any:
    """The first tensor or variable in nested lists, or None."""
    if isinstance(value, list | tuple):
        if not _PLAIN.issuperset(map(type, value)):
            for item in value:
                if (found := _first_operand(item)) is not None:
                    return found
        return None
    return value if isinstance(value, Operand) else None


def _convert_object(value: Any, dtype: DType | None) -> Tensor | None:
    if hasattr(value, "__tf_tensor__"):
        return value.__tf_tensor__(dtype, None)  # type: ignore[no-any-return]
    for _, base_type, function in _conversions:
        if isinstance(value, base_type):
            tensor = function(value, dtype=dtype, name=None, as_ref=False)
            if tensor is not NotImplemented:
                return tensor  # type: ignore[no-any-return]
    if (operand := _first_operand(value)) is not None:
        return lookup("Pack")([as_tensor(item, dtype or operand.dtype) for item in value])  # type: ignore[no-any-return]
    return None


def as_tensor(value: Any, dtype: DType | None = None, hint: DType | None = None) -> Tensor:
    """`value` as a tensor: of `dtype` if one is given, or of `hint` if it has none of its own and fits."""
    if isinstance(value, Tensor):
        tensor: Tensor | None = value
    else:
        tensor = None if type(value) in _PLAIN else _convert_object(value, dtype)
    if tensor is None:
        return literal(from_array(to_array(value, dtype, hint)))
    if dtype is not None and tensor.dtype is not dtype:
        raise ValueError(f"Expected a tensor of dtype {dtype.name}, got one of dtype {tensor.dtype.name}.")
    return tensor


def literal(value: EagerTensor) -> Tensor:
    """A fresh value as a tensor of the present trace."""
    trace = thread.scope.trace
    return value if trace is None else trace.constant(value)


def convert_arguments(op: Op, arguments: Sequence[Any], attrs: dict[str, Any]) -> list[Tensor]:
    """One op's flat inputs. Python values take the dtype of the tensors that share their type attribute."""
    signature = op.signature
    if len(arguments) != len(signature.inputs):
        raise TypeError(f"{op.name} takes {len(signature.inputs)} inputs, got {len(arguments)}.")
    flat: list[tuple[Argument, Any]] = []
    for argument, value in zip(signature.inputs, arguments, strict=True):
        if not argument.is_list:
            flat.append((argument, value))
        elif isinstance(value, list | tuple):
            flat += [(argument, item) for item in value]
        else:
            raise TypeError(f"{op.name} needs a list for {argument.name}, got {value!r}.")
    known = {}
    for argument, value in reversed(flat):
        if (operand := _first_operand(value)) is not None:
            known[argument.type_attr] = operand.dtype
    inputs = []
    for argument, value in flat:
        if isinstance(value, Operand) or argument.mixed:
            inputs.append(as_tensor(value))  # a wrong dtype is for dispatch to report
        elif dtype := argument.dtype or known.get(argument.type_attr):
            inputs.append(as_tensor(value, dtype))
        else:
            inputs.append(_convert_freely(op, argument, value))
            known[argument.type_attr] = inputs[-1].dtype
    if signature.lengths:
        for argument, value in zip(
            signature.inputs, signature.group(inputs, _lengths(op, arguments)), strict=True
        ):
            if argument.is_list:
                name = argument.number_attr or argument.type_attr
                attrs[name] = len(value) if argument.number_attr else [tensor.dtype for tensor in value]
    return inputs


def _lengths(op: Op, arguments: Sequence[Any]) -> dict[str, Any]:
    lists = [(a, value) for a, value in zip(op.signature.inputs, arguments, strict=True) if a.is_list]
    return {a.number_attr or a.type_attr: len(value) if a.number_attr else value for a, value in lists}


def _convert_freely(op: Op, argument: Argument, value: Any) -> Tensor:
    """Convert a value that no other input constrains, preferring a dtype that the op accepts."""
    attribute = op.signature.attrs[argument.type_attr]
    tensor = as_tensor(value)
    if attribute.allowed and tensor.dtype not in attribute.allowed and not isinstance(value, np.ndarray):
        fallback = dtypes.int32 if attribute.default is REQUIRED else attribute.default
        return as_tensor(value, hint=fallback)
    return tensor

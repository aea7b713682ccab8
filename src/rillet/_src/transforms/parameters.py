"""What a trace knows of each argument, and how a call's values are checked against that.

The type of an argument's leaf is a `TypeSpec`, a `VariableSpec` or a `Literal`.
"""

from __future__ import annotations

import reprlib
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillet._src.core import nest
from rillet._src.core.composite import CompositeTensor
from rillet._src.core.convert import as_tensor
from rillet._src.core.dtypes import DType
from rillet._src.core.shape import TensorShape
from rillet._src.core.tensor import Tensor
from rillet._src.core.tensor_spec import TensorSpec, TypeSpec
from rillet._src.ops.variable import Variable


class TensorMismatch(TypeError):
    """A tensor argument has the wrong dtype or shape."""


class VariableSpec:
    """A variable that is passed as an argument. Arguments with one `alias_id` are one variable."""

    __slots__ = ("alias_id", "dtype", "shape", "trainable")

    def __init__(
        self, shape: TensorShape, dtype: DType, trainable: bool = True, alias_id: int | None = None
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self.trainable = trainable
        self.alias_id = alias_id

    def _key(self) -> tuple[Any, ...]:
        return self.shape.as_tuple(), self.dtype, self.trainable, self.alias_id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VariableSpec) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        fields = f"shape={self.shape}, dtype={self.dtype!r}, trainable={self.trainable}"
        return f"VariableSpec({fields}, alias_id={self.alias_id})"


class Literal:
    """A Python value that is part of a trace. An object that equals only itself is held weakly."""

    __slots__ = ("_held", "_key", "is_weak")

    def __init__(self, value: Any) -> None:
        cls = type(value)
        self.is_weak = cls.__eq__ is object.__eq__ and cls.__weakrefoffset__ != 0  # type: ignore[comparison-overlap]
        self._held = weakref.ref(value) if self.is_weak else value
        # The class tells 1 from 1.0 and True. The text tells 0.0 from -0.0, and makes NaN equal itself.
        self._key = cls, repr(value) if isinstance(value, float | complex) else self._held
        try:
            hash(self._key)
        except TypeError:
            raise TypeError(
                f"an argument must be a tensor, a nest or hashable, got {cls.__name__} {reprlib.repr(value)}"
            ) from None

    @property
    def value(self) -> Any:
        return self._held() if self.is_weak else self._held

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def as_type(leaf: Any) -> Any:
    """The type that a leaf of a structured signature stands for."""
    return leaf if isinstance(leaf, TypeSpec | VariableSpec | Literal) else Literal(leaf)


def describe(leaves: list[Any]) -> tuple[Any, ...]:
    """A key for a call's leaves. Arrays among them are replaced with tensors."""
    key: list[Any] = []
    aliases: dict[int, int] = {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            key.append((leaf.dtype, leaf.shape.as_tuple()))  # far quicker to hash than a TensorSpec
        elif isinstance(leaf, Variable):
            alias_id = aliases.setdefault(id(leaf.handle), len(aliases))
            key.append(VariableSpec(leaf.shape, leaf.dtype, leaf.trainable, alias_id))
        elif isinstance(leaf, TensorSpec) and leaf.name is None:
            key.append((leaf.dtype, leaf.shape.as_tuple()))
        elif isinstance(leaf, CompositeTensor):
            key.append(leaf._type_spec)
        elif isinstance(leaf, np.ndarray | np.generic) or _is_array_like(leaf):
            tensor = leaves[position] = as_tensor(leaf)
            key.append((tensor.dtype, tensor.shape.as_tuple()))
        else:
            key.append(as_type(leaf))
    return tuple(key)


def _is_array_like(value: Any) -> bool:
    return hasattr(type(value), "__array__") and not hasattr(type(value), "handle")


def types_of(key: Iterable[Any]) -> list[Any]:
    return [TensorSpec(part[1], part[0]) if type(part) is tuple else part for part in key]


def common_types(first: Sequence[Any], second: Sequence[Any]) -> list[Any] | None:
    """The tightest types that cover two calls, or None if one trace cannot serve both."""
    common = []
    for a, b in zip(first, second, strict=True):
        if isinstance(a, TensorSpec) and isinstance(b, TensorSpec) and a.name is None:
            a = TensorSpec(a.shape, a.dtype, b.name)
        if a != b:
            a = a.most_specific_common_supertype([b]) if isinstance(a, TypeSpec) else None
            if a is None:
                return None
        common.append(a)
    return common


class Inputs(NamedTuple):
    """What a call passes to a graph."""

    tensors: list[Tensor]
    variables: list[Variable]
    """The variables whose handles are among the tensors."""


def conform(types: Sequence[Any], leaves: Sequence[Any], names: Sequence[str]) -> Inputs:
    """Check and convert a call's leaves. Raises TypeError."""
    inputs = Inputs([], [])
    aliases: dict[int, Variable] = {}
    for wanted, leaf, name in zip(types, leaves, names, strict=True):
        if isinstance(wanted, TensorSpec):
            inputs.tensors.append(_conform_tensor(wanted, leaf, name))
        elif isinstance(wanted, Literal):
            if leaf is not wanted and Literal(leaf) != wanted:
                raise TypeError(f"{name} was traced as the Python value {wanted.value!r}, got {leaf!r}")
        elif isinstance(wanted, VariableSpec):
            if not isinstance(leaf, Variable) or not (
                leaf.dtype is wanted.dtype and leaf.shape.is_subtype_of(wanted.shape)
            ):
                raise TypeError(f"{name} must be a variable that matches {wanted}, got {reprlib.repr(leaf)}")
            if wanted.alias_id is not None and aliases.setdefault(wanted.alias_id, leaf) is not leaf:
                raise TypeError(f"{name} was traced as the same variable as an earlier argument, got another")
            inputs.tensors.append(leaf.handle)
            inputs.variables.append(leaf)
        elif isinstance(leaf, CompositeTensor) and wanted.is_compatible_with(leaf):
            inputs.tensors.extend(nest.flatten(leaf, expand_composites=True))
        else:
            raise TypeError(f"{name} must match {wanted}, got {reprlib.repr(leaf)}")
    return inputs


def _conform_tensor(spec: TensorSpec, value: Any, name: str) -> Tensor:
    try:
        tensor = as_tensor(value, hint=spec.dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a tensor, got {reprlib.repr(value)} ({error})") from None
    if tensor.dtype is not spec.dtype or not spec.shape.is_compatible_with(tensor.shape):
        raise TensorMismatch(
            f"{name} must have dtype {spec.dtype.name} and shape {spec.shape}, "
            f"got dtype {tensor.dtype.name} and shape {tensor.shape}"
        )
    return tensor

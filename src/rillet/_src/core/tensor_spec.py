"""Descriptions of values: what a function accepts, a dataset yields or a composite tensor holds."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.dtypes import DType
from rillet._src.core.shape import TensorShape, as_shape


class TypeSpec(abc.ABC):
    """The static part of a value.

    A subclass gives its constructor's arguments in `_serialize`. Equality, hashing, compatibility and
    pickling follow from those. One that describes a composite tensor also defines the component methods.
    """

    __slots__ = ()

    @property
    @abc.abstractmethod
    def value_type(self) -> type:
        """The class of the values described."""

    @abc.abstractmethod
    def _serialize(self) -> tuple[Any, ...]: ...

    @classmethod
    def _deserialize(cls, serialization: Iterable[Any]) -> Self:
        return cls(*serialization)

    @property
    @abc.abstractmethod
    def _component_specs(self) -> Any:
        """A nest of specs that matches `_to_components`."""

    @abc.abstractmethod
    def _to_components(self, value: Any) -> Any:
        """Splits a value into a nest of tensors and composite tensors."""

    @abc.abstractmethod
    def _from_components(self, components: Any) -> Any:
        """The inverse of `_to_components`."""

    def is_compatible_with(self, spec_or_value: Any) -> bool:
        """Whether one value could match both this spec and the argument."""
        other = spec_or_value if isinstance(spec_or_value, TypeSpec) else _spec_of(spec_or_value)
        return _compatible(self, other)

    def is_subtype_of(self, other: Any) -> bool:
        """Whether every value that matches this spec also matches `other`."""
        return isinstance(other, TypeSpec) and self.most_specific_common_supertype([other]) == other

    def most_specific_common_supertype(self, others: Iterable[Any]) -> Self | None:
        """The tightest spec that covers this one and all the others, or None if there is none."""
        spec = self
        try:
            for other in others:
                spec = spec.most_specific_compatible_type(other)
        except ValueError:
            return None
        return spec

    def most_specific_compatible_type(self, other: Any) -> Self:
        """The tightest spec that covers both. Raises ValueError if there is none."""
        if type(self) is not type(other):
            raise ValueError(f"No TypeSpec is compatible with both {self} and {other}.")
        return self._deserialize(_relax(self._serialize(), other._serialize()))

    def _key(self) -> Any:
        return _hashable(self._serialize())

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and bool(self._key() == other._key())

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self._serialize()!r}"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._deserialize, (self._serialize(),)


class TensorSpec(TypeSpec):
    """A tensor's shape and dtype, with an optional name."""

    __slots__ = ("_dtype", "_name", "_shape")

    def __init__(self, shape: Any, dtype: Any = dtypes.float32, name: str | None = None) -> None:
        self._shape = as_shape(shape)
        self._dtype = dtypes.as_dtype(dtype)
        self._name = name

    @classmethod
    def from_spec(cls, spec: Any, name: str | None = None) -> Self:
        return cls(spec.shape, spec.dtype, name or spec.name)

    @classmethod
    def from_tensor(cls, tensor: Any, name: str | None = None) -> Self:
        if not isinstance(getattr(tensor, "dtype", None), DType):
            raise ValueError(f"`tensor` should be a tensor, but got {type(tensor).__name__}.")
        return cls(tensor.shape, tensor.dtype, name)

    @property
    def shape(self) -> TensorShape:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def value_type(self) -> type:
        from rillet._src.core import tensor  # tensors import this module

        return tensor.Tensor

    def is_compatible_with(self, spec_or_tensor: Any) -> bool:
        """Whether the dtypes match and the shapes could. Names do not count."""
        return self._dtype.is_compatible_with(spec_or_tensor.dtype) and self._shape.is_compatible_with(
            spec_or_tensor.shape
        )

    def is_subtype_of(self, other: Any) -> bool:
        return (
            type(self) is type(other)
            and self._dtype is other.dtype
            and self._name in (None, other.name)
            and self._shape.is_subtype_of(other.shape)
        )

    def _serialize(self) -> tuple[Any, ...]:
        return self._shape, self._dtype, self._name

    def _key(self) -> Any:
        return self._shape.as_tuple(), self._dtype, self._name

    @property
    def _component_specs(self) -> Self:
        return self

    def _to_components(self, value: Any) -> Any:
        return value

    def _from_components(self, components: Any) -> Any:
        return components

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self._shape}, dtype={self._dtype!r}, name={self._name!r})"


def _spec_of(value: Any) -> TypeSpec:
    spec = getattr(value, "_type_spec", None)
    if isinstance(spec, TypeSpec):
        return spec
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return TensorSpec(value.shape, value.dtype)
    raise TypeError(f"Could not build a TypeSpec for a value of type {type(value).__name__}.")


def _hashable(field: Any) -> Any:
    if isinstance(field, Mapping):
        return Mapping, tuple((key, _hashable(field[key])) for key in sorted(field))
    if isinstance(field, tuple | list):
        return type(field), tuple(map(_hashable, field))
    if isinstance(field, np.ndarray):
        return np.ndarray, field.shape, tuple(field.flat)
    return field


def _pair_up(a: Any, b: Any) -> list[tuple[Any, Any]] | None:
    """Pairs the members of two like containers. Returns None for anything else."""
    if isinstance(a, Mapping) and isinstance(b, Mapping) and a.keys() == b.keys():
        return [(a[key], b[key]) for key in a]
    if isinstance(a, tuple | list) and type(a) is type(b) and len(a) == len(b):
        return list(zip(a, b, strict=True))
    return None


def _compatible(a: Any, b: Any) -> bool:
    if isinstance(a, TensorShape | TensorSpec):
        return type(a) is type(b) and a.is_compatible_with(b)
    if isinstance(a, TypeSpec):
        return type(a) is type(b) and _compatible(a._serialize(), b._serialize())
    pairs = _pair_up(a, b)
    return bool(_hashable(a) == _hashable(b)) if pairs is None else all(_compatible(*pair) for pair in pairs)


def _relax(a: Any, b: Any) -> Any:
    if isinstance(a, TensorShape) and isinstance(b, TensorShape):
        return a.most_specific_compatible_shape(b)
    if isinstance(a, TypeSpec):
        return a.most_specific_compatible_type(b)
    pairs = _pair_up(a, b)
    if pairs is None:
        if _hashable(a) != _hashable(b):
            raise ValueError(f"No TypeSpec is compatible with both {a!r} and {b!r}.")
        return a
    members = [_relax(*pair) for pair in pairs]
    if isinstance(a, Mapping):
        return dict(zip(a, members, strict=True))
    return a._make(members) if hasattr(a, "_make") else type(a)(members)

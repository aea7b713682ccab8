"""Shapes that may be only partly known."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any, overload

Dims = tuple[int | None, ...]


def _as_dim(value: Any) -> int | None:
    if value is None:
        return None
    try:
        size = operator.index(value)
    except TypeError:
        if isinstance(value, Dimension):
            return None
        raise TypeError(f"A dimension must be an integer or None, but got {value!r}.") from None
    if size < 0:
        raise ValueError(f"Dimension {size} must be >= 0")
    return size


def _as_dims(value: Any) -> Dims | None:
    if isinstance(value, tuple | list):
        return tuple(map(_as_dim, value))
    if value is None:
        return None
    if isinstance(value, TensorShape):
        return value._dims
    if hasattr(value, "unknown_rank"):  # a TensorShapeProto
        if value.unknown_rank:
            return None
        return tuple(None if dim.size == -1 else _as_dim(dim.size) for dim in value.dim)
    try:
        sizes = iter(value)
    except TypeError:
        return (_as_dim(value),)
    return tuple(map(_as_dim, sizes))


class Dimension:
    """An entry of `TensorShape.dims`. Programs written for TensorFlow 1 read its `value`."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = _as_dim(value)

    def __index__(self) -> int:
        if self.value is None:
            raise TypeError("An unknown dimension is not an integer.")
        return self.value

    def __bool__(self) -> bool:
        return bool(self.value)

    def __eq__(self, other: object) -> Any:
        """None if either side is unknown."""
        try:
            theirs = _as_dim(other)
        except (TypeError, ValueError):
            return NotImplemented
        return None if self.value is None or theirs is None else self.value == theirs

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return not equal if isinstance(equal, bool) else equal

    def __repr__(self) -> str:
        return f"Dimension({self.value})"

    def __str__(self) -> str:
        return "?" if self.value is None else str(self.value)


class TensorShape:
    """A tensor's shape. `None` stands for an unknown dimension or, in place of the list, an unknown rank."""

    __slots__ = ("_dims",)

    def __init__(self, dims: Any) -> None:
        self._dims = _as_dims(dims)

    @staticmethod
    def of(dims: Dims | None) -> TensorShape:
        """Wraps a tuple that is already known to be valid."""
        shape = object.__new__(TensorShape)
        shape._dims = dims
        return shape

    @property
    def rank(self) -> int | None:
        return None if self._dims is None else len(self._dims)

    @property
    def ndims(self) -> int | None:
        return self.rank

    @property
    def dims(self) -> list[Dimension] | None:
        return None if self._dims is None else list(map(Dimension, self._dims))

    def as_tuple(self) -> Dims | None:
        """The inverse of `of`: the dimensions, or None if the rank is unknown."""
        return self._dims

    def as_list(self) -> list[int | None]:
        return list(self._known("as_list()"))

    def _known(self, action: str) -> Dims:
        if self._dims is None:
            raise ValueError(f"{action} is not defined on an unknown TensorShape.")
        return self._dims

    def is_fully_defined(self) -> bool:
        return self._dims is not None and None not in self._dims

    def num_elements(self) -> int | None:
        if self._dims is None or None in self._dims:
            return None
        return math.prod(self._dims)  # type: ignore[arg-type]

    def concatenate(self, other: Any) -> TensorShape:
        theirs = _as_dims(other)
        return TensorShape.of(None if self._dims is None or theirs is None else self._dims + theirs)

    def is_compatible_with(self, other: Any) -> bool:
        """Whether one tensor could have both shapes."""
        mine, theirs = self._dims, _as_dims(other)
        if mine is None or theirs is None:
            return True
        return len(mine) == len(theirs) and all(
            a == b or a is None or b is None for a, b in zip(mine, theirs, strict=True)
        )

    def is_subtype_of(self, other: Any) -> bool:
        """Whether every tensor of this shape also has the shape `other`."""
        if not isinstance(other, TensorShape):
            return False
        return self.is_compatible_with(other) and self.merge_with(other) == self

    def merge_with(self, other: Any) -> TensorShape:
        """Combines what both shapes know. Raises ValueError if they conflict."""
        other = as_shape(other)
        self.assert_is_compatible_with(other)
        if self._dims is None or other._dims is None:
            return TensorShape.of(other._dims if self._dims is None else self._dims)
        pairs = zip(self._dims, other._dims, strict=True)
        return TensorShape.of(tuple(b if a is None else a for a, b in pairs))

    def most_specific_compatible_shape(self, other: Any) -> TensorShape:
        """Keeps only what both shapes agree on."""
        mine, theirs = self._dims, _as_dims(other)
        if mine is None or theirs is None or len(mine) != len(theirs):
            return TensorShape.of(None)
        return TensorShape.of(tuple(a if a == b else None for a, b in zip(mine, theirs, strict=True)))

    def most_specific_common_supertype(self, others: Iterable[Any]) -> TensorShape | None:
        shape = self
        for other in others:
            if not isinstance(other, TensorShape):
                return None
            shape = shape.most_specific_compatible_shape(other)
        return shape

    def with_rank(self, rank: int | None) -> TensorShape:
        if rank is None:
            return self
        self.assert_has_rank(rank)
        return unknown_shape(rank) if self._dims is None else self

    def with_rank_at_least(self, rank: int) -> TensorShape:
        if self._dims is not None and len(self._dims) < rank:
            raise ValueError(f"Shape {self} must have rank at least {rank}")
        return self

    def with_rank_at_most(self, rank: int) -> TensorShape:
        if self._dims is not None and len(self._dims) > rank:
            raise ValueError(f"Shape {self} must have rank at most {rank}")
        return self

    def assert_has_rank(self, rank: int) -> None:
        if self.rank not in (None, rank):
            raise ValueError(f"Shape {self} must have rank {rank}")

    def assert_same_rank(self, other: Any) -> None:
        other = as_shape(other)
        if self.rank is not None and other.rank not in (None, self.rank):
            raise ValueError(f"Shapes {self} and {other} must have the same rank")

    def assert_is_compatible_with(self, other: Any) -> None:
        if not self.is_compatible_with(other):
            raise ValueError(f"Shapes {self} and {other} are incompatible")

    def assert_is_fully_defined(self) -> None:
        if not self.is_fully_defined():
            raise ValueError(f"Shape {self} is not fully defined")

    @overload
    def __getitem__(self, key: int) -> int | None: ...
    @overload
    def __getitem__(self, key: slice) -> TensorShape: ...
    def __getitem__(self, key: int | slice) -> TensorShape | int | None:
        if not isinstance(key, slice):
            return None if self._dims is None else self._dims[key]
        if self._dims is not None:
            return TensorShape.of(self._dims[key])
        if key.step is not None:
            raise ValueError("A shape of unknown rank cannot be sliced with a step.")
        start = key.start or 0
        if key.stop is None or start < 0 or key.stop < 0:
            return self
        return unknown_shape(key.stop - start)

    def __len__(self) -> int:
        return len(self._known("len()"))

    def __iter__(self) -> Iterator[int | None]:
        return iter(self._known("Iteration"))

    def __bool__(self) -> bool:
        return self._dims is not None

    def __add__(self, other: Any) -> TensorShape:
        return self.concatenate(other)

    def __radd__(self, other: Any) -> TensorShape:
        return as_shape(other).concatenate(self)

    def __eq__(self, other: object) -> bool:
        try:
            return self._dims == _as_dims(other)
        except TypeError:
            return NotImplemented
        except ValueError:
            return False

    def __hash__(self) -> int:
        return hash(self._dims)

    def __repr__(self) -> str:
        return f"TensorShape({None if self._dims is None else list(self._dims)})"

    def __str__(self) -> str:
        return "<unknown>" if self._dims is None else str(self._dims)

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorShape, (self._dims,)


def as_shape(shape: Any) -> TensorShape:
    return shape if isinstance(shape, TensorShape) else TensorShape(shape)


def unknown_shape(rank: int | None = None) -> TensorShape:
    return TensorShape.of(None if rank is None else (None,) * rank)

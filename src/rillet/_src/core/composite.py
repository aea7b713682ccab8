"""The base class of values that are made of several tensors."""

from __future__ import annotations

from rillet._src.core.tensor_spec import TypeSpec


class CompositeTensor:
    """A value that `nest` takes apart under `expand_composites=True`, by way of its `_type_spec`."""

    # Not an ABC: `isinstance` against one is slow, and `nest` asks it of every leaf.
    __slots__ = ()

    @property
    def _type_spec(self) -> TypeSpec:
        raise NotImplementedError(f"{type(self).__name__} must define `_type_spec`.")

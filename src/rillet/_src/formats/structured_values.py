"""The Python values in a SavedModel: the nests of specs and constants that describe its functions."""

from __future__ import annotations

import collections
import dataclasses
import functools
from typing import Any

from rillet._src.core.dims import BadInput
from rillet._src.core.errors import UnimplementedError
from rillet._src.core.tensor_spec import TensorSpec
from rillet._src.graph.schemas import Message
from rillet._src.graph.wire_values import read_dtype, read_shape, read_tensor
from rillet._src.transforms.parameters import VariableSpec

_VARIABLE_SPEC = 9


@dataclasses.dataclass(frozen=True)
class UnsupportedValue:
    """A leaf that has no counterpart here. It fails only the trace that has it."""

    description: str


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    try:
        return collections.namedtuple(name, fields)
    except ValueError as error:
        raise BadInput(str(error)) from None


def read_structure(proto: Message) -> Any:
    """Raises `BadInput`. Protobuf has already limited the depth."""
    try:
        return _read(proto)
    except UnimplementedError as error:
        return UnsupportedValue(error.message)


def _read(proto: Message) -> Any:
    kind = proto.WhichOneof("kind")
    value: Message = getattr(proto, kind) if kind else None
    match kind:
        case "none_value":
            return None
        case "float64_value" | "int64_value" | "string_value" | "bool_value":
            return value
        case "tensor_shape_value":
            return read_shape(value)
        case "tensor_dtype_value":
            return read_dtype(value)
        case "tensor_spec_value" | "bounded_tensor_spec_value":
            return TensorSpec(read_shape(value.shape), read_dtype(value.dtype), value.name or None)
        case "list_value":
            return [*map(read_structure, value.values)]
        case "tuple_value":
            return (*map(read_structure, value.values),)
        case "dict_value":
            return {key: read_structure(value.fields[key]) for key in sorted(value.fields)}
        case "named_tuple_value":
            cls = _named_tuple(value.name, tuple(pair.key for pair in value.values))
            return cls(*[read_structure(pair.value) for pair in value.values])
        case "tensor_value":
            return read_tensor(value)
        case "numpy_value":
            return read_tensor(value).numpy()
        case "type_spec_value" if value.type_spec_class == _VARIABLE_SPEC:
            return VariableSpec(*read_structure(value.type_state))
        case "type_spec_value":
            return UnsupportedValue(
                f"Values of {value.type_spec_class_name or 'a TypeSpec'} are not supported."
            )
    return UnsupportedValue("It has a value of an unknown kind.")

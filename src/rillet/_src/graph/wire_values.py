"""Dtypes, shapes, tensors and attributes, to and from their messages."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rillet._src.core import dtypes, errors
from rillet._src.core.dims import MAX_RANK, BadInput
from rillet._src.core.dtypes import DType
from rillet._src.core.shape import TensorShape
from rillet._src.core.signature import Attribute
from rillet._src.core.spec import Array
from rillet._src.core.tensor import EagerTensor
from rillet._src.graph.schemas import Message

MAX_TENSOR_BYTES = 1 << 31
"""What a message could hold in full. It also bounds a tensor that repeats its last value."""

# By dtype: the field that lists the elements, and the type as which it holds them.
_ELEMENTS = {
    "float16": ("half_val", "uint16"),
    "bfloat16": ("half_val", "uint16"),
    "float32": ("float_val", "float32"),
    "float64": ("double_val", "float64"),
    "complex64": ("scomplex_val", "float32"),
    "complex128": ("dcomplex_val", "float64"),
    "int64": ("int64_val", "int64"),
    "uint32": ("uint32_val", "uint32"),
    "uint64": ("uint64_val", "uint64"),
    "bool": ("bool_val", "bool"),
    **{name: ("int_val", name) for name in ("int8", "int16", "int32", "uint8", "uint16")},
}
_ATTRIBUTE_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}


def read_dtype(number: int) -> DType:
    try:
        return dtypes.as_dtype(number)
    except TypeError as error:
        raise errors.UnimplementedError(None, None, str(error)) from None


def read_shape(proto: Message) -> TensorShape:
    if proto.unknown_rank:
        return TensorShape.of(None)
    sizes = [dim.size for dim in proto.dim]
    if len(sizes) > MAX_RANK or min(sizes, default=0) < -1:
        raise BadInput(f"needs a shape of at most {MAX_RANK} extents, none below -1, got {sizes[:80]}")
    return TensorShape.of(tuple(None if size < 0 else size for size in sizes))


def read_full_shape(proto: Message) -> tuple[int, ...]:
    """The shape of a stored value."""
    shape = read_shape(proto)
    sizes = tuple(dim.size for dim in proto.dim)
    if not shape.is_fully_defined() or math.prod(filter(None, sizes)) >= 1 << 59:
        raise BadInput(f"needs a fully known shape that fits in memory, got {shape}")
    return sizes


def write_shape(shape: TensorShape, proto: Message) -> None:
    proto.SetInParent()
    proto.unknown_rank = shape.rank is None
    for size in shape.as_tuple() or ():
        proto.dim.add(size=-1 if size is None else size)


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """The base-128 number that starts at `at`, and the position after it."""
    number = 0
    for count, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    raise BadInput("needs a number, got one that does not end")


def read_lengths(data: bytes, count: int) -> tuple[list[int], int]:
    """The lengths that lead packed strings, and the position after them."""
    lengths, at = [], 0
    for _ in range(count):
        length, at = read_varint(data, at)
        lengths.append(length)
    return lengths, at


def split_strings(data: bytes, at: int, lengths: list[int]) -> Array:
    if at + sum(lengths) != len(data):
        raise BadInput(f"needs {sum(lengths)} bytes of strings, got {len(data) - at}")
    strings = np.empty(len(lengths), object)
    for position, length in enumerate(lengths):
        strings[position] = data[at : at + length]
        at += length
    return strings


def read_tensor(proto: Message) -> EagerTensor:
    """Raises `BadInput` if the contents do not fit the shape."""
    dtype, shape = read_dtype(proto.dtype), read_full_shape(proto.tensor_shape)
    if not dtype.is_numpy_compatible:
        raise errors.UnimplementedError(None, None, f"Constants of dtype {dtype.name} are not supported.")
    count = math.prod(shape)
    size = count * dtype.numpy.itemsize
    if size > MAX_TENSOR_BYTES:
        raise BadInput(f"needs a constant of at most {MAX_TENSOR_BYTES} bytes, got shape {list(shape)}")
    content = proto.tensor_content
    if not content:
        flat = _completed(_listed_elements(proto, dtype), count, dtype)
    elif dtype is dtypes.string:
        lengths, at = read_lengths(content, count)
        flat = split_strings(content, at, lengths)
    elif len(content) != size:
        raise BadInput(f"needs {size} bytes for a {dtype.name} constant of {list(shape)}, got {len(content)}")
    elif dtype.is_bool:
        flat = np.frombuffer(content, np.uint8) != 0
    else:
        flat = np.frombuffer(content, dtype.numpy)
    return EagerTensor(flat.reshape(shape), dtype)


def _listed_elements(proto: Message, dtype: DType) -> Array:
    if dtype is dtypes.string:
        return np.array(list(proto.string_val), object)
    field, stored = _ELEMENTS[dtype.name]
    narrowed = field in ("int_val", "half_val")
    elements = np.array(getattr(proto, field)[:], np.int32 if narrowed else stored).astype(stored, copy=False)
    if dtype.is_complex and len(elements) % 2:
        raise BadInput("needs pairs of numbers for a complex constant, got an odd count")
    return elements.view(dtype.numpy)


def _completed(listed: Array, count: int, dtype: DType) -> Array:
    """A short list repeats its last element, and an empty one means zeros."""
    if len(listed) >= count:
        return listed[:count]
    if len(listed) == 0:
        listed = np.full(1, b"" if dtype is dtypes.string else 0, dtype.numpy)
    if len(listed) == 1:
        return listed if count == 1 else np.broadcast_to(listed, count)
    return np.concatenate([listed, np.broadcast_to(listed[-1:], count - len(listed))])


def write_tensor(tensor: EagerTensor, proto: Message) -> None:
    if not tensor.dtype.is_numpy_compatible:
        raise errors.UnimplementedError(None, None, f"A {tensor.dtype.name} tensor cannot be serialised.")
    proto.dtype = tensor.dtype.as_datatype_enum
    write_shape(tensor.shape, proto.tensor_shape)
    if tensor.dtype is dtypes.string:
        proto.string_val.extend(tensor._array.flat)
    else:
        proto.tensor_content = tensor._array.tobytes()


_READERS: dict[str, Callable[[Any], Any]] = {"type": read_dtype, "shape": read_shape, "tensor": read_tensor}


def read_attribute(attribute: Attribute, proto: Message, read_function: Callable[[Message], Any]) -> Any:
    """A value for `Signature.normalized`."""
    field = _ATTRIBUTE_FIELDS.get(attribute.kind, attribute.kind)
    convert = read_function if field == "func" else _READERS.get(field, lambda value: value)
    found = proto.WhichOneof("value")
    if attribute.is_list and found in ("list", None):  # old files leave an empty list unset
        return [convert(item) for item in getattr(proto.list, field)]
    if attribute.is_list or found != field:
        kind = f"list({attribute.kind})" if attribute.is_list else attribute.kind
        raise BadInput(f"needs attribute {attribute.name} of kind {kind}, got field {found}")
    return convert(getattr(proto, field))


def write_attribute(
    attribute: Attribute, value: Any, proto: Message, name_function: Callable[[Any], str]
) -> None:
    field = _ATTRIBUTE_FIELDS.get(attribute.kind, attribute.kind)
    if attribute.is_list:
        proto.list.SetInParent()
    for item in value if attribute.is_list else [value]:
        if field in ("shape", "tensor", "func"):
            message = getattr(proto.list, field).add() if attribute.is_list else getattr(proto, field)
            if field == "shape":
                write_shape(item, message)
            elif field == "tensor":
                write_tensor(item._materialized(), message)
            else:
                message.name = name_function(item)
            continue
        if field == "s":
            item = item.encode(errors="surrogateescape")
        elif field == "type":
            item = item.as_datatype_enum
        if attribute.is_list:
            getattr(proto.list, field).append(item)
        else:
            setattr(proto, field, item)

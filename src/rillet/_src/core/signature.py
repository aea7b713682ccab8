"""An op's arguments and attributes, in the notation of TensorFlow's op definitions.

    "values: N * T, axis: Tidx -> output: T; N: int >= 2; T: type; Tidx: {int32, int64} = int32"

Defaults are Python literals or dtype names. A set of types may use the names in `TYPE_SETS`.
An attribute that the inputs imply (`N`, `T` and `Tidx` above) is never stored with a call.
"""

from __future__ import annotations

import ast
import numbers
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.arrays import to_array
from rillet._src.core.dims import BadInput, BadType
from rillet._src.core.dtypes import DType
from rillet._src.core.shape import TensorShape
from rillet._src.core.tensor import Tensor, from_array

Attrs: TypeAlias = Mapping[str, Any]
T = TypeVar("T")

_SIGNED = "int8 int16 int32 int64"
_INTEGER = f"{_SIGNED} uint8 uint16 uint32 uint64"
_FLOATING = "float16 bfloat16 float32 float64"
_COMPLEX = "complex64 complex128"
TYPE_SETS = {
    "index": "int32 int64",
    "signed": _SIGNED,
    "integer": _INTEGER,
    "floating": _FLOATING,
    "complex": _COMPLEX,
    "inexact": f"{_FLOATING} {_COMPLEX}",
    "realnumbertype": f"{_INTEGER} {_FLOATING}",
    "numbertype": f"{_INTEGER} {_FLOATING} {_COMPLEX}",
}
REQUIRED: Any = object()

_ARGUMENT = re.compile(r"(\w+): (?:(\w+) \* )?(\w+)")
_ATTRIBUTE = re.compile(r"(\w+): (list\()?(\{.*?\}|\w+)\)?(?: >= (-?\d+))?(?: = (.*))?")


def _text(value: Any) -> str:
    if not isinstance(value, str | bytes):
        raise TypeError
    return value if isinstance(value, str) else value.decode(errors="surrogateescape")


def _real(value: Any) -> float:
    if not isinstance(value, numbers.Real | Tensor):
        raise TypeError
    return float(np.array(value, np.float32))  # the wire format holds a float32


def _truth(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError
    return bool(value)


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "string": _text,
    "int": operator.index,
    "float": _real,
    "bool": _truth,
    "type": dtypes.as_dtype,
    "shape": TensorShape,
    "tensor": lambda value: value if isinstance(value, Tensor) else from_array(to_array(value)),
    "func": lambda value: getattr(value, "graph", value),  # a concrete function stands for its graph
}


@dataclass(frozen=True, slots=True)
class Attribute:
    name: str
    kind: str
    """A key of `_CONVERTERS`. Strings are held as str, lists as tuples and functions as graphs."""
    is_list: bool
    allowed: tuple[Any, ...] | None
    minimum: int | None
    default: Any

    def checked(self, value: Any) -> Any:
        convert = _CONVERTERS[self.kind]
        try:
            items = tuple(map(convert, value)) if self.is_list else (convert(value),)
        except (TypeError, ValueError):
            kind = f"list({self.kind})" if self.is_list else self.kind
            raise BadType(f"needs attribute {self.name} of kind {kind}, got {value!r}") from None
        for item in items if self.allowed else ():
            if item not in (self.allowed or ()):
                choices = ", ".join(getattr(choice, "name", repr(choice)) for choice in self.allowed or ())
                error = BadType if self.kind == "type" else BadInput
                raise error(
                    f"needs {self.name} to be one of {choices}, got {getattr(item, 'name', repr(item))}"
                )
        if self.minimum is not None and (len(items) if self.is_list else items[0]) < self.minimum:
            raise BadInput(f"needs {self.name} to be at least {self.minimum}, got {value!r}")
        return items if self.is_list else items[0]


@dataclass(frozen=True, slots=True)
class Argument:
    name: str
    dtype: DType | None
    """Its fixed dtype, or else `type_attr` names the attribute that gives it."""
    type_attr: str
    number_attr: str
    """For a list of one dtype, the attribute that gives its length."""
    mixed: bool
    """Whether `type_attr` is a list of types."""

    @property
    def is_list(self) -> bool:
        return self.mixed or bool(self.number_attr)

    def dtypes(self, bound: Attrs) -> Sequence[DType]:
        """One per tensor, given all the attributes."""
        dtype = self.dtype or bound[self.type_attr]
        return dtype if self.mixed else [dtype] * bound.get(self.number_attr, 1)  # type: ignore[return-value]


def _parse_attribute(text: str) -> Attribute:
    match = _ATTRIBUTE.fullmatch(text)
    if not match:
        raise BadInput(f"has a malformed attribute: {text!r}")
    name, is_list, kind, minimum, default = match.groups()
    allowed: tuple[Any, ...] | None = None
    if kind.startswith(("{'", '{"')):
        kind, allowed = "string", tuple(ast.literal_eval(f"[{kind[1:-1]}]"))
    elif kind not in _CONVERTERS:
        names = " ".join(TYPE_SETS.get(word, word) for word in re.findall(r"\w+", kind))
        kind, allowed = "type", tuple(map(dtypes.as_dtype, names.split()))
    bare = Attribute(name, kind, bool(is_list), allowed, None if minimum is None else int(minimum), REQUIRED)
    if default is None:
        return bare
    literal = default if kind == "type" and not is_list else ast.literal_eval(default)
    return Attribute(name, kind, bare.is_list, allowed, bare.minimum, bare.checked(literal))


class Signature:
    def __init__(self, text: str) -> None:
        arguments, *attributes = (part.strip() for part in text.split(";"))
        self.attrs = {attribute.name: attribute for attribute in map(_parse_attribute, attributes)}
        self.inputs, self.outputs = (self._parse_arguments(side) for side in arguments.split("->"))
        self._lists = [argument for argument in self.inputs if argument.is_list]
        self.has_lists = bool(self._lists)
        self.single_output = len(self.outputs) == 1 and not self.outputs[0].is_list
        self.implied = {name for arg in self.inputs for name in (arg.type_attr, arg.number_attr) if name}
        # With several lists, the lengths are stored: flat inputs could not be told apart otherwise.
        self.lengths = {arg.number_attr or arg.type_attr for arg in self._lists if len(self._lists) > 1}
        self.stored = [a for a in self.attrs.values() if a.name not in self.implied - self.lengths]

    def _parse_arguments(self, text: str) -> list[Argument]:
        arguments = []
        for name, number, kind in _ARGUMENT.findall(text):
            if kind in self.attrs:
                arguments.append(Argument(name, None, kind, number, self.attrs[kind].is_list))
            else:
                arguments.append(Argument(name, dtypes.as_dtype(kind), "", number, False))
        return arguments

    def normalized(self, attrs: Attrs) -> dict[str, Any]:
        """The attributes to store with a call: checked, hashable, with defaults, without implied ones."""
        for name in attrs:
            if name not in self.attrs:
                raise BadType(f"has no attribute {name!r}")
        result = {}
        for attribute in self.stored:
            value = attrs.get(attribute.name)
            if value is None and attribute.default is REQUIRED:
                if attribute.kind == "shape" and attribute.name in attrs:
                    result[attribute.name] = TensorShape(None)  # here None is a value: the unknown shape
                    continue
                raise BadType(f"needs attribute {attribute.name!r}")
            result[attribute.name] = attribute.default if value is None else attribute.checked(value)
        return result

    def group(self, inputs: Sequence[T], attrs: Attrs) -> Sequence[Any]:
        """Flat inputs as one item per argument: a list where the argument is one."""
        if not self._lists:
            return inputs
        grouped: list[Any] = []
        start = 0
        for argument in self.inputs:
            if not argument.is_list:
                length = 1
            elif self.lengths:
                length = (
                    attrs[argument.number_attr] if argument.number_attr else len(attrs[argument.type_attr])
                )
            else:
                length = len(inputs) - len(self.inputs) + 1
            grouped.append(list(inputs[start : start + length]) if argument.is_list else inputs[start])
            start += length
        return grouped

    def bind(self, types: Sequence[DType], attrs: Attrs) -> dict[str, Any]:
        """Normalised attributes together with those that inputs of these dtypes imply."""
        needed = len(self.inputs) - len(self._lists)
        if len(types) < needed or (len(types) > needed and not self._lists):
            raise BadInput(f"needs {needed} inputs, got {len(types)}")
        bound = dict(attrs)
        source: dict[str, str] = {}
        for argument, given in zip(self.inputs, self.group(types, attrs), strict=True):
            if argument.number_attr:
                bound[argument.number_attr] = self.attrs[argument.number_attr].checked(len(given))
            if argument.mixed:
                bound[argument.type_attr] = self.attrs[argument.type_attr].checked(given)
                continue
            for dtype in given if argument.is_list else [given]:
                if argument.dtype is None and argument.type_attr not in bound:
                    bound[argument.type_attr] = self.attrs[argument.type_attr].checked(dtype)
                    source[argument.type_attr] = f" like {argument.name}"
                wanted = argument.dtype or bound[argument.type_attr]
                if dtype is not wanted:
                    like = source.get(argument.type_attr, "")
                    raise BadType(f"needs {argument.name} to be {wanted.name}{like}, got {dtype.name}")
        return bound

    def output_dtypes(self, bound: Attrs) -> list[DType]:
        return [dtype for argument in self.outputs for dtype in argument.dtypes(bound)]

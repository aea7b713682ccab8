"""Python's operators on tensors and variables.

Every program imports this module, so it loads a family of ops only when an operator first needs it.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.dispatch import dispatch
from rillet._src.core.dtypes import DType
from rillet._src.core.scope import thread
from rillet._src.core.tensor import EagerTensor, Operand, Tensor

if TYPE_CHECKING:
    from rillet._src.core.op import Op

Binary: TypeAlias = Callable[[Tensor, Tensor], Tensor]

_NO_ATTRS: dict[str, Any] = {}
_MAX_NUMBERS = 256
_numbers: dict[tuple[DType, type, Any], Tensor] = {}
"""Python numbers as eager tensors. Callers never see these, so no tape can watch one."""


@functools.cache
def _member(family: str, name: str) -> Any:
    return getattr(importlib.import_module(f"rillet._src.ops.{family}"), name)


def operand(value: Any, dtype: DType) -> Tensor:
    """The partner of a tensor of `dtype`, which a value with no dtype of its own takes."""
    kind = type(value)
    if (kind is float or kind is int) and thread.scope.trace is None:
        key = dtype, kind, value or str(value)  # 0.0 and -0.0 are equal
        tensor = _numbers.get(key)
        if tensor is None:
            if len(_numbers) >= _MAX_NUMBERS:
                _numbers.clear()
            tensor = _numbers[key] = as_tensor(value, dtype)
        return tensor
    return as_tensor(value, None if isinstance(value, Operand) else dtype)


def _applying(family: str, name: str, **attrs: Any) -> Binary:
    op: Op | None = None

    def apply(x: Tensor, y: Tensor) -> Tensor:
        nonlocal op
        if op is None:
            op = _member(family, name)
        return dispatch(op, (x, y), attrs)[0]

    return apply


_add, _concatenate = _applying("arithmetic", "AddV2"), _applying("arithmetic", "Add")
_real_divide = _applying("arithmetic", "RealDiv")


def add(x: Tensor, y: Tensor) -> Tensor:
    return _concatenate(x, y) if x.dtype is dtypes.string else _add(x, y)


def for_division(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of a true division, with integers cast to floats."""
    dtype = x.dtype
    if y.dtype is not dtype or not dtype.is_numeric:
        raise TypeError(f"Division needs operands of one numeric dtype, got {dtype.name} and {y.dtype.name}.")
    if not dtype.is_integer:
        return x, y
    cast, target = _member("arithmetic", "Cast"), dtypes.float32 if dtype.size <= 2 else dtypes.float64
    return cast(x, DstT=target), cast(y, DstT=target)


def true_divide(x: Tensor, y: Tensor) -> Tensor:
    return _real_divide(*for_division(x, y))


def logical_xor(x: Tensor, y: Tensor) -> Tensor:
    either, both = _member("logic", "LogicalOr")(x, y), _member("logic", "LogicalAnd")(x, y)
    return either & ~both  # type: ignore[no-any-return]


def _logical_or_bitwise(logical: Binary, name: str) -> Binary:
    bitwise = _applying("logic", name)
    return lambda x, y: logical(x, y) if x.dtype.is_bool else bitwise(x, y)


def _method(function: Binary, reflection: str) -> Callable[[Any, Any], Any]:
    def method(x: Any, y: Any) -> Any:
        if type(x) is not EagerTensor:
            x = as_tensor(x)
        if type(y) is not EagerTensor:
            try:
                y = operand(y, x.dtype)
            except (TypeError, ValueError):
                if hasattr(y, reflection) and not _is_data(y):
                    return NotImplemented  # another library's type may know what to do with a tensor
                if function is not add:
                    raise
                y = as_tensor(y)  # as in TensorFlow, a sum leaves a wrong dtype for the op to report
        return function(x, y)

    return method


def _is_data(value: Any) -> bool:
    return isinstance(value, Operand) or type(value).__module__ in ("builtins", "numpy")


def _reflected_method(function: Binary) -> Callable[[Any, Any], Tensor]:
    def method(y: Any, x: Any) -> Tensor:
        if type(y) is not EagerTensor:
            y = as_tensor(y)
        return function(operand(x, y.dtype), y)

    return method


def _equality_method(name: str, to_none: bool) -> Callable[[Any, Any], Any]:
    compare = _method(_applying("logic", name, incompatible_shape_error=False), "__eq__")
    return lambda x, y: to_none if y is None else compare(x, y)


def _negate(x: Any) -> Tensor:
    return dispatch(_member("arithmetic", "Neg"), (as_tensor(x),), _NO_ATTRS)[0]


def absolute(value: Any) -> Tensor:
    x = as_tensor(value)
    if x.dtype.is_complex:
        return dispatch(_member("arithmetic", "ComplexAbs"), (x,), {"Tout": x.dtype.real_dtype})[0]
    return dispatch(_member("arithmetic", "Abs"), (x,), _NO_ATTRS)[0]


def _invert(x: Any) -> Tensor:
    op = _member("logic", "LogicalNot" if x.dtype.is_bool else "Invert")
    return dispatch(op, (as_tensor(x),), _NO_ATTRS)[0]


def _install() -> None:
    reflecting: dict[str, Binary] = {
        "add": add,
        "sub": _applying("arithmetic", "Sub"),
        "mul": _applying("arithmetic", "Mul"),
        "truediv": true_divide,
        "floordiv": _applying("arithmetic", "FloorDiv"),
        "mod": _applying("arithmetic", "FloorMod"),
        "pow": _applying("arithmetic", "Pow"),
        "matmul": lambda x, y: _member("matmul", "matmul")(x, y),
        "and": _logical_or_bitwise(_applying("logic", "LogicalAnd"), "BitwiseAnd"),
        "or": _logical_or_bitwise(_applying("logic", "LogicalOr"), "BitwiseOr"),
        "xor": _logical_or_bitwise(logical_xor, "BitwiseXor"),
    }
    methods: dict[str, Any] = {
        "lt": _method(_applying("logic", "Less"), "__gt__"),
        "le": _method(_applying("logic", "LessEqual"), "__ge__"),
        "gt": _method(_applying("logic", "Greater"), "__lt__"),
        "ge": _method(_applying("logic", "GreaterEqual"), "__le__"),
        "eq": _equality_method("Equal", False),
        "ne": _equality_method("NotEqual", True),
        "neg": _negate,
        "abs": absolute,
        "invert": _invert,
        "getitem": lambda x, key: _member("slicing", "getitem")(as_tensor(x), key),
    }
    for name, function in reflecting.items():
        methods[name] = _method(function, f"__r{name}__")
        methods[f"r{name}"] = _reflected_method(function)
    for name, method in methods.items():
        setattr(Operand, f"__{name}__", method)


_install()

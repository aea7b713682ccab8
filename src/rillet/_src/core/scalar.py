"""The arithmetic in which pointwise formulas are written. The compiler supplies the implementations.

Operands have one dtype, and Python numbers adopt it. Nothing is reassociated or fused unless it says so.
The 16-bit floats are for storage: they support only `cast`, `bitcast` and `select`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from rillet._src.core import dtypes
from rillet._src.core.dtypes import DType

Number: TypeAlias = bool | int | float


def _binary(kind: str, reflected: bool = False) -> Callable[[Scalar, Scalar | Number], Scalar]:
    def method(self: Scalar, other: Scalar | Number) -> Scalar:
        operands = (self.like(other), self) if reflected else (self, self.like(other))
        assert operands[0].dtype is operands[1].dtype, (kind, operands[0].dtype, operands[1].dtype)
        return self.primitive(
            kind, dtypes.bool_ if kind in ("lt", "le", "eq", "ne") else self.dtype, *operands
        )

    return method


def _unary(kind: str) -> Callable[[Scalar], Scalar]:
    return lambda self: self.primitive(kind, self.dtype, self)


class Scalar:
    """One element, or the same computation on a vector of them."""

    __slots__ = ()
    dtype: DType

    @property
    def known(self) -> Number | None:
        """Its value, if that is a constant."""
        raise NotImplementedError

    @property
    def has_fma(self) -> bool:
        """Whether `fma` rounds only once. For use inside `elementary` functions only."""
        return True

    def constant(self, value: Number, dtype: DType) -> Scalar:
        raise NotImplementedError

    def primitive(self, kind: str, dtype: DType, *operands: Scalar) -> Scalar:
        raise NotImplementedError

    def call(self, function: Callable[..., Scalar], *operands: Scalar) -> Scalar:
        """`function(*operands)`, a long formula whose result has the dtype of the first operand."""
        return function(*operands)

    def patched(self, where: Scalar, name: str, *operands: Scalar) -> Scalar:
        """Itself, except `where` true: there, the C maths function `name` (without its f) of the operands.

        The call is slow and is skipped when no lane needs it. For use inside `elementary` functions only.
        """
        raise NotImplementedError

    def like(self, value: Scalar | Number) -> Scalar:
        return value if isinstance(value, Scalar) else self.constant(value, self.dtype)

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    # On integers these two truncate as in C, but never trap: a zero divisor gives some value.
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    remainder = _binary("rem")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    # The count must be below the width. The right shift keeps the sign of a signed dtype.
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("lt", True), _binary("le", True)
    equal, not_equal = _binary("eq"), _binary("ne")
    # These two propagate NaN. `select(a > b, a, b)` is one instruction where that is enough.
    maximum, minimum = _binary("max"), _binary("min")
    copysign = _binary("copysign")
    __neg__, __invert__, __abs__ = _unary("neg"), _unary("not"), _unary("abs")
    sqrt, floor, ceil, rint = _unary("sqrt"), _unary("floor"), _unary("ceil"), _unary("rint")

    def fma(self, factor: Scalar | Number, addend: Scalar | Number) -> Scalar:
        """`self * factor + addend`, rounded once on any processor that can."""
        return self.primitive("fma", self.dtype, self, self.like(factor), self.like(addend))

    def cast(self, dtype: DType) -> Scalar:
        """As TensorFlow's Cast. A float that an integer dtype cannot hold gives some value."""
        return self if dtype is self.dtype else self.primitive("cast", dtype, self)

    def bitcast(self, dtype: DType) -> Scalar:
        return self if dtype is self.dtype else self.primitive("bitcast", dtype, self)

    def widened(self) -> Scalar:
        """Itself, in the dtype that arithmetic on it is done in."""
        return self.cast(working_dtype(self.dtype))

    def __bool__(self) -> bool:
        raise TypeError("A formula cannot branch on an element. Use select.")


def working_dtype(dtype: DType) -> DType:
    return dtypes.float32 if dtype.is_floating and dtype.size == 2 else dtype


def select(condition: Scalar, if_true: Scalar | Number, if_false: Scalar | Number) -> Scalar:
    """At least one of the two choices must be a `Scalar`."""
    model: Any = if_true if isinstance(if_true, Scalar) else if_false
    return condition.primitive("select", model.dtype, condition, model.like(if_true), model.like(if_false))


def elementary(function: Callable[..., Scalar]) -> Callable[..., Scalar]:
    """Mark a long formula. The compiler keeps it whole until it emits code, and avoids recomputing it."""

    @functools.wraps(function)
    def wrapper(first: Scalar, *others: Scalar | Number) -> Scalar:
        return first.call(function, first, *map(first.like, others))

    return wrapper

"""Values of the loop language: scalars and vectors whose arithmetic writes LLVM instructions."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.dtypes import DType
from rillet._src.core.scalar import Number, Scalar, select

if TYPE_CHECKING:
    from rillet._src.compiler.language import Function

_FLOAT_TYPES = {"float32": "float", "float64": "double"}
_FLOAT_BINARY = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "rem": "frem"}
_FLOAT_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_FLOAT_INTRINSICS = {"abs": "fabs", "fma": "fmuladd", "rint": "roundeven"}


@functools.cache
def llvm_type(dtype: DType, lanes: int = 1) -> str:
    """16-bit floats are held as their bits."""
    element = "i1" if dtype.is_bool else _FLOAT_TYPES.get(dtype.name) or f"i{8 * dtype.size}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(value: Number, dtype: DType) -> str:
    if dtype.is_bool:
        return "true" if value else "false"
    if dtype.is_integer:
        half = 1 << (8 * dtype.size - 1)
        return str((int(value) + half) % (2 * half) - half)
    if dtype.size == 2:
        with np.errstate(over="ignore"):
            return str(np.array(value, np.float64).astype(dtype.numpy).view(np.int16))
    return "0x" + struct.pack(">d", ctypes.c_float(value).value if dtype.size == 4 else value).hex().upper()


class Value(Scalar):
    """A scalar, or a vector of `lanes` elements. A scalar widens itself when it meets a vector."""

    __slots__ = ("_known", "dtype", "function", "lanes", "ref")

    def __init__(
        self, function: Function, dtype: DType, lanes: int, ref: str, known: Number | None = None
    ) -> None:
        self.function, self.dtype, self.lanes, self.ref, self._known = function, dtype, lanes, ref, known

    @property
    def known(self) -> Number | None:
        return self._known

    @property
    def has_fma(self) -> bool:
        return self.function.target.has("fma") or not self.function.target.is_x86

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def constant(self, value: Number, dtype: DType) -> Value:
        return self.function.constant(value, dtype)

    def _emit(self, text: str, dtype: DType | None = None, lanes: int | None = None) -> Value:
        return self.function.value(text, dtype or self.dtype, lanes or self.lanes)

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        if self.known is not None:
            element = f"{llvm_type(self.dtype)} {literal(self.known, self.dtype)}"
            return Value(self.function, self.dtype, lanes, f"splat ({element})", self.known)
        assert self.lanes == 1, (self.lanes, lanes)
        wide = llvm_type(self.dtype, lanes)
        first = self._emit(f"insertelement {wide} poison, {self}, i32 0", lanes=lanes)
        return first._emit(f"shufflevector {first}, {wide} poison, <{lanes} x i32> zeroinitializer")

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The lanes numbered `picks`, counting on into `other`."""
        mask = ", ".join(f"i32 {pick}" for pick in picks)
        second = f"{self.type} poison" if other is None else other
        return self._emit(f"shufflevector {self}, {second}, <{len(picks)} x i32> <{mask}>", lanes=len(picks))

    def lane(self, number: int) -> Value:
        return self if self.lanes == 1 else self._emit(f"extractelement {self}, i32 {number}", lanes=1)

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        bits = self.function.assign(f"bitcast {self} to i{self.lanes}")
        return self._emit(f"icmp ne i{self.lanes} {bits}, 0", lanes=1)

    def primitive(self, kind: str, dtype: DType, *operands: Any) -> Any:
        lanes = max(operand.lanes for operand in operands)
        if kind == "select":
            condition, a, b = operands
            return self._emit(f"select {condition}, {a.splat(lanes)}, {b.splat(lanes)}", dtype, lanes)
        first, *others = (operand.splat(lanes) for operand in operands)
        if kind == "cast":
            return first._converted(dtype)
        if kind == "bitcast":
            return first._change("bitcast", dtype)
        return (first._floating if first.dtype.is_floating else first._integral)(kind, dtype, *others)

    def _intrinsic(self, name: str, *others: object) -> Value:
        return self._emit(f"call {self.type} @llvm.{name}({', '.join(map(str, (self, *others)))})")

    def _floating(self, kind: str, dtype: DType, *others: Value) -> Any:
        assert self.dtype.size > 2, f"{kind} on {self.dtype.name}: widen it first"
        if kind in _FLOAT_BINARY:
            return self._emit(f"{_FLOAT_BINARY[kind]} {self}, {others[0].ref}")
        if kind in _FLOAT_COMPARISONS:
            return self._emit(f"fcmp {_FLOAT_COMPARISONS[kind]} {self}, {others[0].ref}", dtype)
        if kind == "neg":
            return self._emit(f"fneg {self}")
        if kind in ("max", "min"):
            a, b = (others[0], self) if others[0].known is not None else (self, others[0])
            result = select(a > b if kind == "max" else a < b, a, b)  # b if either is NaN
            return result if a.known is not None and a.known == a.known else select(a.not_equal(a), a, result)
        return self._intrinsic(_FLOAT_INTRINSICS.get(kind, kind), *others)

    def _integral(self, kind: str, dtype: DType, *others: Value) -> Any:
        sign = "u" if self.dtype.is_unsigned or self.dtype.is_bool else "s"
        if kind in ("floor", "ceil", "rint") or (kind == "abs" and sign == "u"):
            return self
        if kind in ("neg", "not", "abs"):
            return (
                0 - self if kind == "neg" else self ^ -1 if kind == "not" else self._intrinsic("abs", "i1 0")
            )
        other = others[0]
        if kind == "fma":
            return self * other + others[1]
        if kind in ("lt", "le", "eq", "ne"):
            return self._emit(f"icmp {sign * (kind[0] == 'l')}{kind} {self}, {other.ref}", dtype)
        if kind in ("max", "min"):
            return self._intrinsic(sign + kind, other)
        if kind in ("div", "rem"):
            return self._divided(kind, sign, other)
        name = {"shr": "ashr" if sign == "s" else "lshr"}.get(kind, kind)
        return self._emit(f"{name} {self}, {other.ref}")

    def _divided(self, kind: str, sign: str, divisor: Value) -> Any:
        if divisor.known is not None and divisor.known > 0:
            return self._emit(f"{sign}{kind} {self}, {divisor.ref}")
        # The processor traps on a zero divisor, and on the most negative number over -1.
        negating = divisor.equal(-1) if sign == "s" else self.constant(False, dtypes.bool_)
        safe: Any = select(divisor.equal(0) | negating, 1, divisor)
        result = self._emit(f"{sign}{kind} {self}, {safe.ref}")
        return select(negating, -result, result) if kind == "div" else result

    def unsigned_quotient(self, divisor: Value) -> Value:
        """For a divisor that is not zero, and operands that are not negative."""
        return self._emit(f"udiv {self}, {divisor.splat(self.lanes).ref}")

    def _change(self, instruction: str, dtype: DType) -> Value:
        return self._emit(f"{instruction} {self} to {llvm_type(dtype, self.lanes)}", dtype)

    def _converted(self, dtype: DType) -> Any:
        source = self.dtype
        if source.is_floating and source.size == 2:
            return self._from_half().cast(dtype)
        if dtype.is_floating and dtype.size == 2:
            single: Any = self.cast(dtypes.float32)
            return single._to_half(dtype)
        if dtype.is_bool:
            return self.not_equal(0)
        if source.is_floating and dtype.is_floating:
            return self._change("fpext" if dtype.size > source.size else "fptrunc", dtype)
        if source.is_floating:
            # Through a wider signed integer, so that values out of range wrap as they do in NumPy.
            wide = dtypes.int32 if dtype.size < 4 else dtypes.int64 if dtype is dtypes.uint32 else dtype
            whole = self._change("fptoui" if wide.is_unsigned else "fptosi", wide)
            return whole._emit(f"freeze {whole}").cast(dtype)
        unsigned = source.is_unsigned or source.is_bool
        if dtype.is_floating:
            return self._change("uitofp" if unsigned else "sitofp", dtype)
        if source.is_bool or dtype.size > source.size:
            return self._change("zext" if unsigned else "sext", dtype)
        return self._change("trunc" if dtype.size < source.size else "bitcast", dtype)

    @property
    def _half_type(self) -> str:
        return "half" if self.lanes == 1 else f"<{self.lanes} x half>"

    def _from_half(self) -> Scalar:
        if self.dtype.name == "bfloat16":
            return (self._change("zext", dtypes.uint32) << 16).bitcast(dtypes.float32)
        half = self.function.assign(f"bitcast {self} to {self._half_type}")
        return self._emit(
            f"fpext {self._half_type} {half} to {llvm_type(dtypes.float32, self.lanes)}", dtypes.float32
        )

    def _to_half(self, dtype: DType) -> Scalar:
        if dtype.name == "bfloat16":
            bits = self.bitcast(dtypes.uint32)
            to_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            return select(self.not_equal(self), 0x7FC0, to_even).cast(dtypes.uint16).bitcast(dtype)
        half = self.function.assign(f"fptrunc {self} to {self._half_type}")
        return self._emit(f"bitcast {self._half_type} {half} to {llvm_type(dtype, self.lanes)}", dtype)

    def patched(self, where: Any, name: str, *operands: Any) -> Value:
        function = self.function
        lanes = max(value.lanes for value in (self, where, *operands))
        ordinary = self.splat(lanes)

        def by_library() -> list[Any]:
            cells = [function.scratch(self.dtype, lanes) for _ in operands]
            for cell, operand in zip(cells, operands, strict=True):
                cell.store(operand.splat(lanes))
            for lane in function.range(0, lanes):
                arguments = [cell.at(lane).load() for cell in cells]
                cells[0].at(lane).store(
                    function.call(name + "f" * (self.dtype.size == 4), self.dtype, *arguments)
                )
            return [select(where, cells[0].load(lanes), ordinary)]

        result: Value = function.choose(where.any(), by_library, [ordinary], rare=True)[0]
        return result

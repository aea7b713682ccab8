"""The loop language: functions, loops, branches and memory, embedded in Python and written out as LLVM IR."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from rillet._src.compiler.target import Target
from rillet._src.compiler.values import Value, literal, llvm_type
from rillet._src.core import dtypes
from rillet._src.core.dtypes import DType
from rillet._src.core.scalar import Number

Integer: TypeAlias = Any
"""An int, or an int64 `Value`. Arithmetic mixes the two."""

NAME = "@self"
"""Stands for a function's name in its text, so that equal functions have equal text."""


class Pointer:
    """The address of an element, or a vector of addresses."""

    def __init__(self, function: Function, dtype: DType, ref: str, lanes: int = 1) -> None:
        self.function, self.dtype, self.ref, self.lanes = function, dtype, ref, lanes
        self._stored = dtypes.uint8 if dtype.is_bool else dtype

    def __str__(self) -> str:
        return f"{'ptr' if self.lanes == 1 else f'<{self.lanes} x ptr>'} {self.ref}"

    @property
    def _aligned(self) -> str:
        return f"{'ptr' if self.lanes == 1 else f'<{self.lanes} x ptr>'} align {self.dtype.size} {self.ref}"

    def at(self, offset: Integer) -> Pointer:
        if isinstance(offset, int) and not offset:
            return self
        index = self.function.integer(offset)
        ref = self.function.assign(f"getelementptr {llvm_type(self._stored)}, {self}, {index}")
        return Pointer(self.function, self.dtype, ref, max(self.lanes, index.lanes))

    def load(self, lanes: int = 1, mask: Value | None = None) -> Any:
        """Consecutive elements, or one per address. Lanes outside `mask` touch no memory and are zero."""
        kind = llvm_type(self._stored, lanes)
        if self.lanes == 1 and mask is None:
            text = f"load {kind}, {self}, align {self.dtype.size}"
        else:
            name = "load" if self.lanes == 1 else "gather"
            arguments = f"{self._aligned}, {self._mask(mask)}, {kind} zeroinitializer"
            text = f"call {kind} @llvm.masked.{name}({arguments})"
        return self.function.value(text, self._stored, lanes).cast(self.dtype)

    def load_repeated(self, count: int, lanes: int) -> Any:
        """`count` consecutive elements, over and over."""
        if count * self.dtype.size == 8 and count > 1:  # as one number, which LLVM knows how to broadcast
            pair = Pointer(self.function, dtypes.float64, self.ref)
            bits = pair.function.value(f"load double, {pair}, align 1", pair.dtype).splat(lanes // count)
            return self.function.value(f"bitcast {bits} to {llvm_type(self.dtype, lanes)}", self.dtype, lanes)
        loaded = self.load(count)
        return loaded.splat(lanes) if count == 1 else loaded.shuffle([lane % count for lane in range(lanes)])

    def store(self, value: Any, mask: Value | None = None) -> None:
        stored = (self.function.constant(value, self.dtype) if isinstance(value, int) else value).cast(
            self._stored
        )
        if self.lanes == 1 and mask is None:
            self.function.emit(f"store {stored}, {self}, align {self.dtype.size}")
        else:
            name = "store" if self.lanes == 1 else "scatter"
            self.function.emit(
                f"call void @llvm.masked.{name}({stored}, {self._aligned}, {self._mask(mask)})"
            )

    def _mask(self, mask: Value | None) -> Value:
        return self.function.constant(True, dtypes.bool_).splat(self.lanes) if mask is None else mask

    def prefetch(self) -> None:
        """Harmless at any address."""
        self.function.emit(f"call void @llvm.prefetch({self}, i32 0, i32 3, i32 1)")

    def load_atomic(self) -> Value:
        return self.function.value(f"load atomic i64, {self} seq_cst, align 8", dtypes.int64)

    def store_release(self, value: Integer) -> None:
        self.function.emit(f"store atomic {self.function.integer(value)}, {self} release, align 8")

    def exchange(self, value: Integer) -> Value:
        return self.function.value(
            f"atomicrmw xchg {self}, {self.function.integer(value)} seq_cst", dtypes.int64
        )

    def replace(self, expected: int, value: int) -> Value:
        """Compare and swap; whether it happened."""
        pair = self.function.assign(f"cmpxchg {self}, i64 {expected}, i64 {value} seq_cst seq_cst")
        return self.function.value(f"extractvalue {{i64, i1}} {pair}, 1", dtypes.bool_)

    def address(self) -> Value:
        return self.function.value(f"ptrtoint {self} to i64", dtypes.int64)


class Function:
    """A function of int64 parameters, which are numbers or addresses, with an int64 result."""

    def __init__(self, target: Target, parameters: int) -> None:
        self.target = target
        self.parameters: list[Any] = [Value(self, dtypes.int64, 1, f"%p{n}") for n in range(parameters)]
        self.declarations: set[str] = set()
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._count = 0
        self._block = "start"

    def text(self, result: Value | None = None) -> str:
        result = self.integer(0) if result is None else result
        header = f"define {result.type} {NAME}({', '.join(map(str, self.parameters))}) #0 {{"
        return "\n".join(
            [header, *self._entry, "br label %start", "start:", *self._lines, f"ret {result}", "}"]
        )

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, instruction: str) -> None:
        self._lines.append(instruction)

    def assign(self, instruction: str) -> str:
        ref = self._fresh("%v")
        self._lines.append(f"{ref} = {instruction}")
        return ref

    def value(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        return Value(self, dtype, lanes, self.assign(instruction))

    def constant(self, value: Number, dtype: DType) -> Value:
        return Value(self, dtype, 1, literal(value, dtype), value)

    def integer(self, value: Integer) -> Any:
        return value if isinstance(value, Value) else self.constant(value, dtypes.int64)

    def vector(self, elements: Sequence[Number], dtype: DType) -> Value:
        items = ", ".join(f"{llvm_type(dtype)} {literal(element, dtype)}" for element in elements)
        return Value(self, dtype, len(elements), f"<{items}>")

    def lanes_between(self, start: Integer, stop: Integer, lanes: int) -> Any:
        """The mask of lanes in [start, stop)."""
        if isinstance(start, int) and isinstance(stop, int):
            return self.vector([start <= lane < stop for lane in range(lanes)], dtypes.bool_)
        numbers = self.vector(range(lanes), dtypes.int32)
        narrow: Callable[[Integer], Any] = lambda end: (
            self.integer(end).minimum(lanes).maximum(0).cast(dtypes.int32)
        )
        below = numbers < narrow(stop)
        return below if isinstance(start, int) and start <= 0 else below & (numbers >= narrow(start))

    def pointer(self, address: Integer, dtype: DType = dtypes.int64) -> Pointer:
        return Pointer(self, dtype, self.assign(f"inttoptr {self.integer(address)} to ptr"))

    @contextlib.contextmanager
    def at_entry(self) -> Iterator[None]:
        """Put straight-line code at the function's start, where all the rest can see it."""
        body, self._lines = self._lines, self._entry
        yield
        self._lines = body

    def scratch(self, dtype: DType, count: int) -> Pointer:
        with self.at_entry():
            return Pointer(self, dtype, self.assign(f"alloca [{count * dtype.size} x i8], align 64"))

    def call(self, callee: str | Value, dtype: DType, *arguments: Any) -> Value:
        """Call a C function by name, or anything by address."""
        values = [self.integer(argument) for argument in arguments]
        if isinstance(callee, str):
            self.declarations.add(
                f"declare {llvm_type(dtype)} @{callee}({', '.join(v.type for v in values)})"
            )
        ref = f"@{callee}" if isinstance(callee, str) else self.pointer(callee).ref
        return self.value(f"call {llvm_type(dtype)} {ref}({', '.join(map(str, values))})", dtype)

    def call_formula(self, formula: Callable[..., Any], *arguments: Value) -> Value:
        """`formula(*arguments)` as a call to shared code: a little slower, but quick to compile."""
        dtype, lanes = arguments[0].dtype, max(argument.lanes for argument in arguments)
        name, definitions = _outlined(formula, self.target, dtype, lanes, len(arguments))
        self.declarations |= definitions
        passed = ", ".join(str(argument.splat(lanes)) for argument in arguments)
        return self.value(f"call {llvm_type(dtype, lanes)} @{name}({passed})", dtype, lanes)

    def _begin(self, block: str) -> None:
        self._lines.append(f"{block}:")
        self._block = block

    def _branch(self, condition: Any, if_true: str, if_false: str, rare: bool = False) -> None:
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
        self.emit(f"br {condition}, label %{if_true}, label %{if_false}{weights}")

    def leave(self, result: Integer = 0) -> None:
        self.emit(f"ret {self.integer(result)}")
        self._begin(self._fresh("b"))

    @contextlib.contextmanager
    def when(self, condition: Any) -> Iterator[None]:
        inside, after = self._fresh("b"), self._fresh("b")
        self._branch(condition, inside, after)
        self._begin(inside)
        yield
        self.emit(f"br label %{after}")
        self._begin(after)

    def choose(
        self,
        condition: Any,
        compute: Callable[[], Sequence[Any]],
        otherwise: Sequence[Any],
        rare: bool = False,
    ) -> list[Any]:
        """`compute()` if the scalar `condition` holds, else `otherwise`."""
        before, inside, after = self._block, self._fresh("b"), self._fresh("b")
        self._branch(condition, inside, after, rare)
        self._begin(inside)
        results = [value.splat(other.lanes) for value, other in zip(compute(), otherwise, strict=True)]
        last = self._block
        self.emit(f"br label %{after}")
        self._begin(after)
        return [
            self.value(f"phi {a.type} [{a.ref}, %{last}], [{b.ref}, %{before}]", a.dtype, a.lanes)
            for a, b in zip(results, otherwise, strict=True)
        ]

    @contextlib.contextmanager
    def repeat(self, holds: Callable[..., Any], *initial: Any) -> Iterator[list[Any]]:
        """A while loop. The body updates the list of carried values, which ends as the final ones."""
        before, (head, body, after) = self._block, (self._fresh("b") for _ in range(3))
        firsts = [self.integer(value) for value in initial]
        self.emit(f"br label %{head}")
        self._begin(head)
        phis_at = len(self._lines)
        current = [self.value("phi", first.dtype, first.lanes) for first in firsts]
        self._branch(holds(*current), body, after)
        self._begin(body)
        carried = list(current)
        yield carried
        for n, (phi, first, following) in enumerate(zip(current, firsts, carried, strict=True)):
            edges = (
                f"[{first.ref}, %{before}], [{self.integer(following).splat(phi.lanes).ref}, %{self._block}]"
            )
            self._lines[phis_at + n] = f"{phi.ref} = phi {phi.type} {edges}"
        self.emit(f"br label %{head}")
        self._begin(after)
        carried[:] = current

    def range(
        self, start: Integer, stop: Integer, step: Integer = 1, carried: list[Any] | None = None
    ) -> Iterator[Any]:
        """A counted loop, for a Python `for`. The body may update the values in `carried`."""
        if all(isinstance(end, int) for end in (start, stop, step)) and stop - start <= step:
            yield from [start] * (stop > start)
            return
        values = [] if carried is None else carried
        with self.repeat(lambda index, *_: index < stop, start, *values) as state:
            index, *values[:] = state
            yield index
            state[:] = index + step, *values
        values[:] = state[1:]

    def pause(self) -> None:
        """Tell the processor that this is a spin loop."""
        self.emit(
            "call void @llvm.x86.sse2.pause()"
            if self.target.is_x86
            else "call void @llvm.aarch64.hint(i32 1)"
        )

    def flush_denormals(self) -> Callable[[], None]:
        """Treat denormals as zero from here on, where they are slow. Gives what emits the way back."""
        if not self.target.is_x86:
            return lambda: None
        saved, changed = self.scratch(dtypes.int32, 1), self.scratch(dtypes.int32, 1)
        self.emit(f"call void @llvm.x86.sse.stmxcsr({saved})")
        changed.store(saved.load() | 0x8040)
        self.emit(f"call void @llvm.x86.sse.ldmxcsr({changed})")
        return lambda: self.emit(f"call void @llvm.x86.sse.ldmxcsr({saved})")


@functools.cache
def _outlined(
    formula: Callable[..., Any], target: Target, dtype: DType, lanes: int, count: int
) -> tuple[str, set[str]]:
    f = Function(target, 0)
    f.parameters = [Value(f, dtype, lanes, f"%p{n}") for n in range(count)]
    name = f"{formula.__name__}.{dtype.name}.{lanes}"
    text = f.text(formula(*f.parameters).splat(lanes)).replace("define", "define internal", 1)
    return name, {text.replace(NAME, f"@{name}", 1), *f.declarations}


def smaller(a: Integer, b: Integer) -> Integer:
    if isinstance(a, int):
        return min(a, b) if isinstance(b, int) else b.minimum(a)
    return a.minimum(b)


class Module:
    """Functions that are linked together. Equal ones share their code."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self._declarations: set[str] = set()

    def add(self, function: Function, name: str | None = None) -> str:
        self._declarations |= function.declarations
        return self.names.setdefault(function.text(), name or f"nest{len(self.names)}")

    def text(self) -> str:
        definitions = [text.replace(NAME, f"@{name}", 1) for text, name in self.names.items()]
        outside = [
            line for line in self._declarations if line.split("@")[1].split("(")[0] not in self.names.values()
        ]
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        return "\n".join([*sorted(outside), *definitions, attributes, ""])

"""Emitting element expressions in the loop language, as scalars or as vectors along one loop."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rillet._src.compiler.expr import Buffer, Expr, walk
from rillet._src.compiler.language import Function, Integer, Pointer, smaller
from rillet._src.compiler.poly import (
    Atom,
    Least,
    Poly,
    Position,
    Variable,
    Varying,
    is_nonnegative,
    stride,
    varying_in,
)
from rillet._src.compiler.reduction import COMBINERS, identity_of
from rillet._src.compiler.stage import Check, coalesce
from rillet._src.compiler.target import Target
from rillet._src.core import dtypes
from rillet._src.core.dims import Dim, product
from rillet._src.core.scalar import select

_SUM_BLOCK = 256  # additions into one accumulator before it is emptied into a float64 one
Slot = Buffer | Check | Atom | tuple[str, Buffer]
"""What a frame slot holds: an address, a check's number, an extent, or ("block", buffer) for its size."""


class Evaluator:
    """Writes one nest's function: (frame, slot list, first unit, last unit, task)."""

    def __init__(self, target: Target, widest_element: int) -> None:
        self.f = Function(target, 5)
        _, _, self.first, self.last, self._task = self.f.parameters
        self.slots: dict[Slot, Any] = {}
        self.vector_lanes = target.vector_bytes // widest_element
        self.lane: Variable | None = None
        """The loop that vectors run along. Its binding is the index of the first lane."""
        self.lanes = 1
        self._count: int | None = None
        """How many lanes the innermost loop's mask keeps, if that is a constant."""
        self.shares_formulas = False
        self.mask: Any = None
        self._known: dict[Any, Any] = {}
        self._extents: dict[Atom, Any] = {}
        self._bases: dict[Buffer, Pointer] = {}

    def slot(self, key: Slot) -> Any:
        if key not in self.slots:
            f = self.f
            with f.at_entry():
                frame, numbers = map(f.pointer, f.parameters[:2])
                self.slots[key] = frame.at(numbers.at(len(self.slots)).load()).load()
        return self.slots[key]

    def base(self, buffer: Buffer) -> Pointer:
        if buffer not in self._bases:
            address = self.slot(buffer)
            with self.f.at_entry(), self.scope():
                start = self.f.pointer(address, buffer.dtype)
                if buffer.row_size is not None:
                    start = start.at(
                        self._task * self.slot(("block", buffer)) - self.first * self.index(buffer.row_size)
                    )
                self._bases[buffer] = start
        return self._bases[buffer]

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """What is computed or bound inside is forgotten afterwards."""
        saved = self._known, self.lane, self.lanes, self.mask, self._count
        self._known = self._known.copy()
        yield
        self._known, self.lane, self.lanes, self.mask, self._count = saved

    def define(self, key: Expr | Buffer, value: Any) -> None:
        """Let a node, or any load from a buffer, be this value."""
        self._known[key] = value

    def bind(self, run: Sequence[Variable], position: Integer) -> None:
        """Place a run of loops that all indices treat as one."""
        self._known.update({**dict.fromkeys(run[:-1], 0), run[-1]: position})

    def bind_apart(self, runs: Sequence[Sequence[Variable]], position: Integer) -> None:
        """Place several runs by their joint row-major position."""
        for run in reversed(runs[1:]):
            extent = self.extent(run)
            quotient = self._quotient(position, extent)
            self.bind(run, position - quotient * extent)
            position = quotient
        self.bind(runs[0], position)

    def _quotient(self, a: Integer, b: Integer) -> Integer:
        if isinstance(a, int) and isinstance(b, int):
            return a // b
        a, b = self.f.integer(a), self.f.integer(b)
        return a.splat(max(a.lanes, b.lanes)).unsigned_quotient(b)

    def extent(self, run: Sequence[Variable]) -> Integer:
        return self.index(product(variable.extent for variable in run))

    def index(self, index: Dim, each_lane: bool = False) -> Integer:
        """Its value at the first lane, or at each of them."""
        if not isinstance(index, Poly):
            return index
        total: Integer = 0
        constant = 0
        for monomial, coefficient in index.ordered_terms():
            factors = [self._atom(atom, each_lane) for atom in monomial]
            scale = math.prod([factor for factor in factors if isinstance(factor, int)], start=coefficient)
            values = [factor for factor in factors if not isinstance(factor, int)]
            if not values or not scale:
                constant += scale
                continue
            term = functools.reduce(operator.mul, values + [scale] * (scale != 1))
            total = term if isinstance(total, int) else total + term
        return total + constant if constant or isinstance(total, int) else total

    def _atom(self, atom: Atom, each_lane: bool) -> Integer:
        if isinstance(atom, Varying):
            if atom not in self._extents:
                start = self.base(atom.cell)
                with self.f.at_entry():
                    self._extents[atom] = start.load()
            return self._extents[atom]
        if not atom.variables and not varying_in(*atom.operands):
            return self.slot(atom)
        each_lane = each_lane and self.lane in atom.variables and self.lanes > 1
        if isinstance(atom, Variable):
            start = self._known[atom]
            return self.f.vector(range(self.lanes), dtypes.int64) + start if each_lane else start
        if (atom, each_lane) not in self._known:
            self._known[atom, each_lane] = self._compound(
                atom, *(self.index(o, each_lane) for o in atom.operands)
            )
        return self._known[atom, each_lane]

    def _compound(self, atom: Atom, *operands: Integer) -> Integer:
        if isinstance(atom, Position):
            return self.value(atom.element).cast(dtypes.int64).minimum(operands[0] - 1).maximum(0)
        if isinstance(atom, Least):
            return smaller(*operands)
        a, b = operands
        if isinstance(a, int) and isinstance(b, int):
            return a // b
        if varying_in(atom.operands[1]):
            b = b.maximum(1)  # it is zero only where there are no elements
        if is_nonnegative(atom.operands[0]):
            return self._quotient(a, b)
        a = self.f.integer(a)
        sign = a >> 63  # floor(a / b) is ~(~a / b) for a negative a
        return self._quotient(a ^ sign, b) ^ sign

    def _varies(self, index: Dim) -> bool:
        return self.lanes > 1 and isinstance(index, Poly) and self.lane in index.variables

    def _addresses(self, buffer: Buffer, offset: Dim) -> tuple[Pointer, Dim | None]:
        """The first lane's address and the step between lanes; or every lane's address and None."""
        assert self.lane is not None
        step = stride(offset, self.lane)
        if step is None:
            return self.base(buffer).at(self.index(offset, each_lane=True)), None
        return self.base(buffer).at(self.index(offset)), step

    def _spread(self, start: Pointer, step: Dim | None) -> Pointer:
        if step is None:
            return start
        if isinstance(step, int) and abs(step) * self.lanes < 1 << 28:
            return start.at(self.f.vector(range(0, step * self.lanes, step), dtypes.int32))
        return start.at(self.f.vector(range(self.lanes), dtypes.int64) * self.index(step))

    def load(self, buffer: Buffer, offset: Dim) -> Any:
        if not self._varies(offset):
            return self.base(buffer).at(self.index(offset)).load()
        (start, step), lanes, mask = self._addresses(buffer, offset), self.lanes, self.mask
        if step == 1:
            return start.load(lanes, mask)
        if step == -1:
            backwards = range(lanes - 1, -1, -1)
            return (
                start.at(1 - lanes)
                .load(lanes, None if mask is None else mask.shuffle(backwards))
                .shuffle(backwards)
            )
        if step == 2 and self.f.target.has_masked_loads:
            wanted = self.f.vector([lane < 2 * lanes - 1 for lane in range(2 * lanes)], dtypes.bool_)
            if mask is not None:
                none = self.f.constant(False, dtypes.bool_).splat(lanes)
                wanted = mask.shuffle([lanes if lane % 2 else lane // 2 for lane in range(2 * lanes)], none)
            return start.load(2 * lanes, wanted).shuffle(range(0, 2 * lanes, 2))
        return self._spread(start, step).load(lanes, mask)

    def store(self, buffer: Buffer, offset: Dim, value: Any) -> None:
        if self.lanes == 1:
            self.base(buffer).at(self.index(offset)).store(value)
            return
        (start, step), value = self._addresses(buffer, offset), value.splat(self.lanes)
        if step == 1 and self._count is not None:
            # A masked store holds up any load that it overlaps, as the next row's does in an update in place.
            start.store(value.lane(0) if self._count == 1 else value.shuffle(range(self._count)))
        else:
            (start if step == 1 else self._spread(start, step)).store(value, self.mask)

    def value(self, node: Expr) -> Any:
        # Operands first, without recursion: expressions can be deeper than Python's stack.
        pending = [node]
        while pending:
            top = pending[-1]
            plain = top.kind not in ("within", "reduce") and top not in self._known
            missing = [operand for operand in top.operands if operand not in self._known] if plain else []
            if missing:
                pending += reversed(missing)
            elif pending.pop() not in self._known:
                self._known[top] = self._compute(top)
        return self._known[node]

    def _compute(self, node: Expr) -> Any:
        if node.kind == "const":
            return self.f.constant(node.data, node.dtype)
        if node.kind == "load":
            return self._known[node.data[0]] if node.data[0] in self._known else self.load(*node.data)
        if node.kind == "number":
            return self.f.integer(self.index(node.data, each_lane=True))
        if node.kind == "within":
            return self._within(node)
        if node.kind == "reduce":
            return self._reduce(node)
        operands = [self._known[operand] for operand in node.operands]
        if (
            node.kind == "call"
            and self.shares_formulas
            and all(operand.known is None for operand in operands)
        ):
            return self.f.call_formula(node.data, *operands)
        return (
            node.data(*operands)
            if node.kind == "call"
            else operands[0].primitive(node.kind, node.dtype, *operands)
        )

    def _within(self, node: Expr) -> Any:
        inside, outside = node.operands[0], self.value(node.operands[1])
        uniform, varying = [], []
        for at, start, stop in node.data:
            if not any(map(self._varies, (at, start, stop))):
                index = self.f.integer(self.index(at))
                uniform.append((index >= self.index(start)) & (index < self.index(stop)))
            elif self.lane and stride(at - start, self.lane) == 1 == stride(at - stop, self.lane):
                varying.append(
                    self.f.lanes_between(self.index(start - at), self.index(stop - at), self.lanes)
                )
            else:
                index, low, high = (self.f.integer(self.index(end, True)) for end in (at, start, stop))
                varying.append((index >= low) & (index < high))

        def compute() -> list[Any]:
            with self.scope():
                if not varying:
                    return [self.value(inside)]
                chosen = functools.reduce(operator.and_, varying)
                self.mask = chosen if self.mask is None else self.mask & chosen
                return [select(chosen, self.value(inside), outside)]

        if not uniform:
            return compute()[0]
        lanes = self.lanes if self.lane in node.variables else 1
        return self.f.choose(functools.reduce(operator.and_, uniform), compute, [outside.splat(lanes)])[0]

    def loops(self, runs: Sequence[Sequence[Variable]], carried: list[Any] | None = None) -> Iterator[None]:
        """Plain loops over whole runs, for a Python `for`."""
        if not runs:
            yield
            return
        for _ in self.steps(runs[0], 0, self.extent(runs[0]), carried):
            yield from self.loops(runs[1:], carried)

    def vectors(
        self,
        run: Sequence[Variable],
        start: Integer,
        stop: Integer,
        lanes: int,
        whole: Dim,
        carried: list[Any] | None = None,
    ) -> Iterator[None]:
        """A loop of `lanes` at a time. Unless `whole` is a multiple of that, its last round is masked."""
        f = self.f
        ragged = not _is_multiple(whole, lanes)
        fixed = isinstance(start, int) and isinstance(stop, int)
        end = (
            stop
            if not ragged
            else stop - (stop - start) % lanes
            if fixed
            else stop - ((stop - start) & lanes - 1)
        )
        for position in f.range(start, end, lanes, carried):
            yield from self.at_lanes(run, position, lanes, None)
        if ragged:
            for position in f.range(end, stop, lanes, carried):
                yield from self.at_lanes(run, position, lanes, stop - position)

    def at_lanes(
        self, run: Sequence[Variable], position: Integer, lanes: int, count: Integer | None
    ) -> Iterator[None]:
        """Yield once, with vectors along `run` of which `count` lanes (None: all) are in use."""
        with self.scope():
            self.bind(run, position)
            whole = count is None or (isinstance(count, int) and count >= lanes)
            self.lane, self.lanes, self.mask = (
                run[-1],
                lanes,
                None if whole else self.f.lanes_between(0, count, lanes),
            )
            self._count = count if isinstance(count, int) and not whole else None
            yield

    def lanes_for(self, extent: Dim, unroll: int) -> int:
        """A power of two: up to `unroll` vectors, but no more than `extent` can fill."""
        if not isinstance(extent, int):
            return self.vector_lanes * min(unroll, 2)
        return min(self.vector_lanes * unroll, max(2, 1 << (extent - 1).bit_length()))

    def _reduce(self, node: Expr) -> Any:
        (how, variables), term, dtype = node.data, node.operands[0], node.dtype
        indices = [index for part in walk([term]) for index in part.indices()]
        *outer, run = coalesce(variables, indices)
        across = self.lane is None
        length = product(variable.extent for variable in run)
        count = product(variable.extent for variable in variables)
        unroll = 4 if not isinstance(length, int) or length >= 8 * self.vector_lanes else 1
        lanes = self.lanes_for(length, unroll) if across else self.lanes
        combine: Callable[[Any, Any], Any] = COMBINERS[how]
        fresh = self.f.constant(identity_of(how, dtype), dtype).splat(lanes)

        def accumulate(total: list[Any], start: Integer, stop: Integer) -> None:
            for _ in (
                self.vectors(run, start, stop, lanes, length, total)
                if across
                else self.steps(run, start, stop, total)
            ):
                if how == "add" and term.kind == "mul" and dtype.is_floating:
                    result = self.value(term.operands[0]).fma(self.value(term.operands[1]), total[0])
                else:
                    result = combine(total[0], self.value(term))
                total[0] = select(self.mask, result, total[0]) if across and self.mask is not None else result

        step = lanes if across else 1
        long = (
            how == "add"
            and dtype.is_floating
            and (not isinstance(count, int) or count > 2 * _SUM_BLOCK * step)
        )
        total: list[Any] = [self.f.constant(0, dtypes.float64).splat(lanes) if long else fresh]
        for _ in self.loops(outer, total):
            stop = self.extent(run)
            if not long:
                accumulate(total, 0, stop)
                continue
            for start in self.f.range(0, stop, _SUM_BLOCK * step, total):
                block = [fresh]
                accumulate(block, start, smaller(start + _SUM_BLOCK * step, stop))
                total[0] = total[0] + block[0].cast(dtypes.float64)
        result = total[0]
        while across and result.lanes > 1:
            half = result.lanes // 2
            halves = [
                result.lane(at) if half == 1 else result.shuffle(range(at, at + half)) for at in (0, half)
            ]
            result = combine(*halves)
        return result.cast(dtype)

    def steps(
        self, run: Sequence[Variable], start: Integer, stop: Integer, carried: list[Any] | None = None
    ) -> Iterator[None]:
        for position in self.f.range(start, stop, 1, carried):
            with self.scope():
                self.bind(run, position)
                yield


def _is_multiple(extent: Dim, factor: int) -> bool:
    coefficients = extent.terms.values() if isinstance(extent, Poly) else [int(extent)]
    return all(coefficient % factor == 0 for coefficient in coefficients)

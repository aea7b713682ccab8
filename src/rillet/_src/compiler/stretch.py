"""A native stretch: as many consecutive ops of a graph as one program can do, for some family of inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rillet._src.compiler.inline import Listing
from rillet._src.compiler.launch import Launcher
from rillet._src.compiler.lists import Lists, Outgrown, entering
from rillet._src.compiler.lowered import Lowered, NeedsExtent, NeedsHost, NeedsOrder, NeedsValue
from rillet._src.compiler.poly import Guards, Symbol, Undecidable, varying_in
from rillet._src.compiler.program import Program
from rillet._src.compiler.specialize import Specializer
from rillet._src.core import dtypes
from rillet._src.core.backend import Runner
from rillet._src.core.dtypes import DType
from rillet._src.core.resources import VariableBuffer
from rillet._src.core.scope import tracing
from rillet._src.core.spec import Array, Spec, integer_value
from rillet._src.core.tensor_list import TensorList, holds_list

Kind: TypeAlias = tuple[Any, ...]
_FIRST_CAPACITY = 64


class Signature(NamedTuple):
    """What a program depends on. Inputs of one `kind` differ only in `numbers`, which may become symbols."""

    kind: tuple[Kind, ...]
    numbers: tuple[int, ...]


class MoreKeys(Exception):
    """The stretch must be specialised on the values of these inputs too."""

    def __init__(self, positions: Collection[int]) -> None:
        self.positions = positions


def signature_of(types: Sequence[DType], arrays: Sequence[Array], keyed: Collection[int]) -> Signature:
    kinds: list[Kind] = []
    numbers: list[int] = []
    first_seen: dict[int, int] = {}
    for position, (dtype, array) in enumerate(zip(types, arrays, strict=True)):
        if dtype is dtypes.resource:
            resource = array.item()
            value = resource.array if isinstance(resource, VariableBuffer) else None
            held = None if value is None else (dtypes.from_numpy(value.dtype), value.shape)
            kinds.append(("handle", first_seen.setdefault(id(resource), position), held))
        elif dtype is dtypes.variant and holds_list(array) and (rows := array.item().rows) is not None:
            held = array.item().held
            kinds.append(("list", (held.dtype, held.extents), rows.ndim))
            numbers += rows.shape
        elif position in keyed:
            kinds.append(("value", dtype, array.shape))
            numbers += array.ravel().tolist()
        else:
            kinds.append(("tensor", dtype, array.ndim))
            numbers += array.shape
    return Signature(tuple(kinds), tuple(numbers))


def _as_list(held: Spec, rows: Array, length: Array) -> Array:
    return TensorList.of_rows(held, rows[:length]).boxed()


def _with_shape(roomy: Array, shape: Array) -> Array:
    return roomy.reshape(-1)[: shape.prod()].reshape(shape)


class Stretch:
    """Covers the listing's ops from `start` to `stop`, given the values that are alive at `start`.

    The numbers at the places in `varying` are symbols; equal ones share a symbol.
    """

    def __init__(self, listing: Listing, start: int, signature: Signature, varying: Collection[int]) -> None:
        self.signature, self.guards = signature, Guards()
        symbols: dict[int, Symbol] = {}
        self._pattern: list[Symbol | None] = [
            symbols.setdefault(number, Symbol(self.guards, len(symbols), number))
            if place in varying and number > 0 and type(number) is int
            else None
            for place, number in enumerate(signature.numbers)
        ]
        self._symbol_places = [self._pattern.index(symbol) for symbol in symbols.values()]
        self.capacity = _FIRST_CAPACITY
        try:
            self._compile(*self._specialize(listing, start, len(symbols), extents_vary=True))
        except Undecidable:
            self._compile(*self._specialize(listing, start, len(symbols), extents_vary=False))

    def _specialize(
        self, listing: Listing, start: int, symbols: int, extents_vary: bool
    ) -> tuple[Specializer, list[Lowered], list[Lowered]]:
        """Gives the trace, its inputs and its results."""
        # Moving a whole list in or out is worth it only for a loop. Any other has to be Python's throughout.
        for takes_lists, makes_lists in (listing.has_loop, True), (False, True), (False, False):
            trace = Specializer(Symbol(self.guards, symbols, self.capacity), listing.resizes_lists)
            trace.extents = [] if extents_vary else None
            inputs = self._add_inputs(trace, takes_lists)
            values: dict[int, Any] = dict(zip(listing.alive(start), inputs, strict=True))
            self.stop, self.reason, self.on_host = self._replay(trace, listing, start, values, makes_lists)
            self.results = listing.alive(self.stop)
            results = [values[value] for value in self.results]
            given = set(map(id, inputs))
            if all(t.items is None or t.items.from_loop or id(t) in given for t in results):
                break
        return trace, inputs, results

    def _add_inputs(self, trace: Specializer, takes_lists: bool) -> list[Lowered]:
        numbers = iter(
            n if symbol is None else symbol.poly
            for n, symbol in zip(self.signature.numbers, self._pattern, strict=True)
        )
        inputs: list[Lowered] = []
        for position, (role, detail, shape) in enumerate(self.signature.kind):
            if role == "handle":
                if detail != position:
                    inputs.append(inputs[detail])
                    continue
                spec = Spec(dtypes.resource, (), None, shape and Spec(*shape))
            elif role == "value":
                elements = np.array([next(numbers) for _ in np.ndindex(shape)], object).reshape(shape)
                spec = Spec(detail, shape, integer_value(elements, detail))
            elif role == "list":
                rows = Spec(detail[0], tuple(next(numbers) for _ in range(shape)))
                if takes_lists:
                    inputs.append(entering(trace.grid_of(trace.add_input(position, rows)), detail[1]))
                    continue
                spec = Spec(dtypes.variant, ())
            else:
                spec = Spec(detail, tuple(next(numbers) for _ in range(shape)))
            inputs.append(trace.add_input(position, spec))
        return inputs

    def _replay(
        self, trace: Specializer, listing: Listing, start: int, values: dict[int, Any], makes_lists: bool
    ) -> tuple[int, str, bool]:
        """Gives where the stretch ends, why, and whether the op there runs on the host."""
        with tracing(trace):
            for at in range(start, len(listing.ops)):
                mark = trace.mark()
                try:
                    trace.run_op(listing, at, values)
                    made = [values[value] for value in listing.ops[at].outputs if listing.is_used(value)]
                    if not makes_lists and any(tensor.items for tensor in made):
                        raise NeedsHost("its list is needed in Python")
                except NeedsHost as obstacle:
                    if isinstance(obstacle, NeedsValue) and obstacle.inputs:
                        raise MoreKeys(obstacle.inputs) from None
                    trace.roll_back(mark)
                    # Once the values are inputs and the updates are done, the op may well be native.
                    retry = isinstance(obstacle, NeedsValue | NeedsExtent | NeedsOrder) and at > start
                    return at, "" if isinstance(obstacle, NeedsOrder) and retry else str(obstacle), not retry
        return len(listing.ops), "", False

    def _compile(self, trace: Specializer, inputs: Sequence[Lowered], results: Sequence[Lowered]) -> None:
        # A result is picked from the inputs, then the constants, then the program's outputs.
        place = {id(tensor): position for position, tensor in enumerate(inputs)}
        self.constants: list[Array] = []
        for tensor in results:
            if id(tensor) not in place and (value := tensor._spec.constant) is not None:
                place[id(tensor)] = len(inputs) + len(self.constants)
                self.constants.append(value)
        computed = list({id(tensor): tensor for tensor in results if id(tensor) not in place}.values())
        place.update({id(tensor): n for n, tensor in enumerate(computed, len(inputs) + len(self.constants))})
        self.picks = [place[id(tensor)] for tensor in results]
        self.types = [tensor.dtype for tensor in results]
        # A result whose size only the program knows leaves in roomy memory, with that size as an output.
        self._trims: list[tuple[int, Callable[[Array, Array], Array]]] = []
        for at, tensor in enumerate(list(computed)):
            if (items := tensor.items) is not None:
                computed[at] = Lowered.of(Lists(trace).dense(items, items.capacity))
                computed.append(items.length)
                self._trims.append((at, functools.partial(_as_list, Spec(items.dtype, items.declared))))
            elif varying_in(*(dims := tensor._spec.dims)):
                computed.append(Lowered(Spec(dtypes.int64, (len(dims),), integer_value(dims, dtypes.int64))))
                self._trims.append((at, _with_shape))
        self.is_plain = not self._trims and not any(tensor.items for tensor in inputs)
        """Whether the program's arguments and outputs are the stretch's as they are."""
        stages, outputs = trace.finish(computed)
        tensors = [buffer for buffer in trace.inputs if buffer.role == "input"]
        read, written = [b for b in trace.values if b not in trace.updated], list(trace.updated)
        self.passed, self._read, self._written = (
            [trace.inputs[b] for b in part] for part in (tensors, read, written)
        )
        self.program = Program(stages, [*tensors, *outputs, *written])
        layouts = [(buffer, tensor._spec.dims) for buffer, tensor in zip(outputs, computed, strict=True)]
        self._launcher = Launcher(self.program, layouts, read, written)

    def symbols_for(self, signature: Signature) -> list[int] | None:
        """The symbols' values with which it serves inputs of its kind, if it can."""
        values = [signature.numbers[place] for place in self._symbol_places]
        for symbol, own, number in zip(self._pattern, self.signature.numbers, signature.numbers, strict=True):
            if number != (own if symbol is None else values[symbol.number]):
                return None
        return values if min(values, default=1) > 0 and self.guards.hold([*values, self.capacity]) else None

    def bind(self, symbols: Sequence[int], arrays: Sequence[Array]) -> Runner:
        """From the arrays at `passed` to the program's outputs, on the variables among `arrays`."""
        read, written = (
            [arrays[position].item() for position in part] for part in (self._read, self._written)
        )
        call = self._launcher.bind([*symbols, self.capacity], read, written)
        if not self.program.main.checks:
            return call
        capacity = self.capacity

        def call_with_room(*arrays: Array) -> Sequence[Array]:
            nonlocal call, capacity
            while True:
                try:
                    return call(*arrays)
                except Outgrown:
                    grown = max(self.capacity, 2 * capacity)
                    call = self._launcher.bind([*symbols, grown], read, written)
                    self.capacity = capacity = grown

        return call_with_room

    def complete(self, call: Runner) -> Callable[[Sequence[Array]], list[Array]]:
        """From all of the stretch's inputs to all of its results."""

        def run(arrays: Sequence[Array]) -> list[Array]:
            passed = [arrays[position] for position in self.passed]
            outputs = list(call(*[array.item().rows if holds_list(array) else array for array in passed]))
            for at, trim in reversed(self._trims):
                outputs[at] = trim(outputs[at], outputs.pop())
            available = [*arrays, *self.constants, *outputs]
            return [available[pick] for pick in self.picks]

        return run

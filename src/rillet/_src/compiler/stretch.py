"""A native stretch: as many consecutive ops of a graph as one program can do, for some family of inputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rillet._src.compiler.inline import Listing
from rillet._src.compiler.launch import Launcher
from rillet._src.compiler.poly import Guards, Symbol
from rillet._src.compiler.program import Program
from rillet._src.compiler.specialize import Lowered, NeedsHost, NeedsOrder, NeedsValue, Specializer
from rillet._src.core import dtypes
from rillet._src.core.backend import Runner
from rillet._src.core.dims import Dim
from rillet._src.core.dispatch import dispatch
from rillet._src.core.dtypes import DType
from rillet._src.core.resources import VariableBuffer
from rillet._src.core.scope import tracing
from rillet._src.core.spec import Array, Spec, integer_value

Kind: TypeAlias = tuple[Any, ...]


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
        elif position in keyed:
            kinds.append(("value", dtype, array.shape))
            numbers += array.ravel().tolist()
        else:
            kinds.append(("tensor", dtype, array.ndim))
            numbers += array.shape
    return Signature(tuple(kinds), tuple(numbers))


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
        trace = Specializer()
        inputs = self._add_inputs(trace)
        values: dict[int, Any] = dict(zip(listing.alive(start), inputs, strict=True))
        self.stop, self.reason, self.on_host = self._replay(trace, listing, start, values)
        self.results = listing.alive(self.stop)
        self._compile(trace, inputs, [values[value] for value in self.results])

    def _add_inputs(self, trace: Specializer) -> list[Lowered]:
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
            else:
                dims: list[Dim] = [next(numbers) for _ in range(shape)]
                spec = Spec(detail, tuple(dims))
            inputs.append(trace.add_input(position, spec))
        return inputs

    def _replay(
        self, trace: Specializer, listing: Listing, start: int, values: dict[int, Any]
    ) -> tuple[int, str, bool]:
        """Gives where the stretch ends, why, and whether the op there runs on the host."""
        with tracing(trace):
            for at in range(start, len(listing.ops)):
                op, inputs, attrs, outputs = listing.ops[at]
                mark = trace.mark()
                try:
                    results = dispatch(
                        op, [values[i] if i in values else listing.constants[i] for i in inputs], attrs
                    )
                except NeedsHost as obstacle:
                    if isinstance(obstacle, NeedsValue) and obstacle.inputs:
                        raise MoreKeys(obstacle.inputs) from None
                    trace.roll_back(mark)
                    # Once the values are inputs and the updates are done, the op may well be native.
                    retry = isinstance(obstacle, NeedsValue | NeedsOrder) and at > start
                    return at, "" if isinstance(obstacle, NeedsOrder) and retry else str(obstacle), not retry
                for value, result in zip(outputs, results, strict=True):
                    values[value] = (
                        result if isinstance(result, Lowered) else trace.constant(result._materialized())
                    )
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
        return values if min(values, default=1) > 0 and self.guards.hold(values) else None

    def bind(self, symbols: Sequence[int], arrays: Sequence[Array]) -> Runner:
        """From the arrays at `passed` to the program's outputs, on the variables among `arrays`."""
        variables = ([arrays[position].item() for position in part] for part in (self._read, self._written))
        return self._launcher.bind(symbols, *variables)

    def complete(self, call: Runner) -> Callable[[Sequence[Array]], list[Array]]:
        """From all of the stretch's inputs to all of its results."""

        def run(arrays: Sequence[Array]) -> list[Array]:
            available = [*arrays, *self.constants, *call(*[arrays[position] for position in self.passed])]
            return [available[pick] for pick in self.picks]

        return run

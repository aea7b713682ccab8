"""Running a graph: native stretches, chosen by their inputs, and host steps. It fills `core.backend`."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rillet._src.compiler.driver import Header
from rillet._src.compiler.inline import Listing
from rillet._src.compiler.launch import LayoutChanged
from rillet._src.compiler.plan import HostStep, KernelStep, Plan, describe
from rillet._src.compiler.stretch import MoreKeys, Signature, Stretch, signature_of
from rillet._src.core import dtypes, errors
from rillet._src.core.backend import Runner
from rillet._src.core.dispatch import execute, execute_on_host
from rillet._src.core.dtypes import DType
from rillet._src.core.locations import located
from rillet._src.core.op import Op
from rillet._src.core.resources import VariableBuffer
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import EagerTensor, handle_of
from rillet._src.graph.graph import Graph

STATIC_SHAPES = 2
"""A graph gets code of its own for this many shapes. Then the extents that have varied become symbols."""
_STATIC_OP_SHAPES = 24  # one op serves every layer of a model, and each of those keeps its shape
_MAX_STRETCHES = 256  # per place in a graph
_MAX_BINDINGS = 1024

_compiling = threading.RLock()
# No other thread may be inside LLVM at a fork. The child inherits the forking thread's hold.
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


class _Site:
    """The stretches that start at one place in a listing."""

    def __init__(self, listing: Listing, start: int, static_shapes: int) -> None:
        self.listing, self.start, self.static_shapes = listing, start, static_shapes
        self.keyed: frozenset[int] = frozenset()
        self._stretches: list[Stretch] = []
        self._chosen: dict[Signature, tuple[Stretch, list[int]]] = {}
        self._bound: dict[Any, Callable[[Sequence[Array]], list[Array]]] = {}

    def choose(self, types: Sequence[DType], arrays: Sequence[Array]) -> tuple[Signature, Stretch, list[int]]:
        """The oldest stretch that fits, so that a call's bits do not depend on the calls in between."""
        signature = signature_of(types, arrays, self.keyed)
        chosen = self._chosen.get(signature)
        while chosen is None:
            with _compiling:
                try:
                    signature = signature_of(types, arrays, self.keyed)
                    chosen = _remember(self._chosen, signature, self._find_or_compile(signature))
                except MoreKeys as more:
                    self.keyed = self.keyed.union(more.positions)
        return signature, *chosen

    def _find_or_compile(self, signature: Signature) -> tuple[Stretch, list[int]]:
        alike = [stretch for stretch in self._stretches if stretch.signature.kind == signature.kind]
        for stretch in alike:
            if (symbols := stretch.symbols_for(signature)) is not None:
                return stretch, symbols
        numbers = signature.numbers
        varying = [
            place
            for place, number in enumerate(numbers)
            if len(alike) >= self.static_shapes
            and (not self.static_shapes or any(other.signature.numbers[place] != number for other in alike))
        ]
        with _collector_paused():
            stretch = Stretch(self.listing, self.start, signature, varying)
        self._stretches[_MAX_STRETCHES - 1 :] = [stretch]
        symbols = stretch.symbols_for(signature)
        assert symbols is not None
        return stretch, symbols

    def run(
        self, types: Sequence[DType], arrays: Sequence[Array], lasting: set[int]
    ) -> tuple[Stretch, list[Array]]:
        """Calls are remembered only on the `lasting` resources, which the graph keeps alive anyway."""
        while True:
            signature, stretch, symbols = self.choose(types, arrays)
            resources = [
                id(a.item()) for dtype, a in zip(types, arrays, strict=True) if dtype is dtypes.resource
            ]
            call = self._bound.get(key := (signature, *resources))
            if call is None:
                call = stretch.complete(stretch.bind(symbols, arrays))
                if lasting.issuperset(resources):
                    _remember(self._bound, key, call)
            try:
                return stretch, call(arrays)
            except LayoutChanged:
                continue  # another thread reshaped a variable just now


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes many objects and frees few. Searching them for cycles would double its time."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def _remember(table: dict[Any, Any], key: Any, value: Any) -> Any:
    if len(table) >= _MAX_BINDINGS:
        table.clear()
    table[key] = value
    return value


class Executable:
    def __init__(self, graph: Graph, bound: Sequence[EagerTensor], static_shapes: int) -> None:
        self._listing = listing = Listing(graph, bound)
        self._site: Callable[[int], _Site] = functools.cache(
            lambda start: _Site(listing, start, static_shapes)
        )
        self._lasting = {id(handle._array.item()) for handle in listing.handles}
        self._host_step: Callable[[Op, Sequence[EagerTensor], Attrs], Sequence[Any]] = execute

    def runner(self, inputs: Sequence[EagerTensor], fixed_values: bool = False) -> Runner:
        """With `fixed_values`, later inputs also have the same shape and axis arguments."""
        listing, types = self._listing, [tensor.dtype for tensor in inputs]
        general: Runner = lambda *arrays: self._run([*map(EagerTensor, arrays, types)], None)
        site, alive = self._site(0), listing.alive(0)
        given = [*inputs, *listing.handles]
        tensors = [given[value] for value in alive]
        arrays = [tensor._array for tensor in tensors]
        with _public_errors():
            _, stretch, symbols = site.choose([tensor.dtype for tensor in tensors], arrays)
            if (
                stretch.stop < len(listing.ops)
                or (site.keyed and not fixed_values)
                or not stretch.is_plain
                or not {dtypes.resource, dtypes.variant}.isdisjoint(types)
            ):
                return general
            call = stretch.bind(symbols, arrays)
        return _direct(listing, stretch, call, general)

    def _run(self, inputs: Sequence[EagerTensor], visit: Callable[..., bool] | None) -> list[Array]:
        """`visit` sees each stretch before it runs, and may end the call."""
        listing = self._listing
        values = dict(enumerate([*inputs, *listing.handles]))
        at = 0
        with _public_errors():
            while True:
                tensors = [values[value] for value in listing.alive(at)]
                site, types, arrays = self._site(at), [t.dtype for t in tensors], [t._array for t in tensors]
                if visit is not None and not visit(*site.choose(types, arrays)[1:]):
                    return []
                stretch, results = site.run(types, arrays, self._lasting)
                values = dict(zip(stretch.results, map(EagerTensor, results, stretch.types), strict=True))
                at = stretch.stop
                if stretch.on_host:
                    op, needed, attrs, made, origin, _ = listing.ops[at]
                    given = [
                        values[value] if value in values else listing.constants[value] for value in needed
                    ]
                    try:
                        values.update(zip(made, self._host_step(op, given, attrs), strict=True))
                    except errors.OpError as error:
                        raise located(error, origin) from error.__cause__
                    at += 1
                if at == len(listing.ops):
                    return [
                        (values[v] if v in values else listing.constants[v])._array for v in listing.outputs
                    ]

    def explain(self, inputs: Sequence[EagerTensor]) -> Plan:
        steps: list[KernelStep | HostStep] = []
        prepared: list[KernelStep] = []
        arenas = [0]

        def visit(stretch: Stretch, symbols: Sequence[int]) -> bool:
            values = [*symbols, stretch.capacity]
            steps.extend(describe(stretch.program.main, values))
            prepared.extend(describe(stretch.program.preparation, ()))
            arenas.append(int(stretch.program.main.image(values)[Header.ARENA_BYTES]))
            if stretch.reason:
                steps.append(HostStep(self._listing.ops[stretch.stop].op.name, stretch.reason))
            return stretch.stop < len(self._listing.ops)

        # What follows a host step depends on its results, so all but the last stretch run, on copies.
        copies: dict[int, EagerTensor] = {}
        rehearsal = copy.copy(self)
        rehearsal._listing = copy.copy(self._listing)
        rehearsal._listing.handles = [_understudy(handle, copies) for handle in self._listing.handles]
        rehearsal._run([_understudy(tensor, copies) for tensor in inputs], visit)
        return Plan(tuple(steps), tuple(prepared), max(arenas))


def _understudy(tensor: EagerTensor, copies: dict[int, EagerTensor]) -> EagerTensor:
    """For a variable's handle, the handle of a copy."""
    variable = tensor._array.item() if tensor.dtype is dtypes.resource else None
    if not isinstance(variable, VariableBuffer) or variable.held is None or variable.array is None:
        return tensor
    if id(variable) not in copies:
        twin = VariableBuffer(variable.name, variable.held)
        twin.assign(variable.read())
        copies[id(variable)] = handle_of(twin)
    return copies[id(variable)]


def out_of_memory(fault: MemoryError) -> Exception:
    return errors.ResourceExhaustedError(None, None, f"Out of memory. {fault}")


@contextlib.contextmanager
def _public_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError as fault:
        raise out_of_memory(fault) from None


def _direct(listing: Listing, stretch: Stretch, call: Runner, general: Runner) -> Runner:
    """The shortest way from a graph's arguments to its outputs, when one program does it all."""
    alive = listing.alive(0)
    fixed = [handle._array for handle in listing.handles] + stretch.constants
    # Each output is one of the arguments, then `fixed`, then what the program gives.
    place = alive + list(
        range(listing.arguments + len(listing.handles), listing.arguments + len(fixed) + len(stretch.picks))
    )
    pick_of = {value: place[pick] for value, pick in zip(stretch.results, stretch.picks, strict=True)}
    passed = [alive[position] for position in stretch.passed]
    first = listing.arguments + len(fixed)
    plain = passed == list(range(listing.arguments)) and [pick_of.get(v) for v in listing.outputs] == list(
        range(first, first + len(listing.outputs))
    )

    def run(*arrays: Array) -> Sequence[Array]:
        try:
            if plain:
                return call(*arrays)
            available = [*arrays, *fixed, *call(*[arrays[position] for position in passed])]
        except LayoutChanged:
            return general(*arrays)
        except MemoryError as fault:
            raise out_of_memory(fault) from None
        return [
            available[pick_of[v]] if v in pick_of else listing.constants[v]._array for v in listing.outputs
        ]

    return run


def compile_graph(graph: Graph, bound: Sequence[EagerTensor] = ()) -> Executable:
    return Executable(graph, bound, STATIC_SHAPES)


@functools.lru_cache(maxsize=4096)
def _one_op(op: Op, types: tuple[DType, ...], attrs: tuple[tuple[str, Any], ...]) -> Executable:
    graph = Graph(op.name)
    inputs = [graph.add_argument(Spec(dtype, None)) for dtype in types]
    signature = op.signature
    outputs = [Spec(dtype, None) for dtype in signature.output_dtypes(signature.bind(types, dict(attrs)))]
    node = graph.add_node(op, inputs, dict(attrs), specs=outputs)
    graph.outputs, node.origin = node.outputs, None  # it serves every line that uses the op
    executable = Executable(graph, (), _STATIC_OP_SHAPES)
    executable._host_step = execute_on_host  # plain `execute` would come back here
    return executable


def compile_op(op: Op, inputs: Sequence[EagerTensor], attrs: Attrs) -> Runner:
    return _one_op(op, tuple(tensor.dtype for tensor in inputs), tuple(attrs.items())).runner(
        inputs, fixed_values=True
    )

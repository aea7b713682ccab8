"""Calling a graph: as one node in a trace, compiled when eager, and in two compiled halves under a tape."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rillet._src.core import dtypes
from rillet._src.core.backend import Runner, backend
from rillet._src.core.dims import UNKNOWN, BadInput, BadType, Dims
from rillet._src.core.dispatch import dispatch
from rillet._src.core.dtypes import DType
from rillet._src.core.op import Call, Op
from rillet._src.core.scope import Recorder, recording, thread
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.graph.graph import Graph, replay
from rillet._src.transforms import vspace
from rillet._src.transforms.forward import JvpGraph, Tangents, Undefined
from rillet._src.transforms.halves import Halves

if TYPE_CHECKING:
    from rillet._src.transforms.vspace import Gradient

SHAPES_PER_FUNCTION = 1024
"""A table of ready calls starts afresh at this size. The compiled code behind it stays."""


def call_graph(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Apply a finished graph to one tensor for each of `graph.inputs`."""
    if thread.scope.trace is not None:
        stateful = any(node.op.stateful for node in graph.nodes)
        attrs = {"f": graph, "Tout": [tensor.dtype for tensor in graph.outputs]}
        return dispatch(StatefulPartitionedCall if stateful else PartitionedCall, inputs, attrs)
    following = [recorder for recorder in thread.scope.recorders if recorder.follows(inputs)]
    return _run_recorded(graph, inputs, following) if following else _run(graph, inputs)


class Compiled:
    """A graph's executable, with its runners by the inputs' shapes. The graph fixes their dtypes."""

    def __init__(self, graph: Graph, bound: Sequence[Tensor] = ()) -> None:
        self.executable = backend().compile_graph(graph, [tensor._materialized() for tensor in bound])
        self._types = [tensor.dtype for tensor in graph.outputs]
        self._runners: dict[tuple[Any, ...], Runner] = {}

    def runner(self, inputs: Sequence[EagerTensor]) -> Runner:
        key = tuple([tensor._array.shape for tensor in inputs])
        runner = self._runners.get(key)
        if runner is None:
            if len(self._runners) >= SHAPES_PER_FUNCTION:
                self._runners.clear()
            runner = self._runners[key] = self.executable.runner(inputs)
        return runner

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = [tensor._materialized() for tensor in inputs]
        return [*map(EagerTensor, self.runner(values)(*[value._array for value in values]), self._types)]


def _run(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    compiled: Compiled = graph.derived.get(Compiled) or graph.derived.setdefault(Compiled, Compiled(graph))
    return compiled(inputs)


def _run_recorded(graph: Graph, inputs: Sequence[Tensor], following: Sequence[Recorder]) -> list[Tensor]:
    """Transform the graph for the innermost recorders, and call the result under the outer ones."""
    specs = [_refined(own._spec, given) for own, given in zip(graph.inputs, inputs, strict=True)]
    if isinstance(following[-1], Tangents):
        return _run_with_tangents(graph, inputs, specs, following[-1])
    tapes = [*itertools.takewhile(lambda recorder: not isinstance(recorder, Tangents), following[::-1])]
    watched = tuple([any(tape.follows((tensor,)) for tape in tapes) for tensor in inputs])
    key = "halves", watched, tuple(map(_layout, specs))
    if key not in graph.derived:
        try:
            graph.derived[key] = Halves(graph, specs, watched)
        except LookupError:
            graph.derived[key] = None
    halves = graph.derived[key]
    if halves is None:
        return replay(graph, inputs)  # op by op, a missing derivative matters only if backprop reaches it
    if len(tapes) == len(following):
        outputs = _run(halves.forward, inputs)
    else:
        outputs = _call_outside(tapes[-1], halves.forward, inputs)
    for tape in tapes:
        tape.record(_ForwardHalf, inputs, {"halves": halves}, outputs)
    return outputs[: len(graph.outputs)]


def _run_with_tangents(
    graph: Graph, inputs: Sequence[Tensor], specs: Sequence[Spec], accumulator: Tangents
) -> list[Tensor]:
    tangents = [accumulator.tangent(tensor) for tensor in inputs]
    pattern = tuple([t if isinstance(t, Undefined) else t is not None for t in tangents])
    key = "jvp", pattern, tuple(map(_layout, specs))
    jvp: JvpGraph = graph.derived.get(key) or graph.derived.setdefault(key, JvpGraph(graph, specs, pattern))
    results = _call_outside(
        accumulator, jvp.graph, [*inputs, *(t for t in tangents if isinstance(t, Tensor))]
    )
    for output, tangent in jvp.split(results):
        accumulator.set_tangent(output, tangent)
    return results[: len(graph.outputs)]


def _call_outside(recorder: Recorder, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    recorders = thread.scope.recorders
    with recording(recorders[: recorders.index(recorder)]):
        return call_graph(graph, [*inputs, *graph.captured])


def _refined(declared: Spec, given: Tensor) -> Spec:
    """An input with its rank or its variable's shape filled in: derivatives need them more than ops do."""
    if declared.dtype is dtypes.resource:
        return given._spec
    if declared.extents is None:
        return Spec(declared.dtype, (UNKNOWN,) * given._spec.rank)
    return declared


def _layout(spec: Spec) -> Dims | None:
    return (spec.held or spec).extents


def _backward_half(call: Call, *upstream: Tensor | None) -> list[Gradient | None]:
    halves: Halves = call.attrs["halves"]
    backward = halves.backward([at for at, seed in enumerate(upstream) if seed is not None], call.needs)
    gradients: list[Gradient | None] = [None] * len(call.inputs)
    if backward.reached:
        known = [*call.inputs, *call.outputs]
        seeds = [
            vspace.zeros_for(call.outputs[at]) if (seed := upstream[at]) is None else seed
            for at in backward.seeded
        ]
        saved = [
            tensor if isinstance(tensor, EagerTensor) else known[halves.positions[id(tensor)]]
            for tensor in backward.graph.captured
        ]
        results = backward.structure.unflatten(call_graph(backward.graph, [*seeds, *saved]))
        for at, gradient in zip(backward.reached, results, strict=True):
            gradients[at] = gradient
    return gradients


@dataclasses.dataclass(eq=False, repr=False)
class _RecordedOnly(Op):
    """An op that only tapes see. No graph holds it, so it stays out of the table."""

    def __post_init__(self) -> None:
        pass


_ForwardHalf = _RecordedOnly("ForwardHalf", "->", vjp=_backward_half)


def _rule(args: list[Spec], f: Any, Tout: Sequence[DType], **hints: Any) -> list[Spec]:
    if not isinstance(f, Graph):
        raise BadType(f"needs f to be a function's graph, got {f!r}")
    for what, own, given in ("inputs", f.inputs, [a.dtype for a in args]), ("outputs", f.outputs, list(Tout)):
        if (wanted := [tensor.dtype for tensor in own]) != given:
            raise BadType(f"needs the {what} of {f.name}, of dtypes {wanted}, got {given}")
    for declared, argument in zip(f.inputs, args, strict=True):
        if not declared.shape.is_compatible_with(argument.shape):
            raise BadInput(
                f"needs {declared.name} of {f.name} of shape {declared.shape}, got {argument.shape}"
            )
    return [tensor._spec for tensor in f.outputs]


def _kernel(args: list[Array], f: Graph, **hints: Any) -> list[Array]:
    inputs = [EagerTensor(array, own.dtype) for array, own in zip(args, f.inputs, strict=True)]
    return [tensor._materialized()._array for tensor in _run(f, inputs)]


def _formula(args: list[Tensor], f: Graph, **hints: Any) -> list[Tensor]:
    return call_graph(f, args) if thread.scope.trace is None else replay(f, args)


def _call_op(name: str, stateful: bool) -> Op:
    return Op(
        name,
        "args: Tin -> output: Tout; Tin: list(type); Tout: list(type); f: func; config: string = '';"
        "config_proto: string = ''; executor_type: string = ''",
        rule=_rule,
        any_rank=True,
        kernel=_kernel,
        formula=_formula,
        stateful=stateful,
        callee="f",
    )


PartitionedCall = _call_op("PartitionedCall", stateful=False)
StatefulPartitionedCall = _call_op("StatefulPartitionedCall", stateful=True)

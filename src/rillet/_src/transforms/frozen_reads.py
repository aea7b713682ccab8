"""Reading a variable once, before a loop or a branch that does not write it.

The backward pass then has the value that the forward pass saw, without a copy for every iteration.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rillet._src.core import dtypes
from rillet._src.core.dispatch import dispatch
from rillet._src.core.inference import apply
from rillet._src.core.op import Op
from rillet._src.core.scope import tracing
from rillet._src.core.signature import Attrs
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.graph.graph import Graph, GraphTensor, graphs_of, replay
from rillet._src.ops.variable_ops import ReadVariableOp, ResourceGather
from rillet._src.transforms import branches, loops
from rillet._src.transforms.subgraphs import Subgraph, source_of, unchanged

_ANY = -1
"""In place of an input's position: a variable that cannot be told."""


def _accesses(op: Op, attrs: Attrs) -> tuple[set[int], set[int]]:
    """Which of the inputs of an op's graphs are handles that it reads, and which it may write."""
    reads: set[int] = set()
    writes: set[int] = set()
    for graph in graphs_of(op, attrs):
        steady = unchanged(attrs["body"]) if "body" in attrs else [True] * len(graph.inputs)
        position = {id(tensor): at for at, tensor in enumerate(graph.inputs) if steady[at]}
        for node in graph.live_nodes():
            if not node.op.stateful:
                continue
            places = [position.get(id(source_of(tensor)), _ANY) for tensor in node.inputs]
            if inner := graphs_of(node.op, node.attrs):
                places = [*places[len(places) - len(inner[0].inputs) :], _ANY]
                for own, found in zip((reads, writes), _accesses(node.op, node.attrs), strict=True):
                    own.update(places[at] for at in found)
            elif node.op is ReadVariableOp or node.op is ResourceGather:
                reads.add(places[0])
            else:
                handles = [
                    at for at, x in zip(places, node.inputs, strict=True) if x.dtype is dtypes.resource
                ]
                writes.update(handles or ([] if node.op.lower else [_ANY]))  # Python could do anything
    return reads - {_ANY}, writes


def _resource_behind(handle: Tensor) -> Any:
    """What a handle refers to, if that is the same in every call."""
    while isinstance(handle, GraphTensor):
        graph = handle.graph
        outside = dict(zip(map(id, graph.inputs[len(graph.arguments) :]), graph.captured, strict=True))
        if id(handle) not in outside:
            return None
        handle = outside[id(handle)]
    return handle._array.item() if isinstance(handle, EagerTensor) else None


def _are_distinct(a: Tensor, b: Tensor) -> bool:
    first, second = a._spec.held, b._spec.held
    if (
        first
        and second
        and (first.dtype is not second.dtype or not first.shape.is_compatible_with(second.shape))
    ):
        return True
    resources = _resource_behind(a), _resource_behind(b)
    return None not in resources and resources[0] is not resources[1]


class _WithValues(Subgraph):
    """A copy of a graph with more arguments: the values of the handles at some positions."""

    def __init__(self, source: Graph, values: Mapping[int, Tensor], returns_them: bool) -> None:
        super().__init__(source.name)
        self.outer = None
        inputs = [self.add_argument(tensor._spec) for tensor in source.inputs]
        self._values = {id(inputs[at]): self.add_argument(value._spec) for at, value in values.items()}
        with tracing(self):
            self.outputs = [*map(self.capture, replay(source, inputs))]
        self.outputs += self._values.values() if returns_them else ()

    def process(self, op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        own = [id(source_of(tensor)) if isinstance(tensor, GraphTensor) else 0 for tensor in inputs]
        known = {at: self._values[key] for at, key in enumerate(own) if key in self._values}
        if known and op.stateful:
            if op is ReadVariableOp:
                return [known[0]]
            if op.formula is not None and (op.callee is not None or op is ResourceGather):
                return apply(op, op.formula, inputs, attrs)
            if graphs_of(op, attrs) and (outputs := _with_values(op, inputs, attrs, known)) is not None:
                return outputs
        return super().process(op, inputs, attrs)


def _with_values(
    op: Op, inputs: Sequence[Tensor], attrs: Attrs, values: Mapping[int, Tensor]
) -> list[Tensor] | None:
    """Apply a loop or a branch, given the values of some of its inputs. None if it reads none of them."""
    graphs = graphs_of(op, attrs)
    skipped = len(inputs) - len(graphs[0].inputs)
    used = {at: values[at + skipped] for at in sorted(_accesses(op, attrs)[0]) if at + skipped in values}
    if not used:
        return None
    extended = [*inputs, *used.values()]
    if "body" in attrs:
        cond, body = (_WithValues(attrs[name], used, name == "body") for name in ("cond", "body"))
        return loops.apply_loop(cond, body, extended)[: len(inputs)]
    return branches.apply_like(
        attrs, extended, [_WithValues(g, used, False) for g in branches.branches_of(attrs)]
    )


def with_reads_first(op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor] | None:
    """Apply a loop or a branch after reading the variables that it leaves alone. None if there are none."""
    reads, writes = _accesses(op, attrs) if op.stateful else (set(), set())
    if not reads or _ANY in writes:
        return None
    skipped = len(inputs) - len(graphs_of(op, attrs)[0].inputs)
    handles, values = inputs[skipped:], {}
    for at in sorted(reads):
        held = handles[at]._spec.held
        if held is not None and all(_are_distinct(handles[at], handles[other]) for other in writes):
            values[at + skipped] = dispatch(ReadVariableOp, [handles[at]], {"dtype": held.dtype})[0]
    return _with_values(op, inputs, attrs, values)

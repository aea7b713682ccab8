"""Loops and branches without the outputs that nothing uses, and so without the work behind those."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from rillet._src.core.op import Narrowed
from rillet._src.core.signature import Attrs
from rillet._src.graph.graph import Graph, GraphTensor, Node, has_effects


class _Needs:
    """What some outputs of a graph need, together with its effects."""

    def __init__(self, graph: Graph, outputs: Sequence[int]) -> None:
        self._graph, self._outputs = graph, outputs
        self._steps: list[tuple[Node, Narrowed]] = []
        used = {id(graph.outputs[at]) for at in outputs}
        for node in reversed(graph.live_nodes()):
            wanted = [at for at, tensor in enumerate(node.outputs) if id(tensor) in used]
            if wanted or id(node) in used or has_effects(node):
                whole = Narrowed(range(len(node.inputs)), node.attrs, range(len(node.outputs)))
                step = node.op.narrow(node.attrs, wanted) if node.op.narrow else whole
                self._steps.append((node, step))
                used.update(id(node.inputs[at]) for at in step.inputs)
                used.update(map(id, node.control))
        self.inputs = {at for at, tensor in enumerate(graph.inputs) if id(tensor) in used}

    def as_graph(self, inputs: Sequence[int]) -> Graph:
        graph, given = Graph(self._graph.name), self._graph.inputs
        copies: dict[int, GraphTensor] = {id(given[at]): graph.add_argument(given[at]._spec) for at in inputs}
        nodes: dict[Node, Node] = {}
        for node, step in reversed(self._steps):
            operands = [copies[id(node.inputs[at])] for at in step.inputs]
            outputs = [node.outputs[at] for at in step.outputs]
            copy = nodes[node] = graph.add_node(
                node.op, operands, step.attrs, node.name, [t._spec for t in outputs]
            )
            copy.origin, copy.control = node.origin, [nodes[n] for n in node.control if n in nodes]
            copies.update(zip(map(id, outputs), copy.outputs, strict=True))
        graph.outputs = [copies[id(self._graph.outputs[at])] for at in self._outputs]
        return graph


def _picked(values: Sequence[object], positions: Sequence[int]) -> tuple[object, ...]:
    return tuple(values[at] for at in positions) if values else ()


def narrow_loop(attrs: Attrs, wanted: Collection[int]) -> Narrowed:
    cond, body = attrs["cond"], attrs["body"]
    key = "narrowed", cond, frozenset(wanted)
    if key not in body.derived:
        test = _Needs(cond, [0])
        kept = sorted({*wanted, *test.inputs})
        while not (step := _Needs(body, kept)).inputs.issubset(kept):
            kept = sorted({*kept, *step.inputs})
        whole = len(kept) == len(body.outputs)
        body.derived[key] = kept, {} if whole else {"cond": test.as_graph(kept), "body": step.as_graph(kept)}
    kept, graphs = body.derived[key]
    return Narrowed(kept, {**attrs, **graphs, "output_shapes": _picked(attrs["output_shapes"], kept)}, kept)


def branches_of(attrs: Attrs) -> Sequence[Graph]:
    graphs: Sequence[Graph] = attrs.get("branches") or (attrs["then_branch"], attrs["else_branch"])
    return graphs


def with_branches(attrs: Attrs, graphs: Sequence[Graph]) -> dict[str, object]:
    """The attributes of the same kind of op for other graphs."""
    named = {"branches": tuple(graphs)} if "branches" in attrs else dict(zip(_SIDES, graphs, strict=True))
    return {**named, "Tout": tuple(tensor.dtype for tensor in graphs[0].outputs), "output_shapes": ()}


_SIDES = "then_branch", "else_branch"


def narrow_branches(attrs: Attrs, wanted: Collection[int]) -> Narrowed:
    graphs, outputs = branches_of(attrs), sorted(wanted)
    key = "narrowed", *graphs[1:], frozenset(wanted)
    if key not in graphs[0].derived:
        needs = [_Needs(graph, outputs) for graph in graphs]
        kept = sorted(set().union(*(need.inputs for need in needs)))
        whole = (len(kept), len(outputs)) == (len(graphs[0].inputs), len(graphs[0].outputs))
        graphs[0].derived[key] = kept, None if whole else [need.as_graph(kept) for need in needs]
    kept, narrowed = graphs[0].derived[key]
    changed = {
        **with_branches(attrs, narrowed or graphs),
        "output_shapes": _picked(attrs["output_shapes"], outputs),
    }
    return Narrowed([0, *(at + 1 for at in kept)], changed, outputs)

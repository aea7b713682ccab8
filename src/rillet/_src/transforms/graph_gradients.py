"""`tf.gradients` and `tf.hessians`: a tape filled in afterwards, from the graph that is being traced."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rillet._src.core.dispatch import dispatch, expands_when_followed
from rillet._src.core.scope import thread, tracing
from rillet._src.core.tensor import Tensor
from rillet._src.graph.graph import Graph, Node
from rillet._src.ops import views
from rillet._src.transforms import vspace
from rillet._src.transforms.backprop import Record, UnconnectedGradients
from rillet._src.transforms.tape import GradientTape, seeds_for


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _tape_of_graph(sources: Sequence[Any], caller: str) -> GradientTape:
    """A tape that seems to have watched `sources` since tracing began."""
    trace = thread.scope.trace
    if not isinstance(trace, Graph):
        raise RuntimeError(f"tf.{caller} works only inside a tf.function. Use a tf.GradientTape.")
    graphs = [trace]
    while isinstance(graphs[0].outer, Graph):
        graphs.insert(0, graphs[0].outer)
    tape = GradientTape(persistent=True)
    tape.watch(list(sources))
    for graph in graphs:
        _record_graph(graph, tape)
    return tape


def _record_graph(graph: Graph, record: Record) -> None:
    originals = dict(zip(map(id, graph.inputs[len(graph.arguments) :]), graph.captured, strict=True))
    nodes, graph.nodes = graph.nodes, []
    for at, node in enumerate(nodes):
        inputs = [originals.get(id(tensor), tensor) for tensor in node.inputs]
        followed = record.follows(inputs)
        if followed and (node.op.prepare or expands_when_followed(node.op)):
            try:
                _expand_in_place(node, inputs, record)
            except BaseException:
                graph.nodes += nodes[at:]
                raise
        else:
            graph.nodes.append(node)
            if followed:
                record.record(node.op, inputs, node.attrs, node.outputs)


def _expand_in_place(node: Node, inputs: Sequence[Tensor], record: Record) -> None:
    """Replace a call or a composite with its parts. To run it again for the tape could repeat effects."""
    graph = node.graph
    with tracing(graph):
        thread.scope.add(record)
        results = dispatch(node.op, inputs, node.attrs)
    for output, result in zip(node.outputs, results, strict=True):
        output.op, output.value_index = graph.add_node(views.Identity, [graph.capture(result)], {}), 0
        output.op.outputs = [output]
        if record.follows([result]):
            record.record(views.Identity, [result], {}, [output])


def gradients(
    ys: Any,
    xs: Any,
    grad_ys: Any = None,
    name: str = "gradients",
    gate_gradients: bool = False,
    aggregation_method: Any = None,
    stop_gradients: Any = None,
    unconnected_gradients: UnconnectedGradients | str = UnconnectedGradients.NONE,
) -> list[Any]:
    """Inside a `tf.function`, the gradient of the sum of `ys` with respect to each of `xs`."""
    zeros = UnconnectedGradients(unconnected_gradients) is UnconnectedGradients.ZERO
    sources = [vspace.as_tracked(x, "xs") for x in _as_list(xs)]
    tape = _tape_of_graph(_as_list(xs), "gradients")
    seeds = seeds_for(_as_list(ys), None if grad_ys is None else _as_list(grad_ys), "grad_ys")
    constants = [] if stop_gradients is None else _as_list(stop_gradients)
    stops = {id(vspace.as_tracked(tensor, "stop_gradients")) for tensor in constants}
    found = tape.backward(seeds, sources, consume=True, stops=stops)
    return [vspace.zeros_for(x) if g is None and zeros else g for x, g in zip(sources, found, strict=True)]


def hessians(
    ys: Any, xs: Any, gate_gradients: bool = False, aggregation_method: Any = None, name: str = "hessians"
) -> list[Tensor]:
    """Inside a `tf.function`, the second derivatives of the sum of `ys` with respect to each of `xs`."""
    sources = _as_list(xs)
    inner = _tape_of_graph(sources, "hessians")
    slopes = [*map(views.Identity, inner.gradient(_as_list(ys), sources, unconnected_gradients="zero"))]
    outer = _tape_of_graph(sources, "hessians")
    return [outer.jacobian(slope, x, "zero") for slope, x in zip(slopes, sources, strict=True)]

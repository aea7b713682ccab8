"""A node that carries its own backward function.

It is an IdentityN of the results, of the sources that they are differentiated by, and of whatever else the
backward function reads. So it costs nothing to run, and a replay hands that function the replayed tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from rillet._src.core import nest
from rillet._src.core.convert import as_tensor
from rillet._src.core.dispatch import dispatch
from rillet._src.core.op import Call, Op
from rillet._src.core.scope import recording, thread, tracing
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.graph.graph import Graph, replay
from rillet._src.ops import reductions, shapes, views
from rillet._src.transforms import forward, vspace
from rillet._src.transforms.vspace import Gradient

if TYPE_CHECKING:
    from rillet._src.ops.batch import Batch

Gradients: TypeAlias = Sequence[Gradient | None]
Backward: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]], Gradients]
"""From the results' gradients, the sources and the other tensors that it reads to the sources' gradients."""


def carrier(results: int, sources: int, backward: Backward) -> Op:
    """The op for this many results and sources, which any tensors that `backward` reads follow."""
    end = results + sources

    def vjp(call: Call, *upstream: Tensor | None) -> list[Gradient | None]:
        gradients: list[Gradient | None] = [None] * len(call.inputs)
        if any(call.needs[results:end]):
            pairs = zip(call.inputs[:results], upstream, strict=False)
            filled = [vspace.zeros_for(result) if given is None else given for result, given in pairs]
            gradients[results:end] = backward(filled, call.inputs[results:end], call.inputs[end:])
        return gradients

    def jvp(call: Call, *tangents: Tensor | None) -> list[Tensor | None]:
        found = forward.transposed(vjp, call._replace(outputs=call.outputs[:results]), tangents)
        return found + [None] * (len(call.outputs) - results)

    def batch(B: Batch, inputs: list[Tensor]) -> list[Tensor]:
        varies = [*map(B.varies, inputs[results:])]
        others = [B.stacked(x) if B.varies(x) else x for x in inputs[results:]]
        batched = carrier(results, sources, functools.partial(_for_each_example, backward, varies))
        outputs = dispatch(batched, [*map(B.stacked, inputs[:results]), *others], {})
        return [*outputs[:results], *(x if B.varies(x) else B.shared(x) for x in inputs[results:])]

    op = views.IdentityN.with_gradient(vjp, range(results, end))
    op.jvp, op.batch = jvp, batch
    return op


def _for_each_example(
    backward: Backward,
    varies: Sequence[bool],
    upstream: Sequence[Tensor],
    sources: Sequence[Tensor],
    saved: Sequence[Tensor],
) -> Gradients:
    """`backward` on stacked examples. A source that they share gets the sum of their gradients."""
    from rillet._src.ops.batch import Example
    from rillet._src.transforms.batching import Fallback, vectorize

    given = [Example(x) if stacked else x for x, stacked in zip((*sources, *saved), varies, strict=True)]
    seeds = [*map(Example, upstream)]
    graph = Graph("custom_gradient", thread.scope.trace)
    own_seeds, own = ([graph.add_argument(x._spec) for x in group] for group in (seeds, given))
    with tracing(graph):
        gradients = backward(own_seeds, own[: len(sources)], own[len(sources) :])
        graph.outputs = [graph.capture(as_tensor(g)) for g in gradients if g is not None]
    size = shapes.extent(upstream[0], 0)
    rows = iter(vectorize(graph, [*seeds, *given, *graph.captured], size, Fallback()))
    return [
        None if gradient is None else next(rows) if stacked else reductions.Sum(next(rows), 0)
        for gradient, stacked in zip(gradients, varies, strict=False)
    ]


def with_backward(
    results: Sequence[Tensor],
    sources: Sequence[Tensor],
    function: Callable[[Sequence[Tensor]], Gradients],
    origin: object = None,
) -> list[Tensor]:
    """Copies of `results` whose gradients go to `sources` by `function`, and by no other way.

    `function` may close over any tensor. `origin` identifies the user's code, if that could call itself.
    """
    if not results:
        return []
    trace = thread.scope.trace
    reads: Sequence[Tensor] = ()
    backward: Backward = lambda upstream, sources, saved: function(upstream)
    if isinstance(trace, Graph):
        backward = traced = _Traced(trace, results, function, origin)
        reads = traced.reads
    op = carrier(len(results), len(sources), backward)
    inputs = [*results, *sources, *reads]
    if trace is not None:
        return dispatch(op, inputs, {})[: len(results)]
    with recording(()):  # the op of the table has its plans ready
        outputs = dispatch(views.IdentityN, inputs, {})
    for recorder in thread.scope.recorders:
        if recorder.follows(inputs):
            recorder.record(op, inputs, {}, outputs)
    return outputs[: len(results)]


class _BackwardGraph(Graph):
    origin: object


class _Traced:
    """A backward function as a graph. If tracing it fails, that is reported when the gradient is needed."""

    def __init__(
        self,
        outer: Graph,
        results: Sequence[Tensor],
        function: Callable[[Sequence[Tensor]], Gradients],
        origin: object,
    ) -> None:
        self._graph = graph = _BackwardGraph("custom_gradient", outer)
        graph.origin = origin
        for result in results:
            graph.add_argument(vspace.vector_spec(result))
        self._function = function
        if origin is not None and _is_within_backward_of(outer, origin):
            # To trace it now might never end. Until it is needed, it could read anything here.
            stand_ins = set(map(id, outer.inputs[len(outer.arguments) :]))
            made = [tensor for node in outer.nodes for tensor in node.outputs if id(tensor) not in stand_ins]
            self.reads = [*outer.captured, *made]
        else:
            self.reads = [] if isinstance(self._outcome, Exception) else list(graph.captured)

    @functools.cached_property
    def _outcome(self) -> tuple[list[int], nest.Structure] | Exception:
        """Which sources get a gradient, and how the graph's outputs make up those."""
        graph = self._graph
        try:
            with tracing(graph):
                gradients = self._function(graph.arguments)
            self._count = len(gradients)
            found = {at: gradient for at, gradient in enumerate(gradients) if gradient is not None}
            leaves, structure = nest.flatten_with_structure(list(found.values()), expand_composites=True)
            graph.outputs = [graph.capture(leaf) for leaf in leaves]
        except Exception as error:
            return error
        return list(found), structure

    def __call__(
        self, upstream: Sequence[Tensor], sources: Sequence[Tensor], saved: Sequence[Tensor]
    ) -> Gradients:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        reached, structure = self._outcome
        replayed = dict(zip(map(id, self.reads), saved, strict=True))
        captured = [replayed.get(id(tensor), tensor) for tensor in self._graph.captured]
        for tensor in self._graph.captured:
            if id(tensor) not in replayed and not isinstance(tensor, EagerTensor):
                raise LookupError(
                    f"A custom gradient that calls itself reads {tensor!r} from outside. "
                    "Pass that tensor as an argument."
                )
        gradients: list[Any] = [None] * self._count
        outputs = structure.unflatten(replay(self._graph, [*upstream, *captured]))
        for at, gradient in zip(reached, outputs, strict=True):
            gradients[at] = gradient
        return gradients


def _is_within_backward_of(graph: object, origin: object) -> bool:
    while isinstance(graph, Graph):
        if isinstance(graph, _BackwardGraph) and graph.origin is origin:
            return True
        graph = graph.outer
    return False

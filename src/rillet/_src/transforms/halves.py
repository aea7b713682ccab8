"""A graph split for a tape outside it: a forward half that also returns what the backward half reads.

Both halves are plain graphs, and the saved values are plain outputs that can receive gradients. So an
outer tape splits the backward half in turn, to any order.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from rillet._src.core import dtypes, nest
from rillet._src.core.scope import thread, tracing
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.graph.graph import Const, Graph, GraphTensor, replay
from rillet._src.transforms.backprop import Record
from rillet._src.transforms.vspace import vector_spec

Mask = tuple[bool, ...]


class Backward(NamedTuple):
    graph: Graph
    """Its arguments are gradients of the forward half's outputs, and it captures that half's tensors."""
    seeded: Sequence[int]
    """Which output each argument is the gradient of."""
    structure: nest.Structure
    """Of the result: one tensor or `IndexedSlices` per input in `reached`."""
    reached: Sequence[int]


class _BackwardGraph(Graph):
    def capture(self, tensor: Tensor) -> GraphTensor:
        # Constants are written again, which is cheaper than saving them and lets the compiler fold them.
        if isinstance(tensor, EagerTensor) and tensor.dtype is not dtypes.resource:
            return self.constant(tensor)
        if isinstance(tensor, GraphTensor) and tensor.graph is not self and tensor.op.op is Const:
            return self.constant(tensor.op.attrs["value"])
        return super().capture(tensor)


class Halves:
    """Raises LookupError if a derivative between the watched inputs and the outputs refuses to be built."""

    def __init__(self, graph: Graph, specs: Sequence[Spec], watched: Mask) -> None:
        self.forward = forward = Graph(f"forward_{graph.name}")
        self._record = Record()
        self._watched = watched
        arguments = [forward.add_argument(spec) for spec in specs]
        for argument, wanted in zip(arguments, watched, strict=True):
            if wanted:
                self._record.track(argument)
        with tracing(forward):
            thread.scope.add(self._record)
            forward.outputs = [forward.capture(tensor) for tensor in replay(graph, arguments)]
        self.positions = {id(tensor): at for at, tensor in enumerate([*arguments, *forward.outputs])}
        """Where a tensor of the forward half is among its arguments and then its outputs."""

        self._backwards: dict[tuple[tuple[int, ...], Mask], Backward] = {}
        dead_ends = self._record.dead_ends()  # each is an error only for a backward half that reaches it
        while True:  # saved values may get gradients too, whose own way back may need more of them
            self._general = self._trace_backward(range(len(forward.outputs)), watched, dead_ends)
            if not dead_ends:  # the first round's is the half that a plain gradient wants
                self._backwards[tuple(self._general.seeded), watched] = self._general
            unsaved = self._unsaved(self._general)
            if not unsaved:
                break
            for tensor in unsaved:
                self.positions[id(tensor)] = len(arguments) + len(forward.outputs)
                forward.outputs.append(forward.capture(tensor))

    def backward(self, seeded: Sequence[int], needs: Sequence[bool]) -> Backward:
        """The half that takes gradients of these outputs, and possibly of others, to these inputs."""
        key = tuple(seeded), tuple(a and b for a, b in zip(needs, self._watched, strict=True))
        if key not in self._backwards:
            exact = self._trace_backward(*key)
            self._backwards[key] = self._general if self._unsaved(exact) else exact
        return self._backwards[key]

    def _unsaved(self, backward: Backward) -> list[Tensor]:
        captured = backward.graph.captured
        return [x for x in captured if id(x) not in self.positions and not isinstance(x, EagerTensor)]

    def _trace_backward(self, outputs: Sequence[int], needs: Mask, stops: Container[int] = ()) -> Backward:
        forward = self.forward
        graph = _BackwardGraph(forward.name.replace("forward", "backward", 1), forward)
        seeded = [at for at in outputs if self._record.follows([forward.outputs[at]])]
        seeds = [(y, graph.add_argument(vector_spec(y))) for y in (forward.outputs[at] for at in seeded)]
        needed = [at for at, wanted in enumerate(needs) if wanted]
        with tracing(graph):
            sources = [forward.arguments[at] for at in needed]
            gradients = self._record.backward(seeds, sources, consume=False, stops=stops)
        found = {at: gradient for at, gradient in zip(needed, gradients, strict=True) if gradient is not None}
        leaves, structure = nest.flatten_with_structure(list(found.values()), expand_composites=True)
        graph.outputs = [graph.capture(leaf) for leaf in leaves]
        return Backward(graph, seeded, structure, list(found))

"""How the backward graph of a branch or a loop body gets the values of its forward graph.

Each is computed again if that is safe and cheap, and otherwise popped from a list that the forward graph
pushed it on. The forward op offers all such lists before anybody asks for a gradient, so that tapes outside
it see them and it never runs twice. The lists that no gradient used are pruned when the graph is compiled.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import is_static
from rillet._src.core.op import Op
from rillet._src.core.scope import thread, tracing
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import Tensor
from rillet._src.graph.graph import Graph, GraphTensor, Node, replay
from rillet._src.ops import creation, lists, shapes, variable_ops, views
from rillet._src.transforms import vspace
from rillet._src.transforms.backprop import Record
from rillet._src.transforms.subgraphs import Subgraph, is_small_constant


def has_gradient(spec: Spec) -> bool:
    """Whether it is a floating-point value, or a variable or list of those."""
    while spec.held is not None:
        spec = spec.held
    return spec.dtype in vspace.DIFFERENTIABLE


def is_taped(inputs: Sequence[Tensor]) -> bool:
    """Whether a tape follows an op on these inputs, and not just forward accumulators."""
    return any(
        isinstance(recorder, Record) and recorder.follows(inputs) for recorder in thread.scope.recorders
    )


def value_of(tensor: Tensor) -> Tensor:
    """The tensor, or for a handle something of its variable's dtype and shape."""
    if tensor.dtype is not dtypes.resource:
        return tensor
    spec = vspace.vector_spec(tensor)
    if is_static(spec.extents):  # a read would make a backward graph stateful
        return creation.Fill(lists.shape_argument(spec.extents), as_tensor(0, spec.dtype))  # type: ignore[no-any-return]
    return variable_ops.ReadVariableOp(tensor, dtype=spec.dtype)  # type: ignore[no-any-return]


def zeros_for(tensor: Tensor) -> Tensor:
    return vspace.zeros_for(value_of(tensor))


class Recording:
    """A copy of a graph, made under a tape that watched all of its inputs."""

    def __init__(self, source: Graph) -> None:
        self.graph = graph = Subgraph(source.name)
        graph.outer = None
        graph.derived[Recording] = self
        self.record = Record()
        inputs = [self.add_argument(tensor._spec) for tensor in source.inputs]
        with self.extending():
            graph.outputs = [*map(graph.capture, replay(source, inputs))]
        self.lists: dict[int, int] = {}
        """For each saved tensor, by id, which output of the op is its list."""
        self.lengths: dict[int, Tensor] = {}
        """For each saved list, by id, its length: most derivatives want no more of it."""

    def add_argument(self, spec: Spec) -> GraphTensor:
        argument = self.graph.add_argument(spec)
        if has_gradient(spec):
            self.record.track(argument)
        return argument

    @contextlib.contextmanager
    def extending(self) -> Iterator[None]:
        with tracing(self.graph):
            thread.scope.add(self.record)
            yield

    def with_lengths(self, tensors: Sequence[GraphTensor]) -> list[Tensor]:
        """What to save for the sake of these tensors."""
        saved: list[Tensor] = [tensor for tensor in tensors if not is_small_constant(tensor)]
        with self.extending():
            self.lengths = {id(t): lists.TensorListLength(t) for t in saved if t.dtype is dtypes.variant}
        return [*saved, *self.lengths.values()]


_READ_ONLY_THE_SHAPE = (creation.ZerosLike, creation.OnesLike, shapes.Shape, shapes.Size, shapes.Rank)


class Backward(Subgraph):
    """A graph in which the tensors of a `Recording` can be used.

    `inputs` and `outputs` are the forward op's. `pop` takes a saved value from one of those outputs.
    """

    def __init__(
        self,
        forward: Recording,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        pop: Callable[[Backward, Tensor, Spec], Tensor],
    ) -> None:
        super().__init__(f"{forward.graph.name}_gradient")
        self.outer = forward.graph
        self._forward, self._outputs, self._pop = forward, outputs, pop
        self._outside = dict(zip(map(id, forward.graph.inputs), inputs, strict=True))
        self._known: dict[int, GraphTensor] = {}

    def _is_inside(self, graph: Graph) -> bool:
        return True

    def gradients(
        self, seeds: Sequence[tuple[int, Tensor]], sources: Sequence[int]
    ) -> list[vspace.Gradient | None]:
        """From gradients of the forward graph's outputs to those of its inputs, both by position."""
        graph = self._forward.graph
        inputs = graph.inputs
        with tracing(self):
            targets = [(graph.outputs[at], seed) for at, seed in seeds]
            return self._forward.record.backward(targets, [inputs[at] for at in sources], consume=False)

    def process(self, op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        if op is lists.TensorListLength and id(inputs[0]) in self._forward.lengths:
            return [self.capture(self._forward.lengths[id(inputs[0])])]
        if op in _READ_ONLY_THE_SHAPE and self._is_forward(x := inputs[0]):
            extents = x._spec.extents
            if x.dtype in vspace.INEXACT and is_static(extents):
                with tracing(self):
                    zero = as_tensor(np.zeros((), x.dtype.numpy))
                    inputs = [views.BroadcastTo(zero, shapes.shape_of(x))]
        return super().process(op, inputs, attrs)

    def _is_forward(self, tensor: Tensor) -> bool:
        return isinstance(tensor, GraphTensor) and tensor.graph is self._forward.graph

    def capture(self, tensor: Tensor) -> GraphTensor:
        if not isinstance(tensor, GraphTensor) or not self._is_forward(tensor):
            return super().capture(tensor)
        known, pending = self._known, [tensor]
        while pending:
            wanted = pending.pop()
            if id(wanted) in known:
                continue
            if is_small_constant(wanted):
                known[id(wanted)] = super().capture(wanted)
            elif id(wanted) in self._forward.lists:
                with tracing(self):
                    item = self._pop(self, self._outputs[self._forward.lists[id(wanted)]], wanted._spec)
                known[id(wanted)] = super().capture(item)
                known[id(wanted)]._spec = wanted._spec
            elif id(wanted) in self._outside:
                known[id(wanted)] = super().capture(self._outside[id(wanted)])
            elif missing := [operand for operand in wanted.op.inputs if id(operand) not in known]:
                pending += wanted, *missing
            else:
                self._compute_again(wanted.op)
        return known[id(tensor)]

    def _compute_again(self, node: Node) -> None:
        operands = [self._known[id(tensor)] for tensor in node.inputs]
        copy = self.add_node(node.op, operands, node.attrs, None, [tensor._spec for tensor in node.outputs])
        copy.origin = node.origin
        for original, tensor in zip(node.outputs, copy.outputs, strict=True):
            self._known.setdefault(id(original), tensor)


def popped(handle: Tensor, spec: Spec) -> list[Tensor]:
    """What is left of a list of such values, and its last."""
    shape = lists.shape_argument(spec.extents)
    return list(lists.TensorListPopBack(handle, shape, element_dtype=spec.dtype))

"""The graphs of branches and loop bodies: tracing them, and the nests that go in and out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rillet._src.core import dtypes, nest
from rillet._src.core.composite import CompositeTensor
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import UNKNOWN, BadInput, BadType
from rillet._src.core.dtypes import DType
from rillet._src.core.inference import SMALL
from rillet._src.core.scope import thread, tracing
from rillet._src.core.spec import Array, Spec
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.graph.graph import Graph, GraphTensor
from rillet._src.ops import arithmetic, views
from rillet._src.ops.variable import note_access
from rillet._src.transforms.call import call_graph


class Subgraph(Graph):
    """A graph that is traced inside another, to be an attribute of one of its nodes."""

    def __init__(self, name: str) -> None:
        super().__init__(name, thread.scope.trace)

    def capture(self, tensor: Tensor) -> GraphTensor:
        if isinstance(tensor, GraphTensor) and (tensor.graph is self or not self._is_inside(tensor.graph)):
            return super().capture(tensor)
        if is_small_constant(tensor):  # written again, so that shapes and axes stay known everywhere
            return self.constant(EagerTensor(tensor._spec.value, tensor.dtype))  # type: ignore[arg-type]
        return super().capture(tensor)

    def initial_value(self, tensor: Tensor) -> EagerTensor:
        return self.outer.initial_value(tensor) if self.outer else super().initial_value(tensor)


def is_small_constant(tensor: Tensor) -> bool:
    value = tensor._spec.constant if tensor.dtype.is_integer or tensor.dtype.is_bool else None
    return value is not None and value.size <= SMALL


def share_captures(graphs: Sequence[Graph]) -> list[Tensor]:
    """Finish some graphs: whatever any of them captured becomes the last arguments of each."""
    captured = {id(tensor): tensor for graph in graphs for tensor in graph.captured}
    for graph in graphs:
        for key, tensor in captured.items():
            own = graph._stand_ins.get(key)
            graph.arguments.append(graph.placeholder(tensor._spec) if own is None else own)
        graph.captured, graph._stand_ins, graph.outer = [], {}, None
        for variable in graph.variables.values():
            note_access(variable)
    return list(captured.values())


def traced(name: str, specs: Sequence[Spec], function: Callable[[list[Tensor]], Sequence[Tensor]]) -> Graph:
    """The graph of a function from one flat list to another."""
    graph = Subgraph(name)
    arguments: list[Tensor] = [graph.add_argument(spec) for spec in specs]
    with tracing(graph):
        graph.outputs = [graph.capture(tensor) for tensor in function(arguments)]
    return graph


def specs_of(tensors: Sequence[Tensor]) -> list[Spec]:
    return [tensor._spec for tensor in tensors]


def has_state(graphs: Sequence[Graph]) -> bool:
    return any(node.op.stateful for graph in graphs for node in graph.live_nodes())


def source_of(tensor: GraphTensor) -> GraphTensor:
    """The tensor that this one is a plain copy of."""
    while tensor.op.op is views.Identity:
        tensor = tensor.op.inputs[0]
    return tensor


def unchanged(body: Graph) -> list[bool]:
    """For each variable of a loop, whether its body returns it as it came."""
    return [source_of(after) is before for before, after in zip(body.inputs, body.outputs, strict=True)]


def check_inputs(graph: Any, given: Sequence[Spec]) -> None:
    if not isinstance(graph, Graph):
        raise BadType(f"needs a function's graph, got {graph!r}")
    check_dtypes(f"inputs of {graph.name}", graph.inputs, [spec.dtype for spec in given])
    for own, spec in zip(graph.inputs, given, strict=True):
        if own._spec.extents != spec.extents and not own.shape.is_compatible_with(spec.shape):
            raise BadInput(f"needs {own.name} of {graph.name} of shape {own.shape}, got {spec.shape}")


def check_dtypes(what: str, tensors: Sequence[Tensor], wanted: Sequence[DType]) -> None:
    if (own := [tensor.dtype for tensor in tensors]) != list(wanted):
        raise BadType(f"needs the {what} to have dtypes {list(wanted)}, got {own}")


def run_on_arrays(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    inputs = [EagerTensor(array, own.dtype) for array, own in zip(arrays, graph.inputs, strict=True)]
    with tracing(None):
        return [tensor._materialized()._array for tensor in call_graph(graph, inputs)]


def is_true(condition: Array) -> bool:
    """A scalar condition holds unless it is zero or empty text, and any other if it has elements."""
    return bool(condition.size if condition.ndim else condition[()])


def as_predicate(value: Any) -> Tensor:
    """A user's condition, which has one element, as a boolean scalar."""
    tensor = as_tensor(value)
    if tensor.ndim != 0:
        tensor = views.Reshape(tensor, [])
    keeps = tensor.dtype is dtypes.bool_ or tensor.dtype is dtypes.string
    return tensor if keeps else arithmetic.Cast(tensor, DstT=dtypes.bool_)


def loosest(a: Spec, b: Spec) -> Spec:
    """What two tensors of one dtype have in common."""
    extents = None
    if a.extents is not None and b.extents is not None and len(a.extents) == len(b.extents):
        extents = tuple(x if x == y else UNKNOWN for x, y in zip(a.extents, b.extents, strict=True))
    held = loosest(a.held, b.held) if a.held and b.held and a.held.dtype is b.held.dtype else None
    return Spec(a.dtype, extents, None, held)


def parts_of(leaf: Any) -> list[Tensor]:
    """The tensors that make up None, a composite tensor or anything that converts to a tensor."""
    return [as_tensor(part) for part in nest.flatten(leaf, expand_composites=True) if part is not None]


def same_kind(a: Any, b: Any) -> bool:
    """Whether two leaves are both None, both tensors, or composite tensors with a common spec."""
    if isinstance(a, CompositeTensor) and isinstance(b, CompositeTensor):
        return a._type_spec.most_specific_common_supertype([b._type_spec]) is not None
    return (a is None and b is None) or (isinstance(a, Tensor) and isinstance(b, Tensor))


def rebuilt(alternatives: Sequence[Sequence[Any]], tensors: Sequence[Tensor]) -> list[Any]:
    """Leaves made of `tensors`. Each stands for one of its alternatives, as two branches give."""
    rest, leaves = iter(tensors), []
    for first, *others in alternatives:
        if not isinstance(first, CompositeTensor):
            leaves.append(None if first is None else next(rest))
        elif hasattr(first, "_joined"):  # it knows more about itself than its spec can say
            leaves.append(first._joined(others, next(rest)))
        else:
            spec = first._type_spec.most_specific_common_supertype([other._type_spec for other in others])
            parts, structure = nest.flatten_with_structure(spec, expand_composites=True)
            leaves.append(structure.unflatten([next(rest) for _ in parts]))
    return leaves

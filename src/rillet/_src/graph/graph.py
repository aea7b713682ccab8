"""A graph of ops in program order, and the trace that records one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from rillet._src.core import errors
from rillet._src.core.dims import BadInput
from rillet._src.core.dispatch import dispatch
from rillet._src.core.inference import failure, infer_values
from rillet._src.core.locations import Origin, current_origin, on_behalf_of, show
from rillet._src.core.names import naming
from rillet._src.core.op import Op, no_gradient
from rillet._src.core.scope import Trace
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Spec, extents_of
from rillet._src.core.tensor import EagerTensor, Tensor


def _unfed(**attrs: Any) -> NoReturn:
    raise BadInput(f"needs a value to be fed, of dtype {attrs['dtype'].name} and shape {attrs['shape']}")


Const = Op(
    "Const",
    "-> output: dtype; value: tensor; dtype: type",
    rule=lambda value, dtype: value._spec,
    kernel=lambda value, dtype: value._array,
    vjp=no_gradient,
)
Placeholder = Op(
    "Placeholder",
    "-> output: dtype; dtype: type; shape: shape = None",
    rule=lambda dtype, shape: extents_of(shape),
    kernel=_unfed,
    vjp=no_gradient,
)


class Node:
    """One op in a graph. `attrs` are normalised; `control` lists earlier nodes that must run before it."""

    __slots__ = ("attrs", "control", "device", "graph", "inputs", "name", "op", "origin", "outputs")

    def __init__(
        self,
        graph: Graph,
        name: str,
        op: Op,
        inputs: Sequence[GraphTensor],
        attrs: Attrs,
        specs: Sequence[Spec],
    ) -> None:
        self.graph = graph
        self.name = name
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.outputs = [GraphTensor(self, index, spec) for index, spec in enumerate(specs)]
        self.control: Sequence[Node] = ()
        self.device = ""
        self.origin: Origin = current_origin(skip=1)

    @property
    def type(self) -> str:
        return self.op.name

    def all_attrs(self) -> dict[str, Any]:
        """Its attributes, with those that its inputs imply."""
        return self.op.signature.bind([tensor.dtype for tensor in self.inputs], self.attrs)

    def __repr__(self) -> str:
        return f"<tf.Operation {self.name!r} type={self.op.name}>"


class GraphTensor(Tensor):
    """An output of a node. It has no value."""

    __slots__ = ("_spec", "op", "value_index")
    _spec: Spec

    def __init__(self, node: Node, index: int, spec: Spec) -> None:
        self.dtype = spec.dtype
        self._spec = spec
        self.op = node
        self.value_index = index

    @property
    def graph(self) -> Graph:
        return self.op.graph

    @property
    def name(self) -> str:
        return f"{self.op.name}:{self.value_index}"

    @property
    def device(self) -> str:
        return self.op.device

    def set_shape(self, shape: Any) -> None:
        spec = self._spec
        self._spec = Spec(spec.dtype, extents_of(self.shape.merge_with(shape)), spec.value, spec.held)

    def _materialized(self) -> NoReturn:
        raise TypeError(self._out_of_scope())

    def _out_of_scope(self) -> str:
        return (
            f"{self!r} is out of scope: it was made while tracing {self.graph.name} and has no value here. "
            "Return it from there, or store it in a tf.Variable or a tf.TensorArray."
            + (f" It was created at:\n{show(self.op.origin)}" if self.op.origin else "")
        )

    def numpy(self) -> NoReturn:
        raise AttributeError(f"{self!r} is being traced, so it has no NumPy value.")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise NotImplementedError(f"{self!r} is being traced, so it cannot be passed to NumPy.")

    def __bool__(self) -> NoReturn:
        raise errors.OperatorNotAllowedInGraphError(
            f"{self!r} is being traced, so it cannot be used as a Python bool here. Use tf.cond or "
            "tf.where, or an `if` or `while` statement in code that AutoGraph converts."
        )

    def __repr__(self) -> str:
        return f"<tf.Tensor {self.name!r} shape={self.shape} dtype={self.dtype.name}>"


class Graph(Trace):
    """A function from `inputs` to `outputs`. Every node runs, unless it is stateless and unused.

    Tensors from outside are captured: `inputs` is the declared arguments, then one per entry of `captured`.
    """

    def __init__(self, name: str, outer: Trace | None = None) -> None:
        self.name = name
        self.outer = outer
        self.nodes: list[Node] = []
        self.arguments: list[GraphTensor] = []
        self.captured: list[Tensor] = []
        self.outputs: list[GraphTensor] = []
        self.variables: dict[int, Any] = {}
        """The variables used while tracing, by id."""
        self.derived: dict[Any, Any] = {}
        """What has been built from the finished graph, such as its executable. It dies with the graph."""
        self._stand_ins: dict[int, GraphTensor] = {}
        self._names: dict[str, int] = {}

    @property
    def inputs(self) -> list[GraphTensor]:
        return [*self.arguments, *self._stand_ins.values()]

    def get_operations(self) -> list[Node]:
        return list(self.nodes)

    def unique_name(self, name: str) -> str:
        unique = name
        while unique in self._names:
            self._names[name] += 1
            unique = f"{name}_{self._names[name]}"
        self._names[unique] = 0
        return unique

    def add_node(
        self,
        op: Op,
        inputs: Sequence[GraphTensor],
        attrs: Attrs,
        name: str | None = None,
        specs: Sequence[Spec] | None = None,
    ) -> Node:
        """Append a node with normalised attributes. Raises `BadInput`."""
        if specs is None:
            specs = infer_values(op, [tensor._spec for tensor in inputs], attrs)
        name = self.unique_name(name or naming.prefix + op.name)
        self.nodes.append(Node(self, name, op, inputs, attrs, specs))
        return self.nodes[-1]

    def placeholder(self, spec: Spec, name: str | None = None) -> GraphTensor:
        return self.add_node(
            Placeholder, (), {"dtype": spec.dtype, "shape": spec.shape}, name or "Placeholder", [spec]
        ).outputs[0]

    def add_argument(self, spec: Spec, name: str | None = None) -> GraphTensor:
        self.arguments.append(self.placeholder(spec, name))
        return self.arguments[-1]

    def capture(self, tensor: Tensor) -> GraphTensor:
        """`tensor` as this graph sees it."""
        if isinstance(tensor, GraphTensor) and tensor.op.graph is self:
            return tensor
        stand_in = self._stand_ins.get(id(tensor))
        if stand_in is None:
            if isinstance(tensor, GraphTensor) and not self._is_inside(tensor.graph):
                raise TypeError(tensor._out_of_scope())
            stand_in = self._stand_ins[id(tensor)] = self.placeholder(tensor._spec, "captured")
            self.captured.append(tensor)
        return stand_in

    def _is_inside(self, graph: Graph) -> bool:
        outer = self.outer
        while isinstance(outer, Graph) and outer is not graph:
            outer = outer.outer
        return outer is graph

    def process(self, op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        return list(self.add_node(op, [self.capture(tensor) for tensor in inputs], attrs).outputs)

    def constant(self, value: EagerTensor) -> GraphTensor:
        return self.add_node(Const, (), {"value": value, "dtype": value.dtype}, None, [value._spec]).outputs[
            0
        ]

    def failure(self, op: Op, fault: BadInput) -> Exception:
        return failure(op, fault, while_tracing=True)

    def variable_accessed(self, variable: Any) -> None:
        self.variables[id(variable)] = variable

    def live_nodes(self) -> list[Node]:
        """The nodes that a call runs, in order, without the inputs."""
        inputs = {id(tensor.op) for tensor in self.inputs}
        needed = {id(tensor.op) for tensor in self.outputs}
        live = []
        for node in reversed(self.nodes):
            if id(node) not in inputs and (id(node) in needed or has_effects(node)):
                live.append(node)
                needed.update(id(tensor.op) for tensor in node.inputs)
                needed.update(map(id, node.control))
        return live[::-1]

    def as_graph_def(self, from_version: int | None = None, add_shapes: bool = False) -> Any:
        """This graph as a `GraphDef`, with the functions that it calls."""
        from rillet._src.graph.wire_writer import write_graph

        return write_graph(self, from_version, add_shapes)

    def __repr__(self) -> str:
        return f"<Graph {self.name} with {len(self.nodes)} nodes>"


def graphs_of(op: Op, attrs: Attrs) -> list[Graph]:
    """The graphs that a call, a loop or a branch runs."""
    values = [attrs[name] for name in op.function_attrs]
    return [graph for value in values for graph in (value if isinstance(value, tuple) else [value])]


def _any_effects(graph: Graph) -> bool:
    if has_effects not in graph.derived:
        graph.derived[has_effects] = any(map(has_effects, graph.nodes))
    return bool(graph.derived[has_effects])


def has_effects(node: Node) -> bool:
    """Whether the node must run even if nothing uses its outputs."""
    if node.op.function_attrs:
        return any(map(_any_effects, graphs_of(node.op, node.attrs)))
    return node.op.stateful and node.op.access != "read"


def replay(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Send a graph's ops through dispatch, given a tensor for each of `graph.inputs`."""
    values = {id(own): given for own, given in zip(graph.inputs, inputs, strict=True)}
    for node in graph.live_nodes():
        given = [values[id(tensor)] for tensor in node.inputs]
        outputs = on_behalf_of(node.origin, dispatch, node.op, given, node.attrs)
        values.update(zip(map(id, node.outputs), outputs, strict=True))
    return [values[id(tensor)] for tensor in graph.outputs]

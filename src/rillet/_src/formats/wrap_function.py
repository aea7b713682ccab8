"""TensorFlow 1 graphs as functions: trace once, then cut out any part by its feeds and fetches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from rillet._src.core import dtypes, errors, nest
from rillet._src.core.dims import BadInput
from rillet._src.core.op import Op
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.core.tensor_spec import TensorSpec
from rillet._src.formats.graph_import import split_tensor_name
from rillet._src.graph.graph import GraphTensor, Node, Placeholder, has_effects
from rillet._src.graph.wire_unavailable import check_available, needed_nodes, output_of
from rillet._src.graph.wire_writer import write_graph
from rillet._src.ops import views
from rillet._src.transforms.concrete import ConcreteFunction
from rillet._src.transforms.parameters import Inputs, as_type
from rillet._src.transforms.tracing import FunctionGraph, trace_function


class WrappedGraph(FunctionGraph):
    """A graph that runs as in TensorFlow 1: only what its outputs and `targets` wait for."""

    def __init__(self, name: str) -> None:
        super().__init__(name, may_create_variables=True)
        self.targets: list[Node] = []
        self.is_imported = True
        """Whether it all came from GraphDefs. Traced code may have built in its inputs' shapes."""
        self._last_writes: dict[int, Node] = {}
        self._by_name: dict[str, Node] = {}

    def process(self, op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        self.is_imported = False
        # Python code that uses a variable after updating it expects to see the update.
        node = self.add_node(op, [self.capture(tensor) for tensor in inputs], attrs)
        handles = [id(tensor) for tensor in node.inputs if tensor.dtype is dtypes.resource]
        node.control = [self._last_writes[handle] for handle in handles if handle in self._last_writes]
        if has_effects(node):
            self._last_writes.update(dict.fromkeys(handles, node))
        return list(node.outputs)

    def constant(self, value: EagerTensor) -> GraphTensor:
        self.is_imported = False
        return super().constant(value)

    def live_nodes(self) -> list[Node]:
        return self.nodes_between(self.inputs, [*(tensor.op for tensor in self.outputs), *self.targets])

    def nodes_between(self, feeds: Sequence[GraphTensor], roots: Sequence[Node]) -> list[Node]:
        """The nodes that must run, in program order. Raises if any of them cannot."""
        fed = set(map(id, feeds))
        needed = set(needed_nodes(roots, fed))
        nodes = [
            n for n in self.nodes if n in needed and not (n.op is Placeholder and id(n.outputs[0]) in fed)
        ]
        check_available(nodes, self.name)
        if unfed := [node.outputs[0].name for node in nodes if node.op is Placeholder]:
            raise ValueError(f"{self.name} needs placeholders that are not among its feeds: {unfed}.")
        return nodes

    def as_graph_def(self, from_version: int | None = None, add_shapes: bool = False) -> Any:
        return write_graph(self, from_version, add_shapes, program_order=False)

    def get_operation_by_name(self, name: str) -> Node:
        if not isinstance(name, str):
            raise TypeError(f"An operation's name must be a string, got {name!r}.")
        if ":" in name:
            raise ValueError(f"{name!r} names a tensor, not an operation.")
        if len(self._by_name) != len(self.nodes):
            self._by_name = {node.name: node for node in self.nodes}
        if name not in self._by_name:
            raise KeyError(f"The graph has no operation named {name!r}.")
        return self._by_name[name]

    def get_tensor_by_name(self, name: str) -> GraphTensor:
        if not isinstance(name, str):
            raise TypeError(f"A tensor's name must be a string, got {name!r}.")
        if ":" not in name:
            raise ValueError(f"{name!r} names an operation, not a tensor. Its first output is '{name}:0'.")
        source, index = split_tensor_name(name)
        node = self.get_operation_by_name(source)
        tensor = output_of(node, index)
        if tensor is None:
            raise KeyError(f"The graph has no tensor {name!r}: {source} has {len(node.outputs)} outputs.")
        return tensor

    def as_graph_element(self, obj: Any, allow_tensor: bool = True, allow_operation: bool = True) -> Any:
        """The tensor or operation that `obj` is or names."""
        if isinstance(obj, str | bytes):
            name = obj if isinstance(obj, str) else obj.decode()
            is_tensor = allow_tensor and (":" in name or not allow_operation)
            return self.get_tensor_by_name(name) if is_tensor else self.get_operation_by_name(name)
        if not (
            (allow_tensor and isinstance(obj, GraphTensor)) or (allow_operation and isinstance(obj, Node))
        ):
            raise TypeError(f"Cannot use a {type(obj).__name__} as an element of the graph here.")
        if obj.graph is not self:
            raise ValueError(f"{obj!r} is not an element of this graph.")
        return obj


class WrappedFunction(ConcreteFunction):
    graph: WrappedGraph

    def _resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ConcreteFunction, Inputs]:
        try:
            return super()._resolve(args, kwargs)
        except errors.InvalidArgumentError:
            if not self.graph.is_imported:
                raise
        return self._for_any_shapes._resolve(args, kwargs)

    @functools.cached_property
    def _for_any_shapes(self) -> ConcreteFunction:
        """TensorFlow lets a feed differ from its placeholder's shape, and users rely on that for batches."""
        source = self.graph
        specs = [Spec(tensor.dtype, None, None, tensor._spec.held) for tensor in source.arguments]
        graph = _extract(source, source.arguments, specs, [*source.outputs, *source.targets], self.name)
        signature = nest.map_structure(
            lambda leaf: TensorSpec(None, leaf.dtype, leaf.name) if isinstance(leaf, TensorSpec) else leaf,
            self.structured_input_signature,
        )
        return ConcreteFunction(graph, graph.captured, signature, self.structured_outputs, self.variables)

    def prune(
        self,
        feeds: Any,
        fetches: Any,
        name: str | None = None,
        input_signature: Any = None,
        are_keyword_args_also_positional: bool = False,
    ) -> WrappedFunction:
        """A function from the flattened `feeds` to the nest `fetches`. An operation gives None."""
        if are_keyword_args_also_positional:
            raise NotImplementedError("prune does not support are_keyword_args_also_positional.")
        source = self.graph
        fed = [source.as_graph_element(feed, allow_operation=False) for feed in nest.flatten(feeds)]
        if len(set(map(id, fed))) != len(fed):
            raise ValueError(f"A tensor is fed twice in {[tensor.name for tensor in fed]}.")
        leaves, structure = nest.flatten_with_structure(fetches)
        fetched = [None if leaf is None else source.as_graph_element(leaf) for leaf in leaves]
        graph = _extract(
            source,
            fed,
            [*map(_as_fed, fed)],
            [item for item in fetched if item is not None],
            name or "pruned",
        )
        outputs = iter(graph.outputs)
        results = [next(outputs) if isinstance(item, GraphTensor) else None for item in fetched]
        if input_signature is None:
            input_signature = [TensorSpec(t.shape, t.dtype, t.op.name) for t in graph.arguments], {}
        elif len(specs := nest.flatten(input_signature)) != len(fed) or not all(
            isinstance(spec, TensorSpec) and spec.is_compatible_with(t) and spec.shape.is_subtype_of(t.shape)
            for spec, t in zip(specs, fed, strict=True)
        ):
            raise ValueError(
                f"input_signature must be (args, kwargs) that match {fed}, got {input_signature}."
            )
        handles = set(map(id, graph.captured))
        variables = [variable for variable in self.variables if id(variable.handle) in handles]
        return WrappedFunction(
            graph, graph.captured, input_signature, structure.unflatten(results), variables
        )


def _as_fed(tensor: GraphTensor) -> Spec:
    """What was known of its value no longer holds."""
    spec = tensor._spec
    return spec if spec.value is None else Spec(spec.dtype, spec.extents, None, spec.held)


def _extract(
    source: WrappedGraph,
    feeds: Sequence[GraphTensor],
    feed_specs: Sequence[Spec],
    fetches: Sequence[GraphTensor | Node],
    name: str,
) -> WrappedGraph:
    stand_ins = source.inputs[len(source.arguments) :]
    fed = set(map(id, feeds))
    roots = [item if isinstance(item, Node) else item.op for item in fetches if id(item) not in fed]
    nodes = source.nodes_between([*feeds, *stand_ins], roots)

    graph = WrappedGraph(name)
    graph.outer, graph.is_imported = source.outer, source.is_imported
    outside = dict(zip(map(id, stand_ins), source.captured, strict=True))
    pairs = list(zip(feeds, feed_specs, strict=True))
    values = {id(feed): graph.add_argument(spec, feed.op.name) for feed, spec in pairs}

    def value_of(tensor: GraphTensor) -> GraphTensor:
        return values[id(tensor)] if id(tensor) in values else graph.capture(outside[id(tensor)])

    stale = any(spec is not feed._spec for feed, spec in pairs)  # then shapes are inferred afresh
    copies: dict[Node, Node] = {}
    for node in nodes:
        specs = None if stale else [tensor._spec for tensor in node.outputs]
        try:
            copies[node] = graph.add_node(
                node.op, [*map(value_of, node.inputs)], node.attrs, node.name, specs
            )
        except BadInput as fault:
            raise graph.failure(node.op, fault) from None
        copies[node].control = [copies[earlier] for earlier in node.control if earlier in copies]
        for old, new in zip(node.outputs, copies[node].outputs, strict=True):
            values.setdefault(id(old), new)
    graph.targets = [copies[item] for item in fetches if isinstance(item, Node) and item in copies]
    for tensor in (value_of(item) for item in fetches if isinstance(item, GraphTensor)):
        if tensor.op.op is Placeholder or any(tensor is output for output in graph.outputs):
            tensor = graph.add_node(views.Identity, [tensor], {}).outputs[0]  # a tape tells outputs apart
        graph.outputs.append(tensor)
    return graph


def wrap_function(fn: Callable[..., Any], signature: Any, name: str | None = None) -> WrappedFunction:
    """Trace `fn` once, on placeholders for the specs in `signature`, into a function that can be pruned."""
    graph = WrappedGraph(name or "wrapped_function")

    def run(*args: Any) -> Any:
        results, structure = nest.flatten_with_structure(fn(*args))
        graph.targets = [result for result in results if isinstance(result, Node)]
        return structure.unflatten([None if isinstance(result, Node) else result for result in results])

    args = tuple(signature or ())
    leaves, structure = nest.flatten_with_structure((args, {}))
    names = [f"args_{position}" for position in range(len(args))]
    traced = trace_function(graph, run, structure, [*map(as_type, leaves)], leaves, names, {})
    return WrappedFunction(
        graph, graph.captured, traced.structured_input_signature, traced.structured_outputs, traced.variables
    )

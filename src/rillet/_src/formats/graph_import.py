"""Adding a GraphDef's nodes to the graph that is being traced."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rillet._src.core import errors
from rillet._src.core.convert import as_tensor
from rillet._src.core.scope import thread
from rillet._src.graph import schemas
from rillet._src.graph.graph import Graph, GraphTensor, Node
from rillet._src.graph.schemas import Message
from rillet._src.graph.wire_reader import Library, by_name, in_dependency_order, source_of
from rillet._src.graph.wire_unavailable import Unavailable, add_unavailable, learn_input_types, output_of


def split_tensor_name(name: str) -> tuple[str, int]:
    """The node and the output in `node:1`. A bare `node` is its first output."""
    node, colon, index = name.partition(":")
    if colon and not index.isdecimal():
        raise ValueError(f"{name!r} is not a tensor's name, which has the form 'node:0'.")
    return node, int(index or 0)


def import_graph_def(
    graph_def: Any,
    input_map: Mapping[str, Any] | None = None,
    return_elements: Any = None,
    name: str | None = None,
    op_dict: Any = None,
    producer_op_list: Any = None,
) -> list[Any] | None:
    """Add a GraphDef's nodes to the function being traced, and return the tensors and operations named."""
    for argument, value in (("op_dict", op_dict), ("producer_op_list", producer_op_list)):
        if value is not None:
            raise NotImplementedError(f"import_graph_def does not support {argument}.")
    if not isinstance(graph_def, schemas.GraphDef):
        if getattr(getattr(graph_def, "DESCRIPTOR", None), "name", None) != "GraphDef":
            raise TypeError(f"graph_def must be a GraphDef, got {type(graph_def).__name__}.")
        graph_def = schemas.GraphDef.FromString(graph_def.SerializeToString())  # TensorFlow's own class
    if not isinstance(input_map or {}, Mapping) or not all(
        isinstance(k, str | bytes) for k in input_map or ()
    ):
        raise TypeError(f"input_map must map tensor names to tensors, got {input_map!r}.")
    wanted = list(return_elements or ())
    if isinstance(return_elements, str | bytes) or not all(isinstance(item, str | bytes) for item in wanted):
        raise TypeError(f"return_elements must be a list of names, got {return_elements!r}.")
    graph = thread.scope.trace
    if not isinstance(graph, Graph):
        message = "There is no default graph. Import inside tf.compat.v1.wrap_function or tf.function."
        raise errors.UnimplementedError(None, None, message)
    importer = _Importer(graph, graph_def, {_text(key): value for key, value in (input_map or {}).items()})
    importer.add_nodes("import" if name is None else name)
    return None if return_elements is None else [importer.element(_text(item)) for item in wanted]


def _text(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode()


class _Importer:
    def __init__(self, graph: Graph, graph_def: Message, input_map: Mapping[str, Any]) -> None:
        self._graph = graph
        self._library = Library(graph_def)
        self._definitions = by_name(graph_def.node, "The GraphDef")
        self._nodes: dict[str, Node] = {}
        if absent := [key for key in input_map if source_of(key) not in self._definitions]:
            raise ValueError(f"input_map names inputs that are not in the GraphDef: {absent}.")
        self._mapped: dict[tuple[str, int], GraphTensor] = {}
        self._mapped_control: dict[str, Node] = {}
        for key, value in input_map.items():
            if key.startswith("^"):
                self._mapped_control[key[1:]] = value if isinstance(value, Node) else self._inside(value).op
            else:
                self._mapped[split_tensor_name(key)] = self._inside(value)

    def _inside(self, value: Any) -> GraphTensor:
        return self._graph.capture(as_tensor(value))

    def add_nodes(self, scope: str) -> None:
        if scope and not scope.endswith("/"):
            scope = self._graph.unique_name(scope) + "/"
        loops = []
        for name in in_dependency_order(self._definitions, self._sources):
            node_def = self._definitions[name]
            if node_def.op in ("Merge", "RefMerge"):
                loops.append(name)
                inputs: list[GraphTensor] = []
            elif not all(source in self._nodes for source in self._sources(name)):
                raise ValueError(f"The GraphDef has a cycle through node {name!r}.")
            else:
                inputs = self._inputs(node_def)
            self._nodes[name] = self._add_node(node_def, inputs, scope + name)
        for name in loops:
            self._nodes[name].inputs = self._inputs(self._definitions[name])
        for name, node in self._nodes.items():
            after = [
                reference[1:] for reference in self._definitions[name].input if reference.startswith("^")
            ]
            node.control = [self._mapped_control.get(source) or self._nodes[source] for source in after]
        for (name, index), given in self._mapped.items():
            own = output_of(self._nodes[name], index)
            if own is None:
                raise ValueError(f"input_map names an input that is not in the GraphDef: '{name}:{index}'.")
            if own.dtype is not given.dtype and not isinstance(own.op.op, Unavailable):
                raise ValueError(
                    f"input_map needs {own.dtype.name} for '{name}:{index}', got {given.dtype.name}."
                )

    def _sources(self, name: str) -> list[str]:
        node_def = self._definitions[name]
        sources = [source_of(reference) for reference in node_def.input]
        for source in sources:
            if source not in self._definitions:
                raise ValueError(f"Node {name!r} has the input {source!r}, which is not in the GraphDef.")
        # Only the edge that closes a TensorFlow 1 loop may point backwards.
        if node_def.op in ("Merge", "RefMerge"):
            return [
                source for source in sources if not self._definitions[source].op.endswith("NextIteration")
            ]
        return sources

    def _inputs(self, node_def: Message) -> list[GraphTensor]:
        return [self._tensor(reference) for reference in node_def.input if not reference.startswith("^")]

    def _tensor(self, reference: str) -> GraphTensor:
        name, index = split_tensor_name(reference)
        tensor = self._mapped.get((name, index))
        if tensor is None and name in self._nodes:
            tensor = output_of(self._nodes[name], index)
        if tensor is None:
            raise ValueError(f"The GraphDef has no tensor {reference!r}.")
        return tensor

    def _add_node(self, node_def: Message, inputs: list[GraphTensor], name: str) -> Node:
        missing: set[str] = set()
        fault = None
        try:
            if op := self._library.op_of(node_def):
                learn_input_types(op, node_def, inputs)
            missing = self._library.missing_for_node(node_def)
            if not missing:
                return self._library.add_node(self._graph, node_def, inputs, name)
        except (ValueError, errors.OpError) as error:
            fault = error.with_traceback(None)
        return add_unavailable(self._graph, Unavailable(self._graph, node_def, missing, fault), inputs, name)

    def element(self, name: str) -> GraphTensor | Node:
        if ":" in name:
            return self._tensor(name)
        if name not in self._nodes:
            raise ValueError(f"The GraphDef has no node {name!r}.")
        return self._nodes[name]

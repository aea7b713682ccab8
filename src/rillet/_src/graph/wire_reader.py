"""From NodeDefs and FunctionDefs to nodes and graphs."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from rillet._src.core import dtypes, errors, table
from rillet._src.core.dims import BadInput
from rillet._src.core.op import Call, Op
from rillet._src.core.shape import TensorShape
from rillet._src.core.spec import Spec, extents_of
from rillet._src.core.tensor import Tensor
from rillet._src.graph.graph import Graph, GraphTensor, Node, Placeholder
from rillet._src.graph.schemas import Message
from rillet._src.graph.wire_values import read_attribute, read_dtype, read_shape

T = TypeVar("T")
Finder: TypeAlias = Callable[[str, str], Tensor | None]
"""From the names of a function and of one of its tensors to that tensor, if it is at hand."""
GradientReader: TypeAlias = Callable[[str, Sequence[Tensor], Finder], tuple[Op, Sequence[Any]] | None]
"""From a saved gradient function and its node's inputs to the node's op and further inputs, if it can."""

MAX_CALL_DEPTH = 64
_LAST_PRODUCER_WITHOUT_SCALAR_PLACEHOLDERS = 21


def unsupported_ops(names: Collection[str], user: str) -> errors.NotFoundError:
    count = "an op that is" if len(names) == 1 else f"{len(names)} ops that are"
    return errors.NotFoundError(
        None, None, f"{user} needs {count} not supported: {', '.join(sorted(names))}."
    )


def in_dependency_order(roots: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """The roots and all that they need, each after its needs. An edge that closes a cycle is passed over."""
    order: list[T] = []
    seen: set[T] = set()
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        for item in stack[-1][1]:
            if item not in seen:
                seen.add(item)
                stack.append((item, iter(needs(item))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def source_of(reference: str) -> str:
    """The node's name in `node`, `node:1`, `node:output:1` or `^node`."""
    return reference.removeprefix("^").partition(":")[0]


def by_name(node_defs: Sequence[Message], owner: str) -> dict[str, Message]:
    named = {}
    for node_def in node_defs:
        if node_def.name in named:
            raise ValueError(f"{owner} has two nodes named {node_def.name!r}.")
        named[node_def.name] = node_def
    return named


class Library:
    """The functions of a GraphDef. Each becomes a graph only when something calls it."""

    def __init__(self, graph_def: Message, read_gradient: GradientReader | None = None) -> None:
        self._read_gradient = read_gradient
        self._gradients = {
            g.registered_op_type: g.gradient_func for g in graph_def.library.registered_gradients
        }
        self._definitions = {function.signature.name: function for function in graph_def.library.function}
        self._producer: int = graph_def.versions.producer
        self._find_op = functools.cache(table.find)
        self._bodies: dict[str, list[Message]] = {}
        self._missing: dict[str, set[str]] = {}
        self._callees: dict[Any, Graph] = {}

    def op_of(self, node_def: Message) -> Op | None:
        """A node may name a function in place of an op, which calls it."""
        return self._find_op("StatefulPartitionedCall" if node_def.op in self._definitions else node_def.op)

    def missing_for_node(self, node_def: Message, callers: tuple[str, ...] = ()) -> set[str]:
        """The unsupported ops in a node and in the functions that it refers to."""
        op = self.op_of(node_def)
        missing = set() if op else {node_def.op}
        if node_def.op in self._definitions:
            return missing | self.missing_for_function(node_def.op, callers)
        if op is None or any(attribute.kind == "func" for attribute in op.signature.stored):
            for name, value in node_def.attr.items():
                for function in () if name.startswith("_") else (value.func, *value.list.func):
                    if function.name and (op or function.name in self._definitions):
                        missing |= self.missing_for_function(function.name, callers)
        return missing

    def missing_for_function(self, name: str, callers: tuple[str, ...] = ()) -> set[str]:
        """The unsupported ops that a call would run. Builds no graph."""
        if name not in self._missing:
            if name in callers:
                cycle = " -> ".join((*callers[callers.index(name) :], name))
                raise errors.UnimplementedError(None, None, f"Recursion is not supported: {cycle}.")
            if len(callers) >= MAX_CALL_DEPTH:
                message = f"{callers[0]} nests calls more than {MAX_CALL_DEPTH} deep, which is not supported."
                raise errors.UnimplementedError(None, None, message)
            found = [self.missing_for_node(node_def, (*callers, name)) for node_def in self._body(name)]
            self._missing[name] = set().union(*found)
        return self._missing[name]

    def _definition(self, name: str) -> Message:
        if name not in self._definitions:
            raise errors.NotFoundError(None, None, f"The graph's library has no function {name!r}.")
        return self._definitions[name]

    def _body(self, name: str) -> list[Message]:
        """The nodes that a call runs, in an order that respects data and control edges."""
        if name not in self._bodies:
            definition = self._definition(name)
            nodes = by_name(definition.node_def, name)
            roots = {source_of(ref) for ref in (*definition.ret.values(), *definition.control_ret.values())}
            order = in_dependency_order(
                [key for key, node_def in nodes.items() if key in roots or self._has_effects(node_def)],
                lambda key: [source for source in map(source_of, nodes[key].input) if source in nodes],
            )
            self._bodies[name] = [nodes[key] for key in order]
        return self._bodies[name]

    def _has_effects(self, node_def: Message) -> bool:
        if node_def.op in self._definitions:
            return bool(self._definitions[node_def.op].signature.is_stateful)
        op = self.op_of(node_def)
        return op is not None and op.stateful and op.access != "read" and op.callee is None

    def function(
        self, name: str, arguments: Sequence[Spec] | None = None, bound: Sequence[Tensor] = ()
    ) -> Graph:
        """A new graph for a function, whose last inputs are captures of `bound`.

        `arguments` describes the other inputs. Without it, they are as the definition declares them.
        """
        if missing := self.missing_for_function(name):
            raise unsupported_ops(missing, name)
        definition = self._definition(name)
        declared = definition.signature.input_arg
        if definition.signature.attr and not all(
            arg.type for arg in (*declared, *definition.signature.output_arg)
        ):
            raise errors.UnimplementedError(
                None, None, f"{name} is generic in its types, which is not supported."
            )
        specs = [_declared_spec(argument) for argument in declared]
        given = specs if arguments is None else [*arguments, *(tensor._spec for tensor in bound)]
        if [spec.dtype for spec in given] != [spec.dtype for spec in specs]:
            raise ValueError(
                f"{name} needs inputs of {[s.dtype for s in specs]}, got {[s.dtype for s in given]}."
            )
        graph = Graph(name)
        inputs = [
            graph.add_argument(Spec(spec.dtype, spec.extents, None, spec.held or own.held), argument.name)
            for argument, spec, own in zip(declared, given[: len(given) - len(bound)], specs, strict=False)
        ]
        inputs += map(graph.capture, bound)
        self._read_body(
            graph, definition, {a.name: tensor for a, tensor in zip(declared, inputs, strict=True)}
        )
        return graph

    def _read_body(self, graph: Graph, definition: Message, inputs: Mapping[str, GraphTensor]) -> None:
        nodes: dict[str, Node] = {}
        outputs: dict[str, dict[str, list[GraphTensor]]] = {}
        defined = by_name(definition.node_def, graph.name)
        begun: set[str] = set()

        def resolve(reference: str) -> list[GraphTensor]:
            if reference in inputs:
                return [inputs[reference]]
            source, output, index = (*reference.split(":"), "", "")[:3]
            tensors = outputs.get(source, {}).get(output, [])
            if index:
                tensors = tensors[int(index) : int(index) + 1] if index.isdecimal() else []
            if not tensors:
                raise ValueError(f"{graph.name} uses {reference!r}, which nothing before it computes.")
            return tensors

        def absent(keys: Iterable[str]) -> list[str]:
            return [key for key in keys if key in defined and key not in nodes]

        def find(function: str, name: str) -> Tensor | None:
            """Nodes that only a gradient needs are added here, as long as they cannot spoil a plain call."""
            source, _, index = name.partition(":")
            if function != graph.name:
                return None
            if source not in defined:
                return inputs.get(source, inputs.get(re.sub(r"\W", "_", source).lower()))
            for key in in_dependency_order(
                absent([source]), lambda k: absent(map(source_of, defined[k].input))
            ):
                node_def = defined[key]
                if key in begun or self.missing_for_node(node_def) or self._has_effects(node_def):
                    return None
                add(node_def)
            at = int(index) if index.isdecimal() else 0
            return next(iter(nodes[source].outputs[at:]), None)

        def add(node_def: Message) -> None:
            if node_def.name in begun:
                return
            begun.add(node_def.name)
            references = list(node_def.input)
            tensors = [tensor for ref in references if not ref.startswith("^") for tensor in resolve(ref)]
            node = nodes[node_def.name] = self.add_node(graph, node_def, tensors, node_def.name, find)
            after = [ref[1:] for ref in references if ref.startswith("^") and ref[1:] not in inputs]
            if absent := [source for source in after if source not in nodes]:
                raise ValueError(f"{graph.name} waits for {absent[0]!r}, which does not come before it.")
            node.control = [nodes[source] for source in after]
            if node_def.op in self._definitions:
                results = self._definitions[node_def.op].signature.output_arg
                outputs[node_def.name] = {r.name: [t] for r, t in zip(results, node.outputs, strict=True)}
            else:
                outputs[node_def.name] = output_groups(node)

        for node_def in self._body(graph.name):
            add(node_def)
        for output in definition.signature.output_arg:
            graph.outputs += resolve(definition.ret.get(output.name, ""))

    def _callee(self, name: str, specs: Sequence[Spec]) -> Graph:
        key = name, tuple(map(_spec_key, specs))
        if key not in self._callees:
            self._callees[key] = self.function(name, specs)
        return self._callees[key]

    def add_node(
        self,
        graph: Graph,
        node_def: Message,
        inputs: Sequence[GraphTensor],
        name: str,
        find: Finder = lambda function, name: None,
    ) -> Node:
        """Append a node for which `missing_for_node` finds nothing."""
        op = self.op_of(node_def)
        assert op is not None
        try:
            attrs = op.signature.normalized(self._read_attributes(op, node_def, inputs))
            if "_gradient_op_type" in node_def.attr and not op.function_attrs:
                op, reads = self._with_own_gradient(op, node_def, inputs, find)
                inputs = [*inputs, *reads]
            return graph.add_node(op, inputs, attrs, name)
        except BadInput as fault:
            raise ValueError(f"Node {node_def.name!r} of {graph.name}: {op.name}: {fault}") from None

    def _with_own_gradient(
        self, op: Op, node_def: Message, inputs: Sequence[GraphTensor], find: Finder
    ) -> tuple[Op, Sequence[GraphTensor]]:
        """For a node that names a gradient. To differentiate it as its op would give a wrong result."""
        name = node_def.attr["_gradient_op_type"].s.decode(errors="replace")
        saved = op.name == "IdentityN" and name in self._gradients
        if (
            saved
            and self._read_gradient
            and (read := self._read_gradient(self._gradients[name], inputs, find))
        ):
            return read
        return op.with_gradient(functools.partial(_registered_gradient, name), range(len(inputs))), ()

    def _loop_variables(self, node_def: Message, initial: Sequence[Spec]) -> list[Spec]:
        """What holds of a loop's variables in every iteration."""
        declared = node_def.attr["output_shapes"].list.shape if "output_shapes" in node_def.attr else ()
        specs = [Spec(spec.dtype, () if spec.held else None, None, spec.held) for spec in initial]
        for spec, shape in zip(specs, declared, strict=False):
            spec.extents = () if spec.held else extents_of(read_shape(shape))
        while True:
            results = self._callee(node_def.attr["body"].func.name, specs).outputs
            pairs = zip(specs, results, strict=False)
            changed = [s for s, t in pairs if s.held and _spec_key(s.held) != _spec_key(t._spec.held)]
            if not changed:
                return specs
            for spec in changed:
                spec.held = None

    def _read_attributes(self, op: Op, node_def: Message, inputs: Sequence[GraphTensor]) -> dict[str, Any]:
        if node_def.op in self._definitions:
            callee = self._callee(node_def.op, [tensor._spec for tensor in inputs])
            return {"f": callee, "Tout": [tensor.dtype for tensor in callee.outputs]}
        signature, attrs = op.signature, {}
        passed = [tensor._spec for tensor in inputs[len(signature.inputs) - 1 :]] if op.function_attrs else []
        if "body" in op.function_attrs and "body" in node_def.attr:
            passed = self._loop_variables(node_def, passed)
        for name, value in node_def.attr.items():
            if name.startswith("_") or (name in signature.implied and name not in signature.lengths):
                continue
            if name not in signature.attrs:
                raise BadInput(f"has no attribute {name!r}")
            attrs[name] = read_attribute(signature.attrs[name], value, lambda f: self._callee(f.name, passed))
        old = self._producer <= _LAST_PRODUCER_WITHOUT_SCALAR_PLACEHOLDERS
        if op is Placeholder and old and "shape" in attrs and attrs["shape"].rank == 0:
            attrs["shape"] = TensorShape.of(None)
        return attrs


def _spec_key(spec: Spec | None) -> Any:
    return spec and (spec.dtype, spec.extents, _spec_key(spec.held))


def _declared_spec(argument: Message) -> Spec:
    dtype = read_dtype(argument.type)
    if dtype is not dtypes.resource:
        return Spec(dtype, None)
    held = [Spec.of(read_dtype(data.dtype), read_shape(data.shape)) for data in argument.handle_data[:1]]
    return Spec(dtype, (), None, held[0] if held else None)


def output_groups(node: Node) -> dict[str, list[GraphTensor]]:
    """A node's outputs by the name of their argument, which is how a function's body refers to them."""
    signature = node.op.signature
    if signature.single_output:
        return {signature.outputs[0].name: node.outputs}
    attrs, groups, start = node.all_attrs(), {}, 0
    for argument in signature.outputs:
        count = len(argument.dtypes(attrs))
        groups[argument.name] = node.outputs[start : start + count]
        start += count
    return groups


def _registered_gradient(name: str, call: Call, *upstream: Any) -> Sequence[Any]:
    if name not in table.registered_gradients:
        raise LookupError(
            f"A loaded graph has a tf.custom_gradient or a gradient override here, {name!r}, but not all "
            "that its gradient function needs. Supply one with tf.RegisterGradient."
        )
    return table.registered_gradients[name](call, *upstream)

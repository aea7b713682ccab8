"""Rebuilding the objects of a TensorFlow 2 SavedModel. They are plain data: none of the author's classes."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any, TypeVar

from rillet._src.core import errors
from rillet._src.core.convert import as_tensor
from rillet._src.core.dims import BadInput
from rillet._src.core.scope import init_scope
from rillet._src.core.tensor import EagerTensor, Tensor, from_array
from rillet._src.formats.checkpoint_reader import CheckpointReader
from rillet._src.formats.saved_functions import RestoredConcreteFunction, RestoredFunction, SavedTrace
from rillet._src.formats.structured_values import UnsupportedValue
from rillet._src.graph import schemas
from rillet._src.graph.schemas import Message
from rillet._src.graph.wire_reader import Finder, Library
from rillet._src.graph.wire_values import read_dtype, read_shape, read_tensor
from rillet._src.ops.variable import Variable

T = TypeVar("T")

OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
MAX_LIST_LENGTH = 1 << 20
_LISTS = ("trackable_list_wrapper", "trackable_tuple_wrapper")
_RESOURCE = UnsupportedValue("It uses a lookup table or another resource, and those are not supported.")


class LoadedObject:
    """A saved object: its attributes are the variables, functions and objects that it tracked."""


class CallableObject(LoadedObject):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__dict__["__call__"](*args, **kwargs)

    def _explain(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__dict__["__call__"]._explain(*args, **kwargs)


class UnsupportedResource:
    """In place of a table or another resource. Only its use is an error."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise errors.UnimplementedError(None, None, "Lookup tables and other resources are not supported.")


class Asset:
    """A file that was saved with the model."""

    def __init__(self, path: str) -> None:
        self.asset_path = as_tensor(os.fsencode(path))

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        return self.asset_path


def _item(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise BadInput(f"it refers to {what} {index}, but has {len(items)}")
    return items[index]


class ObjectLoader:
    """Makes each object once, when the root or a function refers to it. Raises `BadInput`."""

    def __init__(self, folder: Path, source: str, meta_graph: Message) -> None:
        self._folder = folder
        self._source = source
        self._meta_graph = meta_graph
        self._protos: list[Message] = list(meta_graph.object_graph_def.nodes)
        self._library = Library(meta_graph.graph_def, self._read_gradient)
        self._objects: dict[int, Any] = {}
        self._traces: dict[str, SavedTrace] = {}
        self._unfilled: list[tuple[Any, Message]] = []

    def signature_traces(self) -> list[SavedTrace]:
        """What the signatures run. This reads no variable, so the traces hold only unsupported captures."""
        root = _item(self._protos, 0, "object")
        maps = [self._proto(child.node_id) for child in root.children if child.local_name == "signatures"]
        traces = []
        for child in (child for signatures in maps for child in signatures.children):
            if name := self._proto(child.node_id).bare_concrete_function.concrete_function_name:
                proto = self._concrete_function(name)
                bound = [_RESOURCE for index in proto.bound_inputs if self._proto(index).HasField("resource")]
                traces.append(SavedTrace(self._library, name, proto, bound, self._source))
        return traces

    def root(self) -> Any:
        root = self._object(0, "root")
        while self._unfilled:
            self._fill(*self._unfilled.pop())
        return root

    def _proto(self, index: int) -> Message:
        return _item(self._protos, index, "object")

    def _object(self, index: int, name: str) -> Any:
        if index not in self._objects:
            self._objects[index] = self._create(index, self._proto(index), name)
        return self._objects[index]

    def _create(self, index: int, proto: Message, name: str) -> Any:
        match proto.WhichOneof("kind"):
            case "variable":
                return self._variable(index, proto.variable)
            case "constant":
                return self._constant(proto.constant.operation)
            case "asset":
                return self._asset(proto.asset.asset_file_def_index)
            case "function":
                traces = [*map(self._trace, proto.function.concrete_functions)]
                return RestoredFunction(name, traces, proto.function.function_spec, self._source)
            case "bare_concrete_function":
                bare = proto.bare_concrete_function
                return RestoredConcreteFunction(
                    self._trace(bare.concrete_function_name), bare.function_spec, bare
                )
            case "resource":
                return UnsupportedResource()
        identifier = proto.user_object.identifier
        container: Any
        if identifier in _LISTS:
            container = []
        elif identifier in ("trackable_dict_wrapper", "signature_map"):
            container = {}
        elif any(child.local_name == "__call__" for child in proto.children):
            container = CallableObject()
        else:
            container = LoadedObject()
        self._unfilled.append((container, proto))  # later, since objects may refer to each other
        return types.MappingProxyType(container) if identifier == "signature_map" else container

    def _fill(self, container: Any, proto: Message) -> None:
        for child in proto.children:
            name, value = child.local_name, self._object(child.node_id, child.local_name)
            if isinstance(container, dict):
                container[name] = value
            elif isinstance(container, LoadedObject):
                vars(container)[name] = value
            elif name.isdecimal():  # a named tuple also lists its items by field
                if len(name) > 8 or int(name) >= MAX_LIST_LENGTH:
                    raise BadInput(f"it has a list of more than {MAX_LIST_LENGTH} items")
                container += [None] * (int(name) + 1 - len(container))  # items that were not tracked
                container[int(name)] = value

    def _concrete_function(self, name: str) -> Message:
        if name not in self._meta_graph.object_graph_def.concrete_functions:
            raise BadInput(f"it does not describe the function {name!r}")
        return self._meta_graph.object_graph_def.concrete_functions[name]

    def _trace(self, name: str) -> SavedTrace:
        if name not in self._traces:
            proto = self._concrete_function(name)
            bound = [*map(self._capture, proto.bound_inputs)]
            self._traces[name] = SavedTrace(self._library, name, proto, bound, self._source)
        return self._traces[name]

    def _read_gradient(self, name: str, inputs: Sequence[Tensor], find: Finder) -> Any:
        from rillet._src.formats import saved_gradients  # few models have any

        if name not in self._meta_graph.object_graph_def.concrete_functions:
            return None
        proto = self._concrete_function(name)
        with init_scope():
            bound = [
                saved_gradients.ForwardValue(value.concrete_function, value.name)
                if (value := self._proto(index).captured_tensor).name
                else self._capture(index)
                for index in proto.bound_inputs
            ]
        return saved_gradients.attach(
            SavedTrace(self._library, name, proto, bound, self._source), inputs, find
        )

    def _capture(self, index: int) -> Any:
        kind = self._proto(index).WhichOneof("kind")
        if kind not in ("variable", "constant", "asset"):
            return _RESOURCE
        captured = self._object(index, "")
        return captured.asset_path if isinstance(captured, Asset) else captured

    @functools.cached_property
    def _constants(self) -> dict[str, Message]:
        return {node.name: node for node in self._meta_graph.graph_def.node if node.op == "Const"}

    def _constant(self, name: str) -> EagerTensor:
        if name not in self._constants:
            raise BadInput(f"it has no constant {name!r}")
        return read_tensor(self._constants[name].attr["value"].tensor)

    def _asset(self, index: int) -> Asset:
        name = PurePath(_item(self._meta_graph.asset_file_def, index, "asset").filename)
        if name.anchor or ".." in name.parts:
            message = f"{self._source} names the asset {str(name)!r}, which is outside the model's folder."
            raise errors.PermissionDeniedError(None, None, message)
        return Asset(str(self._folder.absolute() / "assets" / name))

    @functools.cached_property
    def _checkpoint(self) -> CheckpointReader:
        return CheckpointReader(str(self._folder / "variables" / "variables"))

    @functools.cached_property
    def _stored(self) -> dict[int, Message]:
        """Each object's counterpart in the checkpoint: the one that the same names lead to."""
        data = self._checkpoint.get_tensor(OBJECT_GRAPH_KEY)
        nodes = schemas.parse(schemas.TrackableObjectGraph, data, self._folder / "variables").nodes
        pairs, queue = {0: 0}, [0]
        for index in queue:
            children = {c.local_name: c.node_id for c in _item(nodes, pairs[index], "stored object").children}
            for child in self._proto(index).children:
                if child.node_id not in pairs and child.local_name in children:
                    pairs[child.node_id] = children[child.local_name]
                    queue.append(child.node_id)
        for index in queue:
            slots = {
                (slot.original_variable_node_id, slot.slot_name): slot.slot_variable_node_id
                for slot in nodes[pairs[index]].slot_variables
            }
            for slot in self._protos[index].slot_variables:
                if (key := (pairs.get(slot.original_variable_node_id), slot.slot_name)) in slots:
                    pairs[slot.slot_variable_node_id] = slots[key]
        return {index: _item(nodes, stored, "stored object") for index, stored in pairs.items()}

    def _variable(self, index: int, proto: Message) -> Variable:
        attributes = self._stored[index].attributes if index in self._stored else ()
        keys = [attribute.checkpoint_key for attribute in attributes if attribute.name == "VARIABLE_VALUE"]
        if not keys:
            raise BadInput(f"its checkpoint has no value for the variable {proto.name!r}")
        value = from_array(self._checkpoint.read(keys[0]))
        dtype, shape = read_dtype(proto.dtype), read_shape(proto.shape)
        if value.dtype is not dtype or not shape.is_compatible_with(value.shape):
            raise BadInput(
                f"the variable {proto.name!r} is {dtype.name} of shape {shape}, "
                f"but its checkpoint holds {value.dtype.name} of shape {value.shape}"
            )
        return Variable(
            value,
            trainable=proto.trainable,
            name=proto.name or None,
            shape=shape,
            synchronization=proto.synchronization,
            aggregation=proto.aggregation,
        )

"""`ConcreteFunction`: one graph with a Python face. Also the cached call, which `tf.function` shares."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rillet._src.core import errors, nest
from rillet._src.core.backend import Runner
from rillet._src.core.convert import as_tensor
from rillet._src.core.dtypes import DType
from rillet._src.core.scope import init_scope, thread
from rillet._src.core.spec import Array
from rillet._src.core.tensor import EagerTensor, Tensor
from rillet._src.core.tensor_spec import TensorSpec
from rillet._src.graph.graph import Graph, GraphTensor
from rillet._src.ops.variable import note_access
from rillet._src.transforms.call import SHAPES_PER_FUNCTION, Compiled, call_graph
from rillet._src.transforms.parameters import Inputs, Literal, TensorMismatch, as_type, conform

_SIMPLE = frozenset({bool, int, str, type(None)})
_Shortcut: TypeAlias = tuple[Runner, DType | None, Callable[[Sequence[Array]], Any]]
"""What to run; the dtype of the result, if that is one bare tensor; what makes the result otherwise."""

_new = object.__new__
bypass_shortcuts = [False]
"""Set while `tf.function`s run as plain Python."""


class GraphCallable:
    """Something that is called by running a graph. A repeated eager call goes straight to its runner."""

    def __init__(self) -> None:
        self._shortcuts: dict[tuple[Any, ...], _Shortcut | None] = {}

    def _resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ConcreteFunction, Inputs]:
        """The graph that serves a call, and its arguments."""
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Every line here is on the hot path.
        scope = thread.scope
        if scope.trace is not None or scope.recorders or bypass_shortcuts[0]:
            return self._call(args, kwargs)
        key: tuple[Any, ...] = ()
        values = args
        if kwargs:
            key, values = (tuple(kwargs),), (*args, *kwargs.values())
        arrays: tuple[Array, ...] = ()
        for value in values:
            if type(value) is EagerTensor:
                array = value._array
                key += (value.dtype, array.shape)
                arrays += (array,)
            elif type(value) in _SIMPLE:
                key += (type(value), value)
            else:
                parts: list[Any] = []
                found: list[Array] = []
                if not _describe(value, parts, found):
                    return self._call(args, kwargs)
                key += (*parts,)
                arrays += (*found,)
        shortcut = self._shortcuts.get(key)
        if shortcut is None:
            return self._call_and_remember(key, args, kwargs)
        runner, dtype, wrap = shortcut
        if dtype is None:
            return wrap(runner(*arrays))
        result = _new(EagerTensor)
        result._array = runner(*arrays)[0]
        result.dtype = dtype
        return result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, inputs = self._resolve(args, kwargs)
        return function._apply(inputs)

    def _call_and_remember(self, key: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, inputs = self._resolve(args, kwargs)
        if key not in self._shortcuts:
            if len(self._shortcuts) >= SHAPES_PER_FUNCTION:
                self._shortcuts.clear()
            self._shortcuts[key] = self._shortcut(function, args, kwargs)
        return function._apply(inputs)

    def _shortcut(
        self, function: ConcreteFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Shortcut | None:
        """None if the graph's arguments are not just the call's own tensors and arrays."""
        positions: dict[int, Tensor] = {}

        def distinct(value: Any) -> Any:
            """A new object for each tensor, which shows where it goes even if it was passed twice."""
            if isinstance(value, EagerTensor | np.ndarray | np.number):
                value = EagerTensor((tensor := as_tensor(value)._materialized())._array, tensor.dtype)
                positions[id(value)] = value
            elif isinstance(value, dict):
                return {name: distinct(item) for name, item in value.items()}
            elif isinstance(value, list | tuple):
                return getattr(value, "_make", type(value))(map(distinct, value))
            return value

        try:
            chosen, inputs = self._resolve(distinct(args), distinct(kwargs))
        except (TypeError, ValueError, errors.OpError):
            return None  # the signature casts an array
        numbers = {key: number for number, key in enumerate(positions)}
        order = [numbers.get(id(tensor), -1) for tensor in inputs.tensors]
        if chosen is not function or sorted(order) != list(range(len(positions))):
            return None  # a default or a Python value became a tensor
        runner = function._compiled.runner([tensor._materialized() for tensor in inputs.tensors])
        in_call_order = runner if order == sorted(order) else _reordered(runner, order)
        return in_call_order, function._results.sole_dtype, function._results.from_arrays

    def _explain(self, /, *args: Any, **kwargs: Any) -> Any:
        """The plan of the call with these arguments, which is not run."""
        with init_scope():
            function, inputs = self._resolve(args, kwargs)
            return function._compiled.executable.explain(
                [tensor._materialized() for tensor in inputs.tensors]
            )


def _describe(value: Any, key: list[Any], arrays: list[Array]) -> bool:
    """Add a plain nest's parts to a call's key, and its contents to the runner's arguments, if it is one."""
    cls = type(value)
    if cls is EagerTensor:
        key += value.dtype, value._array.shape
        arrays.append(value._array)
    elif cls is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative:
        key += cls, value.dtype.char, value.shape
        arrays.append(value.copy())  # a result or a variable may keep it, and the caller may write to it
    elif isinstance(value, np.number):
        return _describe(np.asarray(value), key, arrays)
    elif cls in _SIMPLE:
        key += cls, value
    elif cls is float:
        key += cls, value.hex()  # which tells 0.0 from -0.0, and makes NaN equal itself
    elif cls is list or cls is tuple or cls is dict or (cls.__base__ is tuple and hasattr(cls, "_make")):
        key += cls, tuple(value) if cls is dict else len(value)
        for item in value.values() if cls is dict else value:
            if type(item) is EagerTensor:
                key += item.dtype, item._array.shape
                arrays.append(item._array)
            elif not _describe(item, key, arrays):
                return False
    else:
        return False
    return True


def _reordered(runner: Runner, order: Sequence[int]) -> Runner:
    pick = operator.itemgetter(*order)
    return lambda *arrays: runner(*pick(arrays))


class _Results:
    """Puts a graph's outputs back into the nest that the function returns."""

    def __init__(self, structured: Any, types: Sequence[DType]) -> None:
        leaves, self._structure = nest.flatten_with_structure(structured, expand_composites=True)
        self._gaps = [at for at, leaf in enumerate(leaves) if leaf is None]
        self._types = types
        if len(leaves) - len(self._gaps) != len(types):
            raise ValueError(f"The outputs {self._structure} do not match a graph with {len(types)} outputs.")
        self.sole_dtype = types[0] if self._structure.is_leaf and types else None

    def from_tensors(self, tensors: Iterable[Tensor]) -> Any:
        leaves: list[Tensor | None] = list(tensors)
        for at in self._gaps:
            leaves.insert(at, None)
        return self._structure.unflatten(leaves)

    @functools.cached_property
    def from_arrays(self) -> Callable[[Sequence[Array]], Any]:
        """The same from arrays. Flat containers, such as a signature's dict, take a shorter way."""
        types, paths = self._types, self._structure.paths()
        if types and not self._gaps and all(len(path) == 1 for path in paths):
            template = self._structure.unflatten(range(len(types)))
            cls = type(template)
            if cls is dict and len(template) == len(types):
                entries = [(key, at, types[at]) for key, at in template.items()]
                return lambda arrays: {key: EagerTensor(arrays[at], dtype) for key, at, dtype in entries}
            if cls in (tuple, list) and len(template) == len(types):
                return lambda arrays: cls(map(EagerTensor, arrays, types))
        return lambda arrays: self.from_tensors(map(EagerTensor, arrays, types))


class ConcreteFunction(GraphCallable):
    """A graph that is called like a Python function.

    `captured` feeds the last of `graph.inputs`. The others are, in order, the specs among the leaves of
    `structured_input_signature`, a pair (args, kwargs) whose remaining leaves are fixed Python values.
    The leaves of `structured_outputs` that are not None stand, in order, for `graph.outputs`.
    `variables` are those behind the captured handles. `argument_names` names the positional arguments,
    which otherwise take their specs' names, and `defaults` gives values for arguments that are left out.
    """

    def __init__(
        self,
        graph: Graph,
        captured: Sequence[Tensor],
        structured_input_signature: tuple[Sequence[Any], Mapping[str, Any]],
        structured_outputs: Any,
        variables: Iterable[Any] = (),
        argument_names: Sequence[str] = (),
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.graph = graph
        self.captured_inputs = list(captured)
        self.variables = tuple(variables)
        self._results = _Results(structured_outputs, [tensor.dtype for tensor in graph.outputs])
        self._defaults = defaults or {}
        args, kwargs = structured_input_signature
        self._positional = [
            argument_names[at] if at < len(argument_names) else getattr(arg, "name", None) or f"args_{at}"
            for at, arg in enumerate(args)
        ]
        self._keywords = sorted(kwargs)
        self._parameters: list[tuple[str, nest.Structure, list[Any]]] = []
        for name, value in [*zip(self._positional, args, strict=True), *sorted(kwargs.items())]:
            leaves, structure = nest.flatten_with_structure(value)
            self._parameters.append((name, structure, list(map(as_type, leaves))))
        self._types = [leaf for _, _, types in self._parameters for leaf in types]
        self._labels = [
            name + "".join(f"[{step!r}]" for step in path)
            for name, structure, _ in self._parameters
            for path in structure.paths()
        ]

    @property
    def name(self) -> str:
        return self.graph.name

    @property
    def inputs(self) -> list[GraphTensor]:
        return self.graph.inputs

    @property
    def outputs(self) -> list[GraphTensor]:
        return list(self.graph.outputs)

    @property
    def structured_input_signature(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values = [
            structure.unflatten([leaf.value if isinstance(leaf, Literal) else leaf for leaf in types])
            for _, structure, types in self._parameters
        ]
        count = len(self._positional)
        return tuple(values[:count]), dict(zip(self._keywords, values[count:], strict=True))

    @property
    def structured_outputs(self) -> Any:
        return self._results.from_tensors(self.graph.outputs)

    @property
    def output_dtypes(self) -> Any:
        return nest.map_structure(lambda leaf: getattr(leaf, "dtype", None), self.structured_outputs)

    @property
    def output_shapes(self) -> Any:
        return nest.map_structure(lambda leaf: getattr(leaf, "shape", None), self.structured_outputs)

    @property
    def trainable_variables(self) -> tuple[Any, ...]:
        return tuple(variable for variable in self.variables if variable.trainable)

    @functools.cached_property
    def _compiled(self) -> Compiled:
        return Compiled(self.graph, self.captured_inputs)

    def _apply(self, inputs: Inputs) -> Any:
        """Call it on arguments that have been checked."""
        scope = thread.scope
        if scope.trace is not None or scope.recorders:
            for variable in (*self.variables, *inputs.variables):
                note_access(variable)
            tensors = [*inputs.tensors, *self.captured_inputs]
            if scope.trace is not None or any(recorder.follows(tensors) for recorder in scope.recorders):
                return self._results.from_tensors(call_graph(self.graph, tensors))
        return self._results.from_tensors(self._compiled(inputs.tensors))

    def _resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ConcreteFunction, Inputs]:
        try:
            try:
                leaves = self._structured_leaves(args, kwargs)
            except TypeError:
                if (flat := self._flat_leaves(args, kwargs)) is None:
                    raise
                leaves = flat
            return self, self._conform(leaves)
        except TensorMismatch as error:
            raise errors.InvalidArgumentError(None, None, f"Cannot call {self._title()}: {error}.") from None
        except TypeError as error:
            raise TypeError(f"Cannot call {self._title()}: {error}.") from None

    def _conform(self, leaves: Sequence[Any]) -> Inputs:
        return conform(self._types, leaves, self._labels)

    def _structured_leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The leaves of a call that has the shape of the signature."""
        if len(args) > len(self._positional):
            raise TypeError(f"it takes {len(self._positional)} positional arguments, got {len(args)}")
        unused = dict(kwargs)
        leaves = []
        for at, (name, structure, types) in enumerate(self._parameters):
            if at < len(args):
                value = args[at]
            elif name in unused:
                value = unused.pop(name)
            elif all(isinstance(leaf, Literal) for leaf in types):
                leaves += types
                continue
            elif name in self._defaults:
                value = self._defaults[name]
            else:
                raise TypeError(
                    f"the argument {name} is missing" + (f", got {list(kwargs)}" if kwargs else "")
                )
            try:
                leaves += structure.flatten_up_to(value)
            except ValueError as error:
                raise TypeError(f"{name} must be nested as {structure}: {error}") from None
        if unused:
            raise TypeError(f"got unexpected or repeated arguments {list(unused)}")
        return leaves

    def _flat_leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """The leaves of a call that passes just the tensors, in order or by their specs' names."""
        slots = [at for at, leaf in enumerate(self._types) if not isinstance(leaf, Literal)]
        names = [leaf.name if isinstance(leaf := self._types[at], TensorSpec) else None for at in slots]
        rest = names[len(args) :]
        if len(args) + len(kwargs) != len(slots) or set(rest) != set(kwargs):
            return None
        values = [*args, *(kwargs[name] for name in rest if name is not None)]
        if any(nest.is_nested(value) for value in args):
            return None
        leaves = list(self._types)
        for at, value in zip(slots, values, strict=True):
            leaves[at] = value
        return leaves

    def _title(self) -> str:
        return f"{self.name}({', '.join(name for name, _, _ in self._parameters)})"

    def __repr__(self) -> str:
        args, kwargs = self.structured_input_signature
        pairs = [*zip(self._positional, args, strict=True), *kwargs.items()]
        return f"<ConcreteFunction {self.name}({', '.join(f'{name}: {value!r}' for name, value in pairs)})>"

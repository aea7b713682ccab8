"""The functions of a loaded SavedModel. A trace becomes a graph when it is first used."""

from __future__ import annotations

import functools
import inspect
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rillet._src.core import dtypes, errors, nest
from rillet._src.core.dims import BadInput
from rillet._src.core.scope import tracing
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import Tensor
from rillet._src.core.tensor_spec import TensorSpec
from rillet._src.formats.checkpoint_reader import blaming
from rillet._src.formats.structured_values import UnsupportedValue, read_structure
from rillet._src.graph.graph import Graph
from rillet._src.graph.schemas import Message
from rillet._src.graph.wire_reader import Library
from rillet._src.ops.variable import Variable
from rillet._src.transforms.concrete import ConcreteFunction, GraphCallable
from rillet._src.transforms.parameters import Inputs, Literal, VariableSpec, as_type, conform
from rillet._src.transforms.tracing import placeholders


class Parameters(NamedTuple):
    """The Python signature that a function was written with."""

    positional: list[str]
    variadic: str | None
    keyword_only: list[str]
    keywords: str | None
    defaults: dict[str, Any]

    @staticmethod
    def read(function_spec: Message) -> Parameters:
        if not function_spec.HasField("fullargspec"):
            return Parameters([], "args", [], "kwargs", {})
        spec = read_structure(function_spec.fullargspec)
        try:
            defaults = dict(zip(reversed(spec.args), reversed(spec.defaults or ()), strict=False))
            defaults.update(spec.kwonlydefaults or {})
            positional = list(spec.args[int(function_spec.is_method) :])
            return Parameters(positional, spec.varargs, list(spec.kwonlyargs or ()), spec.varkw, defaults)
        except (AttributeError, TypeError, ValueError):
            raise BadInput("a function's parameters are malformed") from None

    def signature(self) -> inspect.Signature:
        kinds = inspect.Parameter
        groups: list[tuple[Sequence[str | None], Any]] = [
            (self.positional, kinds.POSITIONAL_OR_KEYWORD),
            ([self.variadic], kinds.VAR_POSITIONAL),
            (self.keyword_only, kinds.KEYWORD_ONLY),
            ([self.keywords], kinds.VAR_KEYWORD),
        ]
        return inspect.Signature(
            [
                inspect.Parameter(name, kind, default=self.defaults.get(name, kinds.empty))
                for names, kind in groups
                for name in names
                if name
            ]
        )


class SavedTrace:
    """One function of the library, with the objects that it captures and the nests that it works on."""

    def __init__(
        self, library: Library, name: str, proto: Message, bound: Sequence[Any], source: str
    ) -> None:
        self.library = library
        self.name = name
        self.bound = bound
        self.source = source
        self._proto = proto

    @functools.cached_property
    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        with blaming(self.source):
            match read_structure(self._proto.canonicalized_input_signature):
                case [[*args], dict(kwargs)]:
                    return tuple(args), kwargs
            raise BadInput(f"the inputs of {self.name} are not (args, kwargs)")

    @functools.cached_property
    def outputs(self) -> Any:
        with blaming(self.source):
            return read_structure(self._proto.output_signature)

    def unsupported_parts(self) -> list[str]:
        """What it needs and we lack, apart from ops."""
        parts = [*self.bound, *nest.flatten((self.inputs, self.outputs))]
        return sorted({part.description for part in parts if isinstance(part, UnsupportedValue)})

    def build(self, parameters: Parameters) -> ConcreteFunction:
        refuse_unsupported(self.name, self.unsupported_parts(), self.library.missing_for_function(self.name))
        arguments = [
            Spec(dtypes.resource, (), None, Spec.of(leaf.dtype, leaf.shape))
            if isinstance(leaf, VariableSpec)
            else Spec.of(leaf.dtype, leaf.shape)
            for leaf in nest.flatten(self.inputs)
            if isinstance(leaf, TensorSpec | VariableSpec)
        ]
        captured = [item.handle if isinstance(item, Variable) else item for item in self.bound]
        with blaming(self.source):
            graph = self.library.function(self.name, arguments, captured)
        declared = [leaf for leaf in nest.flatten(self.outputs) if isinstance(leaf, TensorSpec)]
        for output, spec in zip(graph.outputs, declared, strict=False):
            if spec.shape.is_subtype_of(output.shape) and not output.shape.is_subtype_of(spec.shape):
                output.set_shape(spec.shape)
        variables = {id(item): item for item in self.bound if isinstance(item, Variable)}.values()
        return ConcreteFunction(
            graph,
            graph.captured,
            self.inputs,
            self.outputs,
            variables,
            parameters.positional,
            parameters.defaults,
        )

    def leaves_of(self, args: tuple[Any, ...], kwargs: dict[str, Any], exact: bool) -> list[Any] | None:
        """A call's leaves, if this trace serves it. Unless `exact`, Python values may become tensors."""
        expected, structure = nest.flatten_with_structure(self.inputs)
        try:
            leaves: list[Any] = structure.flatten_up_to((args, kwargs))
            types = [*map(as_type, expected)]
            for at, (wanted, leaf) in enumerate(zip(types, leaves, strict=True)):
                if (
                    exact
                    and isinstance(wanted, TensorSpec)
                    and not isinstance(leaf, Tensor | Variable | np.ndarray)
                ):
                    return None
                if not exact and isinstance(wanted, Literal) and isinstance(leaf, int | float):
                    leaves[at] = wanted.value if leaf == wanted.value else leaf  # 1 serves for True
            with tracing(_Trial("trial")):
                conform(types, leaves, [""] * len(types))
        except (TypeError, ValueError):
            return None
        return leaves


class _Trial(Graph):
    """Absorbs the ops that converting arguments applies, so that a failed match leaves nothing behind."""

    def _is_inside(self, graph: Graph) -> bool:
        return True


def refuse_unsupported(user: str, parts: Sequence[str], missing_ops: set[str]) -> None:
    if parts:
        ops = (
            f" It also needs ops that are not supported: {', '.join(sorted(missing_ops))}."
            if missing_ops
            else ""
        )
        raise errors.UnimplementedError(None, None, f"{user} cannot run. {' '.join(parts)}{ops}")


class RestoredConcreteFunction(ConcreteFunction):
    """A saved trace. It takes on the state of a `ConcreteFunction` when any of that is first asked for."""

    def __init__(self, trace: SavedTrace, function_spec: Message, bare: Message | None = None) -> None:
        GraphCallable.__init__(self)
        self._trace = trace
        self._function_spec = function_spec
        self._bare = bare

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__") and "_trace" in vars(self) and "graph" not in vars(self):
            with blaming(self._trace.source):
                parameters = Parameters.read(self._function_spec)
            vars(self).update(vars(self._trace.build(parameters)) | vars(self))
        return object.__getattribute__(self, name)

    def _flat_leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        if self._bare is None:
            return super()._flat_leaves(args, kwargs)
        rest = self._bare.argument_keywords[len(args) :]
        if len(args) > self._bare.allowed_positional_arguments or set(rest) != set(kwargs):
            return None
        values = [*args, *(kwargs[name] for name in rest)]
        slots = [at for at, leaf in enumerate(self._types) if not isinstance(leaf, Literal)]
        if len(values) != len(slots):
            return None
        given = dict(zip(slots, values, strict=True))
        return [given.get(at, leaf) for at, leaf in enumerate(self._types)]

    def __repr__(self) -> str:
        return f"<ConcreteFunction {self._trace.name}{self._trace.inputs}>"


class RestoredFunction(GraphCallable):
    """A saved `tf.function`. It has only the traces that were saved, and each call picks one."""

    def __init__(self, name: str, traces: Sequence[SavedTrace], function_spec: Message, source: str) -> None:
        super().__init__()
        self.__name__ = name
        self.concrete_functions = [RestoredConcreteFunction(trace, function_spec) for trace in traces]
        self._function_spec = function_spec
        self._source = source

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        with blaming(self._source):
            return Parameters.read(self._function_spec).signature()

    @functools.cached_property
    def input_signature(self) -> tuple[Any, ...] | None:
        if not self._function_spec.HasField("input_signature"):
            return None
        with blaming(self._source):
            specs = read_structure(self._function_spec.input_signature)
        return None if specs is None else tuple(specs)

    def get_concrete_function(self, /, *args: Any, **kwargs: Any) -> ConcreteFunction:
        """The saved trace for these arguments, in which a `TensorSpec` may stand for a tensor."""
        if not args and not kwargs and self.input_signature is not None:
            args = self.input_signature
        graph = Graph(self.__name__)
        args, kwargs = nest.map_structure(
            lambda leaf: placeholders(graph, leaf, "argument") if isinstance(leaf, TensorSpec) else leaf,
            (args, kwargs),
        )
        return self._choose(args, kwargs)[0]

    def _resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ConcreteFunction, Inputs]:
        function, leaves = self._choose(args, kwargs)
        return function, function._conform(leaves)

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ConcreteFunction, list[Any]]:
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"Cannot call {self.__name__}{self.__signature__}: {error}.") from None
        as_given = bound.args, bound.kwargs
        bound.apply_defaults()
        # Older releases left defaults out of the traces of a function with an input signature.
        calls = [(bound.args, bound.kwargs), *([as_given] if self.input_signature is not None else [])]
        for exact in True, False:
            for call in calls:
                for function in self.concrete_functions:
                    if (leaves := function._trace.leaves_of(*call, exact)) is not None:
                        return function, leaves
        given = _show_call(*nest.map_structure(_described, calls[0]))
        options = "".join(f"\n  {_show_call(*f._trace.inputs)}" for f in self.concrete_functions)
        error_class = ValueError if self.input_signature is None else TypeError
        raise error_class(
            f"Could not find matching concrete function: {self.__name__} was called with\n  {given}\n"
            + (
                f"but it was saved only for{options}"
                if options
                else "but it was saved without ever being traced."
            )
        )

    def __repr__(self) -> str:
        return f"<restored tf.function {self.__name__} with {len(self.concrete_functions)} traces>"


def _described(leaf: Any) -> Any:
    return TensorSpec(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor | Variable) else leaf


def _show_call(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    brief = reprlib.Repr()
    brief.maxother = brief.maxstring = 120
    return f"({', '.join([*map(brief.repr, args), *(f'{k}={brief.repr(v)}' for k, v in kwargs.items())])})"

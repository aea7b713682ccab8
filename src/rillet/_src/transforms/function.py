"""`tf.function`: which trace serves a call."""

from __future__ import annotations

import functools
import inspect
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, overload

from rillet._src.core import errors, nest
from rillet._src.core.tensor import EagerTensor
from rillet._src.core.tensor_spec import TypeSpec
from rillet._src.transforms.autograph.conversion import converted, why_not_converted
from rillet._src.transforms.autograph.switch import autograph_enabled
from rillet._src.transforms.concrete import ConcreteFunction, GraphCallable, bypass_shortcuts
from rillet._src.transforms.parameters import Inputs, Literal, common_types, describe, types_of
from rillet._src.transforms.retracing import Retracing
from rillet._src.transforms.tracing import FunctionGraph, placeholders, trace_function

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def run_functions_eagerly(run_eagerly: bool) -> None:
    """Make every `tf.function` run as plain Python, for debugging, or go back to graphs."""
    bypass_shortcuts[0] = bool(run_eagerly)


def functions_run_eagerly() -> bool:
    """Whether `run_functions_eagerly` is on."""
    return bypass_shortcuts[0]


class _Trace(NamedTuple):
    function: ConcreteFunction
    structure: nest.Structure
    types: list[Any]
    watchers: list[weakref.ref[Any]]
    """They drop the trace when an object that was its argument dies."""


class Function(GraphCallable):
    """A Python function that is traced once per kind of call, and then runs compiled."""

    __slots__ = ("_instance",)  # see `__get__`
    _instance: Any

    def __init__(
        self,
        python_function: Callable[..., Any],
        input_signature: Sequence[Any] | None = None,
        reduce_retracing: bool = False,
        autograph: bool = True,
    ) -> None:
        if not callable(python_function):
            raise TypeError(f"tf.function needs something callable, got {python_function!r}.")
        if input_signature is not None:
            _check_input_signature(input_signature)
        functools.update_wrapper(self, python_function, updated=())
        super().__init__()
        self.python_function = python_function
        self.input_signature = None if input_signature is None else tuple(input_signature)
        self._name: str = getattr(python_function, "__name__", type(python_function).__name__)
        self._reduce_retracing = reduce_retracing
        self._autograph = autograph
        self._retracing = Retracing(self._name)
        self._lock = threading.RLock()
        self._traces: dict[Any, _Trace] = {}
        self._general_traces: dict[Any, _Trace] = {}  # those that serve more than one shape
        self._declared: ConcreteFunction | None = None
        self._tracing_count = 0
        self._has_traced = False
        self._methods: dict[int, Function] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> Function:
        """As a method, it has separate traces for each instance, which die with the instance."""
        if instance is None:
            return self
        method = self._methods.get(id(instance)) or self._new_method(instance)
        # The caller's view shares all of the method's state, and also keeps the instance alive.
        view = object.__new__(type(self))
        view.__dict__ = method.__dict__
        view._instance = instance
        return view

    def _new_method(self, instance: Any) -> Function:
        methods, key, unbound = self._methods, id(instance), self.python_function
        reference = weakref.ref(instance, lambda _: methods.pop(key, None))

        @functools.wraps(unbound)
        def bound(*args: Any, **kwargs: Any) -> Any:
            return converted(unbound)(reference(), *args, **kwargs)

        signature = inspect.signature(types.MethodType(unbound, instance))
        bound.__signature__ = signature  # type: ignore[attr-defined]
        return methods.setdefault(key, type(self)(bound, *self._options))

    @property
    def _options(self) -> tuple[Any, ...]:
        return self.input_signature, self._reduce_retracing, self._autograph

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and other.__dict__ is self.__dict__

    def __hash__(self) -> int:
        return id(self.__dict__)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.python_function, *self._options)

    def __repr__(self) -> str:
        return f"<tf.function {self._name}>"

    def experimental_get_tracing_count(self) -> int:
        """How many times the Python function has been traced."""
        return self._tracing_count

    def get_concrete_function(self, /, *args: Any, **kwargs: Any) -> ConcreteFunction:
        """The trace for these arguments, in which a `TensorSpec` may stand for a tensor."""
        if self.input_signature is None:
            return self._trace_for(args, kwargs)[0]
        declared = self._declared_trace()
        if args or kwargs:
            graph = FunctionGraph(self._name, may_create_variables=False)
            args, kwargs = nest.map_structure(functools.partial(_stand_in, graph), (args, kwargs))
            self._resolve(args, kwargs)
        return declared

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if functions_run_eagerly():
            return self.python_function(*args, **kwargs)
        return super()._call(args, kwargs)

    def _resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ConcreteFunction, Inputs]:
        if self.input_signature is None:
            function, leaves = self._trace_for(args, kwargs)
        else:
            function, leaves = self._declared_trace(), None
        try:
            return function, function._conform(
                function._structured_leaves(args, kwargs) if leaves is None else leaves
            )
        except TypeError as error:
            raise TypeError(f"Cannot call {function._title()}: {error}.") from None

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.python_function)
        except ValueError:  # some builtins have none
            return inspect.signature(lambda *args, **kwargs: None)

    def _declared_trace(self) -> ConcreteFunction:
        """The one trace of a function with an `input_signature`."""
        if self._declared is not None:
            return self._declared
        function = self._trace_for(self.input_signature or (), {})[0]
        if _is_reusable(function):
            self._declared = function
        return function

    def _trace_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[ConcreteFunction, list[Any]]:
        """The trace that serves a call, made if need be, and the leaves of the call's arguments."""
        try:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            leaves, structure = nest.flatten_with_structure((bound.args, bound.kwargs))
            key = structure, describe(leaves)
        except TypeError as error:
            declared = "" if self.input_signature is None else " with its input_signature"
            raise TypeError(f"Cannot call {self._name}{self._signature}{declared}: {error}.") from None
        if (trace := self._traces.get(key)) is not None:
            return trace.function, leaves
        wanted = types_of(key[1])
        with self._lock:
            trace = self._traces.get(key) or self._tightest_cover(structure, wanted)
            if trace is not None:
                return trace.function, leaves
            if self._reduce_retracing and (relaxed := self._relaxed(structure, wanted)) != wanted:
                wanted, key = relaxed, (structure, describe(relaxed))
            function = self._trace(structure, wanted, leaves, len(bound.args))
            if _is_reusable(function):
                self._retracing.note(dict(zip(function._labels, function._types, strict=True)))
                self._remember(key, _Trace(function, structure, wanted, []))
            return function, leaves

    def _tightest_cover(self, structure: nest.Structure, wanted: list[Any]) -> _Trace | None:
        best = None
        for trace in list(self._general_traces.values()):
            covers = trace.structure == structure and common_types(wanted, trace.types) == trace.types
            if covers and (best is None or common_types(trace.types, best.types) == best.types):
                best = trace
        return best

    def _relaxed(self, structure: nest.Structure, wanted: list[Any]) -> list[Any]:
        for trace in list(self._traces.values()):
            if trace.structure == structure:
                wanted = common_types(wanted, trace.types) or wanted
        return wanted

    def _trace(
        self, structure: nest.Structure, wanted: list[Any], leaves: list[Any], positional: int
    ) -> ConcreteFunction:
        parameters = self._signature.parameters.values()
        names = [p.name for p in parameters if p.kind in _POSITIONAL]
        for rest in (p.name for p in parameters if p.kind is p.VAR_POSITIONAL):
            names += [f"{rest}_{at}" for at in range(positional - len(names))]
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        may_create_variables = not self._has_traced
        while True:
            graph = FunctionGraph(self._name, may_create_variables)
            self._tracing_count += 1
            function = trace_function(graph, self._run_traced, structure, wanted, leaves, names, defaults)
            if not graph.created_variables:
                self._has_traced = True
                return function
            may_create_variables = False  # a second trace shows that they are made only once

    def _run_traced(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with autograph_enabled(self._autograph):
                return converted(self.python_function)(*args, **kwargs)
        except errors.OperatorNotAllowedInGraphError as error:
            reason = why_not_converted(error) if self._autograph else f"{self._name} has autograph=False."
            if reason is not None and reason not in str(error):
                error.args = (f"{error} {reason}",)
            raise

    def _remember(self, key: Any, trace: _Trace) -> None:
        tables = self._traces, self._general_traces

        def forget(_: Any) -> None:
            for table in tables:
                table.pop(key, None)

        self._traces[key] = trace
        for leaf in trace.types:
            if isinstance(leaf, Literal) and leaf.is_weak:
                trace.watchers.append(weakref.ref(leaf.value, forget))
        if not all(tensor.shape.is_fully_defined() for tensor in trace.function.graph.arguments):
            self._general_traces[key] = trace


def _is_reusable(function: ConcreteFunction) -> bool:
    """A trace that closes over another function's tensors means nothing once that function is traced."""
    return all(isinstance(tensor, EagerTensor) for tensor in function.captured_inputs)


def _stand_in(graph: FunctionGraph, leaf: Any) -> Any:
    return placeholders(graph, leaf, "argument") if isinstance(leaf, TypeSpec) else leaf


def _check_input_signature(input_signature: Any) -> None:
    if not isinstance(input_signature, list | tuple):
        raise TypeError(f"input_signature must be a list or a tuple, got {input_signature!r}.")
    for leaf in nest.flatten(input_signature):
        if not isinstance(leaf, TypeSpec):
            raise TypeError(f"input_signature must hold only nests of TensorSpecs, got {leaf!r}.")


@overload
def function(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Function: ...
@overload
def function(func: None = None, *args: Any, **kwargs: Any) -> Callable[[Callable[..., Any]], Function]: ...
def function(
    func: Callable[..., Any] | None = None,
    input_signature: Sequence[Any] | None = None,
    autograph: bool = True,
    jit_compile: bool | None = None,
    reduce_retracing: bool = False,
    experimental_implements: Any = None,
    experimental_autograph_options: Any = None,
    experimental_attributes: Any = None,
    experimental_relax_shapes: bool | None = None,
    experimental_compile: bool | None = None,
    experimental_follow_type_hints: bool | None = None,
) -> Any:
    """Trace a Python function into a graph and run it compiled. Also a decorator, with or without options."""
    if experimental_attributes:
        raise ValueError(f"`experimental_attributes` is not supported, got {experimental_attributes!r}.")
    if experimental_autograph_options:
        raise ValueError(
            f"`experimental_autograph_options` is not supported, got {experimental_autograph_options!r}."
        )
    relax = bool(reduce_retracing or experimental_relax_shapes)

    def decorate(python_function: Callable[..., Any]) -> Function:
        return Function(python_function, input_signature, relax, bool(autograph))

    return decorate if func is None else decorate(func)

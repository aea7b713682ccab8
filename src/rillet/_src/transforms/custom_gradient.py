"""`tf.custom_gradient`, `tf.grad_pass_through` and `tf.recompute_grad`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rillet._src.core import dtypes, nest
from rillet._src.core.convert import as_tensor
from rillet._src.core.scope import Recorder, recording, thread
from rillet._src.core.tensor import Tensor
from rillet._src.graph.graph import Graph
from rillet._src.ops import logic, reductions, views
from rillet._src.ops.variable import note_access
from rillet._src.transforms import vspace
from rillet._src.transforms.autograph.conversion import converted
from rillet._src.transforms.backprop import Record
from rillet._src.transforms.carried import Gradients, with_backward
from rillet._src.transforms.vspace import DIFFERENTIABLE, INEXACT


class _Variables(Recorder):
    """Notes the trainable variables that are used."""

    def __init__(self) -> None:
        self.seen: dict[int, Any] = {}

    def follows(self, inputs: Sequence[Tensor]) -> bool:
        return False

    def variable_accessed(self, variable: Any) -> None:
        if variable.trainable:
            self.seen[id(variable.handle)] = variable

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        scope = thread.scope
        scope.add(self)
        try:
            yield
        finally:
            scope.remove(self)


class _Results:
    """A nest that a function returned, as a flat list of tensors."""

    def __init__(self, value: Any) -> None:
        self._leaves, self._structure = nest.flatten_with_structure(value, expand_composites=True)
        self.tensors = [as_tensor(leaf) for leaf in self._leaves if leaf is not None]

    def with_gaps(self, tensors: Sequence[Tensor]) -> list[Tensor | None]:
        rest = iter(tensors)
        return [None if leaf is None else next(rest) for leaf in self._leaves]

    def replaced(self, tensors: Sequence[Tensor]) -> Any:
        return self._structure.unflatten(self.with_gaps(tensors))


def _name_of(f: Callable[..., Any]) -> str:
    return getattr(f, "__name__", type(f).__name__)


def _call_with_gradient(f: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    watcher, name = _Variables(), _name_of(f)
    with watcher.watching():
        returned = converted(f)(*args, **kwargs)
    if not (isinstance(returned, list | tuple) and len(returned) == 2 and callable(returned[1])):
        raise TypeError(f"{name} must return its result and its gradient function, got {returned!r}.")
    results, grad = _Results(returned[0]), returned[1]
    leaves = nest.flatten(args)
    for leaf in filter(vspace.is_variable, leaves):
        note_access(leaf)
    for leaf in filter(vspace.is_variable, (*leaves, *nest.flatten(kwargs))):
        watcher.seen.pop(id(leaf.handle), None)
    variables = sorted(watcher.seen.values(), key=lambda variable: getattr(variable, "_serial", 0))
    if variables and not _takes_variables(grad):
        raise TypeError(
            f"{name} uses the variables {[variable.name for variable in variables]}, so its gradient "
            "function must accept the keyword argument `variables` and also return their gradients."
        )
    sources = {
        at: vspace.as_tracked(leaf, "arguments")
        for at, leaf in enumerate([*leaves, *variables])
        if (isinstance(leaf, Tensor) or vspace.is_variable(leaf)) and leaf.dtype in DIFFERENTIABLE
    }

    def backward(upstream: Sequence[Tensor]) -> Gradients:
        seeds = nest.flatten(results.replaced(upstream))
        if variables:
            pair = grad(*seeds, variables=list(variables))
            if not (isinstance(pair, list | tuple) and len(pair) == 2):
                raise ValueError(
                    f"The gradient function of {name} must return a pair: the arguments' gradients and the "
                    f"variables', got {pair!r}."
                )
            given = _counted(pair[0], leaves, "argument", name) + _counted(
                pair[1], variables, "variable", name
            )
        else:
            given = _counted(grad(*seeds), leaves, "argument", name)
        return [
            None if given[at] is None else vspace.fitted(given[at], source, f"Gradient {at} of {name}")
            for at, source in sources.items()
        ]

    origin = getattr(f, "__code__", type(f))
    return results.replaced(with_backward(results.tensors, list(sources.values()), backward, origin))


def _takes_variables(grad: Callable[..., Any]) -> bool:
    parameters = inspect.signature(grad).parameters
    return "variables" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _counted(gradients: Any, owners: Sequence[Any], kind: str, name: str) -> list[Any]:
    flat = [] if gradients is None and not owners else nest.flatten(gradients)
    if len(flat) != len(owners):
        raise ValueError(
            f"The gradient function of {name} must return one gradient per {kind}: {len(owners)}, "
            f"got {len(flat)}."
        )
    return flat


class _WithGradient:
    """As a method it binds `f`, so that the instance is not an argument that needs a gradient."""

    def __init__(self, f: Callable[..., Any]) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f = f

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call_with_gradient(self._f, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> _WithGradient:
        bind = getattr(self._f, "__get__", None)
        return self if instance is None or bind is None else _WithGradient(bind(instance, owner))


def custom_gradient(f: Callable[..., Any] | None = None) -> Any:
    """Decorates a function that returns its result and a function that computes its gradients."""
    return custom_gradient if f is None else _WithGradient(f)


def grad_pass_through(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, differentiated as if it returned its arguments."""

    def grad(*upstream: Any, variables: Sequence[Any] = ()) -> Any:
        return (upstream, [None] * len(variables)) if variables else upstream

    @functools.wraps(f, updated=())
    def paired(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        return converted(f)(*args, **kwargs), grad

    return _WithGradient(paired)


class _Reads(Recorder):
    """Stands in for paused recorders, and notes the tensors from outside that they could differentiate by."""

    def __init__(self, paused: Sequence[Recorder]) -> None:
        self._paused = paused
        self._trace = trace = thread.scope.trace
        self._start = len(trace.nodes) if isinstance(trace, Graph) else 0
        self._seen: dict[int, Tensor] = {}

    def variable_accessed(self, variable: Any) -> None:
        for recorder in self._paused:
            recorder.variable_accessed(variable)

    def follows(self, inputs: Sequence[Tensor]) -> bool:
        for tensor in inputs:
            # A graph may be replayed under any tape, so there everything counts.
            followed = [recorder.follows((tensor,)) for recorder in self._paused]
            if tensor.dtype in DIFFERENTIABLE and (self._trace is not None or any(followed)):
                self._seen[id(tensor)] = tensor
        return False

    def sources(self) -> list[Tensor]:
        nodes = self._trace.nodes[self._start :] if isinstance(self._trace, Graph) else ()
        made = {id(tensor) for node in nodes for tensor in node.outputs}
        return [
            tensor
            for key, tensor in self._seen.items()
            if key not in made
            and (tensor.dtype is dtypes.variant or vspace.vector_spec(tensor).dtype in INEXACT)
        ]


def _after(upstream: Sequence[Tensor], arguments: Any) -> Any:
    """The same values, made to depend on `upstream`. The compiler would otherwise reuse the first run."""
    numbers = [gradient for gradient in upstream if gradient.dtype in INEXACT]
    if thread.scope.trace is None or not numbers:
        return arguments
    probe = reductions.Sum(views.Reshape(numbers[0], [-1])[:1], 0)
    always = logic.Equal(probe, 0) | logic.NotEqual(probe, 0)
    leaves, structure = nest.flatten_with_structure(arguments)
    return structure.unflatten(
        [logic.SelectV2(always, x, 0) if isinstance(x, Tensor) and x.dtype in INEXACT else x for x in leaves]
    )


def recompute_grad(f: Callable[..., Any]) -> Callable[..., Any]:
    """`f`, which keeps none of its intermediate values for the backward pass, and runs again during it."""

    @functools.wraps(f, updated=())
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        def run(arguments: Any) -> tuple[_Results, list[Tensor]]:
            results = _Results(converted(f)(*arguments[0], **arguments[1]))
            return results, [*map(views.Identity, results.tensors)]  # a result may be an argument

        def backward(upstream: Sequence[Tensor]) -> Gradients:
            record = Record()
            for source in sources:
                record.track(source)
            with recording((*thread.scope.recorders, record)):
                targets = run(_after(upstream, (args, kwargs)))[1]
            return record.backward([*zip(targets, upstream, strict=True)], sources, consume=True)

        reads = _Reads(thread.scope.recorders)
        with recording((reads,)):
            results, tensors = run((args, kwargs))
        sources = reads.sources()
        return results.replaced(with_backward(tensors, sources, backward) if sources else tensors)

    return recomputed

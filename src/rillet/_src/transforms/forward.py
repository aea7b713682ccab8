"""Forward-mode differentiation: `tf.autodiff.ForwardAccumulator`, and the JVP of any op or graph."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from rillet._src.core import dtypes, nest
from rillet._src.core.convert import as_tensor
from rillet._src.core.dispatch import dispatch
from rillet._src.core.inference import apply
from rillet._src.core.op import Call, Op, no_gradient
from rillet._src.core.scope import Recorder, Scope, recording, thread, tracing
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Spec
from rillet._src.core.tensor import Tensor
from rillet._src.graph.graph import Graph, replay
from rillet._src.ops import shapes, views
from rillet._src.ops.indexed_slices import IndexedSlices
from rillet._src.transforms import vspace
from rillet._src.transforms.backprop import Record, UnconnectedGradients, vjp_of
from rillet._src.transforms.vspace import DIFFERENTIABLE, INEXACT


class Undefined(NamedTuple):
    """The tangent of what follows an op without a derivative. It is an error only if it is asked for."""

    reason: str


Tangent: TypeAlias = Tensor | Undefined | None
"""None is zero."""


class Tangents(Recorder):
    """Gives the outputs of each op their tangents as it runs.

    That work is seen by the recorders that were entered before this one, and not by the later ones.
    """

    def __init__(self) -> None:
        self._tangents: dict[int, tuple[Tensor | Undefined, weakref.ref[Tensor]]] = {}
        self._busy = [False]  # one entry per pushed state

    def tangent(self, tensor: Tensor) -> Tangent:
        entry = self._tangents.get(id(tensor))
        return None if entry is None else entry[0]

    def set_tangent(self, tensor: Tensor, tangent: Tangent) -> None:
        if tangent is not None and tensor.dtype in DIFFERENTIABLE:
            forget = functools.partial(_forget, weakref.ref(self), id(tensor))
            self._tangents[id(tensor)] = tangent, weakref.ref(tensor, forget)

    def follows(self, inputs: Sequence[Tensor]) -> bool:
        if not self._busy[-1]:
            tangents = self._tangents
            for tensor in inputs:
                if id(tensor) in tangents:
                    return True
        return False

    def record(self, op: Op, inputs: Sequence[Tensor], attrs: Attrs, outputs: Sequence[Tensor]) -> None:
        if op.vjp is no_gradient or not any(tensor.dtype in DIFFERENTIABLE for tensor in outputs):
            return
        given: list[Any] = [None if op.is_inert(at) else self.tangent(x) for at, x in enumerate(inputs)]
        results: Sequence[Tangent]
        if undefined := [tangent for tangent in given if type(tangent) is Undefined]:
            results = undefined[:1] * len(outputs)
        elif True in (needs := [tangent is not None for tangent in given]):
            results = self._compute(op, Call(inputs, outputs, attrs, needs), given)
        else:
            return
        for output, tangent in zip(outputs, results, strict=True):
            self.set_tangent(output, tangent)

    def _compute(self, op: Op, call: Call, tangents: list[Tensor | None]) -> Sequence[Tangent]:
        recorders, depth = thread.scope.recorders, len(self._busy)
        self._busy[-1] = True
        try:
            with recording(recorders[: recorders.index(self) + 1]):
                return _jvp(op, call, tangents)
        except LookupError as error:
            if type(error) is not LookupError:  # a KeyError or an IndexError is a fault in the rule
                raise
            return [Undefined(str(error))] * len(call.outputs)
        finally:
            self._busy[depth - 1 :] = [False]


def _forget(owner: weakref.ref[Tangents], key: int, dead: object) -> None:
    if (accumulator := owner()) is not None:
        accumulator._tangents.pop(key, None)


def _defined(tangent: Tangent) -> Tensor | None:
    if isinstance(tangent, Undefined):
        raise LookupError(tangent.reason)
    return tangent


class ForwardAccumulator(Tangents):
    """Computes, for each tensor made in its `with` block, the derivative along `tangents` at `primals`."""

    def __init__(self, primals: Any, tangents: Any) -> None:
        super().__init__()
        self._scope: Scope | None = None
        leaves, structure = nest.flatten_with_structure(primals)
        self._primals = [vspace.as_tracked(leaf, "primals") for leaf in leaves]
        if len(set(map(id, self._primals))) < len(leaves):
            raise ValueError("`primals` holds one tensor or variable twice. Add its tangents up instead.")
        try:
            given = structure.flatten_up_to(tangents)
        except (TypeError, ValueError) as error:
            raise ValueError(f"`tangents` must be nested like `primals`: {error}") from None
        for leaf, primal, tangent in zip(leaves, self._primals, given, strict=True):
            if tangent is not None and leaf.dtype in DIFFERENTIABLE:
                self.set_tangent(primal, _checked(tangent, primal))

    def __enter__(self) -> Self:
        if self._scope is not None:
            raise ValueError("This accumulator is already recording, so it cannot be entered again.")
        self._scope = thread.scope
        self._scope.add(self)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._scope is not None:
            self._scope.remove(self)
            self._scope = None

    def jvp(
        self, primals: Any, unconnected_gradients: UnconnectedGradients | str = UnconnectedGradients.NONE
    ) -> Any:
        """The tangent of each tensor or variable in a nest."""
        zeros = UnconnectedGradients(unconnected_gradients) is UnconnectedGradients.ZERO

        def fetch(leaf: Any) -> Any:
            if isinstance(leaf, IndexedSlices):
                values = fetch(leaf.values)
                return None if values is None else IndexedSlices(values, leaf.indices, leaf.dense_shape)
            tensor = vspace.as_tracked(leaf, "primals")
            tangent = _defined(self.tangent(tensor))
            return vspace.zeros_for(tensor) if tangent is None and zeros else tangent

        return nest.map_structure(fetch, primals)

    def push_state(self) -> None:
        """Follow ops again until `pop_state`, even in the middle of computing a JVP."""
        self._busy.append(False)

    def pop_state(self) -> None:
        """Undo the last `push_state`."""
        if len(self._busy) == 1 or self._busy[-1]:
            raise ValueError("This accumulator has no pushed state to pop.")
        self._busy.pop()

    @contextlib.contextmanager
    def pushed_state(self) -> Iterator[None]:
        """`push_state` for the length of a `with` block."""
        self.push_state()
        try:
            yield
        finally:
            self.pop_state()


def _checked(given: Any, primal: Tensor) -> Tensor:
    spec = vspace.vector_spec(primal)
    tangent = as_tensor(given, spec.dtype)
    if not spec.shape.is_compatible_with(tangent.shape):
        raise ValueError(f"A tangent must have its primal's shape {spec.shape}, got {tangent.shape}.")
    if tangent.shape.is_fully_defined() or tangent.shape.is_subtype_of(spec.shape):
        return tangent
    return shapes.EnsureShape(tangent, shape=spec.shape)  # type: ignore[no-any-return]


def _pushed(
    function: Callable[[list[Tensor]], Sequence[Tensor]],
    primals: Sequence[Tensor],
    tangents: Sequence[Tangent],
) -> tuple[list[Tensor], list[Tangent]]:
    accumulator, inputs = Tangents(), []
    for primal, tangent in zip(primals, tangents, strict=True):
        # A tensor of its own, in case it is passed twice or the function also closes over it.
        shared = tangent is None or primal.dtype is dtypes.resource
        inputs.append(primal if shared else views.Identity(primal))
        accumulator.set_tangent(inputs[-1], tangent)
    with recording((*thread.scope.recorders, accumulator)):
        outputs = list(function(inputs))
    return outputs, [accumulator.tangent(output) for output in outputs]


def push_forward(
    function: Callable[[list[Tensor]], Sequence[Tensor]],
    primals: Sequence[Tensor],
    tangents: Sequence[Tensor | None],
) -> tuple[list[Tensor], list[Tensor | None]]:
    """`function(primals)`, which takes one list, and its outputs' tangents. None is a zero tangent.

    Raises LookupError if an output depends on a tangent through an op without a derivative.
    """
    outputs, results = _pushed(function, primals, tangents)
    return outputs, [*map(_defined, results)]


def _jvp(op: Op, call: Call, tangents: list[Any]) -> Sequence[Tangent]:
    if op.jvp is not None:
        return op.jvp(call, *tangents)
    if op.differentiated is not None:
        return transposed(vjp_of(op), call, tangents)
    if op.partials is not None:
        if call.outputs[0].dtype.is_complex:  # a partial describes only a holomorphic function fully
            return transposed(vjp_of(op), call, tangents)
        terms = [
            partial(tangent, *call.inputs, *call.outputs, **call.attrs)
            for partial, tangent in zip(op.partials, tangents, strict=True)
            if partial is not None and tangent is not None
        ]
        if len(terms) == len(call.inputs) == 1:
            return terms
        return [vspace.spread(functools.reduce(vspace.add, terms), call.outputs[0]) if terms else None]
    if op.linear:
        operands = [
            tangent if tangent is not None else vspace.zeros_for(x) if x.dtype in DIFFERENTIABLE else x
            for x, tangent in zip(call.inputs, tangents, strict=True)
        ]
        return dispatch(op, operands, call.attrs)
    if op.multilinear:
        terms = [
            dispatch(op, [*call.inputs[:at], tangent, *call.inputs[at + 1 :]], call.attrs)[0]
            for at, tangent in enumerate(tangents)
            if tangent is not None
        ]
        return [functools.reduce(vspace.add, terms)]
    if op.formula is not None and not op.stateful:
        formula = op.formula
        return _pushed(lambda inputs: apply(op, formula, inputs, call.attrs), call.inputs, tangents)[1]
    return transposed(vjp_of(op), call, tangents)


def transposed(
    vjp: Callable[..., Sequence[Any]], call: Call, tangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """A JVP from a backward function: that is linear in its upstream, so its own gradient undoes it."""
    record, probes = Record(), []
    for output in call.outputs:
        dtype = vspace.vector_spec(output).dtype
        make = vspace.ones_for if dtype in INEXACT else vspace.zeros_for if dtype is dtypes.variant else None
        probes.append(None if make is None else make(output))
    sources = [probe for probe in probes if probe is not None]
    for probe in sources:
        record.track(probe)
    with recording((*thread.scope.recorders, record)):
        pairs = zip(vjp(call, *probes), tangents, strict=True)
        seeds = [(as_tensor(g), tangent) for g, tangent in pairs if g is not None and tangent is not None]
    found = iter(record.backward(seeds, sources, consume=True))
    results = [None if probe is None else next(found) for probe in probes]
    return [None if result is None else as_tensor(result) for result in results]


class JvpGraph:
    """A graph that also takes the tangents of some inputs, and also returns those of its outputs."""

    def __init__(self, graph: Graph, specs: Sequence[Spec], pattern: Sequence[bool | Undefined]) -> None:
        """`pattern` says of each input whether its tangent is passed."""
        self.graph = own = Graph(f"jvp_{graph.name}")
        arguments = [own.add_argument(spec) for spec in specs]
        tangents: list[Tangent] = [
            own.add_argument(vspace.vector_spec(argument)) if entry is True else entry or None
            for argument, entry in zip(arguments, pattern, strict=True)
        ]
        with tracing(own):
            outputs, self._tangents = _pushed(functools.partial(replay, graph), arguments, tangents)
        own.outputs = [own.capture(x) for x in (*outputs, *self._tangents) if isinstance(x, Tensor)]

    def split(self, results: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tangent]]:
        """Each output of the plain graph with its tangent, from the outputs of this one."""
        computed = iter(results[len(self._tangents) :])
        for output, tangent in zip(results, self._tangents, strict=False):
            yield output, next(computed) if isinstance(tangent, Tensor) else tangent

"""Reverse-mode differentiation: a record of ops, and the backward pass over it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.locations import on_behalf_of
from rillet._src.core.op import Call, Op, no_gradient
from rillet._src.core.scope import Recorder
from rillet._src.core.signature import Attrs
from rillet._src.core.table import registered_gradients
from rillet._src.core.tensor import Tensor
from rillet._src.graph.graph import GraphTensor
from rillet._src.ops import arithmetic, joining, variable_ops, views
from rillet._src.ops.indexed_slices import IndexedSlices
from rillet._src.transforms import vspace
from rillet._src.transforms.vspace import DIFFERENTIABLE as DIFFERENTIABLE
from rillet._src.transforms.vspace import Gradient as Gradient

_Entry: TypeAlias = tuple[Op, Sequence[Tensor], Attrs, Sequence[Tensor]]


class UnconnectedGradients(enum.Enum):
    """What stands for the derivative between two values where neither depends on the other."""

    NONE = "none"
    ZERO = "zero"


def _find_vjp(op: Op) -> Callable[..., Sequence[Any]] | None:
    return op.vjp or registered_gradients.get(op.name)


def vjp_of(op: Op) -> Callable[..., Sequence[Any]]:
    vjp = _find_vjp(op)
    if vjp is None:
        raise LookupError(
            f"No gradient is defined for the op {op.name}. Use tf.stop_gradient to go around it."
        )
    return vjp


class Record(Recorder):
    """The ops that depend on some watched tensors, in program order.

    Tensors are known by id, which is safe because the record keeps each of them alive.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._tracked: dict[int, Tensor] = {}

    def track(self, tensor: Tensor) -> None:
        if tensor.dtype in DIFFERENTIABLE:
            self._tracked[id(tensor)] = tensor

    def follows(self, inputs: Sequence[Tensor]) -> bool:
        tracked = self._tracked
        for tensor in inputs:  # noqa: SIM110 (this runs for every op, and a generator is slower)
            if id(tensor) in tracked:
                return True
        return False

    def record(self, op: Op, inputs: Sequence[Tensor], attrs: Attrs, outputs: Sequence[Tensor]) -> None:
        if op.vjp is no_gradient:
            return
        wanted = False
        for tensor in outputs:
            if tensor.dtype in DIFFERENTIABLE:
                self._tracked[id(tensor)] = tensor
                wanted = True
        if wanted:
            self._entries.append((op, inputs, attrs, tuple(outputs)))  # the caller may change its list

    def clear(self) -> None:
        self._entries, self._tracked = [], {}

    def dead_ends(self) -> set[int]:
        """The ids of the outputs of the recorded ops that have no derivative."""
        entries = (outputs for op, _, _, outputs in self._entries if _find_vjp(op) is None)
        return {id(tensor) for outputs in entries for tensor in outputs}

    def backward(
        self,
        seeds: Sequence[tuple[Tensor, Gradient]],
        sources: Sequence[Tensor],
        *,
        consume: bool,
        stops: Container[int] = (),
    ) -> list[Gradient | None]:
        """Each source's gradient, from (target, its gradient) pairs.

        `consume` frees the record meanwhile. Gradients reach the tensors with ids in `stops`, and end there.
        """
        steps = self._steps_from(sources)
        if consume:
            self.clear()
        sums = _Sums()
        for target, seed in seeds:
            sums.add(id(target), seed)
        kept = set(map(id, sources))
        while steps:
            op, call = steps.pop()
            upstream = [sums.total(id(tensor), id(tensor) in kept) for tensor in call.outputs]
            if stops:
                upstream = [
                    None if id(y) in stops else g for y, g in zip(call.outputs, upstream, strict=True)
                ]
            if type(output := call.outputs[0]) is GraphTensor:
                gradients = on_behalf_of(output.op.origin, _vjp, op, call, upstream)
            else:
                gradients = _vjp(op, call, upstream)
            for tensor, needed, gradient in zip(call.inputs, call.needs, gradients, strict=True):
                if needed and gradient is not None:
                    sums.add(id(tensor), gradient)
        return [sums.total(id(source), True) for source in sources]

    def _steps_from(self, sources: Sequence[Tensor]) -> list[tuple[Op, Call]]:
        """The ops that depend on the sources."""
        tracked = self._tracked
        reached = {id(source) for source in sources if id(source) in tracked}
        steps = []
        for op, inputs, attrs, outputs in self._entries:
            needs = [id(tensor) in reached for tensor in inputs]
            if True in needs:
                steps.append((op, Call(inputs, outputs, attrs, needs)))
                for tensor in outputs:
                    if id(tensor) in tracked:
                        reached.add(id(tensor))
        return steps


def _vjp(op: Op, call: Call, upstream: list[Any]) -> Sequence[Gradient | None]:
    reached = False
    for position, gradient in enumerate(upstream):
        if gradient is not None:
            reached = True
            if type(gradient) is IndexedSlices:
                if op is variable_ops.ReadVariableOp or op is views.Identity:
                    return upstream
                upstream[position] = as_tensor(gradient)
    if not reached:
        return no_gradient(call)
    return (op.vjp or vjp_of(op))(call, *upstream)


class _Sums:
    """Gradients by tensor id. Dense terms are added as they come, so that each can be freed."""

    def __init__(self) -> None:
        self._dense: dict[int, Tensor] = {}
        self._sparse: dict[int, list[IndexedSlices]] = {}

    def add(self, key: int, term: Gradient) -> None:
        if not isinstance(term, Tensor):
            self._sparse.setdefault(key, []).append(term)
        elif key in self._dense:
            self._dense[key] = vspace.add(self._dense[key], term)
        else:
            self._dense[key] = term

    def total(self, key: int, keep: bool) -> Gradient | None:
        total: Gradient | None = self._dense.pop(key, None)
        if key in self._sparse:
            slices = _joined(self._sparse.pop(key))
            total = slices if total is None else arithmetic.AddV2(total, as_tensor(slices))
        if keep and total is not None:
            self.add(key, total)
        return total


def _joined(terms: list[IndexedSlices]) -> IndexedSlices:
    if len(terms) == 1:
        return terms[0]
    indices = [term.indices for term in terms]
    if len({tensor.dtype for tensor in indices}) > 1:
        indices = [arithmetic.Cast(tensor, DstT=dtypes.int64) for tensor in indices]
    values = joining.ConcatV2([term.values for term in terms], 0)
    return IndexedSlices(values, joining.ConcatV2(indices, 0), terms[0].dense_shape)

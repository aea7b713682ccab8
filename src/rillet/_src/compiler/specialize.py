"""Replaying ops for given input shapes: composites expand, known values fold, and primitives are lowered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from rillet._src.compiler import effects
from rillet._src.compiler.branches import lower_branches
from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.grids import LazyGrid
from rillet._src.compiler.inline import Listing
from rillet._src.compiler.lists import Lists
from rillet._src.compiler.loops import lower_loop
from rillet._src.compiler.lowered import (
    Lowered,
    NeedsExtent,
    NeedsHost,
    NeedsOrder,
    NeedsValue,
    can_be_key,
    is_known,
)
from rillet._src.compiler.lowering import Lowerer
from rillet._src.compiler.poly import Symbol, Undecidable, varying_in
from rillet._src.compiler.stage import Stage
from rillet._src.core import dtypes, errors
from rillet._src.core.backend import HOST_ONLY
from rillet._src.core.dims import UNKNOWN, BadInput, Dims, differ, is_static
from rillet._src.core.dispatch import dispatch, host_plan
from rillet._src.core.inference import SMALL, apply, failure, infer_values
from rillet._src.core.locations import located
from rillet._src.core.op import Op
from rillet._src.core.scope import Trace
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Spec
from rillet._src.core.table import lookup
from rillet._src.core.tensor import EagerTensor, Tensor

_CONTROL = {
    prefix + name: lower
    for name, lower in (("While", lower_loop), ("If", lower_branches), ("Case", lower_branches))
    for prefix in ("", "Stateless")
}


def _settled(dims: Dims) -> Dims:
    """An extent that is zero in this call becomes plainly so: only elements get code."""
    return tuple(size if varying_in(size) or size > 0 or differ(size, 0) else 0 for size in dims)


class Specializer(Trace):
    def __init__(self, capacity: Symbol, lists_resize: bool) -> None:
        self.lowerer = Lowerer()
        self.capacity = capacity
        """How many items a growing list can hold."""
        self.lists_resize = lists_resize
        """Whether any list may be written past its end, so that all must be able to grow."""
        self.extents: list[Buffer] | None = []
        """Where the extents that loops change are kept; None if loops that change them are left to Python."""
        self.keeps_order = False
        """Whether it has a check that must not move past an update."""
        self.inputs: dict[Buffer, int] = {}
        self.values: dict[Buffer, Lowered] = {}
        """What each variable that was used holds at this point of the program."""
        self.updated: dict[Buffer, None] = {}
        self._journal: list[tuple[Buffer, Lowered | None, bool]] = []
        self._results: dict[Any, list[Tensor]] = {}
        self._constants: dict[Any, Lowered] = {}

    def nested(self) -> Specializer:
        inner = Specializer(self.capacity, self.lists_resize)
        inner.extents = None if self.extents is None else list(self.extents)
        inner.lowerer.table.origin = self.lowerer.table.origin
        return inner

    def run_listing(self, listing: Listing, inputs: Sequence[Lowered | None]) -> list[Lowered]:
        values: dict[int, Any] = dict(enumerate(inputs))
        for at in range(len(listing.ops)):
            self.run_op(listing, at, values)
        return [self._value(listing, values, number) for number in listing.outputs]

    def _value(self, listing: Listing, values: dict[int, Any], number: int) -> Lowered:
        return self._own(values[number] if number in values else listing.constants[number])

    def _own(self, tensor: Tensor) -> Lowered:
        return tensor if isinstance(tensor, Lowered) else self.constant(tensor._materialized())

    def run_op(self, listing: Listing, at: int, values: dict[int, Any]) -> None:
        """Add the results of a listing's op to `values`."""
        op, needed, attrs, made, origin, _ = listing.ops[at]
        inputs = [self._value(listing, values, number) for number in needed]
        self.lowerer.table.origin = origin
        try:
            if op.name in _CONTROL:
                wanted = [position for position, number in enumerate(made) if listing.is_used(number)]
                results = _CONTROL[op.name](self, op.name, inputs, attrs, wanted)
            else:
                results = dispatch(op, inputs, attrs)
        except errors.OpError as error:
            raise located(error, origin) from None
        except Undecidable:
            raise NeedsExtent from None
        values.update(
            zip(made, [result if result is None else self._own(result) for result in results], strict=True)
        )

    def add_input(self, position: int, spec: Spec) -> Lowered:
        tensor = Lowered(spec)
        if spec.dtype is dtypes.resource:
            if spec.held is not None and spec.held.dtype.name not in HOST_ONLY:
                tensor.variable = Buffer(spec.held.dtype, spec.held.dims, "variable")
                self.inputs[tensor.variable] = position
        elif spec.value is None and spec.dtype.name not in HOST_ONLY:
            buffer = Buffer(spec.dtype, spec.dims, "input")
            self.inputs[buffer] = position
            tensor.grid = self.lowerer.of_buffer(buffer)
            tensor.inputs = frozenset([position]) if can_be_key(spec) else None
        return tensor

    def constant(self, value: EagerTensor) -> Lowered:
        array = value._array
        small = array.size <= SMALL and array.dtype != object
        key = (value.dtype, array.shape, array.tobytes()) if small else id(array)
        if key not in self._constants:
            self._constants[key] = Lowered(value._spec)
        return self._constants[key]

    def failure(self, op: Op, fault: BadInput) -> Exception:
        return failure(op, fault)

    def mark(self) -> tuple[int, int]:
        return len(self._journal), len(self.lowerer.checks)

    def roll_back(self, mark: tuple[int, int]) -> None:
        """Forget the effects since `mark`. Anything else that was lowered since is simply never used."""
        del self.lowerer.checks[mark[1] :]
        while len(self._journal) > mark[0]:
            variable, value, was_updated = self._journal.pop()
            if not was_updated:
                del self.updated[variable]
            if value is None:
                del self.values[variable]
            else:
                self.values[variable] = value

    def grid_of(self, tensor: Lowered) -> LazyGrid:
        spec = tensor._spec
        if is_known(spec) and spec.value is not None:
            if tensor.grid is None:
                tensor.grid = self.lowerer.of_value(spec.value, spec.dtype)
            tensor.grid.contents = spec.value
        if tensor.grid is None:
            raise NeedsHost(f"it works on {spec.dtype.name} values")
        return tensor.grid

    def process(self, op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        own = [self._own(tensor) for tensor in inputs]
        if op.access is not None:
            return self._access(op, own, attrs)
        if op.stateful or op.callee is not None or not own:
            return self._expand(op, own, attrs)
        key = op, *map(id, own), *attrs.values()
        if key not in self._results:
            results = self._expand(op, own, attrs)
            self._results[key] = [*results, *own]  # the inputs are kept so that their ids stay theirs
            return results
        return self._results[key][: -len(own)]

    def _access(self, op: Op, inputs: Sequence[Lowered], attrs: Attrs) -> list[Tensor]:
        variable = inputs[0].variable
        if variable is None:
            raise NeedsHost("the variable has no numeric value yet")
        if op.access == "read":
            if attrs["dtype"] is not variable.dtype:
                raise NeedsHost("the variable has another dtype")
            return [self.read_variable(variable)]
        spec = inputs[1]._spec
        if (
            spec.dtype is not variable.dtype
            or spec.rank != len(variable.dims)
            or any(map(differ, spec.dims, variable.dims))
        ):
            raise NeedsHost("it changes the variable's shape")
        self.write_variable(variable, inputs[1])
        return []

    def read_variable(self, variable: Buffer) -> Lowered:
        if variable not in self.values:
            self.values[variable] = Lowered.of(self.lowerer.of_buffer(variable))
        return self.values[variable]

    def write_variable(self, variable: Buffer, value: Lowered) -> None:
        self._journal.append((variable, self.values.get(variable), variable in self.updated))
        self.values[variable], self.updated[variable] = value, None

    def _expand(self, op: Op, inputs: Sequence[Lowered], attrs: Attrs) -> list[Tensor]:
        if hasattr(Lists, op.name) and ("List" in op.name or inputs[0].dtype is dtypes.variant):
            self.lowerer.table.op = op.name
            return apply(op, getattr(Lists(self), op.name), inputs, attrs)
        if op.name in _CONTROL:
            return _CONTROL[op.name](
                self, op.name, inputs, attrs, range(len(infer_values(op, [t._spec for t in inputs], attrs)))
            )
        for position in op.static_positions:
            if not is_known(inputs[position]._spec):
                general = NotImplemented
                if op.when_dynamic and all(is_static(inputs[at]._spec.dims) for at in op.static_positions):
                    general = op.when_dynamic(*op.signature.group(inputs, attrs), **attrs)
                if general is NotImplemented:
                    raise NeedsValue(inputs[position])
                return [general] if op.signature.single_output else list(general)
        specs = [tensor._spec for tensor in inputs]
        if op.formula is not None and op.rule is None and op.lower is None:
            op.signature.bind([spec.dtype for spec in specs], attrs)
            return apply(op, op.formula, inputs, attrs)
        outputs = infer_values(op, specs, attrs)
        if outputs and not op.stateful and all(map(is_known, outputs)):
            return [Lowered(spec) for spec in outputs]
        if rewritten := _stabilised(op, inputs):
            return [rewritten]
        if op.lower is None and op.formula is not None:
            results = apply(op, op.formula, inputs, attrs)
        else:
            results = self._lower(op, inputs, attrs, outputs)
        for tensor in results:
            if isinstance(tensor, Lowered) and not any(tensor is given for given in inputs):
                tensor.origin = op, inputs
        return results

    def _lower(self, op: Op, inputs: Sequence[Lowered], attrs: Attrs, outputs: list[Spec]) -> list[Any]:
        specs = [tensor._spec for tensor in inputs]
        foreign = [
            s.dtype.name
            for s in (*outputs, *specs)
            if s.dtype.name in HOST_ONLY or s.dtype is dtypes.resource
        ]
        if outputs and not op.stateful and (foreign or op.lower is None) and op.kernel is not None:
            if all(spec.constant is not None for spec in specs):
                values = [EagerTensor(np.asarray(spec.value), spec.dtype) for spec in specs]
                return [
                    self.constant(t._materialized())
                    for t in host_plan(op, [s.dtype for s in outputs], attrs)(values)
                ]
            if len(inputs) == len(outputs) == 1 and outputs[0].held is not None:
                return [inputs[0]]  # a handle passes through
        if op.lower is None or any(spec.extents is None or UNKNOWN in spec.dims for spec in outputs):
            raise NeedsHost("it has no native form")
        if foreign and outputs:
            raise NeedsHost(f"it works on {foreign[0]} values")
        if op.stateful and inputs:
            if self.updated:
                raise NeedsOrder
            self.keeps_order = True
        outputs = [Spec(spec.dtype, _settled(spec.dims), spec.value) for spec in outputs]
        lowerer = self.lowerer.for_op(op.name, outputs)
        if outputs and all(spec.size == 0 for spec in outputs):
            return [Lowered(spec, lowerer.of_buffer(Buffer(spec.dtype, spec.dims))) for spec in outputs]
        lower = op.lower
        grids = apply(op, lambda *a, **k: lower(lowerer, *a, **k), [self.grid_of(t) for t in inputs], attrs)
        sources = [tensor.inputs for tensor in inputs if tensor.inputs is not None]
        results = []
        for spec, grid in zip(outputs, grids, strict=True):
            assert grid.dtype is spec.dtype, (op, grid.dtype, spec.dtype)
            results.append(Lowered(spec, lowerer.reshape(grid, spec.dims)))
            if len(sources) == len(inputs) and op.kernel is not None and can_be_key(spec):
                results[-1].inputs = frozenset().union(*sources)
        return results

    def finish(
        self, results: Sequence[Lowered], updates: Sequence[effects.Update] = ()
    ) -> tuple[list[Stage], list[Buffer]]:
        """The stages that the results and effects need, in order, and a buffer for each result."""
        for variable in self.values:
            variable.invariant = variable not in self.updated
        writes = [effects.Update(variable, self.grid_of(self.values[variable])) for variable in self.updated]
        return effects.finish(self.lowerer, [self.grid_of(tensor) for tensor in results], [*writes, *updates])


def _stabilised(op: Op, inputs: Sequence[Lowered]) -> Tensor | None:
    """In graphs the log of a softmax stays finite, as it does in TensorFlow. Trained models rely on it."""
    origin = inputs[0].origin if op.name == "Log" else None
    return lookup("LogSoftmax")(*origin[1]) if origin and origin[0].name == "Softmax" else None

"""Replaying ops for given input shapes: composites expand, what is known folds, and primitives are lowered."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.fusion import buffers_read, needs_of
from rillet._src.compiler.grids import LazyGrid
from rillet._src.compiler.lowering import Lowerer
from rillet._src.compiler.stage import Check, Stage
from rillet._src.core import dtypes
from rillet._src.core.backend import HOST_ONLY
from rillet._src.core.dims import UNKNOWN, BadInput, Dims, differ, is_static
from rillet._src.core.dispatch import host_plan
from rillet._src.core.inference import SMALL, apply, failure, infer_values
from rillet._src.core.op import Op
from rillet._src.core.scope import Trace
from rillet._src.core.signature import Attrs
from rillet._src.core.spec import Spec
from rillet._src.core.table import lookup
from rillet._src.core.tensor import EagerTensor, Tensor


class NeedsHost(Exception):
    """The op cannot be part of native code. The message says why."""


class NeedsValue(NeedsHost):
    def __init__(self, tensor: Lowered) -> None:
        super().__init__("a shape or an axis comes from data")
        self.inputs = tensor.inputs


class NeedsOrder(NeedsHost):
    """Variables are updated last in a program, so a stateful op after an update starts another."""


class Lowered(Tensor):
    """A tensor of the program being built."""

    __slots__ = ("_spec", "grid", "inputs", "origin", "variable")
    _spec: Spec

    def __init__(self, spec: Spec, grid: LazyGrid | None = None) -> None:
        self.dtype, self._spec, self.grid = spec.dtype, spec, grid
        self.inputs: frozenset[int] | None = frozenset() if _is_known(spec) else None
        """Which of the program's inputs would have to be known for its value to be; None if that cannot help."""
        self.origin: tuple[Op, Sequence[Lowered]] | None = None
        self.variable: Buffer | None = None


def _is_known(spec: Spec) -> bool:
    value = spec.value
    return value is not None and (
        spec.constant is not None or not any(item is UNKNOWN for item in value.flat)
    )


def can_be_key(spec: Spec) -> bool:
    return (spec.dtype.is_integer or spec.dtype.is_bool) and is_static(spec.extents) and spec.size <= SMALL


def _settled(dims: Dims) -> Dims:
    """An extent that is zero in this call becomes plainly so: code is generated only for tensors with elements."""
    return tuple(size if size > 0 or differ(size, 0) else 0 for size in dims)


class Specializer(Trace):
    def __init__(self) -> None:
        self.lowerer = Lowerer()
        self.inputs: dict[Buffer, int] = {}
        self.values: dict[Buffer, Lowered] = {}
        """What each variable that was used holds at this point of the program."""
        self.updated: dict[Buffer, None] = {}
        self._journal: list[tuple[Buffer, Lowered | None, bool]] = []
        self._results: dict[Any, list[Tensor]] = {}
        self._constants: dict[Any, Lowered] = {}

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
        if _is_known(spec) and spec.value is not None:
            if tensor.grid is None:
                tensor.grid = self.lowerer.of_value(spec.value, spec.dtype)
            tensor.grid.contents = spec.value
        if tensor.grid is None:
            raise NeedsHost(f"it works on {spec.dtype.name} values")
        return tensor.grid

    def process(self, op: Op, inputs: Sequence[Tensor], attrs: Attrs) -> list[Tensor]:
        own = [
            tensor if isinstance(tensor, Lowered) else self.constant(tensor._materialized())
            for tensor in inputs
        ]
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
            if variable not in self.values:
                self.values[variable] = Lowered(
                    Spec(variable.dtype, variable.dims), self.lowerer.of_buffer(variable)
                )
            return [self.values[variable]]
        spec = inputs[1]._spec
        if (
            spec.dtype is not variable.dtype
            or spec.rank != len(variable.dims)
            or any(map(differ, spec.dims, variable.dims))
        ):
            raise NeedsHost("it changes the variable's shape")
        self._journal.append((variable, self.values.get(variable), variable in self.updated))
        self.values[variable], self.updated[variable] = inputs[1], None
        return []

    def _expand(self, op: Op, inputs: Sequence[Lowered], attrs: Attrs) -> list[Tensor]:
        for position in op.static_positions:
            if not _is_known(inputs[position]._spec):
                general = op.when_dynamic and op.when_dynamic(*op.signature.group(inputs, attrs), **attrs)
                if general is None or general is NotImplemented:
                    raise NeedsValue(inputs[position])
                return [general] if op.signature.single_output else list(general)
        specs = [tensor._spec for tensor in inputs]
        if op.formula is not None and op.rule is None and op.lower is None:
            op.signature.bind([spec.dtype for spec in specs], attrs)
            return apply(op, op.formula, inputs, attrs)
        outputs = infer_values(op, specs, attrs)
        if outputs and not op.stateful and all(map(_is_known, outputs)):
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
        if op.stateful and self.updated and inputs:
            raise NeedsOrder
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

    def finish(self, results: Sequence[Lowered]) -> tuple[list[Stage], list[Buffer]]:
        """The stages that the results and effects need, in order, and a buffer for each result."""
        lowerer = self.lowerer
        lowerer.table.op = ""
        for variable in self.values:
            variable.invariant = variable not in self.updated
        updates = {variable: self.grid_of(self.values[variable]) for variable in self.updated}
        grids = [self.grid_of(tensor) for tensor in results]
        lowerer.make_stages([*grids, *updates.values()])
        outputs = [self._output(grid) for grid in grids]
        writes = self._write_variables(updates)
        roots = [s for s in lowerer.stages if isinstance(s.target, Check) or s.target.role != "temporary"]
        live = set(roots)
        for stage in roots:
            for needed in needs_of(stage):
                if needed not in live:
                    live.add(needed)
                    roots.append(needed)
        stages = [stage for stage in lowerer.stages if stage in live]
        _order_writes(stages, writes)
        return stages, outputs

    def _output(self, grid: LazyGrid) -> Buffer:
        buffer = self.lowerer.underlying(grid)
        if buffer is None or buffer.role != "temporary" or buffer.invariant:
            buffer = Buffer(grid.dtype, grid.dims, "output")
            if grid.typical_size:
                self.lowerer.add_stage(grid, buffer)
        buffer.role = "output"
        return buffer

    def _write_variables(self, updates: Mapping[Buffer, LazyGrid]) -> list[Stage]:
        lowerer = self.lowerer
        ready = {}
        for variable, grid in updates.items():
            if grid.typical_size:
                body = Stage(grid.dims, grid.__getitem__, Buffer(grid.dtype, grid.dims)).body
                if any(b in updates and (b is not variable or at != body.flat) for b, at in body.loads):
                    copy = Buffer(grid.dtype, grid.dims)  # or it could see another update half done
                    lowerer.add_stage(grid, copy)
                    grid = lowerer.of_buffer(copy)
                ready[variable] = grid
        return [lowerer.add_stage(grid, variable) for variable, grid in ready.items()]


def _order_writes(stages: Sequence[Stage], writes: Sequence[Stage]) -> None:
    """A variable is updated after everything has read it, and only if every check has passed."""
    write_of = {stage.target: stage for stage in writes}
    checks = [stage for stage in stages if isinstance(stage.target, Check)]
    for earlier, later in zip(checks, checks[1:], strict=False):
        later.after.append(earlier)
    for write in writes:
        write.after += checks[-1:]
    for stage in stages:
        for buffer in buffers_read(stage):
            if buffer in write_of and write_of[buffer] is not stage:
                write_of[buffer].after.append(stage)


def _stabilised(op: Op, inputs: Sequence[Lowered]) -> Tensor | None:
    """In graphs the log of a softmax stays finite, as it does in TensorFlow. Trained models rely on it."""
    origin = inputs[0].origin if op.name == "Log" else None
    return lookup("LogSoftmax")(*origin[1]) if origin and origin[0].name == "Softmax" else None

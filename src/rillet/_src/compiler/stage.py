"""A stage is one loop nest's worth of work, before fusion: it fills a buffer, or checks something."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rillet._src.compiler.expr import Buffer, Expr, walk, work_of
from rillet._src.compiler.poly import Variable, flatten, fresh_index, stride, typical, varying_in
from rillet._src.core.dims import Dim, Dims, product
from rillet._src.core.lowering import Index


@dataclass(eq=False)
class Check:
    """What to do when a stage finds a fault."""

    operands: Sequence[Buffer]
    report: Callable[..., Any]


@dataclass(eq=False)
class Control:
    """Blocks of stages, each run if its flag is set, or if it `repeats` for as long as it is."""

    op: str
    operands: Sequence[Buffer]
    """All the memory outside that the blocks use, their flags and `results` among it."""
    results: Sequence[Buffer]
    blocks: Sequence[tuple[Buffer, Sequence[Stage]]]
    repeats: bool

    @property
    def can_fail(self) -> bool:
        return any(stage.can_fail for _, stages in self.blocks for stage in stages)


@dataclass(eq=False)
class Stage:
    """For each index in `dims`, `value(index)` goes to `target` at `place(index)`.

    A contraction's value is a node of kind `contract`: data (tile, variables), and two loads as operands.
    """

    dims: Dims
    value: Callable[[Index], Any]
    target: Buffer | Check | Control
    place: Callable[[Index], Dim] | None = None
    """None is row-major order."""
    ops: Sequence[str] = ()
    in_order: bool = False
    """Whether places may repeat, which rules out threads."""
    after: list[Stage] = field(default_factory=list)
    """Stages that must run first, though it does not read what they write."""

    def __post_init__(self) -> None:
        self.body = Body(self.dims, [(self, lambda index: index)])
        for buffer in self.written:
            buffer.writers.append(self)

    @property
    def written(self) -> Sequence[Buffer]:
        target = self.target
        return (
            [target] if isinstance(target, Buffer) else target.results if isinstance(target, Control) else ()
        )

    @functools.cached_property
    def read(self) -> list[Buffer]:
        operands = () if isinstance(self.target, Buffer) else self.target.operands
        extents = [extent.cell for extent in self.body.varying]
        return list(dict.fromkeys([*(buffer for buffer, _ in self.body.loads), *operands, *extents]))

    @property
    def can_fail(self) -> bool:
        return isinstance(self.target, Check) or (isinstance(self.target, Control) and self.target.can_fail)

    def needs(self) -> list[Stage]:
        """A variable is always read before its update, so only other buffers have writers to wait for."""
        made = [buffer for buffer in self.read if buffer.role != "variable" and buffer is not self.target]
        return [writer for buffer in made for writer in buffer.writers if writer is not self] + self.after

    @property
    def kind(self) -> str:
        return self.body.items[0].value.kind


@dataclass
class Item:
    stage: Stage
    offset: Dim
    value: Expr


class Body:
    """Stages evaluated at one shared index, each through its own map of that index."""

    def __init__(self, dims: Dims, stages: Sequence[tuple[Stage, Callable[[Index], Index]]]) -> None:
        self.dims = dims
        self.index, self.variables = fresh_index(dims)
        self.flat = flatten(self.index, dims)
        self.items = [
            Item(
                stage,
                stage.place(own(self.index)) if stage.place else self.flat,
                stage.value(own(self.index)),
            )
            for stage, own in stages
        ]
        offsets = [item.offset for item in self.items]
        self.nodes = list(walk([item.value for item in self.items], offsets))
        self.loads: list[tuple[Buffer, Dim]] = [node.data for node in self.nodes if node.kind == "load"]
        self.indices = [index for node in self.nodes for index in node.indices()] + offsets
        self.work = work_of(self.nodes)
        self.reductions = [node for node in self.nodes if node.kind in ("reduce", "contract")]
        self.varying = varying_in(
            *dims, *self.indices, *(v.extent for node in self.reductions for v in node.data[1])
        )

    @property
    def size(self) -> Dim:
        return product(self.dims)

    @property
    def terms(self) -> Dim:
        """How many terms are combined into each element, at most."""
        return _longest(self.reductions[0].data[1]) if self.reductions else 1

    def vectorises_terms(self) -> bool:
        """Whether vectors should run along the reduced axis, so that elements come one at a time."""
        if not self.reductions or self.reductions[0].kind != "reduce":
            return False
        offsets = [node.data[1] for node in walk(self.reductions) if node.kind == "load"]

        def cost(variables: Sequence[Variable]) -> float:
            if not variables:
                return math.inf
            run = coalesce(variables, offsets)[-1]
            gathers = sum(stride(offset, run[-1]) not in (0, 1) for offset in offsets)
            return (1 + 8 * gathers) / min(16, typical(_longest(run)))

        horizontal_step = 6 / typical(self.terms)
        return cost(self.reductions[0].data[1]) + horizontal_step < cost(self.variables)


def _longest(variables: Sequence[Variable]) -> Dim:
    """The last part of a split reduction is shorter than the others."""
    return product(variable.extent if variable.high is None else variable.high + 1 for variable in variables)


def coalesce(variables: Sequence[Variable], indices: Sequence[Dim]) -> list[list[Variable]]:
    """Group neighbouring loops that every index treats as a single longer one."""
    runs: list[list[Variable]] = []
    for variable in variables:
        if runs and all(_continues(index, runs[-1][-1], variable) for index in indices):
            runs[-1].append(variable)
        else:
            runs.append([variable])
    return runs


def _continues(index: Dim, outer: Variable, inner: Variable) -> bool:
    step = stride(index, inner)
    return step is not None and stride(index, outer) == step * inner.extent

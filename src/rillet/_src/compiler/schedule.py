"""Putting stages in order as kernels and branches, and writing their code."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from rillet._src.compiler.evaluator import Slot
from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.fusion import Kernel, Nest, fuse, row_axes
from rillet._src.compiler.language import Module
from rillet._src.compiler.nests import NestWriter
from rillet._src.compiler.poly import Symbol, evaluate
from rillet._src.compiler.stage import Check, Control, Stage
from rillet._src.compiler.target import current_target
from rillet._src.compiler.tiles import TileWriter
from rillet._src.core.dims import Dim, product
from rillet._src.core.threads import thread_count

_BLOCK_BYTES = 24 << 10  # of the values that a kernel's nests pass on, per block of rows
_MAX_GRAIN = 48

Leaf = Callable[[Symbol], int]


@dataclass
class Launch:
    """One kernel, as the driver runs it."""

    kernel: Kernel
    parts: list[tuple[str, list[Slot]]]
    units: Dim
    blocked: list[Buffer]
    grain: int
    """How many units make whole tiles in all of its nests."""

    def block(self, leaf: Leaf) -> int:
        """How many units its nests do in turn."""
        units = evaluate(self.units, leaf)
        if len(self.parts) == 1:
            return units
        passed = sum(evaluate(b.size, leaf) * b.dtype.size for b in self.kernel.blocked_buffers) // (
            units or 1
        )
        rows = max(1, _BLOCK_BYTES // max(1, passed))
        if self.grain > 1:  # whole tiles, and enough of them to be worth fetching the right operands
            return max(rows, 24, self.grain) // self.grain * self.grain
        return rows if rows < 16 else rows // 16 * 16

    @property
    def updates_variable(self) -> bool:
        stages = [stage for nest in self.kernel.members for stage in nest.members]
        return any(buffer.owner.role == "variable" for stage in stages for buffer in stage.written)

    def nanoseconds(self, leaf: Leaf) -> int:
        return sum(abs(_nanoseconds(nest, leaf)) for nest in self.kernel.members)


def _nanoseconds(nest: Nest, leaf: Leaf) -> int:
    """A rough estimate, for one thread."""
    body = nest.body
    size, terms = evaluate(body.size, leaf), evaluate(body.terms, leaf)
    if nest.contraction is None:
        return size * terms * (body.work + 4 * len(body.loads) + 6) // 100
    columns = evaluate(body.dims[-1], leaf)
    return size // (columns or 1) * max(columns, 16) * (terms + body.work + 4 * len(body.loads)) // 100


@dataclass
class Branch:
    """Go on at step number `target` if the flag equals `when`."""

    control: Control
    flag: Buffer
    when: bool
    target: int = 0


def split_invariant(stages: Sequence[Stage]) -> tuple[list[Stage], list[Stage], list[Buffer]]:
    """The stages that need not be repeated, the others, and the buffers that pass between the two."""
    early: list[Stage] = []
    late: list[Stage] = []
    for stage in stages:
        (early if isinstance(stage.target, Buffer) and stage.target.invariant else late).append(stage)
    return early, late, list({b: None for stage in late for b in stage.read if b.invariant and b.writers})


class Schedule:
    """Steps in order. The `lasting` buffers outlive them."""

    def __init__(self, stages: Sequence[Stage], lasting: Collection[Buffer], module: Module) -> None:
        self.steps: list[Launch | Branch] = []
        self.checks: list[Check] = []
        self.uses: list[list[Buffer]] = []
        """The temporaries in use at each moment."""
        self._module = module
        self._add(stages, lasting)

    def _add(self, stages: Sequence[Stage], lasting: Collection[Buffer]) -> None:
        kernels = fuse(stages, thread_count())
        written = {buffer for stage in stages for buffer in stage.written}
        local = {buffer for buffer in written if buffer.role == "temporary" and buffer not in lasting}
        nest_uses = Counter(b for kernel in kernels for nest in kernel.members for b in _touched([nest]))
        kernel_uses = Counter(b for kernel in kernels for b in _touched(kernel.members))
        in_registers = {b for b in local if nest_uses[b] == 1 and [w.target for w in b.writers] == [b]}
        kept, temporaries = written - in_registers, local - in_registers
        for kernel in kernels:
            used = [buffer for buffer in _touched(kernel.members) if buffer in temporaries]
            self.uses.append(used)
            target = kernel.members[0].members[0].target
            if isinstance(target, Control):
                self._add_control(target)
                self.uses.append(used)
                continue
            if isinstance(target, Check):
                self.checks.append(target)
            self._add_kernel(
                kernel, kept, [b for b in kernel.blocked_buffers if b in temporaries and kernel_uses[b] == 1]
            )

    def _add_kernel(self, kernel: Kernel, kept: Collection[Buffer], blocked: list[Buffer]) -> None:
        rows = kernel.rows
        for buffer in blocked:
            buffer.row_size = product(buffer.dims[row_axes(buffer.dims, rows or 1) :])
        parts, grain = [], 1
        for nest in kernel.members:
            kind = TileWriter if nest.contraction else NestWriter
            writer = kind(nest, rows, kept, current_target(), thread_count())
            writer.write()
            slots = [slot.owner if isinstance(slot, Buffer) else slot for slot in writer.e.slots]
            parts.append((self._module.add(writer.f), slots))
            grain = math.lcm(grain, writer.grain)
        self.steps.append(Launch(kernel, parts, writer.units, blocked, min(grain, _MAX_GRAIN)))

    def _add_control(self, control: Control) -> None:
        for flag, stages in control.blocks:
            self.steps.append(skip := Branch(control, flag.owner, False))
            if control.repeats:
                early, late, hoisted = split_invariant(stages)
                self.uses.append(hoisted)
                self._add(early, hoisted)
                top = len(self.steps)
                self._add(late, ())
                self.steps.append(Branch(control, flag.owner, True, top))
                self.uses.append(hoisted)
            else:
                self._add(stages, ())
            skip.target = len(self.steps)


def _touched(nests: Sequence[Nest]) -> list[Buffer]:
    return list({b: None for nest in nests for stage in nest.members for b in (*stage.read, *stage.written)})

"""What a call does, for people to read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from rillet._src.compiler.poly import evaluate
from rillet._src.compiler.program import Routine, tasks_for
from rillet._src.compiler.schedule import Branch, Launch, Leaf


@dataclass(frozen=True)
class KernelStep:
    """One native kernel: fused ops that pass their values through registers and the cache."""

    ops: tuple[str, ...]
    shape: tuple[int, ...]
    """Of its largest loop nest."""
    threads: int
    inside: tuple[str, ...]
    """The loops and branches that it is part of."""


@dataclass(frozen=True)
class HostStep:
    """A return to Python."""

    op: str
    reason: str


@dataclass(frozen=True, repr=False)
class Plan:
    steps: tuple[KernelStep | HostStep, ...]
    prepared: tuple[KernelStep, ...]
    """Kernels that run only on the first call, and again after a variable that they read has changed."""
    arena_bytes: int

    @property
    def kernels(self) -> list[KernelStep]:
        return [step for step in self.steps if isinstance(step, KernelStep)]

    @property
    def host_steps(self) -> list[HostStep]:
        return [step for step in self.steps if isinstance(step, HostStep)]

    def __repr__(self) -> str:
        rows = [("step", "runs on", "shape", "ops")]
        for number, step in enumerate(self.steps, 1):
            if isinstance(step, HostStep):
                rows.append((str(number), "Python", "", f"{step.op}: {step.reason}"))
            else:
                ops = ", ".join(name + f" x{n}" * (n > 1) for name, n in Counter(step.ops).items())
                ops = "".join(f"in {name}: " for name in step.inside) + (ops or "copy")
                threads = f"{step.threads} thread" + "s" * (step.threads > 1)
                rows.append((str(number), threads, "x".join(map(str, step.shape)) or "scalar", ops))
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        lines = ["  ".join([*map(str.ljust, row[:3], widths), row[3]]) for row in rows]
        summary = (
            f"kernels: {len(self.kernels)} (and {len(self.prepared)} run once), "
            f"host steps: {len(self.host_steps)}, arena: {self.arena_bytes:,} bytes"
        )
        return "\n".join([*lines, summary])


def describe(routine: Routine, symbols: Sequence[int]) -> list[KernelStep]:
    leaf: Leaf = lambda symbol: symbols[symbol.number]
    spans = [
        (min(at, s.target), max(at, s.target), s)
        for at, s in enumerate(routine.steps)
        if isinstance(s, Branch)
    ]
    kernels = []
    for at, step in enumerate(routine.steps):
        if isinstance(step, Launch):
            nests = step.kernel.members
            ops = tuple(name for nest in nests for stage in nest.members for name in stage.ops if name)
            shape = max((tuple(evaluate(size, leaf) for size in nest.dims) for nest in nests), key=math.prod)
            inside = [
                b.control.op for start, stop, b in spans if start <= at < stop and b.when == b.control.repeats
            ]
            kernels.append(KernelStep(ops, shape, tasks_for(step, leaf), tuple(inside)))
    return kernels

"""A program: fused kernels as linked code, with a plan for their memory. Its extents may be symbols."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rillet._src.compiler import jit
from rillet._src.compiler.driver import Frame, Header, driver
from rillet._src.compiler.evaluator import Slot
from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.fusion import Kernel, Nest, buffers_read, fuse, row_axes
from rillet._src.compiler.language import Module
from rillet._src.compiler.nests import NestWriter
from rillet._src.compiler.poly import Atom, Symbol, evaluate, typical
from rillet._src.compiler.stage import Check, Stage
from rillet._src.compiler.target import current_target
from rillet._src.compiler.tiles import TileWriter
from rillet._src.core.dims import Dim, product
from rillet._src.core.spec import Array
from rillet._src.core.threads import thread_count

_TASK_NANOSECONDS = 1500  # less work than this is not worth another thread's cache misses
_GIL_NANOSECONDS = 5000
_BLOCK_BYTES = 24 << 10  # of the values that a kernel's nests pass on, per block of rows
_LINE = 64
_STAGGER = 3 * _LINE  # between buffers, so that equal offsets in them fall into different cache sets

Leaf = Callable[[Symbol], int]


@dataclass
class Launch:
    """One kernel, as the driver runs it."""

    kernel: Kernel
    parts: list[tuple[str, list[Slot]]]
    units: Dim
    blocked: list[Buffer]

    def block(self, leaf: Leaf) -> int:
        """How many units its nests do in turn."""
        units = evaluate(self.units, leaf)
        if len(self.parts) == 1:
            return units
        passed = sum(evaluate(b.size, leaf) * b.dtype.size for b in self.kernel.blocked_buffers) // units
        rows = max(1, _BLOCK_BYTES // max(1, passed))
        tall = [
            n.body.reductions[0].data[0].rows
            for n in self.kernel.members
            if n.contraction and product(n.dims[:-1]) == self.units
        ]
        if tall:  # whole tiles, and enough of them to be worth fetching the right operands
            step = min(int(np.lcm.reduce(tall)), 48)
            return max(rows, 24) // step * step or step
        return rows if rows < 16 else rows // 16 * 16

    def nanoseconds(self, leaf: Leaf) -> int:
        return sum(_nanoseconds(nest, leaf) for nest in self.kernel.members)


def _nanoseconds(nest: Nest, leaf: Leaf) -> int:
    """A rough estimate, for one thread."""
    body = nest.body
    size, terms = evaluate(body.size, leaf), evaluate(body.terms, leaf)
    if nest.contraction is None:
        return size * terms * (body.work + 4 * len(body.loads) + 6) // 100
    columns = evaluate(body.dims[-1], leaf)
    return size // columns * max(columns, 16) * (terms + body.work + 4 * len(body.loads)) // 100


class Schedule:
    """Kernels in order, and the frame and arena that they use. `arguments` come with each call."""

    def __init__(
        self,
        stages: Sequence[Stage],
        arguments: Sequence[Buffer],
        lasting: Collection[Buffer],
        module: Module,
    ) -> None:
        threads = thread_count()
        kernels = fuse(stages, threads)
        written = {stage.target: None for stage in stages if isinstance(stage.target, Buffer)}
        local = [buffer for buffer in written if buffer.role == "temporary" and buffer not in lasting]
        nest_uses = Counter(
            buffer for kernel in kernels for nest in kernel.members for buffer in _touched([nest])
        )
        kernel_uses = Counter(buffer for kernel in kernels for buffer in _touched(kernel.members))
        in_registers = {b for b in local if nest_uses[b] == 1 and len(b.writers) == 1}
        kept = written.keys() - in_registers
        temporaries = kept.intersection(local)
        self.launches = []
        for kernel in kernels:
            rows = kernel.rows
            blocked = [b for b in kernel.blocked_buffers if b in temporaries and kernel_uses[b] == 1]
            for buffer in blocked:
                buffer.row_size = product(buffer.dims[row_axes(buffer.dims, rows or 1) :])
            parts = []
            for nest in kernel.members:
                writer = (TileWriter if nest.contraction else NestWriter)(
                    nest, rows, kept, current_target(), threads
                )
                writer.write()
                parts.append((module.add(writer.f), list(writer.e.slots)))
            self.launches.append(Launch(kernel, parts, writer.units, blocked))
        self.checks = [stage.target for stage in stages if isinstance(stage.target, Check)]
        used = [slot for launch in self.launches for _, slots in launch.parts for slot in slots]
        reported = [buffer for check in self.checks for buffer in check.operands]
        in_frame = dict.fromkeys([*arguments, *used, *reported])
        self.numbers: dict[Slot, int] = {
            slot: number for number, slot in enumerate(in_frame, Frame.ARGUMENTS)
        }
        self._regions = _share_regions(
            [[b for b in _touched(k.members) if b in temporaries] for k in kernels]
        )

    def link(self, addresses: Mapping[str, int]) -> None:
        parts = [part for launch in self.launches for part in launch.parts]
        self._slot_lists = np.array([self.numbers[slot] for _, slots in parts for slot in slots], np.int64)
        starts = np.cumsum([0] + [len(slots) for _, slots in parts]) * 8 + self._slot_lists.ctypes.data
        self._parts = np.array(
            [(addresses[name], at) for (name, _), at in zip(parts, starts, strict=False)], np.int64
        )

    def image(self, values: Sequence[int]) -> Array:
        """The driver's description of a call with these symbols, less the addresses of long-lived buffers."""
        leaf: Leaf = lambda symbol: values[symbol.number]
        slots = Frame.ARGUMENTS + len(self.numbers)
        frame, in_arena, steps = [0] * slots, [0] * slots, []
        block_bytes: dict[Buffer, int] = {}
        parts, parallel, total = self._parts.ctypes.data, False, 0
        for launch in self.launches:
            units, block, nanoseconds = (
                evaluate(launch.units, leaf),
                launch.block(leaf),
                launch.nanoseconds(leaf),
            )
            tasks = max(1, min(thread_count(), units, nanoseconds // _TASK_NANOSECONDS))
            steps += [parts, len(launch.parts), units, max(block, 1), tasks, nanoseconds // tasks]
            parts += 16 * len(launch.parts)
            parallel, total = parallel or tasks > 1, total + nanoseconds
            for buffer in launch.blocked:
                size = _rounded(min(block, units) * evaluate(buffer.row_size or 0, leaf) * buffer.dtype.size)
                frame[self.numbers["block", buffer]] = size // buffer.dtype.size
                block_bytes[buffer] = size * tasks
        end = _rounded(8 * slots)
        for region in self._regions:
            for buffer in region:
                frame[self.numbers[buffer]], in_arena[self.numbers[buffer]] = end, 1
            end += _rounded(max(block_bytes.get(b) or evaluate(b.size, leaf) * b.dtype.size for b in region))
        for slot, number in self.numbers.items():
            if isinstance(slot, Atom):
                frame[number] = slot.evaluate(leaf)
            elif isinstance(slot, Buffer) and slot.array is not None:
                frame[number] = slot.array.ctypes.data
        for number, check in enumerate(self.checks, 1):
            frame[self.numbers[check]] = number
        if end >= 1 << 62:
            raise MemoryError(f"The call needs {end} bytes.")
        header = [slots, len(self.launches), end, driver().pool, parallel, total > _GIL_NANOSECONDS]
        return np.array(header + frame + in_arena + steps, np.int64)

    def with_addresses(self, image: Array, arrays: Mapping[Buffer, Array]) -> Array:
        result = image.copy()
        for buffer, array in arrays.items():
            if buffer in self.numbers:
                result[Header.SIZE + self.numbers[buffer]] = array.ctypes.data
        return result


def _rounded(size: int) -> int:
    return -(-size // _LINE) * _LINE + _STAGGER


def _touched(nests: Sequence[Nest]) -> list[Buffer]:
    stages = [stage for nest in nests for stage in nest.members]
    buffers = [b for stage in stages for b in (*buffers_read(stage), stage.target) if isinstance(b, Buffer)]
    return list(dict.fromkeys(buffers))


def _share_regions(used_by_kernel: Sequence[Sequence[Buffer]]) -> list[list[Buffer]]:
    """Group buffers that are never alive together. Each group gets one region of the arena."""
    last_use = {buffer: at for at, buffers in enumerate(used_by_kernel) for buffer in buffers}
    regions: list[list[Buffer]] = []
    sizes: list[int] = []
    region_of: dict[Buffer, int] = {}
    free: list[int] = []
    for at, buffers in enumerate(used_by_kernel):
        for buffer in buffers:
            if buffer in region_of:
                continue
            size = (
                buffer.typical_bytes
                if buffer.row_size is None
                else typical(buffer.row_size) * buffer.dtype.size
            )
            # The most recently freed one that is about large enough is likely to be in cache.
            chosen = next((r for r in reversed(free) if size <= 2 * sizes[r] <= 8 * size + (1 << 16)), None)
            if chosen is None:
                chosen = len(regions)
                regions.append([])
                sizes.append(0)
            else:
                free.remove(chosen)
            regions[chosen].append(buffer)
            region_of[buffer], sizes[chosen] = chosen, max(sizes[chosen], size)
        free += [region_of[buffer] for buffer in buffers if last_use[buffer] == at]
    return regions


class Program:
    """`preparation` does what depends only on constants and unchanged variables, and `main` the rest."""

    def __init__(self, stages: Sequence[Stage], arguments: Sequence[Buffer]) -> None:
        early = [s for s in stages if isinstance(s.target, Buffer) and s.target.invariant]
        late = [s for s in stages if not (isinstance(s.target, Buffer) and s.target.invariant)]
        self.prepared = list(
            dict.fromkeys(b for s in late for b in buffers_read(s) if b.invariant and b.writers)
        )
        module = Module()
        self.preparation = Schedule(early, self.prepared, set(self.prepared), module)
        self.main = Schedule(late, arguments, (), module)
        self._library = jit.load(module) if stages else None
        for schedule in self.preparation, self.main:
            schedule.link(self._library.addresses if self._library else {})

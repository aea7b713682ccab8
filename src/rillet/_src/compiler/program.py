"""A program: linked code, and the images from which the driver runs it. Its extents may be symbols."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from rillet._src.compiler import jit
from rillet._src.compiler.arena import padded_bytes, share_regions
from rillet._src.compiler.driver import PAUSE_NANOSECONDS, Frame, Header, driver
from rillet._src.compiler.evaluator import Slot
from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.language import Module
from rillet._src.compiler.poly import Atom, evaluate, most
from rillet._src.compiler.schedule import Branch, Launch, Leaf, Schedule, split_invariant
from rillet._src.compiler.stage import Stage
from rillet._src.core.spec import Array
from rillet._src.core.threads import thread_count

_TASK_NANOSECONDS = 1500  # less work than this is not worth another thread's cache misses
_GIL_NANOSECONDS = 5000
_BRANCH_NANOSECONDS = 50


def tasks_for(launch: Launch, leaf: Leaf) -> int:
    return max(
        1, min(thread_count(), evaluate(launch.units, leaf), launch.nanoseconds(leaf) // _TASK_NANOSECONDS)
    )


class Routine:
    """A schedule with its frame and arena laid out. `arguments` come with each call."""

    def __init__(self, schedule: Schedule, arguments: Sequence[Buffer], addresses: Mapping[str, int]) -> None:
        self.steps, self.checks = schedule.steps, schedule.checks
        self._regions = share_regions(schedule.uses)
        parts = [part for step in self.steps if isinstance(step, Launch) for part in step.parts]
        in_frame: list[Slot] = [*arguments, *(slot for _, slots in parts for slot in slots)]
        in_frame += [buffer.owner for check in self.checks for buffer in check.operands]
        in_frame += [step.flag for step in self.steps if isinstance(step, Branch)]
        in_frame += itertools.chain(*self._regions)
        self.numbers = {slot: number for number, slot in enumerate(dict.fromkeys(in_frame), Frame.ARGUMENTS)}
        self._slot_lists = np.array([self.numbers[slot] for _, slots in parts for slot in slots], np.int64)
        starts = itertools.accumulate(
            (8 * len(slots) for _, slots in parts), initial=self._slot_lists.ctypes.data
        )
        self._parts = np.array(
            [(addresses[name], at) for (name, _), at in zip(parts, starts, strict=False)], np.int64
        )

    def image(self, values: Sequence[int]) -> Array:
        """The driver's description of a call with these symbols, less the addresses of long-lived buffers."""
        leaf: Leaf = lambda symbol: values[symbol.number]
        frame = [0] * (Frame.ARGUMENTS + len(self.numbers))
        in_arena = list(frame)
        block_bytes: dict[Buffer, int] = {}
        records: list[list[int]] = []
        starts = []
        parts, parallel, total = self._parts.ctypes.data, False, 0
        for step in self.steps:
            starts.append(len(records))
            if isinstance(step, Branch):
                records.append(
                    [0] * 6 + [_BRANCH_NANOSECONDS, self.numbers[step.flag], step.when, step.target]
                )
                total += PAUSE_NANOSECONDS * step.control.repeats
                continue
            units, block, tasks = evaluate(step.units, leaf), max(1, step.block(leaf)), tasks_for(step, leaf)
            time = min(step.nanoseconds(leaf) // tasks, 1 << 50)
            # A long kernel is cut up so that signals are answered, but a variable is never left half updated.
            slices = (
                1 if step.updates_variable else max(1, min(units // tasks, time // PAUSE_NANOSECONDS, 4096))
            )
            for first, last in itertools.pairwise(units * n // slices for n in range(slices + 1)):
                records.append(
                    [parts, len(step.parts), first, last - first, block, tasks, time // slices, 0, 0, 0]
                )
            parts, parallel, total = parts + 16 * len(step.parts), parallel or tasks > 1, total + time
            for buffer in step.blocked:
                size = padded_bytes(
                    min(block, units) * evaluate(buffer.row_size or 0, leaf) * buffer.dtype.size
                )
                frame[self.numbers["block", buffer]] = size // buffer.dtype.size
                block_bytes[buffer] = size * tasks
        starts.append(len(records))
        for record in records:
            record[-1] = starts[record[-1]]
        end = padded_bytes(8 * len(frame))
        for region in self._regions:
            for buffer in region:
                frame[self.numbers[buffer]], in_arena[self.numbers[buffer]] = end, 1
            end += padded_bytes(max(block_bytes.get(b) or most(b.size, leaf) * b.dtype.size for b in region))
        if end >= 1 << 62:
            raise MemoryError(f"The call needs {end} bytes.")
        self._fill_in(frame, leaf)
        header = [len(frame), len(records), end, driver().pool, parallel, total > _GIL_NANOSECONDS]
        return np.array([*header, *frame, *in_arena, *itertools.chain(*records)], np.int64)

    def _fill_in(self, frame: list[int], leaf: Leaf) -> None:
        for slot, number in self.numbers.items():
            if isinstance(slot, Atom):
                frame[number] = slot.evaluate(leaf)
            elif isinstance(slot, Buffer) and slot.array is not None:
                frame[number] = slot.array.ctypes.data
        for number, check in enumerate(self.checks, 1):
            frame[self.numbers[check]] = number

    def with_addresses(self, image: Array, arrays: Mapping[Buffer, Array]) -> Array:
        result = image.copy()
        for buffer, array in arrays.items():
            if buffer in self.numbers:
                result[Header.SIZE + self.numbers[buffer]] = array.ctypes.data
        return result


class Program:
    """`preparation` does what depends only on constants and unchanged variables, and `main` the rest."""

    def __init__(self, stages: Sequence[Stage], arguments: Sequence[Buffer]) -> None:
        early, late, self.prepared = split_invariant(stages)
        module = Module()
        schedules = Schedule(early, set(self.prepared), module), Schedule(late, (), module)
        driver()  # made here, as only one thread compiles at a time
        self._library = jit.load(module) if module.names else None
        addresses = self._library.addresses if self._library else {}
        self.preparation = Routine(schedules[0], self.prepared, addresses)
        self.main = Routine(schedules[1], arguments, addresses)

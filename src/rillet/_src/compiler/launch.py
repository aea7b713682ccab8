"""Calling a program: its outputs, arena and variables."""

from __future__ import annotations

import collections
import ctypes
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillet._src.compiler.driver import Frame, Header, Status, driver
from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.poly import most
from rillet._src.compiler.program import Program, Routine
from rillet._src.core import errors
from rillet._src.core.arrays import aligned_empty
from rillet._src.core.dims import Dims
from rillet._src.core.recycling import RECYCLED_BYTES, recycled_empty
from rillet._src.core.resources import VariableBuffer, latest_version, next_version
from rillet._src.core.spec import Array

_ALIGNED_BYTES = 1 << 16  # from here on, stores that straddle cache lines cost more than aligning does

_SHARED_ARENA_BYTES = 64 << 20  # a larger arena belongs to its program, and goes with it

_arenas: list[Array] = []
"""Idle arenas, shared by all programs. A running call has its own."""
_drain = collections.deque[Any](maxlen=0).extend
_Lock: Any = type(threading.RLock())


class LayoutChanged(Exception):
    """A variable has another shape than the program was made for. Nothing has run."""


def _run(
    routine: Routine, values: Sequence[int], image: Array, arrays: Sequence[Array], arenas: list[Array]
) -> None:
    try:
        arena = arenas.pop()
    except IndexError:
        arena = aligned_empty((0,), np.uint8)
    status = driver().start(image, arena, *arrays)
    arenas.append(_see_through(routine, values, image, arena, arrays, status) if status else arena)


def _see_through(
    routine: Routine,
    values: Sequence[int],
    image: Array,
    arena: Array,
    arrays: Sequence[Array],
    status: int,
) -> Array:
    """Give the driver whatever it stopped for, until the call is done. Returns the arena."""
    native = driver()
    while status != Status.DONE:
        if status == Status.PAUSED:
            status = native.resume(image, arena)
            continue
        if status == Status.CHECK_FAILED:
            _report(routine, values, arena)
        elif status == Status.ARENA_TOO_SMALL:
            arena = aligned_empty((int(image[Header.ARENA_BYTES]) * 9 // 8,), np.uint8)
        elif status == Status.STRIDED_ARGUMENT:
            arrays = [np.require(array, requirements=["C", "A"]) for array in arrays]
        else:
            native.start_workers()
        status = native.start(image, arena, *arrays)
    return arena


def _shape(dims: Dims, values: Sequence[int]) -> tuple[int, ...]:
    return tuple(most(size, lambda symbol: values[symbol.number]) for size in dims)


def _report(routine: Routine, values: Sequence[int], arena: Array) -> None:
    frame = arena[: 8 * (Frame.ARGUMENTS + len(routine.numbers))].view(np.int64)
    check = routine.checks[frame[Frame.FAILED_CHECK] - 1]

    def contents(buffer: Buffer) -> Array:
        if buffer.array is not None:
            return buffer.array
        array = np.empty(_shape(buffer.dims, values), buffer.dtype.numpy)
        ctypes.memmove(array.ctypes.data, int(frame[routine.numbers[buffer.owner]]), array.nbytes)
        return array

    check.report(*map(contents, check.operands))
    raise errors.InternalError(None, None, "A check failed in compiled code, but its op found no fault.")


def _allocator(size: int) -> Callable[..., Array]:
    return recycled_empty if size in RECYCLED_BYTES else aligned_empty if size >= _ALIGNED_BYTES else np.empty


def _verify(array: Array | None, buffer: Buffer) -> None:
    if array is None or array.shape != buffer.dims or array.dtype != buffer.dtype.numpy:
        raise LayoutChanged


class _Snapshot(NamedTuple):
    versions: list[int]
    arrays: dict[Buffer, Array]


class Launcher:
    """Runs a program, whose arguments are `inputs`, then `outputs`, then the `written` variables."""

    def __init__(
        self,
        program: Program,
        outputs: Sequence[tuple[Buffer, Dims]],
        read: Sequence[Buffer],
        written: Sequence[Buffer],
    ) -> None:
        self.program, self.outputs, self.read, self.written = program, outputs, read, written
        self._snapshot: _Snapshot | None = None
        self._large_arenas: list[Array] = []

    def _current(self, variables: Sequence[VariableBuffer]) -> _Snapshot:
        """The variables that are only read, and all that is prepared from them. Versions are never reused."""
        snapshot = self._snapshot
        if snapshot is None or snapshot.versions != [variable.version for variable in variables]:
            snapshot = _Snapshot([], {})
            for buffer, variable in zip(self.read, variables, strict=True):
                with variable.lock:
                    _verify(variable.array, buffer)
                    snapshot.versions.append(variable.version)
                    snapshot.arrays[buffer] = np.require(variable.read(), requirements=["C", "A"])
            routine = self.program.preparation
            prepared = {b: aligned_empty(_shape(b.dims, ()), b.dtype.numpy) for b in self.program.prepared}
            if prepared:
                image = routine.with_addresses(routine.image(()), snapshot.arrays)
                _run(routine, (), image, [*prepared.values()], [])
            snapshot.arrays.update(prepared)
            self._snapshot = snapshot
        return snapshot

    def bind(
        self, values: Sequence[int], read: Sequence[VariableBuffer], written: Sequence[VariableBuffer]
    ) -> Callable[..., list[Array]]:
        """A function from the input arrays to the outputs, for these symbols and variables."""
        routine, start = self.program.main, driver().start
        bare = routine.image(values)
        arenas = _arenas if bare[Header.ARENA_BYTES] < _SHARED_ARENA_BYTES else self._large_arenas
        layouts = [(_shape(dims, values), buffer.dtype.numpy) for buffer, dims in self.outputs]
        allocations = [
            (_allocator(math.prod(shape) * dtype.itemsize), shape, dtype) for shape, dtype in layouts
        ]
        state: tuple[int, Array, _Snapshot | None] = -1, bare, None

        def refreshed() -> tuple[int, Array, _Snapshot | None]:
            nonlocal state
            moment, (_, image, old) = latest_version[0], state
            snapshot = self._current(read)
            state = (
                moment,
                image if snapshot is old else routine.with_addresses(bare, snapshot.arrays),
                snapshot,
            )
            return state

        def call(*arrays: Array) -> list[Array]:
            now = state  # holds the snapshot's arrays for as long as the call runs
            if now[0] != latest_version[0]:
                now = refreshed()
            outputs = []
            for allocate, shape, dtype in allocations:
                outputs.append(allocate(shape, dtype))
            if written:
                update(now[1], [*arrays, *outputs])
                return outputs
            # `_run`, written out: one more Python call shows in the time of a small function.
            try:
                arena = arenas.pop()
            except IndexError:
                arena = aligned_empty((0,), np.uint8)
            status = start(now[1], arena, *arrays, *outputs)
            arenas.append(
                _see_through(routine, values, now[1], arena, (*arrays, *outputs), status) if status else arena
            )
            return outputs

        locks = [variable.lock for variable in sorted(written, key=id)]

        def update(image: Array, arrays: list[Array]) -> None:
            # The locks are taken and released by loops in C, which Ctrl-C cannot cut short.
            held: list[bool] = []
            releases = map(_Lock.release, itertools.compress(locks, held))
            try:
                held.extend(map(_Lock.acquire, locks))
                for buffer, variable in zip(self.written, written, strict=True):
                    _verify(variable.array, buffer)
                    arrays.append(variable.own())
                    variable.version = next_version()
                latest_version[0] = next_version()
                _run(routine, values, image, arrays, arenas)
            finally:
                _drain(releases)

        return call

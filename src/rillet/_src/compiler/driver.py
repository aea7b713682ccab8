"""The native code that runs programs, and its thread pool.

A call is described by an *image*, an int64 array: `Header`, then the frame's initial values, then per
frame slot whether the arena's address is to be added, then one `Step` per kernel. The *frame* holds every
address and extent that kernels use. It lies at the start of the call's arena.
"""

from __future__ import annotations

import _thread
import ctypes
import functools
import os
import time
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import numpy as np

from rillet._src.compiler import jit
from rillet._src.compiler.language import Function, Integer, Module, Pointer
from rillet._src.compiler.target import current_target
from rillet._src.core import dtypes
from rillet._src.core.arrays import aligned_empty
from rillet._src.core.scalar import select
from rillet._src.core.threads import thread_count

Header = IntEnum("Header", "SLOTS STEPS ARENA_BYTES POOL PARALLEL RELEASES_GIL SIZE", start=0)
Step = IntEnum("Step", "PARTS PART_COUNT FIRST UNITS BLOCK TASKS NANOSECONDS FLAG WHEN TARGET SIZE", start=0)
"""Each task takes an equal range of the units. It calls every part, (function, slot list), a block at a time.
Then, if FLAG is a slot and the bool that it points to equals WHEN, the next step is TARGET.
"""
Frame = IntEnum("Frame", "FAILED_CHECK NEXT_STEP ARGUMENTS", start=0)
Status = IntEnum("Status", "DONE PAUSED CHECK_FAILED ARENA_TOO_SMALL STRIDED_ARGUMENT NO_WORKERS", start=0)

# The pool is one mailbox per thread, each on cache lines of its own. The first is the caller's.
_Mailbox = IntEnum("_Mailbox", "STATE STEP FRAME ASLEEP LOCK", start=0)
_MAILBOX_SIZE = 16
_TAKEN, _STARTED = 0, 1
_IDLE, _POSTED, _RUNNING = 0, 1, 2

PAUSE_NANOSECONDS = 50_000_000  # of estimated work, between chances for Python to handle signals
_IDLE_SPIN_NANOSECONDS = 1_000_000
_SPINS_PER_YIELD = 512

# Where NumPy's PyArrayObject keeps its data pointer, dimensions and flags.
_ARRAY_DATA, _ARRAY_DIMENSIONS, _ARRAY_FLAGS = (object.__basicsize__ + at for at in (0, 16, 48))
_CONTIGUOUS_AND_ALIGNED = 0x101
_METH_FASTCALL = 0x80
_I64, _I32 = dtypes.int64, dtypes.int32


def _run_task() -> Function:
    f = Function(current_target(), 3)
    address, frame, task = f.parameters
    step = f.pointer(address)
    parts, count, origin, units, block, tasks = (step.at(int(field)).load() for field in list(Step)[:6])
    first, last = (origin + (units * end).unsigned_quotient(tasks) for end in (task, task + 1))
    for start in f.range(first, last, block):
        stop = (start + block).minimum(last)
        for number in f.range(0, count):
            part = f.pointer(parts).at(number * 2)
            f.call(part.load(), _I64, frame, part.at(1).load(), start, stop, task)
    return f


def _spin(f: Function, spins: Any) -> Any:
    f.pause()
    with f.when((spins & (_SPINS_PER_YIELD - 1)).equal(_SPINS_PER_YIELD - 1)):
        f.call("sched_yield", _I32)  # the thread that we wait for may need this core
    return spins + 1


def _share_step() -> Function:
    """Post a task to each worker, do the first, then do any that no worker has begun."""
    f = Function(current_target(), 3)
    step, frame, pool = f.parameters
    tasks = f.pointer(step).at(int(Step.TASKS)).load()
    for task in f.range(1, tasks):
        box = f.pointer(pool).at(task * _MAILBOX_SIZE)
        box.at(int(_Mailbox.STEP)).store(step)
        box.at(int(_Mailbox.FRAME)).store(frame)
        box.exchange(_POSTED)
        asleep = box.at(int(_Mailbox.ASLEEP))
        with f.when(asleep.load_atomic().not_equal(0)), f.when(asleep.replace(1, 0)):
            f.call("PyThread_release_lock", _I32, box.at(int(_Mailbox.LOCK)).load())
    f.call("run_task", _I64, step, frame, 0)
    for task in f.range(1, tasks):
        box = f.pointer(pool).at(task * _MAILBOX_SIZE)
        with f.when(box.load_atomic().equal(_POSTED)), f.when(box.replace(_POSTED, _IDLE)):
            f.call("run_task", _I64, step, frame, task)
    for task in f.range(1, tasks):
        box = f.pointer(pool).at(task * _MAILBOX_SIZE)
        with f.repeat(lambda _, box=box: box.load_atomic().not_equal(_IDLE), 0) as state:
            state[0] = _spin(f, state[0])
    return f


def _now(f: Function) -> Any:
    moment = f.scratch(_I64, 2)
    f.call("clock_gettime", _I32, f.constant(time.CLOCK_MONOTONIC, _I32), moment.address())
    return moment.load() * 1_000_000_000 + moment.at(1).load()


def _work() -> Function:
    f = Function(current_target(), 2)
    address, task = f.parameters
    box = f.pointer(address)
    asleep = box.at(int(_Mailbox.ASLEEP))
    f.flush_denormals()
    with f.repeat(lambda: f.constant(True, dtypes.bool_)):
        bedtime = _now(f) + _IDLE_SPIN_NANOSECONDS
        with f.repeat(lambda _: box.load_atomic().not_equal(_POSTED), 0) as state:
            state[0] = _spin(f, state[0])
            with f.when((state[0] & (_SPINS_PER_YIELD - 1)).equal(0)), f.when(_now(f) > bedtime):
                asleep.exchange(1)
                # A task posted just before that line would not wake us. Whoever clears the flag decides.
                late = box.load_atomic().equal(_POSTED)
                (excused,) = f.choose(late, lambda: [asleep.replace(1, 0)], [late])
                with f.when(~excused):
                    f.call(
                        "PyThread_acquire_lock", _I32, box.at(int(_Mailbox.LOCK)).load(), f.constant(1, _I32)
                    )
        with f.when(box.replace(_POSTED, _RUNNING)):
            f.call(
                "run_task", _I64, box.at(int(_Mailbox.STEP)).load(), box.at(int(_Mailbox.FRAME)).load(), task
            )
            box.store_release(_IDLE)
    return f


def _run_steps() -> Function:
    """Run from the frame's next step until the end, a failed check or a pause."""
    f = Function(current_target(), 2)
    image, frame = map(f.pointer, f.parameters)
    slots, count, _, pool, parallel, releases = (image.at(int(field)).load() for field in list(Header)[:6])
    steps = image.at(slots * 2 + int(Header.SIZE))
    zero, no = f.integer(0), f.constant(False, dtypes.bool_)
    (python,) = f.choose(releases.not_equal(0), lambda: [f.call("PyEval_SaveThread", _I64)], [zero])
    # While another call has the workers, this one does all of its tasks itself, with the same results.
    (has_pool,) = f.choose(parallel.not_equal(0), lambda: [f.pointer(pool).at(_TAKEN).replace(0, 1)], [no])
    restore = f.flush_denormals()
    failed = frame.at(int(Frame.FAILED_CHECK))
    going = lambda number, spent: (number < count) & (spent < PAUSE_NANOSECONDS) & failed.load().equal(0)
    with f.repeat(going, frame.at(int(Frame.NEXT_STEP)).load(), 0) as state:
        step = steps.at(state[0] * int(Step.SIZE))
        tasks = step.at(int(Step.TASKS)).load()
        shared = has_pool & (tasks > 1)
        with f.when(shared):
            f.call("share_step", _I64, step.address(), frame.address(), pool)
        with f.when(~shared):
            for task in f.range(0, tasks):
                f.call("run_task", _I64, step.address(), frame.address(), task)
        flag, when, target = (step.at(int(field)).load() for field in (Step.FLAG, Step.WHEN, Step.TARGET))

        def branched() -> list[Any]:
            value = f.pointer(frame.at(flag).load(), dtypes.bool_).load().cast(_I64)
            return [select(value.equal(when), target, state[0] + 1)]

        (following,) = f.choose(flag.not_equal(0), branched, [state[0] + 1])
        state[:] = following, state[1] + step.at(int(Step.NANOSECONDS)).load()
    frame.at(int(Frame.NEXT_STEP)).store(state[0])
    restore()
    with f.when(has_pool):
        f.pointer(pool).at(_TAKEN).store_release(0)
    with f.when(releases.not_equal(0)):
        f.call("PyEval_RestoreThread", _I32, python)
    _return_if(f, failed.load().not_equal(0), Status.CHECK_FAILED)
    _return_if(f, state[0] < count, Status.PAUSED)
    f.leave(f.call("PyLong_FromLongLong", _I64, int(Status.DONE)))
    return f


def _return_if(f: Function, condition: Any, status: int) -> None:
    with f.when(condition):
        f.leave(f.call("PyLong_FromLongLong", _I64, int(status)))


def _data(f: Function, array: Integer) -> Pointer:
    return f.pointer(f.pointer(array + _ARRAY_DATA).load())


def _entry(resuming: bool) -> Function:
    """A Python builtin of (image, arena, *arrays) that returns a `Status`."""
    f = Function(current_target(), 3)
    arguments, count = f.pointer(f.parameters[1]), f.parameters[2]
    arena = arguments.at(1).load()
    image, frame = _data(f, arguments.load()), _data(f, arena)
    if not resuming:
        capacity = f.pointer(f.pointer(arena + _ARRAY_DIMENSIONS).load()).load()
        _return_if(f, capacity < image.at(int(Header.ARENA_BYTES)).load(), Status.ARENA_TOO_SMALL)
        started = f.pointer(image.at(int(Header.POOL)).load()).at(_STARTED).load()
        _return_if(f, started < image.at(int(Header.PARALLEL)).load(), Status.NO_WORKERS)
        slots = image.at(int(Header.SLOTS)).load()
        for slot in f.range(0, slots):
            initial = image.at(slot + int(Header.SIZE))
            frame.at(slot).store(initial.load() + initial.at(slots).load() * frame.address())
        for number in f.range(2, count):
            array = arguments.at(number).load()
            flags = f.pointer(array + _ARRAY_FLAGS, _I32).load() & _CONTIGUOUS_AND_ALIGNED
            _return_if(f, flags.not_equal(_CONTIGUOUS_AND_ALIGNED), Status.STRIDED_ARGUMENT)
            frame.at(number + (Frame.ARGUMENTS - 2)).store(_data(f, array).address())
    f.leave(f.call("run_steps", _I64, image.address(), frame.address()))
    return f


def module() -> Module:
    result = Module()
    for build in (_run_task, _share_step, _work, _run_steps):
        result.add(build(), build.__name__[1:])
    result.add(_entry(resuming=False), "start")
    result.add(_entry(resuming=True), "resume")
    return result


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def _immortal(value: Any) -> Any:
    """Workers may use it while the interpreter exits."""
    _python_api("Py_IncRef", None, ctypes.py_object)(value)
    return value


class Driver:
    def __init__(self) -> None:
        names = "PyEval_SaveThread PyEval_RestoreThread PyLong_FromLongLong"
        names += " PyThread_acquire_lock PyThread_release_lock"
        imports = {
            name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in names.split()
        }
        self._library = jit.load(module(), imports)
        self._library.keep_forever()
        self.start, self.resume = self._builtin("start"), self._builtin("resume")
        self._mailboxes = _immortal(aligned_empty((thread_count(), _MAILBOX_SIZE), np.int64))
        self.pool: int = self._mailboxes.ctypes.data
        self._forget_workers()
        os.register_at_fork(after_in_child=self._forget_workers)

    def _builtin(self, name: str) -> Callable[..., int]:
        """ctypes takes microseconds to make a call. A builtin takes nanoseconds."""
        definition = _immortal(
            _MethodDef(b"rillet_driver", self._library.addresses[name], _METH_FASTCALL, None)
        )
        create = _python_api("PyCFunction_NewEx", ctypes.py_object, *[ctypes.c_void_p] * 3)
        return create(ctypes.addressof(definition), None, None)  # type: ignore[no-any-return]

    def _forget_workers(self) -> None:
        self._mailboxes[...] = 0
        self._starting = _thread.allocate_lock()

    def start_workers(self) -> None:
        work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(self._library.addresses["work"])
        with self._starting:
            for task, box in enumerate(self._mailboxes):
                if task and not box[_Mailbox.LOCK]:
                    box[_Mailbox.LOCK] = lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)()
                    _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
                    _thread.start_new_thread(work, (box.ctypes.data, task))
            self._mailboxes[0, _STARTED] = 1


@functools.cache
def driver() -> Driver:
    return Driver()

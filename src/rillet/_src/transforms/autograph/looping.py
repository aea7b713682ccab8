"""Tracing a loop's body once, with the variables that it changes as those of a While."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rillet._src.core.composite import CompositeTensor
from rillet._src.core.convert import as_tensor
from rillet._src.core.scope import tracing
from rillet._src.core.shape import TensorShape
from rillet._src.core.tensor import Tensor
from rillet._src.ops import checks
from rillet._src.ops.variable import Variable
from rillet._src.transforms import loops, subgraphs
from rillet._src.transforms.autograph.branching import branch
from rillet._src.transforms.autograph.options import LoopOptions
from rillet._src.transforms.autograph.state import (
    PLAIN,
    RESULT,
    UNSET,
    Need,
    Slot,
    Snapshot,
    State,
    blank,
    is_same,
)
from rillet._src.transforms.autograph.switch import run_conditionally


class Driver(NamedTuple):
    """What a kind of loop does, given a tensor of its own: a counter, or the last result of its test."""

    goes_on: Callable[[Tensor], Any]
    iterate: Callable[[Tensor], Any]
    """Runs the body, and gives the tensor's next value."""


class _Restart(Exception):
    """The loop must be traced again, after `prepare` has changed what a slot starts with."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self.prepare = prepare


def loop(driver: Driver, own: Tensor, state: State, options: LoopOptions) -> None:
    """Stage a loop. Afterwards the state's slots hold its results."""
    invariants = {id(value): shape for value, shape in options.shape_invariants}
    shapes = {
        (slot.name, at): invariants[id(leaf)]
        for slot, snapshot in zip(state.slots, state.save(), strict=True)
        for at, leaf in enumerate(snapshot.leaves)
        if id(leaf) in invariants
    }
    limit = options.maximum_iterations
    needed = [slot for slot in state.slots if slot.need >= Need.IF_SET and slot.name != RESULT]
    empty = [slot for slot in needed if slot.get() is None or slot.get() is UNSET]
    if not empty:
        return _loop(driver, own, state, shapes, limit)

    def first_and_rest() -> None:
        state.assume_no_jump()
        following = as_tensor(driver.iterate(own))
        _loop(driver, following, state, shapes, None if limit is None else limit - 1)

    starts = as_tensor(driver.goes_on(own))
    starts = starts if limit is None else starts & (limit > 0)
    if any(slot.get() is None for slot in empty):
        # None cannot go round a While, and a body may test for it. So the first iteration stands alone.
        branch(starts, first_and_rest, lambda: None, state, peeled=True)
    else:
        _loop(driver, own, state, shapes, limit)
    read = [slot for slot in empty if slot.need is Need.REQUIRED and slot.name.isidentifier()]
    names = [slot.title for slot in read if any(map(_can_vary, Snapshot(slot.get()).leaves))]
    if names and not starts._spec.constant:
        checks.Assert(starts, [f"The loop must run at least once to give a value to {', '.join(names)}."])


def _loop(driver: Driver, own: Tensor, state: State, shapes: dict[tuple[str, int], Any], limit: Any) -> None:
    unset = [slot for slot in state.slots if slot.need >= Need.IF_SET and slot.get() is UNSET]
    if unset:  # a trial shows what the body puts there
        before = state.save()
        with tracing(subgraphs.Subgraph("trial")):
            learned = _stage(driver, own, state, shapes, limit, unset)
        state.restore(before)
        for slot in unset:
            value = learned[slot.name]
            slot.set(value.holding([*map(blank, value.leaves)]))
            for at, leaf in enumerate(value.leaves):
                shapes[slot.name, at] = (
                    leaf.shape if isinstance(leaf, Tensor) else getattr(leaf, "_type_spec", None)
                )
    _stage(driver, own, state, shapes, limit, ())


def _stage(
    driver: Driver,
    own: Tensor,
    state: State,
    shapes: dict[tuple[str, int], Any],
    limit: Any,
    free: Sequence[Slot],
) -> dict[str, Snapshot]:
    """Gives what the body left in each slot. Those that are `free` do not go round, and may change."""
    while True:
        try:
            return _While(driver, state, free).run(own, shapes, limit)
        except _Restart as restart:
            restart.prepare()


def _can_vary(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | CompositeTensor | np.ndarray | PLAIN)


class _While:
    def __init__(self, driver: Driver, state: State, free: Sequence[Slot]) -> None:
        self._driver, self._state = driver, state
        self._before = state.save()
        self._kept = [
            slot.need is not Need.DEAD
            and slot not in free
            and not (slot.need is Need.OPTIONAL and value.value is UNSET)
            for slot, value in zip(state.slots, self._before, strict=True)
        ]
        self._places = [
            (number, at)
            for number, value in enumerate(self._before)
            for at, leaf in enumerate(value.leaves)
            if self._kept[number] and _can_vary(leaf)
        ]
        self._after: list[Snapshot] = []

    def run(self, own: Tensor, shapes: dict[tuple[str, int], Any], limit: Any) -> dict[str, Snapshot]:
        slots = self._state.slots
        initial = [self._before[number].leaves[at] for number, at in self._places]
        invariants = [shapes.get((slots[number].name, at)) for number, at in self._places]
        try:
            results = loops.while_loop(self._test, self._step, [own, *initial], [None, *invariants], limit)
        except BaseException:
            self._state.restore(self._before)
            raise
        self._install(results[1:])
        for slot, kept, before, after in zip(slots, self._kept, self._before, self._after, strict=True):
            if not kept and before.value is not after.value:
                slot.set(UNSET)
        return {slot.name: after for slot, after in zip(slots, self._after, strict=True)}

    def _install(self, values: Sequence[Any]) -> None:
        leaves = [list(snapshot.leaves) for snapshot in self._before]
        for (number, at), value in zip(self._places, values, strict=True):
            leaves[number][at] = value
        for slot, snapshot, own in zip(self._state.slots, self._before, leaves, strict=True):
            slot.set(snapshot.holding(own))

    def _test(self, own: Tensor, *values: Any) -> Any:
        self._install(values)
        return self._driver.goes_on(own)

    def _step(self, own: Tensor, *values: Any) -> list[Any]:
        state = self._state
        self._install(values)
        entering = state.save()
        shapes = [[getattr(leaf, "shape", None) for leaf in snapshot.leaves] for snapshot in entering]
        state.assume_no_jump()
        with run_conditionally():
            following = self._driver.iterate(own)
        self._after = state.save()
        self._read_replaced_variables()
        leaves = [snapshot.leaves for snapshot in entering]
        for number, (slot, after) in enumerate(zip(state.slots, self._after, strict=True)):
            if self._kept[number] and after.value is not UNSET:  # if it is, nothing will read it
                try:
                    leaves[number] = _checked(slot, entering[number], shapes[number], after)
                except (TypeError, ValueError):
                    if slot.need is Need.OPTIONAL:
                        raise _Restart(functools.partial(slot.set, UNSET)) from None
                    raise
        return [following, *(leaves[number][at] for number, at in self._places)]

    def _read_replaced_variables(self) -> None:
        """A tf.Variable stays one, unless the body puts something else in its place."""
        updates = []
        for number, (before, after) in enumerate(zip(self._before, self._after, strict=True)):
            if self._kept[number] and after.value is not UNSET and len(before.leaves) == len(after.leaves):
                pairs = zip(before.leaves, after.leaves, strict=True)
                replaced = [isinstance(old, Variable) and old is not new for old, new in pairs]
                if any(replaced):
                    updates.append((self._state.slots[number], before, replaced))

        def read() -> None:
            for slot, before, replaced in updates:
                pairs = zip(before.leaves, replaced, strict=True)
                slot.set(before.holding([as_tensor(leaf) if is_read else leaf for leaf, is_read in pairs]))

        if updates:
            raise _Restart(read)


def _checked(
    slot: Slot, before: Snapshot, shapes: Sequence[TensorShape | None], after: Snapshot
) -> list[Any]:
    """The leaves that an iteration leaves in a slot, which must suit the next one."""
    found = f"{slot.title} is {before} before the loop, and {after} after one iteration"
    if not before.is_nested_like(after):
        raise TypeError(
            f"{found}. Its structure must stay the same. To collect values, use a tf.TensorArray."
        )
    leaves = []
    for old, shape, new in zip(before.leaves, shapes, after.leaves, strict=True):
        if not (_can_vary(old) and (_can_vary(new) or isinstance(new, Variable))):
            if not is_same(old, new):
                raise TypeError(f"{found}. Only tensors can change in a loop on tensors.")
        elif isinstance(old, Tensor):
            new = as_tensor(new, hint=old.dtype)
            if new.dtype is not old.dtype:
                raise TypeError(f"{found}. Its dtype must stay {old.dtype.name}, got {new.dtype.name}.")
            if shape is not None and not new.shape.is_subtype_of(shape):
                raise ValueError(
                    f"{found}. Its shape must stay {shape}, got {new.shape}. Use tf.ensure_shape, or let it "
                    "vary with tf.autograph.experimental.set_loop_options(shape_invariants=...)."
                )
        elif not subgraphs.same_kind(old, new):
            raise TypeError(f"{found}. It must stay the same kind of value.")
        leaves.append(new)
    return leaves

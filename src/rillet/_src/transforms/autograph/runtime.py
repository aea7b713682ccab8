"""What converted code calls. On Python values each does just what the syntax that it replaces does."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from rillet._src.core import dtypes
from rillet._src.core.convert import as_tensor
from rillet._src.core.tensor import Tensor
from rillet._src.ops import checks, logic
from rillet._src.transforms.autograph.branching import branch
from rillet._src.transforms.autograph.branching import truth as truth
from rillet._src.transforms.autograph.conversion import converted
from rillet._src.transforms.autograph.iteration import Counted, counted
from rillet._src.transforms.autograph.looping import Driver, loop
from rillet._src.transforms.autograph.options import LoopOptions
from rillet._src.transforms.autograph.overloads import OVERLOADS
from rillet._src.transforms.autograph.state import State as State
from rillet._src.transforms.autograph.switch import is_active, is_staged

Thunk: TypeAlias = Callable[[], Any]
MAX_GUARDED_ITERATIONS = 1000
"""Of a Python loop that a tensor may have ended: each one is an If, and the iterable may be endless."""


def callee(function: Any) -> Any:
    return OVERLOADS.get(id(function)) or converted(function)


def if_statement(condition: Any, then: Thunk, otherwise: Thunk, state: State) -> None:
    if condition is True:
        then()
    elif condition is False:
        otherwise()
    else:
        branch(condition, then, otherwise, state)


def if_expression(condition: Any, then: Thunk, otherwise: Thunk) -> Any:
    if type(condition) is bool:
        return then() if condition else otherwise()
    return branch(condition, then, otherwise, State())


def unless(flag: str, rest: Thunk, state: State) -> None:
    """Run `rest` if no jump has set the flag."""
    jumped = state.flag(flag)
    if jumped is False:
        rest()
    elif jumped is not True:

        def go_on() -> None:
            state.assume_no_jump()
            rest()

        branch(jumped, functools.partial(state.assume_jump, flag), go_on, state)


def and_(value: Any, following: Thunk) -> Any:
    return (
        branch(truth(value), following, lambda: value, State()) if is_staged(value) else value and following()
    )


def or_(value: Any, following: Thunk) -> Any:
    return (
        branch(truth(value), lambda: value, following, State()) if is_staged(value) else value or following()
    )


def not_(value: Any) -> Any:
    if not is_staged(value):
        return not value
    return logic.LogicalNot(value if value.dtype is dtypes.bool_ else truth(value))


def compare(left: Any, operator: Callable[[Any, Any], Any], operand: Thunk, *rest: Any) -> Any:
    """A chain such as `a < b < c`."""
    right = operand()
    return and_(operator(left, right), lambda: compare(right, *rest)) if rest else operator(left, right)


def holds(condition: Any, message: Thunk) -> bool:
    """The test of an `assert`. One on a tensor passes now, and is checked when the graph runs."""
    if type(condition) is bool:
        return condition
    shown = message()
    parts = shown if isinstance(shown, list | tuple) else ["" if shown is None else shown]
    checks.Assert(condition, [part if is_staged(part) else str(part) for part in parts or [""]])
    return True


def while_statement(test: Thunk, body: Thunk, state: State, options: Thunk | None) -> None:
    def goes_on() -> Any:
        stopped = state.flag(state.stop)
        if type(stopped) is bool:
            return not stopped and test()
        return branch(stopped, lambda: False, test, state)

    def iterate(going: Tensor) -> Any:
        body()
        return goes_on()

    count = 0
    while (going := goes_on()) is True:
        body()
        count += 1
    if going is not False:
        given = options() if options else LoopOptions()
        if given.maximum_iterations is not None:
            given = given._replace(maximum_iterations=given.maximum_iterations - count)
        loop(Driver(lambda going: going, iterate), going, state, given)


def for_statement(iterable: Any, body: Callable[[Any], None], state: State, options: Thunk | None) -> None:
    if is_staged(iterable) or (isinstance(iterable, Counted) and is_active()):
        return _counted_loop(counted(iterable), body, state, options() if options else LoopOptions())
    guarded = 0
    for item in iterable:
        if state.flag(state.stop) is False:
            body(item)
        elif (guarded := guarded + 1) <= MAX_GUARDED_ITERATIONS:
            unless(str(state.stop), functools.partial(body, item), state)
        else:
            raise ValueError(
                "A tensor decides when this Python loop ends, so every iteration is traced, and there are "
                f"more than {MAX_GUARDED_ITERATIONS}. Loop over tf.range, or use `while`."
            )
        if state.flag(state.stop) is True:
            break


def _counted_loop(rows: Counted, body: Callable[[Any], None], state: State, options: LoopOptions) -> None:
    def goes_on(position: Tensor) -> Tensor:
        stopped, more = state.flag(state.stop), position < rows.length
        return more if stopped is False else more & logic.LogicalNot(stopped)

    def iterate(position: Tensor) -> Tensor:
        body(rows.item(position))
        return position + 1

    loop(Driver(goes_on, iterate), as_tensor(0, rows.length.dtype), state, options)

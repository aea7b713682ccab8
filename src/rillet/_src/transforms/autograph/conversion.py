"""Which functions are converted, and the cache of their code."""

from __future__ import annotations

import functools
import opcode
import traceback
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from rillet._src.core.locations import is_internal
from rillet._src.transforms.autograph.switch import autograph_enabled, is_active

_LIBRARIES = frozenset({"numpy", "scipy", "pandas", "matplotlib", "ml_dtypes", "tensorflow"})
"""They never branch on our tensors, so converting them would only cost time."""
_CONVERTIBLE = frozenset(
    number
    for name, number in opcode.opmap.items()
    if any(part in name for part in ("JUMP", "CALL", "FOR_ITER", "UNARY_NOT", "MAKE_FUNCTION"))
)

_results: dict[int, CodeType | str | None] = {}
"""By the id of a live code object: its conversion, why there is none, or None if it needs none."""


def converted(function: Any) -> Any:
    """What to call in place of `function` so that it may branch and loop on tensors."""
    cls = type(function)
    if not is_active():
        return function
    if cls is FunctionType:
        return _converted_function(function)
    if cls is MethodType:
        method = converted(function.__func__)
        return function if method is function.__func__ else MethodType(method, function.__self__)
    if cls is functools.partial:
        return functools.partial(converted(function.func), *function.args, **function.keywords)
    if not isinstance(function, type):
        call = next((vars(base)["__call__"] for base in cls.__mro__ if "__call__" in vars(base)), None)
        if isinstance(call, FunctionType) and (method := _converted_function(call)) is not call:
            return MethodType(method, function)
    return function


def _converted_function(function: FunctionType) -> FunctionType:
    code = function.__code__
    if is_internal(code.co_filename):
        return function
    if id(code) not in _results:
        _remember(code, _convert(function))
    new_code = _results[id(code)]
    if not isinstance(new_code, CodeType):
        return function
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple(cells[name] if name in cells else _runtime_cell() for name in new_code.co_freevars)
    result = FunctionType(new_code, function.__globals__, function.__name__, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def _remember(code: CodeType, result: CodeType | str | None) -> None:
    _results[id(code)] = result
    weakref.finalize(code, _results.pop, id(code), None).atexit = False


@functools.cache
def _runtime_cell() -> CellType:
    from rillet._src.transforms.autograph import runtime

    return CellType(runtime)


def _convert(function: FunctionType) -> CodeType | str | None:
    code = function.__code__
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    if package in _LIBRARIES or _CONVERTIBLE.isdisjoint(code.co_code[::2]):
        return None
    from rillet._src.transforms.autograph import expressions, source, statements

    try:
        definition = source.find_definition(function)
        statements.rewrite(*definition)
        new_code = source.compile_definition(definition, code, [expressions.RUNTIME])
    except source.NoSource as reason:
        return str(reason)
    except RecursionError:
        return "it is nested too deeply"
    return _named(new_code, code.co_name, code.co_qualname, statements.BLOCK)


def _named(code: CodeType, name: str, qualified_name: str, block_prefix: str) -> CodeType:
    """Give the blocks that became functions the name of the function that they were written in."""
    constants = list(code.co_consts)
    for position, inner in enumerate(constants):
        if isinstance(inner, CodeType):
            names = name, qualified_name
            if not inner.co_name.startswith(block_prefix):
                names = inner.co_name, f"{qualified_name}.<locals>.{inner.co_name}"
            if inner.co_flags & _IS_FUNCTION:
                constants[position] = _named(inner, *names, block_prefix)
    result = code.replace(co_name=name, co_qualname=qualified_name, co_consts=tuple(constants))
    _remember(result, None)
    return result


_IS_FUNCTION = 1  # CO_OPTIMIZED, which the body of a class lacks


def why_not_converted(error: BaseException) -> str | None:
    """What kept AutoGraph from the user's function that raised `error`, if anything did."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    for code in reversed(codes):
        if isinstance(reason := _results.get(id(code)), str):
            return f"AutoGraph could not convert {code.co_name}, because {reason}."
    return None


def do_not_convert(func: Callable[..., Any] | None = None) -> Any:
    """Decorate a function so that AutoGraph leaves it, and all that it calls, as plain Python."""
    if func is None:
        return do_not_convert

    @functools.wraps(func)
    def unconverted(*args: Any, **kwargs: Any) -> Any:
        with autograph_enabled(False):
            return func(*args, **kwargs)

    return unconverted

"""From a function's code to its syntax tree, and back."""

from __future__ import annotations
import __future__

import ast
import contextlib
import functools
import inspect
import linecache
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from rillet._src.transforms.autograph.analysis import FunctionNode

_FUTURE_FLAGS = __future__.annotations.compiler_flag


class NoSource(Exception):
    """The function cannot be converted. The message says why."""


class Definition(NamedTuple):
    node: FunctionNode
    """A private copy."""
    class_name: str | None
    """The innermost class around it, after which private names are mangled."""


def find_definition(function: FunctionType) -> Definition:
    """The `def` or `lambda` that compiles to the function's code. Raises `NoSource`."""
    code = function.__code__
    text = _text_of(function)
    found = _search(code, text)
    if found is None:
        linecache.checkcache(code.co_filename)  # the module may have been edited and reloaded
        found = _search(code, text := _text_of(function))
    if found is None:
        raise NoSource(
            f"the text of {code.co_filename} no longer matches it" if text else "its source is not available"
        )
    return found


def _text_of(function: FunctionType) -> str:
    lines = linecache.getlines(function.__code__.co_filename, function.__globals__)
    if not lines:
        with contextlib.suppress(OSError, TypeError):
            lines = inspect.findsource(function.__code__)[0]  # it knows the interactive prompt's inputs
    return "".join(lines)


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> tuple[ast.Module, list[str]]:
    """A file's tree, and the names that it imports at module level."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError):
        tree = ast.Module([], [])
    imported, pending = [], list[ast.AST](tree.body)
    for node in pending:
        if isinstance(node, ast.alias):
            imported.append(node.asname or node.name.partition(".")[0])
        elif not isinstance(node, ast.expr | FunctionNode | ast.ClassDef):
            pending += ast.iter_child_nodes(node)
    return tree, [name for name in imported if name != "*"]


def _search(code: CodeType, text: str) -> Definition | None:
    tree, imported = _parsed(text)
    wanted = _fingerprint(code)
    for node, class_name in _candidates(tree, code, None):
        definition = Definition(pickle.loads(pickle.dumps(node)), class_name)
        if _has_rewritten_asserts(code):
            return definition
        # Calls on imported names compile differently, but not in a notebook, which compiles line by line.
        for imports in imported, []:
            with contextlib.suppress(SyntaxError):
                if _fingerprint(compile_definition(definition, code, (), imports)) == wanted:
                    return definition
    return None


def _first_line(node: ast.AST) -> int:
    return getattr((getattr(node, "decorator_list", None) or [node])[0], "lineno", 0)


def _candidates(node: ast.AST, code: CodeType, class_name: str | None) -> Iterator[Definition]:
    line = code.co_firstlineno
    for child in ast.iter_child_nodes(node):
        if not _first_line(child) <= line <= (getattr(child, "end_lineno", None) or line):
            continue
        starts_here = isinstance(child, FunctionNode) and _first_line(child) == line
        if starts_here and getattr(child, "name", "<lambda>") == code.co_name:
            yield Definition(child, class_name)  # type: ignore[arg-type]
        yield from _candidates(child, code, child.name if isinstance(child, ast.ClassDef) else class_name)


def _fingerprint(value: Any) -> Any:
    """What a piece of code does, whatever it is nested in."""
    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars
        return value.co_code, names, [_fingerprint(constant) for constant in value.co_consts]
    if isinstance(value, str):
        return value.rpartition("<locals>.")[2]  # a local class holds its qualified name
    return value if isinstance(value, frozenset) else repr(value)


def _has_rewritten_asserts(code: CodeType) -> bool:
    """pytest compiles other code than the text says, and marks it with names like these."""
    return any(name.startswith("@py") for name in code.co_names) or any(
        map(_has_rewritten_asserts, _nested(code))
    )


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def no_arguments(*names: str) -> ast.arguments:
    """The parameter list with just these names."""
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def function_def(
    name: str, arguments: ast.arguments, body: list[ast.stmt], cls: Any = ast.FunctionDef
) -> Any:
    return cls(name=name, args=arguments, body=body, decorator_list=[], type_params=[])


def compile_definition(
    definition: Definition, like: CodeType, more_free: Sequence[str], imports: Sequence[str] = ()
) -> CodeType:
    """The code of a definition, among the same free variables as `like`. Nothing is executed."""
    node, class_name = definition
    given = node.args
    # Annotations and defaults belong to the scope around it.
    bare: Callable[[Any], Any] = lambda arg: arg and ast.arg(arg.arg)
    positional_only, ordinary, keywords = (
        list(map(bare, group)) for group in (given.posonlyargs, given.args, given.kwonlyargs)
    )
    arguments = ast.arguments(
        positional_only, ordinary, bare(given.vararg), keywords, [None] * len(keywords), bare(given.kwarg), []
    )
    statement: ast.stmt
    if isinstance(node, ast.Lambda):
        statement = ast.Expr(ast.Lambda(arguments, node.body))
    else:
        statement = function_def("<function>", arguments, node.body, type(node))
    statement = function_def("<scope>", no_arguments(*like.co_freevars, *more_free), [statement])
    if class_name is not None:
        statement = function_def(class_name, no_arguments(), [statement], _class_def)
    statement.lineno = statement.end_lineno = like.co_firstlineno
    header: list[ast.stmt] = [ast.Import([ast.alias(name)]) for name in imports]
    module = ast.fix_missing_locations(ast.Module([*header, statement], []))
    with warnings.catch_warnings(action="ignore"):  # the user has seen them already
        code: CodeType = compile(module, like.co_filename, "exec", like.co_flags & _FUTURE_FLAGS, True)
    for _ in range(2 if class_name is None else 3):
        code = _nested(code)[0]
    return code


def _class_def(args: ast.arguments, **fields: Any) -> ast.ClassDef:
    return ast.ClassDef(bases=[], keywords=[], **fields)

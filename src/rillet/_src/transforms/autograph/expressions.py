"""Rewriting the expressions that Python will not let a tensor overload, and every call."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any, TypeVar

from rillet._src.transforms.autograph.analysis import FunctionNode, in_scope, needs_its_frame
from rillet._src.transforms.autograph.source import no_arguments

RUNTIME = "<autograph>"
"""The free variable that holds the `runtime` module. No Python text can spell this or our other names."""
N = TypeVar("N", bound=ast.AST)


def at(place: Any, node: N) -> N:
    """Put a new node on the first line of `place`, which is where tracebacks will point."""
    ast.copy_location(node, place)
    if place.end_lineno != place.lineno:
        node.end_lineno, node.end_col_offset = place.lineno, place.col_offset  # type: ignore[attr-defined]
    return node


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def call(function: str, place: ast.AST, *args: ast.expr) -> ast.expr:
    return at(place, ast.Call(ast.Attribute(load(RUNTIME), function, ast.Load()), list(args), []))


def deferred(value: ast.expr, *parameters: str) -> ast.Lambda:
    return ast.Lambda(no_arguments(*parameters), value)


def _can_defer(*values: ast.expr) -> bool:
    return not needs_its_frame(*values) and not any(isinstance(n, ast.NamedExpr) for n in in_scope(*values))


class Expressions(ast.NodeTransformer):
    """Rewrites within one function. `convert_nested` takes the functions that are defined inside it."""

    def __init__(self, function: FunctionNode, convert_nested: Callable[[FunctionNode], None]) -> None:
        positional = [*function.args.posonlyargs, *function.args.args]
        self._self = positional[0].arg if positional else None
        self._convert_nested = convert_nested

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so `a and b` need not merge their values."""
        if isinstance(node, ast.BoolOp) and _can_defer(*node.values[1:]):
            return self._short_circuit(node, [self.test(value) for value in node.values])
        return call("truth", node, self.visit(node))

    def _short_circuit(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        function = "and_" if isinstance(node.op, ast.And) else "or_"
        result = values.pop()
        for value in reversed(values):
            result = call(function, node, value, deferred(result))
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not _can_defer(*node.values[1:]):
            return self.generic_visit(node)
        return self._short_circuit(node, [self.visit(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return call("not_", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not _can_defer(node.body, node.orelse):
            return self.generic_visit(node)
        branches = deferred(self.visit(node.body)), deferred(self.visit(node.orelse))
        return call("if_expression", node, self.test(node.test), *branches)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_chain = len(node.ops) > 1 and _can_defer(*node.comparators)
        self.generic_visit(node)
        if not is_chain:
            return node
        links: list[ast.expr] = []
        for operator, operand in zip(node.ops, node.comparators, strict=True):
            links += deferred(ast.Compare(load("a"), [operator], [load("b")]), "a", "b"), deferred(operand)
        return call("compare", node, node.left, *links)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("super"), [], []) if self._self is not None:
                node.args = [load("__class__"), load(self._self)]  # it may now be in a nested function
                return node
            case ast.Call(ast.Attribute(attr=name, end_lineno=int(line), end_col_offset=int(column))):
                if line != node.lineno:  # Python shows a chained method on its own line
                    node.lineno, node.col_offset = line, max(column - len(name), 0)
        # The call itself stays in the user's frame.
        node.func = call("callee", node.func, node.func)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        message = node.msg if node.msg is not None and _can_defer(node.msg) else ast.Constant(None)
        # Rewriting changes a tree in place, and the message is needed twice.
        describe = deferred(ast.parse(ast.unparse(message), mode="eval").body)
        for part in ast.walk(describe):
            at(node, part)
        node.test = call("holds", node, self.test(node.test), describe)
        node.msg = node.msg and self.visit(node.msg)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """A function never evaluates these annotations, and a `nonlocal` name cannot have one."""
        if node.value is None:
            return at(node, ast.Pass())
        return ast.copy_location(ast.Assign([self.visit(node.target)], self.visit(node.value)), node)

    def _visit_function(self, node: FunctionNode) -> ast.AST:
        self._convert_nested(node)
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda = _visit_function

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node  # its methods are converted when they are called

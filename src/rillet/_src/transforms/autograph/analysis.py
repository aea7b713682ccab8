"""What a function's statements read, write and jump to, and which variables are live between them."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Loop = ast.For | ast.AsyncFor | ast.While
Try = ast.Try | ast.TryStar
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class Names(ast.NodeVisitor):
    """The names that some nodes use in their own scope."""

    def __init__(self, *nodes: ast.AST | None) -> None:
        self.reads: set[str] = set()
        self.writes: set[str] = set()
        self.maybe_written: set[str] = set()
        """Written by a `:=` that may be skipped."""
        self.captured: set[str] = set()
        """Read by a nested scope, which may run at any later time."""
        self.written_by: dict[str, set[str]] = {}
        """The `nonlocal` and `global` names of each nested function."""
        self.globals: set[str] = set()
        self.nonlocals: set[str] = set()
        self.paths: list[ast.Attribute | ast.Subscript] = []
        """The attributes and items that are assigned."""
        self._lazy = False
        self._visit_all(nodes)

    def _visit_all(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            if node is not None:
                self.visit(node)

    def generic_visit(self, node: ast.AST) -> None:
        lazy = self._lazy
        match node:
            case ast.Name(name, context):
                if not isinstance(context, ast.Store):
                    self.reads.add(name)
                if not isinstance(context, ast.Load):
                    self.writes.add(name)
                return
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                self.paths.append(node)
            case ast.AugAssign(ast.Name(name)):
                self.reads.add(name)
            case ast.AnnAssign(ast.Name(name), value=None):
                self.maybe_written.add(name)
            case ast.NamedExpr(ast.Name(name)) if lazy:
                self.maybe_written.add(name)
            case ast.BoolOp() | ast.IfExp():
                self._lazy = True
            case ast.alias(name, alias):
                self.writes.add(alias or name.partition(".")[0])
            case (
                ast.ExceptHandler(name=str(name))
                | ast.MatchAs(name=str(name))
                | ast.MatchStar(name=str(name))
                | ast.MatchMapping(rest=str(name))
            ):
                self.writes.add(name)
            case ast.Global(names):
                self.globals.update(names)
            case ast.Nonlocal(names):
                self.nonlocals.update(names)
            case _ if isinstance(node, FunctionNode | ast.ClassDef):
                return self._definition(node)
            case _ if isinstance(node, _Comprehension):
                return self._comprehension(node)
        super().generic_visit(node)
        self._lazy = lazy

    def _definition(self, node: FunctionNode | ast.ClassDef) -> None:
        body = node.body if isinstance(node.body, list) else [node.body]
        self._visit_all(child for child in ast.iter_child_nodes(node) if child not in body)
        inner = Names(*body)
        outer_names = inner.nonlocals | inner.globals
        own = set() if isinstance(node, ast.ClassDef) else (inner.writes | parameters(node)) - outer_names
        self.reads |= inner.reads - own
        self.captured |= inner.reads - own
        if not isinstance(node, ast.Lambda):
            self.writes.add(node.name)
            self.written_by.setdefault(node.name, set()).update(inner.nonlocals)

    def _comprehension(self, node: _Comprehension) -> None:
        inner = Names(*ast.iter_child_nodes(node))
        own = Names(*(clause.target for clause in node.generators)).writes
        self.visit(node.generators[0].iter)
        self.reads |= inner.reads - own
        self.captured |= (inner.reads if isinstance(node, ast.GeneratorExp) else inner.captured) - own
        self.writes |= inner.writes - own
        self.maybe_written |= inner.writes - own


def parameters(function: FunctionNode) -> set[str]:
    return {child.arg for child in ast.iter_child_nodes(function.args) if isinstance(child, ast.arg)}


def in_scope(*nodes: ast.AST) -> Iterator[ast.AST]:
    """The nodes and their descendants, without the bodies of nested functions and classes."""
    pending = list(nodes)
    for node in pending:
        yield node
        children = ast.iter_child_nodes(node)
        if isinstance(node, FunctionNode | ast.ClassDef):
            body = node.body if isinstance(node.body, list) else [node.body]
            children = (child for child in children if child not in body)
        pending += children


def needs_its_frame(*nodes: ast.AST) -> bool:
    """Whether the code would change its meaning inside a nested function."""
    for node in in_scope(*nodes):
        match node:
            case ast.Yield() | ast.YieldFrom() | ast.Await() | ast.AsyncFor() | ast.AsyncWith():
                return True
            case ast.comprehension(is_async=1):
                return True
            case ast.Call(ast.Name("locals" | "vars" | "dir"), []) | ast.Call(ast.Name("eval" | "exec"), [_]):
                return True
    return False


def blocks(statement: ast.stmt) -> list[list[ast.stmt]]:
    """The lists of statements directly inside a compound statement."""
    if isinstance(statement, FunctionNode | ast.ClassDef):
        return []
    clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    own = [getattr(statement, field, None) for field in ("body", "orelse", "finalbody")]
    return [block for block in (*own, *(clause.body for clause in clauses)) if block]


def jumps(statements: Iterable[ast.stmt]) -> set[type[ast.stmt]]:
    """Which of `return`, `break` and `continue` can leave these statements."""
    found: set[type[ast.stmt]] = set()
    for statement in statements:
        if isinstance(statement, ast.Return | ast.Break | ast.Continue):
            found.add(type(statement))
        elif isinstance(statement, Loop):
            found |= jumps(statement.body) & {ast.Return} | jumps(statement.orelse)
        else:
            found = found.union(*map(jumps, blocks(statement)))
    return found


def always_jumps(block: Sequence[ast.stmt]) -> bool:
    """Whether control plainly never runs off the end of the block."""
    match block[-1] if block else None:
        case ast.Return() | ast.Break() | ast.Continue():
            return True
        case ast.If(body=body, orelse=orelse):
            return always_jumps(body) and always_jumps(orelse)
        case ast.While(ast.Constant(forever), body):
            return bool(forever) and ast.Break not in jumps(body)
    return False


class _Targets(NamedTuple):
    """What is live where control may go from a statement."""

    broken: frozenset[str]
    continued: frozenset[str]
    raised: frozenset[str]


class Liveness:
    """The variables whose values may still be read, at each compound statement of a function."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.after: dict[ast.stmt, frozenset[str]] = {}
        self.carried: dict[ast.stmt, frozenset[str]] = {}
        """For each loop, what is live between its iterations."""
        self.finished: dict[ast.stmt, frozenset[str]] = {}
        """For each loop, what is live when it runs out."""
        self._names: dict[ast.AST | None, Names] = {}
        self._block(body, frozenset(), _Targets(frozenset(), frozenset(), frozenset()))

    def _through(self, node: ast.AST | None, live: frozenset[str]) -> frozenset[str]:
        names = self._names.get(node) or self._names.setdefault(node, Names(node))
        return live - (names.writes - names.maybe_written) | names.reads

    def _block(self, block: Sequence[ast.stmt], live: frozenset[str], targets: _Targets) -> frozenset[str]:
        for statement in reversed(block):
            self.after[statement] = live = live | targets.raised
            live = self._statement(statement, live, targets)
        return live | targets.raised

    def _statement(self, node: ast.stmt, live: frozenset[str], targets: _Targets) -> frozenset[str]:
        if isinstance(node, ast.Return | ast.Raise):
            return self._through(node, frozenset())
        if isinstance(node, ast.Break | ast.Continue):
            return targets.broken if isinstance(node, ast.Break) else targets.continued
        if isinstance(node, ast.If):
            either = self._block(node.body, live, targets) | self._block(node.orelse, live, targets)
            return self._through(node.test, either)
        if isinstance(node, Loop):
            return self._loop(node, live, targets)
        if isinstance(node, ast.With | ast.AsyncWith):
            live = self._block(node.body, live, targets)
            for item in reversed(node.items):
                live = self._through(item, live)
            return live
        if isinstance(node, Try):
            live = self._block(node.finalbody, live, targets)
            raised = targets.raised | self._block(node.finalbody, frozenset(), targets)
            outer = targets._replace(raised=raised)
            for handler in node.handlers:
                raised |= self._through(handler.type, self._block(handler.body, live, outer) - {handler.name})
            return self._block(
                node.body, self._block(node.orelse, live, outer), outer._replace(raised=raised)
            )
        if isinstance(node, ast.Match):
            cases = [
                self._through(case.pattern, self._through(case.guard, self._block(case.body, live, targets)))
                for case in node.cases
            ]
            return self._through(node.subject, live.union(*cases))
        return self._through(node, live)

    def _loop(self, node: Loop, after: frozenset[str], targets: _Targets) -> frozenset[str]:
        carried, previous = self._block(node.orelse, after, targets), None
        self.finished[node] = carried
        while carried != previous:
            previous = carried
            if isinstance(node, ast.While):  # an iteration ends with the next test
                head = self._through(node.test, carried) | carried
                carried |= self._block(node.body, head, targets._replace(broken=after, continued=head))
            else:
                body = self._block(node.body, carried, targets._replace(broken=after, continued=carried))
                carried |= self._through(node.target, body)
        self.carried[node] = carried | after
        return self._through(node.test if isinstance(node, ast.While) else node.iter, carried)

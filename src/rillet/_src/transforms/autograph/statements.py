"""Rewriting a function's `if`, `while` and `for` statements into calls of `runtime`.

Each block becomes a nested function that declares what it assigns `nonlocal`. Jumps cannot cross functions,
so they set flags, and what follows a jump runs `unless` its flag is set.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rillet._src.transforms.autograph import analysis
from rillet._src.transforms.autograph.analysis import FunctionNode, Liveness, Names, Try, always_jumps, jumps
from rillet._src.transforms.autograph.expressions import Expressions, at, call, deferred, load
from rillet._src.transforms.autograph.source import function_def, no_arguments
from rillet._src.transforms.autograph.state import RESULT, RETURNED, Jump, Need

BLOCK = "<block"
"""How the names of the nested functions begin."""


class _Loop(NamedTuple):
    stop: str | None
    """The flag that ends the loop, if anything sets one."""
    skip: str | None
    """The flag that ends the iteration. It is `stop` itself in a loop with no `continue`."""
    carried: frozenset[str]


def rewrite(function: FunctionNode, class_name: str | None) -> None:
    """Convert a function, and those inside it, in place."""
    expressions = Expressions(function, lambda nested: rewrite(nested, class_name))
    if isinstance(function, ast.Lambda):
        function.body = expressions.visit(function.body)
    else:
        function.body = _Statements(function, class_name, expressions).body()


def _assign(name: str, value: ast.expr | bool, place: ast.AST) -> ast.stmt:
    expression = ast.Constant(value) if isinstance(value, bool) else value
    return at(place, ast.Assign([ast.Name(name, ast.Store())], expression))


def _fold_into_branches(block: list[ast.stmt]) -> None:
    """Move what follows an `if` into the only branch that reaches it, which saves a second If."""
    for position, statement in enumerate(block, 1):
        if isinstance(statement, ast.If):
            open_ended = [part for part in (statement.body, statement.orelse) if not always_jumps(part)]
            if len(open_ended) == 1:
                open_ended[0] += block[position:]
                del block[position:]
        for inner in analysis.blocks(statement):
            _fold_into_branches(inner)


def _path_names(node: ast.expr) -> set[str] | None:
    """The names in an expression such as `a.b[c]`, or None if evaluating it could do more than look up."""
    match node:
        case ast.Name(name):
            return {name}
        case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
            return set()
        case ast.Attribute(value):
            return _path_names(value)
        case ast.Subscript(value, key):
            parts = _path_names(value), _path_names(key)
            return None if parts[0] is None or parts[1] is None else parts[0] | parts[1]
    return None


class _Statements:
    def __init__(
        self,
        function: ast.FunctionDef | ast.AsyncFunctionDef,
        class_name: str | None,
        expressions: Expressions,
    ) -> None:
        self._function, self._class_name, self._expressions = function, class_name, expressions
        body = function.body
        self._names = names = Names(*body)
        finals = [s for node in analysis.in_scope(*body) if isinstance(node, Try) for s in node.finalbody]
        self._native_jumps = analysis.needs_its_frame(*body) or bool(jumps(finals))
        """If so, a statement that jumps, yields or looks at its frame stays as it is."""
        self._captured = names.writes if self._native_jumps else names.captured
        self._outside = names.globals | names.nonlocals
        self._read_finally = Names(*finals).reads
        early = any(jumps([statement]) for statement in body if not isinstance(statement, ast.Return))
        self._flags_returns = early and not self._native_jumps
        if self._flags_returns and not always_jumps(body):
            body.append(at(body[-1], ast.Return(None)))
        if not self._native_jumps:
            _fold_into_branches(body)
        self._liveness = Liveness(body)
        self._loops: list[_Loop] = []
        self._serial = itertools.count().__next__

    def body(self) -> list[ast.stmt]:
        function, names = self._function, self._names
        docstring = function.body[:1] if ast.get_docstring(function, clean=False) is not None else []
        body = self._block(function.body[len(docstring) :])
        own = names.writes - self._outside
        if self._flags_returns:
            own |= {RESULT}
            body = [_assign(RETURNED, False, function), *body, at(function, ast.Return(load(RESULT)))]
        # An annotation makes a name local without giving it a value.
        local = [ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(0), None, 1) for name in sorted(own)]
        return [*docstring, *self._declarations(self._outside), *local, *body]

    def _declarations(self, names: set[str]) -> list[ast.stmt]:
        groups = (ast.Global, self._names.globals), (ast.Nonlocal, names - self._names.globals)
        return [declare(sorted(group)) for declare, group in groups if group]

    def _block(self, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for position, statement in enumerate(block, 1):
            is_last = position == len(block) or self._native_jumps or not jumps([statement])
            result += self._statement(statement)
            if not is_last and self._skip is not None:
                return result + self._unless(self._skip, block[position:])
        return result

    @property
    def _skip(self) -> str | None:
        """The flag that any jump from here sets."""
        return self._loops[-1].skip if self._loops else RETURNED if self._flags_returns else None

    def _flags(self, kinds: Iterable[type[ast.stmt]]) -> set[str]:
        """The flags that these jumps set."""
        flags: set[str | None] = set()
        for kind in kinds:
            if kind is ast.Return:
                flags.update([RETURNED], *(loop[:2] for loop in self._loops))
            else:
                flags.update([self._loops[-1].skip], [self._loops[-1].stop] * (kind is ast.Break))
        return {flag for flag in flags if flag is not None}

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return [at(node, ast.Pass())]
        if self._native_jumps:
            moves = any(jumps(block) for block in analysis.blocks(node)) or analysis.needs_its_frame(node)
            if moves:
                return [self._in_place(node)]
        elif isinstance(node, ast.Break | ast.Continue) or (
            isinstance(node, ast.Return) and self._flags_returns
        ):
            result = []
            if isinstance(node, ast.Return):
                result = [_assign(RESULT, self._expressions.visit(node.value or ast.Constant(None)), node)]
            return result + [_assign(flag, True, node) for flag in sorted(self._flags([type(node)]))]
        if isinstance(node, ast.If):
            return self._if(node)
        if isinstance(node, ast.While | ast.For):
            return self._loop(node)
        return [self._in_place(node)]

    def _in_place(self, node: Any) -> Any:
        """A statement, or one of its clauses, that stays what it is around its converted parts."""
        if isinstance(node, ast.stmt) and not analysis.blocks(node):
            return self._expressions.visit(node)
        left = jumps(node.body) if isinstance(node, Try) and not self._native_jumps else set()
        for field, value in ast.iter_fields(node):
            if field == "orelse" and value and left and self._skip is not None:
                node.orelse = self._unless(self._skip, value)
            elif field in ("body", "orelse", "finalbody"):
                setattr(node, field, self._block(value))
            elif field in ("handlers", "cases", "items"):
                setattr(node, field, [self._in_place(clause) for clause in value])
            elif isinstance(value, ast.expr):
                setattr(node, field, self._expressions.visit(value))
        for handler in getattr(node, "handlers", ()):  # an exception cancels a jump that was under way
            handler.body[:0] = [_assign(flag, False, handler) for flag in sorted(self._flags(left))]
        return node

    def _define(self, body: list[ast.stmt], assigned: set[str], place: ast.AST, *parameters: str) -> Any:
        body = [*self._declarations(assigned | self._names.nonlocals), *body] or [ast.Pass()]
        return at(place, function_def(f"{BLOCK} {self._serial()}>", no_arguments(*parameters), body))

    def _assigned(self, names: Names, kinds: set[type[ast.stmt]]) -> set[str]:
        """What a statement may assign: itself, through the local functions that it calls, or by jumping."""
        through_calls = set[str]().union(*(self._names.written_by.get(name, ()) for name in names.reads))
        result = {RESULT} if ast.Return in kinds else set()
        return names.writes | through_calls | self._flags(kinds) | result

    def _if(self, node: ast.If) -> list[ast.stmt]:
        parts = [*node.body, *node.orelse]
        names, kinds = Names(*parts), jumps(parts)
        assigned = self._assigned(names, kinds)
        state = self._state(names, assigned, self._liveness.after[node], self._skip if kinds else None, None)
        test = self._expressions.test(node.test)
        branches = [self._define(self._block(part), assigned, node) for part in (node.body, node.orelse)]
        run = call("if_statement", test, test, *(load(branch.name) for branch in branches), state)
        return [*branches, at(test, ast.Expr(run))]

    def _unless(self, flag: str, block: Sequence[ast.stmt]) -> list[ast.stmt]:
        names, place = Names(*block), block[0]
        assigned = self._assigned(names, jumps(block)) | {flag}
        state = self._state(names, assigned, self._liveness.after[block[-1]], self._skip, None)
        rest = self._define(self._block(block), assigned, place)
        return [rest, at(place, ast.Expr(call("unless", place, ast.Constant(flag), load(rest.name), state)))]

    def _loop(self, node: ast.While | ast.For) -> list[ast.stmt]:
        serial, kinds = self._serial(), jumps(node.body)
        stop = f"<stop {serial}>" if kinds - {ast.Continue} else None
        skip = f"<skip {serial}>" if ast.Continue in kinds else stop
        header = node.test if isinstance(node, ast.While) else node.target
        names, carried = Names(header, *node.body), self._liveness.carried[node]
        assigned = self._assigned(names, kinds & {ast.Return}) | ({stop} if stop else set())
        state = self._state(names, assigned, self._liveness.finished[node], None, stop, carried)
        options = self._options(node.body)
        self._loops.append(_Loop(stop, skip, carried | Names(header).reads))
        body = self._block(node.body)
        self._loops.pop()
        if skip is not None and skip != stop:
            body.insert(0, _assign(skip, False, node))
        result = [] if stop is None else [_assign(stop, False, node)]
        if isinstance(node, ast.While):
            place = node.test
            result.append(
                self._define([at(place, ast.Return(self._expressions.test(place)))], assigned, node)
            )
            source: ast.expr = load(result[-1].name)  # type: ignore[attr-defined]
            step = self._define(body, assigned, node)
        else:
            place, source = node.iter, self._expressions.visit(node.iter)
            bind = at(node.target, ast.Assign([self._expressions.visit(node.target)], load("<item>")))
            step = self._define([bind, *body], assigned, node, "<item>")
        function = "while_statement" if isinstance(node, ast.While) else "for_statement"
        result += step, at(place, ast.Expr(call(function, place, source, load(step.name), state, options)))
        if node.orelse:
            result += self._block(node.orelse) if stop is None else self._unless(stop, node.orelse)
        return result

    def _options(self, body: list[ast.stmt]) -> ast.expr:
        """Take a leading `set_loop_options(...)` out of a loop's body, to be evaluated before the loop."""
        match body[0]:
            case ast.Expr(
                ast.Call(ast.Name("set_loop_options") | ast.Attribute(attr="set_loop_options")) as it
            ):
                del body[0]
                return deferred(it)
        return ast.Constant(None)

    def _mangled(self, name: str) -> str:
        owner = (self._class_name or "").lstrip("_")
        return f"_{owner}{name}" if owner and name.startswith("__") and not name.endswith("__") else name

    def _role(self, name: str, live: frozenset[str], maybe_live: frozenset[str]) -> tuple[Need, Jump]:
        """How much the statement's value for a variable is needed, and the widest jump that leaves it so."""
        if name.startswith("<"):
            return Need.IF_SET if name == RESULT else Need.FLAG, Jump.RETURN
        if name in self._outside:
            return Need.REQUIRED, Jump.RETURN
        need = Need.REQUIRED if name in live else Need.OPTIONAL if name in self._captured else Need.DEAD
        if name not in live and name in maybe_live:
            need = Need.IF_SET
        if name in self._read_finally:
            return need, Jump.RETURN
        outlives_iteration = not self._loops or name in self._loops[-1].carried or name in self._captured
        return need, Jump.LOOP if outlives_iteration else Jump.NONE

    def _state(
        self,
        names: Names,
        assigned: set[str],
        live: frozenset[str],
        skip: str | None,
        stop: str | None,
        maybe_live: frozenset[str] = frozenset(),
    ) -> ast.expr:
        """An expression for the `State` that a statement changes."""
        variables = sorted(assigned)
        if self._loops and self._loops[-1].skip in assigned:
            maybe_live |= self._loops[-1].carried
        roles = tuple((self._mangled(v), *map(int, self._role(v, live, maybe_live))) for v in variables)
        scope = deferred(ast.Tuple([load(name) for name in variables], ast.Load()))
        paths: dict[str, ast.expr] = {}
        for path in names.paths:
            used = _path_names(path)
            if used is not None and not used & assigned:
                label = ast.unparse(path)
                copy: Any = ast.parse(label, mode="eval").body
                key = (
                    deferred(copy.slice) if hasattr(copy, "slice") else ast.Constant(self._mangled(copy.attr))
                )
                paths[label] = ast.Tuple([ast.Constant(label), deferred(copy.value), key], ast.Load())
                for part in ast.walk(paths[label]):
                    at(path, part)
        flags = [ast.Constant(value) for value in (roles, skip, stop)]  # type: ignore[arg-type]
        return call("State", self._function, scope, *flags, *paths.values())

"""`tf.name_scope`: the prefix of the names of new variables and graph nodes."""

from __future__ import annotations

import re
import threading

from rillet._src.core.scope import thread

_OUTERMOST = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.\\/>-]*")
_NESTED = re.compile(r"[A-Za-z0-9_.\\/>-]*")


class _Naming(threading.local):
    def __init__(self) -> None:
        self.prefix = ""
        self.outer_prefixes: list[str] = []


naming = _Naming()


class name_scope:
    """A `with` block whose variables and ops are named under `name`. A name ending in "/" is absolute."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise ValueError(f"A name scope needs a string, got {name!r}.")
        self._name = name

    @property
    def name(self) -> str:
        return self._name

    def __enter__(self) -> str:
        prefix, trace = self._name, thread.scope.trace
        if prefix and not prefix.endswith("/"):
            if trace is not None and not (_NESTED if naming.prefix else _OUTERMOST).fullmatch(prefix):
                raise ValueError(f"{prefix!r} is not a valid name for a scope in a graph.")
            prefix = naming.prefix + prefix
            prefix = f"{prefix if trace is None else trace.unique_name(prefix)}/"
        naming.outer_prefixes.append(naming.prefix)
        naming.prefix = prefix
        return prefix

    def __exit__(self, *exception: object) -> None:
        naming.prefix = naming.outer_prefixes.pop()


def get_current_name_scope() -> str:
    """The names of the open name scopes, joined by "/"."""
    return naming.prefix.removesuffix("/")

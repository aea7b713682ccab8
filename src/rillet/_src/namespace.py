"""Lazy public namespaces: each name is imported on first use, from the imports that type checkers read."""

from __future__ import annotations

import importlib
import re
from typing import Any

_IMPORT = re.compile(r"^    from (\S+) import (?:\(([^)]*)\)|(.*))", re.MULTILINE)


def export_lazily(namespace: dict[str, Any]) -> None:
    """Give a module the names that its `if TYPE_CHECKING:` block imports."""
    sources: dict[str, tuple[str, str]] = {}
    with open(namespace["__file__"], encoding="utf-8") as file:
        for module, wrapped, inline in _IMPORT.findall(file.read()):
            for entry in (wrapped or inline).split(","):
                if words := entry.split():
                    sources[words[-1]] = module, words[0]

    def load(name: str) -> Any:
        if name not in sources:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        module, original = sources[name]
        if module == namespace["__name__"]:
            return importlib.import_module(f"{module}.{original}")
        value = namespace[name] = getattr(importlib.import_module(module), original)
        return value

    namespace.update(__getattr__=load, __dir__=lambda: sorted(sources), __all__=list(sources))
    del namespace["TYPE_CHECKING"], namespace["export_lazily"]

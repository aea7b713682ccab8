"""`tf.Module`: an object that finds the variables among its attributes."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

from rillet._src.core import names, nest
from rillet._src.ops.variable import Variable
from rillet._src.transforms.autograph.conversion import converted

_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])")


class Module:
    """A named container of variables, functions and other modules."""

    def __init__(self, name: str | None = None) -> None:
        if name is None:
            name = _WORD_START.sub("_", type(self).__name__).lower()
        elif not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise ValueError(f"A module's name must be a Python identifier, got {name!r}.")
        self._name = name
        with names.name_scope(name) as prefix:
            self._name_scope = names.name_scope(prefix)

    @property
    def name(self) -> str:
        """Its own name, without those of the scopes that it was made in."""
        return self._name

    @property
    def name_scope(self) -> names.name_scope:
        """The scope that bears its full name."""
        return self._name_scope

    @property
    def variables(self) -> tuple[Variable, ...]:
        """Its variables in the order of their attributes' names, and then those of each submodule."""
        return tuple(_variables(self))

    @property
    def trainable_variables(self) -> tuple[Variable, ...]:
        """Those of `variables` that are trainable."""
        return tuple(variable for variable in _variables(self) if variable.trainable)

    @property
    def non_trainable_variables(self) -> tuple[Variable, ...]:
        """Those of `variables` that are not trainable."""
        return tuple(variable for variable in _variables(self) if not variable.trainable)

    @property
    def submodules(self) -> tuple[Module, ...]:
        """The modules among its attributes, and then among theirs."""
        return tuple(leaf for leaf in _leaves(self, {id(self): self}, False) if isinstance(leaf, Module))

    @classmethod
    def with_name_scope(cls, method: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate a method to run in its module's name scope."""

        @functools.wraps(method)
        def scoped(self: Module, /, *args: Any, **kwargs: Any) -> Any:
            with self.name_scope:
                return converted(method)(self, *args, **kwargs)

        return scoped


def _variables(module: Module) -> Iterator[Variable]:
    return (leaf for leaf in _leaves(module, {id(module): module}, True) if isinstance(leaf, Variable))


def _leaves(module: Module, seen: dict[int, Any], expand_composites: bool) -> Iterator[Any]:
    """Each leaf once: a module's own, and then each submodule's in turn."""
    submodules = []
    for attribute, value in sorted(vars(module).items()):
        try:
            leaves = nest.flatten(value, expand_composites)
        except TypeError as error:
            raise ValueError(f"Cannot search the attribute {attribute!r} of {module!r}: {error}") from error
        for leaf in leaves:
            if id(leaf) not in seen:
                seen[id(leaf)] = leaf
                yield leaf
                if isinstance(leaf, Module):
                    submodules.append(leaf)
    for submodule in submodules:
        yield from _leaves(submodule, seen, expand_composites)

"""From a module of the loop language to callable addresses."""

from __future__ import annotations

import functools
import hashlib
import itertools
import weakref
from collections.abc import Mapping
from typing import Any

import llvmlite.binding as llvm

from rillet._src.compiler import cache
from rillet._src.compiler.language import Module
from rillet._src.compiler.target import Target, current_target

# LLVM gives a library's memory back only when its whole linker closes, so linkers are used in turn.
_LIBRARIES_PER_LINKER = 64
_libraries: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
_linked = itertools.count()


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    kind = llvm.Target.from_triple(target.triple)
    return kind.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    return llvm.create_lljit_compiler(_machine(current_target()), use_jit_link=True)


def machine_code(source: str, target: Target) -> bytes:
    """An object file. The source is already vectorised: optimisation passes would only double the time."""
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple = target.triple
        module.data_layout = str(_machine(target).target_data)
        module.verify()
        return bytes(_machine(target).emit_object(module))


class Library:
    """Linked code. Its addresses are valid while it lives."""

    def __init__(self, code: bytes, names: list[str], imports: Mapping[str, int]) -> None:
        number = next(_linked)
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        self._tracker = builder.link(_linker(number // _LIBRARIES_PER_LINKER), f"library{number}")
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in names}

    def keep_forever(self) -> None:
        """For code that threads may still be running while the interpreter exits."""
        self._tracker.detach()


def load(module: Module, imports: Mapping[str, int] | None = None) -> Library:
    """Link a module, compiling it only if neither memory nor the disk has its code."""
    source, target = module.text(), current_target()
    key = hashlib.sha256(f"{llvm.llvm_version_info} {target} {source}".encode()).hexdigest()
    library = _libraries.get(key)
    if library is None:
        code = cache.load(key)
        if code is None:
            code = machine_code(source, target)
            cache.store(key, code)
        library = _libraries[key] = Library(code, list(module.names.values()), imports or {})
    return library

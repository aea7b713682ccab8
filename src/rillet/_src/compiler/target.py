"""The processor that code is generated for."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

_LOWER_TARGETS = {"avx2": ("haswell", "+avx2,+fma,+f16c"), "sse4": ("nehalem", "+sse4.2")}


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @functools.cached_property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @functools.cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    @functools.cached_property
    def registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def has_masked_loads(self) -> bool:
        return self.vector_bytes >= 32


@functools.cache
def current_target() -> Target:
    """This processor, or the lower one that `RILLET_TARGET` names."""
    host = Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    name = os.environ.get("RILLET_TARGET")
    if not name:
        return host
    if name not in _LOWER_TARGETS:
        raise ValueError(f"RILLET_TARGET must be one of {', '.join(_LOWER_TARGETS)}, got {name!r}.")
    cpu, features = _LOWER_TARGETS[name]
    if not all(host.has(feature[1:]) for feature in features.split(",")):
        raise ValueError(f"RILLET_TARGET is {name}, which this processor ({host.cpu}) cannot run.")
    return Target(host.triple, cpu, features)

"""How many threads one call may use."""

from __future__ import annotations

import operator
import os

_requested = 0
_in_use = 0


def get_intra_op_parallelism_threads() -> int:
    """The number of threads that was asked for; 0 means one per available core."""
    return _requested


def set_intra_op_parallelism_threads(num_threads: int) -> None:
    """Set how many threads a compiled call may use, before the first one runs. 0 is one per core."""
    global _requested
    if operator.index(num_threads) < 0:
        raise ValueError(f"num_threads must not be negative, got {num_threads}.")
    if _in_use and num_threads != _requested:
        raise RuntimeError("The number of threads cannot change once compiled code has run.")
    _requested = num_threads


def thread_count() -> int:
    """The number in force. It is fixed from the first call on, as results depend on it to rounding."""
    global _in_use
    if not _in_use:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        _in_use = _requested or cores or 1
    return _in_use

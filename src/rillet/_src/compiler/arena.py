"""Planning the arena: which temporaries can share memory."""

from __future__ import annotations

from collections.abc import Sequence

from rillet._src.compiler.expr import Buffer
from rillet._src.compiler.poly import typical

_LINE = 64
_STAGGER = 3 * _LINE  # between buffers, so that equal offsets in them fall into different cache sets


def padded_bytes(size: int) -> int:
    return -(-size // _LINE) * _LINE + _STAGGER


def share_regions(used_by_kernel: Sequence[Sequence[Buffer]]) -> list[list[Buffer]]:
    """Group buffers that are never alive together. Each group gets one region of the arena."""
    last_use = {buffer: at for at, buffers in enumerate(used_by_kernel) for buffer in buffers}
    regions: list[list[Buffer]] = []
    sizes: list[int] = []
    region_of: dict[Buffer, int] = {}
    free: list[int] = []
    for at, buffers in enumerate(used_by_kernel):
        for buffer in buffers:
            if buffer in region_of:
                continue
            size = (
                buffer.typical_bytes
                if buffer.row_size is None
                else typical(buffer.row_size) * buffer.dtype.size
            )
            # The most recently freed one that is about large enough is likely to be in cache.
            chosen = next((r for r in reversed(free) if size <= 2 * sizes[r] <= 8 * size + (1 << 16)), None)
            if chosen is None:
                chosen = len(regions)
                regions.append([])
                sizes.append(0)
            else:
                free.remove(chosen)
            regions[chosen].append(buffer)
            region_of[buffer], sizes[chosen] = chosen, max(sizes[chosen], size)
        free += [region_of[buffer] for buffer in buffers if last_use[buffer] == at]
    return regions

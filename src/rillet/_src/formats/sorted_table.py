"""The sorted key-value file that indexes a checkpoint (LevelDB's table format)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import google_crc32c

from rillet._src.core.dims import BadInput
from rillet._src.graph.wire_values import read_varint

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_PLAIN, _SNAPPY = 0, 1
_SNAPPY_MAX_RATIO = 22  # three bytes copy at most 64


def checksum(*pieces: Any) -> int:
    """The CRC32C of bytes or contiguous arrays, masked as files store it."""
    crc = 0
    for piece in pieces:
        crc = google_crc32c.extend(crc, piece)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_table(data: bytes) -> dict[bytes, bytes]:
    """Every entry of a table. Raises `BadInput` if it is damaged."""
    if len(data) < _FOOTER_BYTES or not data.endswith(MAGIC):
        raise BadInput("it does not end as a table does")
    footer = data[-_FOOTER_BYTES : -len(MAGIC)]
    _, _, at = _location(footer, 0)  # of the block of filters, which checkpoints leave empty
    start, size, _ = _location(footer, at)
    entries: dict[bytes, bytes] = {}
    end = 0
    for _, handle in _entries(_block(data, start, size)):
        start, size, _ = _location(handle, 0)
        if start < end:
            raise BadInput("its blocks overlap")
        end = start + size
        entries.update(_entries(_block(data, start, size)))
    return entries


def _location(data: bytes, at: int) -> tuple[int, int, int]:
    start, at = read_varint(data, at)
    return start, *read_varint(data, at)


def _block(data: bytes, start: int, size: int) -> bytes:
    """A block is followed by its compression (one byte) and a checksum of both (four)."""
    end = start + size
    if end + 5 > len(data) - _FOOTER_BYTES:
        raise BadInput("a block lies past its end")
    if checksum(data[start : end + 1]) != int.from_bytes(data[end + 1 : end + 5], "little"):
        raise BadInput(f"the block at byte {start} fails its checksum")
    if data[end] == _PLAIN:
        return data[start:end]
    if data[end] != _SNAPPY or read_varint(data, start)[0] > size * _SNAPPY_MAX_RATIO:
        raise BadInput(f"the block at byte {start} is not validly compressed")
    import cramjam

    try:
        return bytes(cramjam.snappy.decompress_raw(data[start:end]))
    except cramjam.DecompressionError as error:
        raise BadInput(f"the block at byte {start} does not decompress ({error})") from None


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each key shares a prefix with the one before. A list of offsets, then its length, ends the block."""
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    at, key = 0, b""
    while at < end:
        shared, at = read_varint(block, at)
        fresh, at = read_varint(block, at)
        size, at = read_varint(block, at)
        if shared > len(key):
            break
        key = key[:shared] + block[at : at + fresh]
        at += fresh + size
        yield key, block[at - size : at]
    if at != end:
        raise BadInput("a block's entries do not fill it")

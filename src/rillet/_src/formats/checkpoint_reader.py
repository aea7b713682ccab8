"""Reading checkpoints: an index of tensors, whose bytes lie in one or more data files."""

from __future__ import annotations

import contextlib
import glob
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rillet._src.core import dtypes, errors
from rillet._src.core.arrays import aligned_empty
from rillet._src.core.dims import BadInput
from rillet._src.core.dtypes import DType
from rillet._src.core.spec import Array
from rillet._src.formats.sorted_table import MAGIC, checksum, read_table
from rillet._src.graph import schemas
from rillet._src.graph.schemas import Message
from rillet._src.graph.wire_values import read_dtype, read_full_shape, read_lengths, split_strings

_BUNDLE_VERSION = 1


@contextlib.contextmanager
def blaming(path: object) -> Iterator[None]:
    """Report faults in a file, and failures to read it, as TensorFlow's errors."""
    try:
        yield
    except BadInput as fault:
        raise schemas.corrupt(path, fault) from None
    except (FileNotFoundError, NotADirectoryError):
        raise errors.NotFoundError(None, None, f"{path} does not exist.") from None
    except PermissionError:
        raise errors.PermissionDeniedError(None, None, f"{path} may not be read.") from None


class CheckpointReader:
    """The tensors of one checkpoint. Opening it reads only the index."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._index = f"{prefix}.index"
        if not os.path.exists(self._index) and _is_pre_bundle(prefix):
            message = f"{prefix} is in the checkpoint format of TensorFlow 0.11, which is not supported."
            raise errors.UnimplementedError(None, None, message)
        with blaming(self._index):
            self._entries = read_table(Path(self._index).read_bytes())
            if b"" not in self._entries:
                raise BadInput("it has no header")
        header = schemas.parse(schemas.BundleHeaderProto, self._entries.pop(b""), self._index)
        if header.endianness or header.version.min_consumer > _BUNDLE_VERSION:
            message = f"{self._index} is big-endian or of a newer version, which is not supported."
            raise errors.UnimplementedError(None, None, message)
        self._shards: int = header.num_shards

    def _entry(self, key: bytes) -> Message:
        return schemas.parse(schemas.BundleEntryProto, self._entries[key], self._index)

    def _tensors(self) -> dict[str, Message]:
        keys = sorted(key for key in self._entries if key[0])  # a zero byte starts the key of a slice
        return {key.decode(errors="surrogateescape"): self._entry(key) for key in keys}

    def has_tensor(self, name: str | bytes) -> bool:
        return _as_key(name) in self._entries

    def get_variable_to_dtype_map(self) -> dict[str, DType]:
        return {name: read_dtype(entry.dtype) for name, entry in self._tensors().items()}

    def get_variable_to_shape_map(self) -> dict[str, list[int]]:
        with blaming(self._index):
            return {name: list(read_full_shape(entry.shape)) for name, entry in self._tensors().items()}

    def debug_string(self) -> bytes:
        """One line per tensor: its name, dtype and shape."""
        types, shapes = self.get_variable_to_dtype_map(), self.get_variable_to_shape_map()
        return _as_key("".join(f"{name} ({types[name].name}) {shapes[name]}\n" for name in types))

    def get_tensor(self, name: str | bytes) -> Any:
        """One value: an array, or a NumPy scalar (bytes for a string) at rank 0."""
        array = self.read(name)
        return array if array.ndim else array[()]

    def read(self, name: str | bytes) -> Array:
        """One value, verified, in aligned memory of its own."""
        key = _as_key(name)
        if key not in self._entries:
            raise errors.NotFoundError(None, None, f"Key {name!r} not found in checkpoint {self._prefix}.")
        entry = self._entry(key)
        with blaming(self._index):
            return self._joined(key, entry) if entry.slices else self._stored(entry, name)

    def _stored(self, entry: Message, name: str | bytes) -> Array:
        dtype, shape = read_dtype(entry.dtype), read_full_shape(entry.shape)
        if not dtype.is_numpy_compatible:
            raise errors.UnimplementedError(None, None, f"{name!r} is a {dtype.name}, which cannot be read.")
        path = self._checked_shard(entry, name)
        with blaming(path), open(path, "rb") as file:
            file.seek(entry.offset)
            if dtype is dtypes.string:
                array, crc = _unpack_strings(file.read(entry.size), shape)
            else:
                array = aligned_empty(shape, dtype.numpy)
                raw: Any = array.reshape(-1).view(np.uint8)
                crc = checksum(raw[: file.readinto(raw)])
            if crc != entry.crc32c:
                raise BadInput(f"{name!r} fails its checksum")
        return array

    def _checked_shard(self, entry: Message, name: str | bytes) -> str:
        """The path of the data file, once it is known to hold as many bytes as the entry's shape needs."""
        dtype, count = read_dtype(entry.dtype), math.prod(read_full_shape(entry.shape))
        fits = entry.size >= count if dtype.numpy.hasobject else entry.size == count * dtype.size
        if not fits or entry.offset < 0 or not 0 <= entry.shard_id < self._shards:
            raise BadInput(f"the size or place of {name!r} is impossible")
        path = f"{self._prefix}.data-{entry.shard_id:05}-of-{self._shards:05}"
        with blaming(path):
            if entry.offset + entry.size > os.path.getsize(path):
                raise BadInput(f"it ends before {name!r} does")
        return path

    def _joined(self, key: bytes, entry: Message) -> Array:
        """A tensor that was saved in slices."""
        shape, name = read_full_shape(entry.shape), key.decode(errors="replace")
        parts: list[tuple[tuple[slice, ...], Message]] = []
        for piece in entry.slices:
            extents = [(e.start, e.length if e.HasField("length") else -1) for e in piece.extent]
            part_key = _slice_key(key, extents)
            if len(extents) != len(shape) or part_key not in self._entries:
                raise BadInput(f"a slice of {name!r} is missing")
            part = self._entry(part_key)
            self._checked_shard(part, name)
            region = tuple(
                slice(start, size if length < 0 else start + length)
                for (start, length), size in zip(extents, shape, strict=True)
            )
            if (
                part.dtype != entry.dtype
                or read_full_shape(part.shape) != tuple(span.stop - span.start for span in region)
                or any(span.start < 0 or span.stop > size for span, size in zip(region, shape, strict=True))
                or any(_overlap(region, other) for other, _ in parts)
            ):
                raise BadInput(f"a slice of {name!r} does not fit it")
            parts.append((region, part))
        if sum(math.prod(read_full_shape(part.shape)) for _, part in parts) != math.prod(shape):
            raise BadInput(f"the slices of {name!r} do not cover it")
        dtype = read_dtype(entry.dtype).numpy
        whole = np.empty(shape, dtype) if dtype.hasobject else aligned_empty(shape, dtype)
        for region, part in parts:
            whole[region] = self._stored(part, name)
        return whole


def _as_key(name: str | bytes) -> bytes:
    return name.encode(errors="surrogateescape") if isinstance(name, str) else name


def _overlap(a: tuple[slice, ...], b: tuple[slice, ...]) -> bool:
    return all(max(x.start, y.start) < min(x.stop, y.stop) for x, y in zip(a, b, strict=True))


def _unpack_strings(data: bytes, shape: tuple[int, ...]) -> tuple[Array, int]:
    """Lengths, their checksum, then the text. Checksums see the lengths at a fixed width."""
    lengths, at = read_lengths(data, math.prod(shape))
    strings = split_strings(data, at + 4, lengths)
    fixed = b"".join(length.to_bytes(4 if length < 1 << 32 else 8, "little") for length in lengths)
    return strings.reshape(shape), checksum(fixed, np.frombuffer(data, np.uint8)[at:])


def _slice_key(name: bytes, extents: list[tuple[int, int]]) -> bytes:
    """The index key of one slice, in an encoding whose bytes sort as its values do."""
    escaped = b"\x00\xff".join(part.replace(b"\xff", b"\xff\x00") for part in name.split(b"\x00"))
    key = b"\x00" + escaped + b"\x00\x01" + (bytes([1, len(extents) & 0xFF]) if extents else b"\x00")
    for number in (number for extent in extents for number in extent):
        width = (~number if number < 0 else number).bit_length() // 7 + 1
        marker = ((1 << width) - 1) << 7 * width
        key += (number % (1 << 8 * width) ^ marker).to_bytes(width, "big")
    return key


def _is_pre_bundle(pattern: str) -> bool:
    for path in filter(os.path.isfile, [pattern, *glob.glob(pattern)]):
        with blaming(path), open(path, "rb") as file:
            file.seek(max(0, os.path.getsize(path) - len(MAGIC)))
            return file.read() == MAGIC and not path.endswith(".index")
    return False


def latest_checkpoint(checkpoint_dir: Any, latest_filename: str | None = None) -> str | None:
    """The prefix of the newest checkpoint that a folder's `checkpoint` file names, or None."""
    folder = os.fsdecode(checkpoint_dir)
    state = Path(folder, latest_filename or "checkpoint")
    if not state.is_file():
        return None
    with blaming(state):
        named: str = schemas.parse_text(
            schemas.CheckpointState, state.read_bytes(), state
        ).model_checkpoint_path
    # A folder that was moved still names its old place.
    for prefix in (named, named.replace("\\", "/").rpartition("/")[2]):
        prefix = os.path.join(folder, prefix)
        if os.path.exists(f"{prefix}.index") or _is_pre_bundle(prefix):
            return prefix
    return None


def load_checkpoint(ckpt_dir_or_file: Any) -> CheckpointReader:
    """A reader for the checkpoint with this prefix, or for the newest one in this folder."""
    path = os.fsdecode(ckpt_dir_or_file)
    prefix = latest_checkpoint(path) if os.path.isdir(path) else path
    if prefix is None:
        raise ValueError(f"The folder {path} has no `checkpoint` file that names an existing checkpoint.")
    return CheckpointReader(prefix)


def load_variable(ckpt_dir_or_file: Any, name: str) -> Any:
    """The value of one tensor in a checkpoint."""
    return load_checkpoint(ckpt_dir_or_file).get_tensor(name.removesuffix(":0"))


def list_variables(ckpt_dir_or_file: Any) -> list[tuple[str, list[int]]]:
    """The name and shape of each tensor in a checkpoint, sorted by name."""
    return list(load_checkpoint(ckpt_dir_or_file).get_variable_to_shape_map().items())

"""The protobuf messages of schemas.proto, as attributes of this module. Protobuf loads on first use."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, TypeAlias

from rillet._src.core import errors

Message: TypeAlias = Any


@functools.cache
def _descriptors() -> Any:
    from google.protobuf import descriptor_pool

    # A pool of our own cannot clash with another library's definitions.
    pool: Any = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(Path(__file__).with_suffix(".binpb").read_bytes())
    return pool.FindFileByName("schemas.proto").message_types_by_name


def __getattr__(name: str) -> Any:
    if not name[:1].isupper() or name not in _descriptors():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from google.protobuf import message_factory

    return globals().setdefault(name, message_factory.GetMessageClass(_descriptors()[name]))


def corrupt(source: object, reason: object) -> errors.DataLossError:
    return errors.DataLossError(None, None, f"{source} is truncated or corrupt: {reason}")


def parse(message_class: Any, data: bytes, source: object) -> Message:
    """Decode the binary form. `source` names the file in the error."""
    from google.protobuf.message import DecodeError

    try:
        return message_class.FromString(data)
    except DecodeError as error:
        raise corrupt(source, error) from None


def parse_text(message_class: Any, data: bytes, source: object) -> Message:
    """Decode the text form. `source` names the file in the error."""
    from google.protobuf import text_format

    try:
        return text_format.Parse(data.decode(), message_class())
    except (text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        raise corrupt(source, error) from None

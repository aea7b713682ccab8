"""Machine code on disk, by content. Whatever goes wrong here costs only the time to compile again."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from pathlib import Path

import platformdirs

MAX_BYTES = 256 << 20
_DIGEST_BYTES = 32


def _folder() -> Path | None:
    """The cache's folder, unless others could put code into it."""
    folder = Path(os.environ.get("RILLET_CACHE_DIR") or platformdirs.user_cache_dir("rillet")) / "code"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    return (
        folder
        if os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)
        else None
    )


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def load(key: str) -> bytes | None:
    with contextlib.suppress(OSError):
        if folder := _folder():
            content = (folder / key).read_bytes()
            if content[:_DIGEST_BYTES] == _checksum(key, code := content[_DIGEST_BYTES:]):
                with contextlib.suppress(OSError):
                    os.utime(folder / key)  # eviction goes by last use
                return code
    return None


def store(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        if folder := _folder():
            partial = folder / f"{key}.{os.getpid()}.{threading.get_ident()}"
            try:
                partial.write_bytes(_checksum(key, code) + code)
                partial.replace(folder / key)
            finally:
                partial.unlink(missing_ok=True)
            # Listing the folder is slow, so it is done once per sixteenth of the limit, on average.
            if int(key[:8], 16) % (MAX_BYTES // 16) < len(code):
                _evict(folder)


def _evict(folder: Path) -> None:
    total = 0
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime):
        total += entry.stat().st_size
        if total > MAX_BYTES * 3 // 4:
            Path(entry.path).unlink(missing_ok=True)

"""The per-user disk cache of compiled code."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

_CHECKSUM_BYTES = 32


def cached(recipe: str, build: Callable[[], bytes]) -> bytes:
    """What `build` gives, read from disk if it was built before.

    `recipe` is all that decides the result: source, compiler version and target. A file that is
    damaged is built again, since running it could crash, and a folder that cannot be written only
    costs time.
    """
    folder = Path(os.environ.get("OPSREG_CACHE_DIR") or platformdirs.user_cache_dir("opsreg"))
    path = folder / f"{hashlib.sha256(recipe.encode()).hexdigest()}.bin"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == _checksum(path, code):
            return code
    code = build()
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)
    return code


def _checksum(path: Path, code: bytes) -> bytes:
    """It covers the name too, so that one kernel's file cannot stand in for another's."""
    return hashlib.sha256(path.name.encode() + code).digest()

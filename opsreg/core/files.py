"""Writes a user's file whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from opsreg.core.errors import OpError


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an error."""
    target = Path(path).resolve()
    try:
        if target.exists() and not target.is_file():  # a device such as /dev/null must survive
            raise OSError("it is not a regular file")
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".opsreg") as scratch:
            draft = Path(scratch, "draft")
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise OpError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error

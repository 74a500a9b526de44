"""The largest tensor that may be allocated, for sizes that only a kernel gets to know."""

import math
import threading
from collections.abc import Sequence
from typing import Any

from opsreg.core.dtypes import DType
from opsreg.core.errors import OpError
from opsreg.core.spec import is_size

LARGEST_BYTES = 2**40
"""The limit outside a Session."""


class _Current(threading.local):
    limit = LARGEST_BYTES


current = _Current()
"""A Session sets `current.limit` to its `max_tensor_bytes` while it runs."""


def require_size(shape: Sequence[Any], dtype: DType, limit: int | None = None) -> None:
    """Refuse a tensor past the limit, by default the current one. An unknown size counts as 1.

    A kernel calls this before it allocates what its operands' shapes do not bound: a result whose
    shape depends on the data, or a padded copy.
    """
    size = math.prod(filter(is_size, shape)) * dtype.itemsize
    if size > (limit := current.limit if limit is None else limit):
        raise _refusal(f"a {dtype} tensor of shape {tuple(shape)}", size, limit)


def require_text_size(characters: int) -> None:
    """Refuse new strings past the current limit. A character counts as a byte."""
    if characters > current.limit:
        raise _refusal("the text of a string tensor", characters, current.limit)


def _refusal(what: str, size: int, limit: int) -> OpError:
    advice = "" if limit == LARGEST_BYTES else ": raise max_tensor_bytes to allow it"
    message = f"{what} takes {size:,} bytes, past the limit of {limit:,}{advice}"
    return OpError(message, constraint="max_tensor_bytes")

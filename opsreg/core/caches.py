"""Caches that are bounded in entries and in the bytes of the arrays that they keep alive."""

import gc
from collections import deque
from collections.abc import Hashable, Iterable
from functools import lru_cache
from itertools import compress
from types import FunctionType, ModuleType, NoneType
from typing import Any, TypeVar

import attrs

T = TypeVar("T")

MOST_BYTES = 2**23
"""What one op may keep for shapes other than its last two."""
SMALL_BYTES = 1024
SAMPLED = 5
"""Measuring an entry costs as much as making it. While they hold little, one stands for so many."""


class Opaque:
    """An object that holds no arrays or looks after them itself, so `arrays_in` passes it over."""

    __slots__ = ()


class Summarised:
    """An object of many parts, which tells `arrays_in` those few that may hold arrays."""

    __slots__ = ()

    def holders(self) -> Iterable[Any]:
        raise NotImplementedError


def remember(cache: dict[Any, Any], key: Any, value: T, limit: int = 64) -> T:
    """Add to a dict that is bounded in entries. Each step is atomic, so threads need no lock."""
    if len(cache) >= limit:
        for old in list(cache)[: (limit + 1) // 2]:
            cache.pop(old, None)
    cache[key] = value
    return value


@attrs.define
class _Account:
    """The entries of one owner."""

    allowance: int
    stored: set[int]
    keys: deque[Hashable]
    newest: Any = None
    held_before: dict[int, int] = attrs.Factory(dict)
    """The arrays of the entry before the newest."""
    charged: dict[int, int] = attrs.Factory(dict)
    light: int = 0
    """How many entries have come since one that held much of its own."""

    def charge(self, entry: Any) -> None:
        self.light += 1
        if self.light >= SAMPLED and self.light % SAMPLED:
            return
        held, before = arrays_in(entry), self.held_before
        for array in before.keys() - held.keys() - self.stored:
            self.charged[array] = before[array] * (SAMPLED if self.light > SAMPLED else 1)
        own = sum(held[array] for array in held.keys() - before.keys() - self.stored)
        self.held_before, self.light = held, 0 if own > self.allowance // 64 else self.light


class Cache(Opaque):
    """Readers use `entries` itself, so a hit costs no more than that of a dict.

    An entry is measured when the next one comes, since a plan makes some arrays on its first run.
    It is charged for those that the next one lacks, and so not for weights. When an owner's
    charges pass its allowance, all but its last two entries go.
    """

    def __init__(self, most_entries: int, most_bytes: int = MOST_BYTES) -> None:
        self.entries: dict[Any, Any] = {}
        self._most_entries, self._most_bytes = most_entries, most_bytes
        self._accounts: dict[Hashable, _Account] = {}

    def add(self, entries: dict[Any, Any], owner: Hashable = None, source: Any = None) -> bool:
        """Add one thing, under one key or several. Gives whether others had to go for their bytes.

        The arrays in `source` live anyway. Forms of them, such as transposes, may take twice their
        size, so that an op that uses another of its weights in each call stays warm.
        """
        account = self._accounts.get(owner)
        if account is None:
            stored = arrays_in(source)
            allowance = self._most_bytes + 2 * sum(stored.values())
            account = _Account(allowance, {*stored}, deque(maxlen=self._most_entries))
            remember(self._accounts, owner, account, self._most_entries)
        last, account.newest = account.newest or {}, entries
        account.charge(last)
        if is_full := sum(account.charged.values()) > account.allowance:
            for key in list(account.keys):
                self.entries.pop(key, None)
            account.keys.clear()
            account.charged = {}
        account.keys.extend(last)
        for key, value in entries.items():
            remember(self.entries, key, value, self._most_entries)
        return is_full


def arrays_in(root: Any) -> dict[int, int]:
    """The bytes, by id, of the NumPy and CuPy arrays that an object keeps alive."""
    found, level = {}, [root]
    seen: set[int] = set()
    while level:
        level = [*compress(level, map(_kind_of_holder, map(type, level)))]
        new = dict(zip(map(id, level), level, strict=True))
        unseen = [*map(new.__getitem__, new.keys() - seen)]
        seen.update(new)
        kinds = [*map(_kind_of_holder, map(type, unseen))]
        level = gc.get_referents(*compress(unseen, map("plain".__eq__, kinds)))
        for each in compress(unseen, map("special".__eq__, kinds)):
            if type(each) is FunctionType:
                level += [each.__closure__, each.__defaults__]
                if type(names := each.__globals__) is not dict:  # a snapshot's, and so its own
                    level += [names[key] for key in [*names] if key != "__builtins__"]
            elif isinstance(each, Summarised):
                level += each.holders()
            elif type(each.base) is type(each):
                level.append(each.base)
            elif each.nbytes > SMALL_BYTES:
                found[id(each)] = each.nbytes
    return found


@lru_cache(maxsize=1024)
def _kind_of_holder(kind: type) -> str | None:
    """Of a plain one, the garbage collector knows the parts. None holds no array."""
    if issubclass(kind, (str, int, Opaque, type, frozenset, float, NoneType, ModuleType)):
        return None
    is_special = issubclass(kind, FunctionType | Summarised) or kind.__name__ == "ndarray"
    return "special" if is_special else "plain"


class Memo(dict[Any, Any]):
    """What has been worked out about an object, by function. A pickle leaves it behind."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, ()

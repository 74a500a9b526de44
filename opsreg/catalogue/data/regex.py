"""Regular expressions in RE2's syntax, rewritten for Python's `re` where the two differ."""

import re
import sys
import unicodedata
from collections.abc import Callable
from functools import cache, lru_cache
from itertools import groupby

from opsreg.core.errors import Mismatch

_ASCII_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r"\t-\r ",
    "upper": "A-Z",
    "word": "0-9A-Za-z_",
    "xdigit": "0-9A-Fa-f",
    "d": "0-9",
    "s": r"\t\n\f\r ",
    "w": "0-9A-Za-z_",
}
_NAMED_CLASS = r"\\[dswDSW]|\\[pP](?:\{\^?\w+\}|\w)"
_ESCAPE = r"\\x\{[0-9A-Fa-f]+\}|\\[0-7]{2,3}|\\."
_MEMBER = re.compile(rf"\[:\^?[a-z]{{4,}}:\]|{_NAMED_CLASS}|{_ESCAPE}|.", re.DOTALL)
_TOKEN = re.compile(
    rf"\\Q.*?(?:\\E|\Z)|{_NAMED_CLASS}|{_ESCAPE}|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*+\]"
    r"|\(\?<?[=!]|\(\?P=|\(\?[<(>]|.",
    re.DOTALL,
)
_REWRITTEN = {r"\z": r"\Z", r"\b": r"(?a:\b)", r"\B": r"(?a:\B)", "(?<": "(?P<"}
_NOT_RE2 = re.compile(r"\\[1-9Z]|\(\?(?:<?[=!]|P=|[(>])")


@lru_cache(maxsize=64)
def compile_re2(pattern: str) -> re.Pattern[str]:
    has_lines = re.search(r"\(\?[isU]*m", pattern) is not None
    try:
        return re.compile(_TOKEN.sub(lambda token: _rewrite(token[0], has_lines), pattern))
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        problem = getattr(error, "msg", error)
        raise Mismatch("pattern", "a regular expression", f"{pattern!r}: {problem}") from None


def _rewrite(token: str, has_lines: bool) -> str:
    if _NOT_RE2.fullmatch(token):
        raise re.error(f"RE2 has no {token}")
    if token == "$" and not has_lines:  # Python's also matches before a final newline
        return r"\Z"
    if token.startswith(r"\Q"):
        return re.escape(token[2:].removesuffix(r"\E"))
    if token.startswith("[") and len(token) > 1:
        start = 2 if token[1] == "^" else 1
        return token[:start] + _MEMBER.sub(lambda each: _member(each[0]), token[start:-1]) + "]"
    if re.fullmatch(_NAMED_CLASS, token) or token.startswith(r"\x{"):
        return f"[{_member(token)}]"
    return _REWRITTEN.get(token, token)


def _member(token: str) -> str:
    """One item between square brackets."""
    if token.startswith(r"\x{"):
        return re.escape(chr(int(token[3:-1], 16)))
    if token.startswith("[:"):
        return _ascii_class(token.strip("[:^]"), "^" in token)
    if token[:2] in (r"\p", r"\P"):
        return _unicode_class(token[2:].strip("{^}"), ("^" in token) != (token[1] == "P"))
    if re.fullmatch(_NAMED_CLASS, token):
        return _ascii_class(token[1].lower(), token[1].isupper())
    return "\\" + token if token in "[&~|" else token


def _ascii_class(name: str, negated: bool) -> str:
    if name not in _ASCII_CLASSES:
        raise re.error(f"unknown class {name}")
    members = _ASCII_CLASSES[name]
    if not negated:
        return members
    return _ranges(lambda char: not re.match(f"[{members}]", char), 127) + r"\x80-\U0010ffff"


@cache
def _unicode_class(category: str, negated: bool) -> str:
    def belongs(char: str) -> bool:
        return unicodedata.category(char).startswith(category) != negated

    if not re.fullmatch(
        "L[lmotu]?|M[cen]?|N[dlo]?|P[cdefios]?|S[ckmo]?|Z[lps]?|C[cfos]?", category
    ):
        raise re.error(f"{category} is not a general category of Unicode")
    return _ranges(belongs, sys.maxunicode)


def _ranges(belongs: Callable[[str], bool], last: int) -> str:
    groups = groupby(range(last + 1), lambda code: belongs(chr(code)))
    runs = (list(run) for is_member, run in groups if is_member)
    return "".join(rf"\U{run[0]:08x}-\U{run[-1]:08x}" for run in runs)

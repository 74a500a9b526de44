"""The errors that a caller's input can cause."""

from collections.abc import Iterable

SHAPES = "shapes"
"""The name of the constraint that an op's patterns make."""


class OpError(ValueError):
    """Base of every error caused by a caller's input.

    `op`, `argument` and `constraint` name what was refused, where that is known.
    """

    def __init__(
        self,
        message: str,
        *,
        op: str | None = None,
        argument: str | None = None,
        constraint: str | None = None,
    ) -> None:
        super().__init__(message)
        self.op = op
        self.argument = argument
        self.constraint = constraint

    def __reduce__(self) -> tuple[object, ...]:
        """Skips `__init__`, whose parameters differ between subclasses."""
        return ValueError.__new__, (type(self), *self.args), self.__dict__

    def within(self, op: str, constraint: str) -> "OpError":
        """This error as one of `op`, unless it names an op already."""
        if self.op is not None:
            return self
        label = "" if constraint == SHAPES else f" [{constraint}]"  # its message quotes the pattern
        return OpError(f"{op}: {self}{label}", op=op, argument=self.argument, constraint=constraint)

    def renamed(self, op: str) -> "OpError":
        """The error of an op that was called on behalf of `op`, as one of `op`."""
        if self.op == op:
            return self
        message = f"{op}: {str(self).removeprefix(f'{self.op}: ')}"
        return OpError(message, op=op, argument=self.argument, constraint=self.constraint)


class Mismatch(OpError):
    """Raised by a constraint or a kernel. The dispatcher adds the op and the constraint's name."""

    def __init__(self, argument: str, expected: object = "", actual: object = "") -> None:
        super().__init__(f"{argument}: expected {expected}, got {actual}", argument=argument)


class UnknownOp(OpError, AttributeError):
    """For an op that is asked for as an attribute, so that `hasattr` works."""


class Undecided(OpError):
    """A rule needs the contents of an input that are not known yet."""


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a misspelt one, or nothing."""
    import difflib  # only an error needs it

    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(str(name).lower()[:100], by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""

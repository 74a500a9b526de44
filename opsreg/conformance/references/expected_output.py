"""What an output should be, and how far from that an implementation may land."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import attrs

from opsreg.conformance.cases.case import Case
from opsreg.conformance.references.precision import Precision, coarsest
from opsreg.core.dtypes import FLOAT64, FLOATS, Array, compute_dtype


class Bounds(NamedTuple):
    """The least and the greatest right answer. Where either is NaN, nothing is judged."""

    low: Array
    high: Array
    tail: Array = 0.0
    """A further absolute error that is small beside the operands: that of a lost tail."""
    at_kink: Array = False
    may_be_nan: Array = False


@attrs.frozen
class Expectation:
    """The right value of one output, in a wider dtype where there is one."""

    value: Array
    bounds: Callable[[bool], Bounds]
    """Takes whether the kernel is opsreg's own. It is costly, and needless for a close result."""
    scale: Array = 0.0
    """Errors are counted in ULP of the value, or of this where it is larger."""
    argument: Array = None
    """For an elementwise op, the first input."""
    also: Array = None
    """Another right answer for a discrete output: the one found without widening the inputs."""
    tolerances: Callable[[bool], Iterable[Array]] = lambda _: ()
    """Errors that pass without the bounds being worked out, the quickest to find first."""


def working_precision(case: Case, is_own: bool) -> Precision:
    """What intermediate results may be rounded to. opsreg's 16-bit floats compute in float32."""
    dtypes = [each.dtype for each in (*case.floats.values(), *case.outputs) if each.dtype in FLOATS]
    return coarsest(FLOAT64, *(map(compute_dtype, dtypes) if is_own else dtypes))

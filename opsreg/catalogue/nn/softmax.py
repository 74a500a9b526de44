"""Softmax and its logarithm."""

from typing import Any

from opsreg.catalogue.reduce import formulas
from opsreg.catalogue.signatures import LIKE_X
from opsreg.core.rules import axis_in_range
from opsreg.declaring import Attribute, Family, Output, Sample

family = Family("softmax")

_ALONG_AN_AXIS: Any = {
    "outputs": [Output("y", overwrites="x")],
    "attributes": [Attribute("axis", "axis", -1, position="i0")],
    "constraints": [axis_in_range()],
    "infer": None,
    **LIKE_X,
    "along": "axis",
    "samples": [Sample((7,)), Sample((3, 37)), Sample((2, 5, 19), axis=1)],
}


@family.define(**_ALONG_AN_AXIS)
def softmax(x: Any, *, axis: int) -> Any:
    """exp(x) / sum(exp(x)) along an axis."""
    return formulas.softmax(x, axes=formulas.negative_axes([axis], x))


@family.define(**_ALONG_AN_AXIS)
def log_softmax(x: Any, *, axis: int) -> Any:
    """x - log(sum(exp(x))) along an axis. It stays finite where softmax underflows."""
    return formulas.log_softmax(x, axes=formulas.negative_axes([axis], x))

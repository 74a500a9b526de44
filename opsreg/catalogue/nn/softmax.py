"""Softmax and its logarithm."""

from opsreg.core.attributes import Attribute
from opsreg.core.opdef import Output, Sample
from opsreg.core.rules import axis_in_range
from opsreg.declaring.family import Family

family = Family("softmax")

for name, doc in {
    "softmax": "exp(x) / sum(exp(x)) along an axis.",
    "log_softmax": "x - log(sum(exp(x))) along an axis. It stays finite where softmax underflows.",
}.items():
    family.declare(
        name,
        doc,
        inputs=["x"],
        outputs=[Output("y", overwrites="x")],
        attributes=[Attribute("axis", "axis", -1, position="i0")],
        constraints=[axis_in_range()],
        along="axis",
        gradient=True,
        samples=[
            Sample((7,)),
            Sample((3, 37)),
            Sample((2, 5, 19), axis=1),
            Sample((2, 3), axis=2, violates="axis_in_range"),
        ],
    )

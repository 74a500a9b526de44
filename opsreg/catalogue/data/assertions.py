"""A check on the data, for definitions whose constraints cannot see it."""

import numpy as np

from opsreg import ops
from opsreg.catalogue.signatures import LIKE_X, X
from opsreg.declaring import Attribute, Family, Input, Sample

family = Family("assertions")

family.declare(
    "ensure",
    "x, if the condition holds everywhere. Otherwise the call fails with an OpError.",
    inputs=[X, Input("condition", "bool", "Of any shape.")],
    attributes=[
        Attribute("argument", "str", "x", "What the error blames."),
        Attribute("expected", "str", "values that meet the condition", "What it says was due."),
    ],
    gradient_rule=lambda x, condition, g, **wording: ops.ensure(g, condition, **wording),
    samples=[Sample((2, 3), np.array([True, True]))],
    **LIKE_X,
)

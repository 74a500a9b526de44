"""Turns what an author writes into the declarations of an op and its gradient.

A built-in family takes from here what a user takes from `opsreg`.
"""

from opsreg.core.attributes import Attribute
from opsreg.core.errors import Mismatch
from opsreg.core.opdef import Input, Output, Sample
from opsreg.core.spec import TensorSpec
from opsreg.declaring.family import Family

__all__ = ["Attribute", "Family", "Input", "Mismatch", "Output", "Sample", "TensorSpec"]

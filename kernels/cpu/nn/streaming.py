"""Linear attention's gradient, whose parts are compiled loops."""

from functools import partial

import numpy as np

from opsreg.core.function_kernel import function_kernel
from opsreg.core.registry import builtin_kernel

from ...portable.nn.streaming import linear_attention_bp

_compiled = partial(linear_attention_bp, None, np)
builtin_kernel("linear_attention_bp", function_kernel("cpu", _compiled, rounds=True))

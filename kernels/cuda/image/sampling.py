"""Deformable convolution, whose columns are one launch."""

from functools import partial

from opsreg.core.function_kernel import function_kernel
from opsreg.core.registry import builtin_kernel

from ...portable.image.sampling import deform_conv, deform_conv_bp
from ..indexed import launch_formula

for _function in (deform_conv, deform_conv_bp):
    _bound = partial(_function, run=launch_formula)
    builtin_kernel(_function.__name__, function_kernel("cuda", _bound, rounds=True))

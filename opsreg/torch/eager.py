"""A way around PyTorch's dispatcher, for calls in which it would only pass the arguments on.

It enters Python several times for a custom operator, which adds a fifth to a small training step.
"""

from collections.abc import Sequence
from functools import cache, reduce
from operator import or_
from typing import Any

import torch

_C = torch._C
_DENSE_ON_THE_CPU = ("CPU", "ADInplaceOrView", "AutogradCPU", "AutocastCPU")
_WITHOUT_A_MODE = ("BackendSelect", "ADInplaceOrView")


@cache
def _key_bits(*names: str) -> int:
    sets = (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names)
    return int(reduce(or_, sets).raw_repr())


def is_ordinary(operator: str, tensors: Sequence[Any]) -> bool:
    """Whether these are plain CPU tensors, and nothing traces, transforms or takes over the call.

    Only private names can tell. In a release that has changed one, the dispatcher gets every call.
    """
    try:
        if (
            torch.compiler.is_compiling()
            or _C._dynamo.eval_frame.get_eval_frame_callback()
            or _C._dispatch_tls_local_include_set().raw_repr() != _key_bits(*_WITHOUT_A_MODE)
            or _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality)
            or _C._dispatch_has_kernel_for_dispatch_key(operator, _C.DispatchKey.CPU)
            or _C._is_any_autocast_enabled()
            or _C._autograd._profiler_enabled()
            or torch.overrides.has_torch_function(tensors)
        ):
            return False
        keys = {_C._dispatch_keys(x).raw_repr() for x in tensors}
        return keys == {_key_bits(*_DENSE_ON_THE_CPU)}
    except (AttributeError, TypeError):
        return False

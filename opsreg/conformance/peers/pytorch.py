"""Runs PyTorch's version of an op on NumPy arrays, and that of its gradient through autograd."""

import inspect
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import torch

from opsreg.conformance.cases.case import Case, forward_of
from opsreg.conformance.peers import torch_arrays, torch_layers
from opsreg.core.dtypes import FLOATS, REALS, Array, is_bfloat16
from opsreg.core.gradient import differentiable_inputs
from opsreg.core.opdef import as_tuple
from opsreg.core.registry import BUILTINS, lookup
from opsreg.torch.tensors import as_array

_FUNCTIONS = torch_arrays.FUNCTIONS | torch_layers.FUNCTIONS
_DTYPES = REALS + "bool"
_NOT_A_REFUSAL = "INTERNAL ASSERT"
_ABOUT_AN_INDEX = ("out of range", "out of bound", "invalid max index", "Class values must")


@attrs.frozen
class TorchVersion:
    """PyTorch's version of an op. What PyTorch declines to compute is unsupported."""

    op: str

    def __call__(self, *inputs: Array, **attributes: Any) -> Any:
        case = Case(lookup(BUILTINS, self.op), inputs, attributes)
        if any(each.dtype not in _DTYPES for each in (*case.arrays, *case.outputs)):
            raise NotImplementedError("PyTorch has no such dtype")
        try:
            results = _backward(case) if case.op.gradient_of else _forward(case, _tensors(case))
            # Copies, since returning a view is PyTorch's way and no fault.
            return [as_array("result", each.detach().clone()) for each in results]
        except (RuntimeError, ValueError, IndexError, ZeroDivisionError) as error:
            has_data = all(x.size and x.ndim for x in case.arrays[:1])
            is_about_data = has_data and any(each in str(error) for each in _ABOUT_AN_INDEX)
            if _NOT_A_REFUSAL in str(error) or (is_about_data and "Dimension" not in str(error)):
                raise
            raise NotImplementedError(str(error)) from error


def torch_implementations() -> dict[str, TorchVersion]:
    ops = [lookup(BUILTINS, name) for name in _FUNCTIONS if name in BUILTINS]
    return {name: TorchVersion(name) for op in ops for name in (op.name, op.gradient) if name}


def _tensors(case: Case) -> list[Any]:
    """A host input becomes a Python list or number."""
    pairs = zip(case.slots, case.inputs, strict=True)
    return [x if x is None else x.tolist() if part.host else _to_torch(x) for part, x in pairs]


def _forward(case: Case, tensors: Sequence[Any]) -> Sequence[Any]:
    """A function names the attributes that it follows. Any other must have its default."""
    function = _FUNCTIONS[case.op.name]
    parameters: Any = {} if inspect.isbuiltin(function) else inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return as_tuple(function(*tensors, **case.attributes))
    for each in case.op.attributes:
        if each.name not in parameters and case.attributes[each.name] != each.default:
            raise NotImplementedError(f"PyTorch has no {each.name}")
    offered = {**case.attributes, "like": case.outputs[0]}
    return as_tuple(function(*tensors, **{x: offered[x] for x in offered if x in parameters}))


def _backward(case: Case) -> list[Any]:
    forward = case.forward()
    tensors, wanted = _tensors(forward), differentiable_inputs(forward_of(case.op))
    pairs = zip(forward.slots, forward.inputs, tensors, strict=True)
    leaves = [(x, tensor) for part, x, tensor in pairs if x is not None and part in wanted]
    if any(x.dtype not in FLOATS for x, _ in leaves):
        raise NotImplementedError("PyTorch has no gradient for integers")
    variables = [tensor.requires_grad_() for _, tensor in leaves]
    outputs = _forward(forward, tensors)
    upstream = [_to_torch(g) for g in case.upstream.values()]
    chosen = [outputs[at] for at in case.upstream]
    return list(torch.autograd.grad(chosen, variables, upstream, materialize_grads=True))


def _to_torch(x: Array) -> Any:
    if not x.flags.writeable or any(stride < 0 for stride in x.strides):
        x = x.copy()  # PyTorch has no such views
    if is_bfloat16(x.dtype):
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)

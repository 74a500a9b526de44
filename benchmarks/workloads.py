"""The benchmarked ops, each as opsreg, PyTorch and ONNX spell it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import functional

Shape = tuple[int, ...]


def _one(shape: Shape) -> list[Shape]:
    return [shape]


def _two(shape: Shape) -> list[Shape]:
    return [shape, shape]


class Workload(NamedTuple):
    op: str
    attributes: Mapping[str, Any]
    torch: Callable[..., Any]
    onnx: str | None = None
    """The body of a graph from inputs a, b and c to the output y."""
    shapes: Callable[[Shape], list[Shape]] = _one
    """The inputs' shapes, from that of x, which has rank 3."""


def _prelu_backward(x: Any, alpha: Any, g: Any) -> tuple[Any, Any]:
    """What PyTorch's autograd runs, without its bookkeeping."""
    dx, terms = torch.ops.aten._prelu_kernel_backward(g, x, alpha)
    return dx, terms.sum((0, 2))


WORKLOADS = [
    Workload(
        "lrelu",
        {"alpha": 0.2},
        lambda x: functional.leaky_relu(x, 0.2),
        "y = LeakyRelu<alpha=0.2>(a)",
    ),
    Workload(
        "prelu",
        {"shared_axes": (2,)},
        lambda x, alpha: functional.prelu(x, alpha.view(-1)),
        "y = PRelu(a, b)",
        lambda shape: [shape, (shape[1], 1)],
    ),
    Workload("elu", {}, functional.elu, "y = Elu(a)"),
    Workload("selu", {}, torch.selu, "y = Selu(a)"),
    Workload("sigmoid", {}, torch.sigmoid, "y = Sigmoid(a)"),
    Workload("tanh", {}, torch.tanh, "y = Tanh(a)"),
    Workload("gelu", {}, functional.gelu, "y = Gelu(a)"),
    Workload("softplus", {}, functional.softplus, "y = Softplus(a)"),
    # ONNX Runtime fuses these two nodes into one kernel.
    Workload("swish", {}, functional.silu, "s = Sigmoid(a) y = Mul(a, s)"),
    Workload("softmax", {}, lambda x: torch.softmax(x, -1), "y = Softmax(a)"),
    Workload(
        "layer_norm",
        {},
        lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias),
        "y = LayerNormalization(a, b, c)",
        lambda shape: [shape, shape[-1:], shape[-1:]],
    ),
    Workload(
        "lrelu_bp",
        {"alpha": 0.2},
        lambda x, g: torch.ops.aten.leaky_relu_backward.default(g, x, 0.2, False),
        shapes=_two,
    ),
    Workload(
        "elu_bp",
        {},
        lambda x, g: torch.ops.aten.elu_backward.default(g, 1.0, 1, 1, False, x),
        shapes=_two,
    ),
    Workload(
        "prelu_bp",
        {"shared_axes": (2,)},
        _prelu_backward,
        shapes=lambda shape: [shape, (shape[1], 1), shape],
    ),
]

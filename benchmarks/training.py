"""Times one training step beside eager PyTorch.

Run it as `python -m benchmarks.training [CASE ...]`. It downloads MiniLM.
"""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import opsreg
import opsreg.torch
from benchmarks.catalogue import several
from benchmarks.everyday_calls import WORKLOADS, Random
from benchmarks.model_zoo import minilm, tokens
from benchmarks.timing import compare
from opsreg import ops
from opsreg.graph import Builder, Graph, Session, gradients
from opsreg.onnx import load

Step = Callable[[], float]
"""Trains once, and gives the loss before it."""

RATE, EPSILON = 2e-5, 1e-8
HEADS, LAYERS = 12, 6


@opsreg.define
def add_rms_norm(x: Any, residual: Any, gain: Any, *, epsilon: float = 1e-5) -> tuple[Any, Any]:
    h = x + residual
    return h / ops.sqrt(ops.reduce_mean(h * h, axes=(-1,), keepdims=True) + epsilon) * gain, h


def eager_add_rms_norm(x: Any, residual: Any, gain: Any, epsilon: float = 1e-5) -> tuple[Any, Any]:
    h = x + residual
    return functional.rms_norm(h, gain.shape, gain, epsilon), h


def residual_network(norm: Callable[..., Any], rows: int, width: int) -> Step:
    """Four blocks of a linear layer, a ReLU and the norm, trained by SGD."""
    torch.manual_seed(0)
    x, target = torch.randn(2, rows, width)
    layers = torch.nn.ModuleList(torch.nn.Linear(width, width) for _ in range(4))
    gains = [torch.nn.Parameter(torch.ones(width)) for _ in layers]
    optimizer = torch.optim.SGD([*layers.parameters(), *gains], 0.1)

    def step() -> float:
        normed = residual = x
        for layer, gain in zip(layers, gains, strict=True):
            normed, residual = norm(layer(normed).relu(), residual, gain)
        return _descend(optimizer, functional.mse_loss(normed, target))

    return step


def _descend(optimizer: Any, loss: Any) -> float:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return float(loss.detach())


def defined_op(rows: int, width: int) -> tuple[Step, Step]:
    fused = opsreg.torch.function(add_rms_norm)
    return residual_network(fused, rows, width), residual_network(eager_add_rms_norm, rows, width)


def never_repeating(varies: str) -> tuple[Step, Step]:
    """The norm alone, forward and backward, with a length or an epsilon that no call has had."""
    torch.manual_seed(0)
    data, gain = torch.randn(2, 4096, 64), torch.ones(64, requires_grad=True)

    def stepping(norm: Callable[..., Any]) -> Step:
        counts = itertools.count()

        def step() -> float:
            count = next(counts)
            # Sizes come round again only after the caches have dropped them.
            rows = 128 + count % 128 * (varies == "length")
            columns = 64 - count // 128 % 48 * (varies == "length")
            x, residual = (each[:rows, :columns].contiguous().requires_grad_() for each in data)
            epsilon = 1e-5 + count * 1e-9 * (varies == "epsilon")
            normed, _ = norm(x, residual, gain[:columns], epsilon=epsilon)
            (loss := normed.square().mean()).backward()
            return float(loss.detach())

        return step

    return stepping(opsreg.torch.function(add_rms_norm)), stepping(eager_add_rms_norm)


def with_backward(
    ours: Callable[..., Any], theirs: Callable[..., Any], *shapes: Any
) -> tuple[Step, Step]:
    """Steps that take the gradients of two forms of a function, and give a part of the first."""
    torch.manual_seed(0)
    inputs = [(torch.randn(shape) / shape[-1] ** 0.5).requires_grad_() for shape in shapes]
    upstream = torch.randn_like(theirs(*inputs))

    def step(function: Callable[..., Any]) -> float:
        first, *_ = torch.autograd.grad(function(*inputs), inputs, upstream)
        return float(first.flatten()[:64].norm())

    return partial(step, ours), partial(step, theirs)


def built_in(name: str) -> tuple[Step, Step]:
    """An op of `benchmarks.catalogue` through `opsreg.torch`."""
    workload = next(each for each in WORKLOADS if each.op == name)
    op = partial(opsreg.torch.function(name), **workload.attributes)
    shapes = (x.shape if isinstance(x, Random) else x for x in workload.inputs)
    return with_backward(lambda *inputs: several(op(*inputs))[0], workload.torch, *shapes)


@opsreg.define
def recurrence(xs: Any, decay: Any) -> Any:
    return opsreg.scan(lambda h, x: (ops.tanh(decay * h + x),) * 2, 0 * xs[0], xs)[1]


def eager_recurrence(xs: Any, decay: Any) -> Any:
    states = [0 * decay]
    for x in xs:
        states.append(torch.tanh(decay * states[-1] + x))
    return torch.stack(states[1:])


def scanned(steps: int) -> tuple[Step, Step]:
    return with_backward(opsreg.torch.function(recurrence), eager_recurrence, (steps, 8, 64), (64,))


def fine_tuning(batch: int, length: int) -> tuple[Step, Step]:
    """All of MiniLM and a head on its first token, trained by Adam from the same weights."""
    g, random = Builder(), np.random.default_rng(0)
    feeds = {**tokens(batch, length), "labels": random.integers(2, size=batch)}
    inputs: dict[str, Any] = {
        name: g.input(name, ("batch", "tokens")[: x.ndim], x.dtype) for name, x in feeds.items()
    }
    labels = inputs.pop("labels")
    head = g.constant(random.normal(0, 0.1, (384, 2)), "float32", name="head")
    loss = ops.softmax_cross_entropy(g.call(load(minilm()), **inputs)[:, 0] @ head, labels)
    graph = g.build(loss=loss)
    return _session_step(graph, feeds), _pytorch_step(graph, feeds)


def _session_step(graph: Graph, feeds: dict[str, Any]) -> Step:
    trainer, numbers = Session(gradients(graph, "loss", graph.weights)), itertools.count(1)
    weights = {name: x.copy() for name, x in graph.weights.items()}
    moments = {name: (np.zeros_like(x), np.zeros_like(x)) for name, x in weights.items()}

    def step() -> float:
        results, number = trainer.run({**feeds, **weights}), next(numbers)
        for name, x in weights.items():
            v, h = moments[name]
            ops.adam(RATE, number, x, results[f"{name}.grad"], v, h, epsilon=EPSILON, out=(x, v, h))
        return float(results["loss"])

    return step


def _pytorch_step(graph: Graph, feeds: dict[str, Any]) -> Step:
    weights = {name: torch.tensor(x, requires_grad=True) for name, x in graph.weights.items()}
    optimizer = torch.optim.Adam(weights.values(), RATE, eps=EPSILON)
    # The exporter numbered the matrices, so they are found by the nodes that read them.
    for node in graph.nodes:
        if node.name.endswith("/MatMul") and node.inputs[1] in weights:
            name = node.name.strip("/").replace("/", ".").replace("MatMul", "weight")
            weights[name] = weights[node.inputs[1]]
    tensors = {name: torch.from_numpy(x) for name, x in feeds.items()}

    def step() -> float:
        logits = _bert(weights, tensors)[:, 0] @ weights["head"]
        return _descend(optimizer, functional.cross_entropy(logits, tensors["labels"]))

    return step


def _bert(weights: dict[str, Any], feeds: dict[str, Any]) -> Any:
    def dense(name: str, x: Any) -> Any:
        return functional.linear(x, weights[f"{name}.weight"].T, weights[f"{name}.bias"])

    def norm(name: str, x: Any) -> Any:
        gain, bias = (weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(x, gain.shape, gain, bias, 1e-12)

    def embedded(kind: str, ids: Any) -> Any:
        return functional.embedding(ids, weights[f"embeddings.{kind}_embeddings.weight"])

    ids, mask = feeds["input_ids"], feeds["attention_mask"].bool()[:, None, None]
    x = embedded("word", ids) + embedded("token_type", feeds["token_type_ids"])
    x = norm("embeddings", x + embedded("position", torch.arange(ids.shape[1])))
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        q, k, v = (
            dense(f"{layer}.attention.self.{part}", x).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for part in ("query", "key", "value")
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        x = norm(f"{layer}.attention.output", x + dense(f"{layer}.attention.output.dense", mixed))
        wide = functional.gelu(dense(f"{layer}.intermediate.dense", x))
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", wide))
    return x


CASES = {
    "defined op 256x128": partial(defined_op, 256, 128),
    "defined op 4096x256": partial(defined_op, 4096, 256),
    "new length": partial(never_repeating, "length"),
    "new epsilon": partial(never_repeating, "epsilon"),
    "scan of 1000 steps": partial(scanned, 1000),
    **{name: partial(built_in, name) for name in ("softmax", "max_pool", "lstm")},
    "MiniLM 8x32": partial(fine_tuning, 8, 32),
    "MiniLM 8x128": partial(fine_tuning, 8, 128),
}


def measure(name: str, rounds: int) -> None:
    ours, theirs = CASES[name]()
    for _ in range(3):  # the later losses agree only if the gradients and the updates do
        np.testing.assert_allclose(ours(), theirs(), rtol=5e-3)
    own, peer = compare({"opsreg": ours, "peer": theirs}, rounds).values()
    print(f"| {name} | {own * 1e3:.2f} | {peer * 1e3:.2f} | {own / peer:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"among {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for threads in arguments.threads:
        opsreg.set_num_threads(threads)
        torch.set_num_threads(threads)
        print(f"\n{threads} thread(s)\n\n| step | opsreg, ms | PyTorch, ms | ratio |")
        print("|---|---|---|---|")
        for name in arguments.cases or CASES:
            measure(name, arguments.rounds)


if __name__ == "__main__":
    main()

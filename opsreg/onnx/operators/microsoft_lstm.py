"""com.microsoft's DynamicQuantizeLSTM, which rounds its input and each state to 8 bits.

A state's scale depends on the whole batch at that step, so the layer is a Scan and not an `lstm`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.nn.recurrent_steps import ACTIVATIONS
from opsreg.core.dtypes import BOOL, FLOAT32
from opsreg.core.errors import Mismatch
from opsreg.core.spec import TensorSpec
from opsreg.graph.constructs.bodies import Body
from opsreg.graph.constructs.control import Scan
from opsreg.graph.draft import Draft
from opsreg.onnx.contrib import contrib, not_implemented
from opsreg.onnx.converters import OnnxNode
from opsreg.onnx.operators.microsoft import positions_along
from opsreg.onnx.operators.microsoft_quantized import dynamic_product

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(node: OnnxNode, directions: int) -> list[Callable[[Any], Any]]:
    """Three for each direction. They take their parameters in turn."""
    names = node["activations"] or ("Sigmoid", "Tanh", "Tanh") * directions
    if len(names) != 3 * directions:
        raise Mismatch("activations", "3 for each direction", names)
    unused, functions = (iter(node["activation_alpha"]), iter(node["activation_beta"])), []
    for name in names:
        if name.lower() not in ACTIVATIONS:
            raise not_implemented(node, f"the activation {name!r}")
        function, defaults = ACTIVATIONS[name.lower()]
        functions.append(partial(function, *map(next, unused, defaults)))
    return [*functions]


def _step(node: OnnxNode, activations: list[Any], captured: list[Any]) -> Body:
    """From h, c, the inputs' share and which sequences go on, to h and c as state and to stack."""
    draft = Draft(node.draft.registry)
    h, c, share = (draft.input(name, TensorSpec((None, None), FLOAT32)) for name in "hcx")
    active = draft.input("active", TensorSpec((None, 1), BOOL))
    codes, scale, zero, *peepholes = (draft.input(draft.fresh("w"), x.spec) for x in captured)
    gate, candidate, output = activations
    i, o, f, g = ops.split(share + dynamic_product(h, codes, scale, zero), parts=4, axis=-1)

    def clipped(sums: Any, peephole: int | None = None, cell: Any = None) -> Any:
        sums = sums + peepholes[peephole] * cell if peepholes and peephole is not None else sums
        return sums if node["clip"] == np.inf else ops.clip(sums, -node["clip"], node["clip"])

    admit = gate(clipped(i, 0, c))
    keep = 1 - admit if node["input_forget"] else gate(clipped(f, 2, c))
    c = keep * c + admit * candidate(clipped(g))
    h = ops.select(active, gate(clipped(o, 1, c)) * output(c), 0.0)
    return Body(draft.graph([h.name, c.name] * 2), len(captured), (None,) * 4)


def _direction(node: OnnxNode, index: int, x: Any, lengths: Any, activations: list[Any]) -> Any:
    """y and the last h and c. A sequence of length 0 ends in zeros."""
    own = (each and each[index] for each in node.inputs[1:4] + node.inputs[5:])
    w, r, bias, h, c, peepholes, w_scale, w_zero, r_scale, r_zero = own
    shares = dynamic_product(x, w, w_scale, w_zero)
    if bias is not None:
        shares = shares + ops.add(*ops.split(bias, parts=2))
    shape = ops.concat(ops.shape_of(lengths), ops.shape_of(r, end=1))
    h, c = (ops.fill(shape, np.float32(0)) if each is None else each for each in (h, c))
    captured = [r, r_scale, r_zero, *(() if peepholes is None else ops.split(peepholes, parts=3))]
    steps, lengths = positions_along(x, 0)[:, None, None], lengths[:, None]
    scan = Scan(_step(node, activations, captured), (0, 0), (0, 0), (0, 0), (0, 0))
    _, _, y, cells = node.draft.construct(scan, [h, c, shares, steps < lengths, *captured], 4)
    lasts = (ops.select(steps == lengths - 1, each, 0.0) for each in (y, cells))
    return y, *(ops.reduce_sum(each, axes=(0,)) for each in lasts)


@contrib(
    "DynamicQuantizeLSTM",
    "X W R B? sequence_lens? initial_h? initial_c? P? W_scale W_zero_point R_scale R_zero_point",
    direction="forward",
    hidden_size=0,
    activations=(),
    activation_alpha=(),
    activation_beta=(),
    clip=np.inf,
    input_forget=0,
)
def dynamic_quantize_lstm(node: OnnxNode) -> Any:
    x, _, r, _, lengths = node.inputs[:5]
    backwards = _BACKWARDS.get(node["direction"], [])
    if len(backwards) != r.size(0):
        raise Mismatch("direction", f"one with {r.size(0)} directions, as R has", node["direction"])
    activations = _activations(node, len(backwards))
    count, batch = ops.shape_of(x)[0], ops.shape_of(x, start=1, end=2)
    lengths = ops.fill(batch, count) if lengths is None else lengths.astype("int64")
    fits = (lengths >= 0) & (lengths <= count)
    lengths = ops.ensure(lengths, fits, argument="sequence_lens", expected="steps of X")
    # Steps past the longest sequence have no part in the scale of x.
    x = ops.select(positions_along(x, 0)[:, None, None] < ops.reduce_max(lengths), x, 0.0)
    results = []
    for index, is_backward in enumerate(backwards):
        steps = ops.reverse_sequence(x, lengths) if is_backward else x
        y, h, c = _direction(node, index, steps, lengths, activations[3 * index :][:3])
        results.append((ops.reverse_sequence(y, lengths) if is_backward else y, h, c))
    return [ops.stack(*parts, axis=-3) for parts in zip(*results, strict=True)]

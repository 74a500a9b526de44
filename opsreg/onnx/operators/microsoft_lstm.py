"""com.microsoft's DynamicQuantizeLSTM, which rounds its input and each state to 8 bits.

A state's scale depends on the whole batch at that step, so the layer is a Scan and not an `lstm`.
"""

from typing import Any

import numpy as np

from opsreg import ops
from opsreg.catalogue.nn.recurrent_steps import ACTIVATIONS, Cell
from opsreg.core.dtypes import BOOL, FLOAT32
from opsreg.core.errors import Mismatch
from opsreg.core.spec import TensorSpec
from opsreg.graph.constructs.bodies import Body
from opsreg.graph.constructs.control import Scan
from opsreg.graph.draft import Draft
from opsreg.onnx.contrib import contrib
from opsreg.onnx.converters import OnnxNode
from opsreg.onnx.operators.microsoft import positions_along
from opsreg.onnx.operators.microsoft_quantized import dynamic_product

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _cells(node: OnnxNode, directions: int) -> list[Cell]:
    """The arithmetic of each direction's gates, which is that of `lstm`."""
    names = [x.lower() for x in node["activations"] or ("Sigmoid", "Tanh", "Tanh") * directions]
    if len(names) != 3 * directions or not set(names) <= ACTIVATIONS.keys():
        expected = f"3 for each direction, among {', '.join(ACTIVATIONS)}"
        raise Mismatch("activations", expected, node["activations"])
    clip = None if node["clip"] == np.inf else node["clip"]
    parameters = {"alphas": node["activation_alpha"], "betas": node["activation_beta"]}
    options = {**node.attributes, **parameters, "activations": names, "clip": clip}
    return [Cell.of("lstm", index, options) for index in range(directions)]


def _step(node: OnnxNode, cell: Cell, captured: list[Any]) -> Body:
    """From h, c, the inputs' share and which sequences go on, to h and c as state and to stack."""
    draft = Draft(node.draft.registry)
    h, c, share = (draft.input(name, TensorSpec((None, None), FLOAT32)) for name in "hcx")
    active = draft.input("active", TensorSpec((None, 1), BOOL))
    codes, scale, zero, *peepholes = (draft.input(draft.fresh("w"), x.spec) for x in captured)
    sums = ops.split(share + dynamic_product(h, codes, scale, zero), parts=4, axis=-1)
    h, c = cell.step(sums, peepholes, (h, c))
    h = ops.select(active, h, 0.0)
    return Body(draft.graph([h.name, c.name] * 2), len(captured), (None,) * 4)


def _direction(node: OnnxNode, index: int, x: Any, lengths: Any, cell: Cell) -> Any:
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
    scan = Scan(_step(node, cell, captured), (0, 0), (0, 0), (0, 0), (0, 0))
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
    cells = _cells(node, len(backwards))
    count, batch = ops.shape_of(x)[0], ops.shape_of(x, start=1, end=2)
    lengths = ops.fill(batch, count) if lengths is None else lengths.astype("int64")
    fits = (lengths >= 0) & (lengths <= count)
    lengths = ops.ensure(lengths, fits, argument="sequence_lens", expected="steps of X")
    # Steps past the longest sequence have no part in the scale of x.
    x = ops.select(positions_along(x, 0)[:, None, None] < ops.reduce_max(lengths), x, 0.0)
    results = []
    for index, is_backward in enumerate(backwards):
        steps = ops.reverse_sequence(x, lengths) if is_backward else x
        y, h, c = _direction(node, index, steps, lengths, cells[index])
        results.append((ops.reverse_sequence(y, lengths) if is_backward else y, h, c))
    return [ops.stack(*parts, axis=-3) for parts in zip(*results, strict=True)]

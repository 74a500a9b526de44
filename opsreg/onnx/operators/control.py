"""Control flow, sequences and optionals, which are constructs of the graph rather than ops."""

from collections.abc import Sequence

import attrs

from opsreg.core.dtypes import FLOAT32
from opsreg.core.errors import Mismatch
from opsreg.graph.constructs import sequences
from opsreg.graph.constructs.control import BatchedScan, If, Iteration, Loop, Scan, SequenceMap
from opsreg.onnx.converters import OnnxNode, Value, converts, dtype_of


def _iterated(node: OnnxNode, construct: Iteration, inputs: int, states: int) -> Sequence[Value]:
    """The body has this many inputs, and an output for each of `states` at least."""
    construct.body.require(inputs, range(states, 2**31))
    operands = [*node.inputs, *node["body"][1]]
    return node.draft.construct(construct, operands, construct.output_count)


@converts("If")
def if_(node: OnnxNode) -> Sequence[Value]:
    (then, first), (otherwise, second) = node["then_branch"], node["else_branch"]
    for branch in (then, otherwise):
        branch.require(0, range(node.output_count, node.output_count + 1))
    inputs = [*node.inputs, *first, *second]
    return node.draft.construct(If(then, otherwise), inputs, node.output_count)


@converts("Loop")
def loop(node: OnnxNode) -> Sequence[Value]:
    return _iterated(node, Loop(node["body"][0]), len(node.inputs), len(node.inputs) - 1)


@converts("Scan", since=8)
def scan(node: OnnxNode) -> Sequence[Value]:
    body, is_batched = node["body"][0], node.opset == 8
    arity, scanned = len(node.inputs) - is_batched, node["num_scan_inputs"]
    if not 1 <= scanned <= arity:
        raise Mismatch("num_scan_inputs", f"1 to {arity}", scanned)
    stacked = max(0, len(body.graph.outputs) - (arity - scanned))

    def one_each(attribute: str, count: int) -> tuple[int, ...]:
        values: tuple[int, ...] = node.get(attribute, (0,) * count)
        if len(values) != count:
            raise Mismatch(attribute, f"{count} values", values)
        return values

    construct = (BatchedScan if is_batched else Scan)(
        body,
        one_each("scan_input_axes", scanned),
        one_each("directions" if is_batched else "scan_input_directions", scanned),
        one_each("scan_output_axes", stacked),
        one_each("scan_output_directions", stacked),
    )
    return _iterated(node, construct, arity, arity - scanned)


@converts("SequenceMap")
def sequence_map(node: OnnxNode) -> Sequence[Value]:
    return _iterated(node, SequenceMap(node["body"][0]), len(node.inputs), 1)


@converts("SequenceEmpty")
def sequence_empty(node: OnnxNode) -> Sequence[Value]:
    dtype = FLOAT32 if node["dtype"] is None else dtype_of(node["dtype"])
    return node.draft.construct(sequences.SequenceEmpty(dtype), [])


@converts(
    "ConcatFromSequence",
    "Optional",
    "OptionalGetElement",
    "OptionalHasElement",
    "SequenceAt",
    "SequenceConstruct",
    "SequenceErase",
    "SequenceInsert",
    "SequenceLength",
    "SplitToSequence",
)
def operation(node: OnnxNode) -> Sequence[Value]:
    kind = getattr(sequences, node.op_type)
    construct = kind(*(node[field.name] for field in attrs.fields(kind)))
    return node.draft.construct(construct, node.inputs)

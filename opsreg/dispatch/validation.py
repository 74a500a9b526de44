"""Checks a call and infers its outputs, from specs alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from opsreg.core.errors import Mismatch, OpError, Undecided
from opsreg.core.kernel import Call
from opsreg.core.opdef import OpDef
from opsreg.core.spec import TensorSpec


def resolve(op: OpDef, specs: Sequence[TensorSpec | None], attributes: Mapping[str, Any]) -> Call:
    """The checked call for arranged inputs and bound attributes.

    Raises `Undecided` if the outputs' ranks depend on contents that are not known yet.
    """
    for part, spec in zip(op.input_slots(len(specs)), specs, strict=True):
        if spec is not None and spec.dtype not in part.dtypes:
            expected = f"a dtype among {part.dtypes}"
            raise Mismatch(part.name, expected, spec.dtype).within(op.name, "dtype")
    arguments = {**op.by_input_name(specs), **attributes}
    for constraint in op.constraints:
        try:
            constraint.check(arguments)
        except Mismatch as mismatch:
            raise mismatch.within(op.name, constraint.name) from None
        except Undecided:
            continue
    return Call(op, tuple(specs), attributes, _infer(op, arguments))


def _infer(op: OpDef, arguments: Mapping[str, Any]) -> tuple[TensorSpec, ...]:
    try:
        inferred = op.infer(arguments)
    except Mismatch as mismatch:
        raise mismatch.within(op.name, "shape_rule") from None
    except Undecided as error:
        raise Undecided(f"{op.name}: {error}", op=op.name) from None
    outputs = tuple(inferred) if isinstance(inferred, tuple | list) else (inferred,)
    fewest, most = op.output_count
    in_range = fewest <= len(outputs) <= (most or len(outputs))
    if not in_range or not all(isinstance(spec, TensorSpec) for spec in outputs):
        raise OpError(
            f"{op.name}: its shape rule must give a TensorSpec for each output, got {inferred!r}",
            op=op.name,
        )
    return outputs

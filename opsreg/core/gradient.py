"""The declaration of `NAME_bp`, derived from that of `NAME`."""

from collections.abc import Sequence
from typing import Any

import attrs

from opsreg.core.dtypes import FLOATS
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.opdef import Constraint, Input, OpDef, Output, Rule, Traceable, as_tuple
from opsreg.core.rules import shapes_differ
from opsreg.core.spec import TensorSpec


def differentiable_inputs(op: OpDef) -> list[Input]:
    """The inputs that `op`'s gradient op gives a gradient for, in the order of its outputs."""
    return [
        part
        for part in op.inputs
        if not part.host and any(name in part.dtypes for name in FLOATS.names)
    ]


def gradient_op(forward: OpDef, synonyms: Sequence[str], formula: Traceable | None) -> OpDef:
    """It takes the forward inputs and then `g`, the upstream gradient of the first output."""
    g = Input("g", FLOATS, "The upstream gradient.", variadic=forward.outputs[0].variadic)
    wanted = differentiable_inputs(forward)
    if not wanted:
        message = f"cannot declare {forward.name!r}: a gradient needs an input that can be a float"
        raise OpError(message, op=forward.name)
    reusable = (*forward.outputs[0].overwrites, "g") if forward.outputs[0].overwrites else ()
    outputs = [
        Output(f"d{part.name}", optional=part.optional, variadic=part.variadic) for part in wanted
    ]
    outputs[0] = attrs.evolve(outputs[0], overwrites=reusable)
    return attrs.evolve(
        forward,
        name=f"{forward.name}_bp",
        doc=f"The gradient of `{forward.name}`.",
        synonyms=tuple(synonyms),
        inputs=(*forward.inputs, g),
        outputs=tuple(outputs),
        constraints=(*forward.constraints, _g_matches_output(forward)),
        infer=_gradient_specs(forward, wanted),
        samples=(),
        gradient=None,
        gradient_of=forward.name,
        formula=formula,
        reads_out=None,
    )


def _forward_outputs(forward: OpDef, arguments: dict[str, Any]) -> tuple[TensorSpec, ...]:
    outputs = as_tuple(forward.infer(arguments))
    return outputs if forward.outputs[0].variadic else outputs[:1]


def _g_matches_output(forward: OpDef) -> Constraint:
    def check(g: Any, **arguments: Any) -> None:
        expected = [spec.shape for spec in _forward_outputs(forward, arguments)]
        actual = [spec.shape for spec in as_tuple(g)]
        if len(expected) != len(actual) or any(map(shapes_differ, expected, actual)):
            raise Mismatch(
                "g",
                f"the output's shape {', '.join(map(str, expected))}",
                f"shape {', '.join(map(str, actual))}",
            )

    return Constraint("g_shape", f"g has the shape of {forward.name}'s output.", Rule(check))


def _gradient_specs(forward: OpDef, wanted: Sequence[Input]) -> Rule:
    def infer(g: Any, **arguments: Any) -> list[TensorSpec]:
        """A gradient is like its input. That of an integer input has the output's float dtype."""
        specs = [spec for part in wanted for spec in as_tuple(arguments[part.name]) if spec]
        candidates = (*_forward_outputs(forward, arguments), *as_tuple(g))
        fallback = next(spec.dtype for spec in candidates if spec.dtype in FLOATS)
        return [
            TensorSpec(spec.shape, spec.dtype if spec.dtype in FLOATS else fallback)
            for spec in specs
        ]

    return Rule(infer)

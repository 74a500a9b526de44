"""A formula's call, in the terms that every backend needs."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from opsreg.core.dtypes import FLOATS, Array, DType, compute_dtype
from opsreg.core.gradient import differentiable_inputs
from opsreg.core.kernel import Call
from opsreg.core.rules import broadcast_shapes
from opsreg.core.spec import sizes_of
from opsreg.formula.expr import Expr


@attrs.frozen
class Operand:
    dtype: DType
    shape: tuple[int, ...]
    """The shape that the caller sees."""
    aligned: tuple[int, ...]
    """The same elements in a shape that broadcasts to that of the loop."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@attrs.frozen(eq=False)
class Elementwise:
    """Expressions to evaluate at each index of `shape`.

    An output that is smaller than `shape` is the sum over the axes that it is broadcast along,
    which is what the gradient of a broadcast input is.
    """

    expressions: tuple[Expr, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    scalars: tuple[float, ...]
    """The attributes' values, rounded to `dtype` so that every kernel has the same kinks."""
    shape: tuple[int, ...]
    dtype: DType
    """The dtype to compute in."""

    @classmethod
    def of(cls, call: Call) -> "Elementwise":
        op = call.op
        assert op.formula is not None
        shapes = op.align(call.arguments) if op.align else {}
        inputs = {
            part.name: Operand(spec.dtype, sizes_of(spec), shapes.get(part.name, spec.shape))
            for part, spec in zip(op.inputs, call.inputs, strict=True)
        }
        shape: Any = broadcast_shapes(*(operand.aligned for operand in inputs.values()))
        if op.gradient_of:
            aligned = [inputs[part.name].aligned for part in differentiable_inputs(op)]
        else:
            aligned = [shape] * len(call.outputs)
        dtype = compute_dtype(*(spec.dtype for spec in call.inputs))
        with np.errstate(over="ignore"):
            scalars = np.array([call.attributes[name] for name in op.formula.scalars], dtype)
        return cls(
            expressions=op.formula.trace(call.attributes),
            inputs=tuple(inputs.values()),
            outputs=tuple(
                Operand(spec.dtype, sizes_of(spec), each)
                for spec, each in zip(call.outputs, aligned, strict=True)
            ),
            scalars=tuple(scalars.tolist()),
            shape=shape,
            dtype=dtype,
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def all_floats(self) -> bool:
        return all(operand.dtype in FLOATS for operand in (*self.inputs, *self.outputs))

    def is_summed(self, output: Operand) -> bool:
        return output.shape != self.shape

    @property
    def leader(self) -> int:
        """Which operand to walk in the order of its memory: an output if one is whole."""
        for position, output in enumerate(self.outputs, len(self.inputs)):
            if not self.is_summed(output):
                return position
        return max(range(len(self.inputs)), key=lambda position: self.inputs[position].size)

    def align(self, arrays: Sequence[Array]) -> list[Array]:
        return [
            array if operand.shape == operand.aligned else array.reshape(operand.aligned)
            for array, operand in zip(arrays, self.inputs, strict=True)
        ]

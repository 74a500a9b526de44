"""One step of each recurrent layer, with the function that takes a gradient back through it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from opsreg.core.dtypes import Array

States: TypeAlias = tuple[Array, ...]
"""h, and then an LSTM's c."""
Back: TypeAlias = Callable[..., tuple[Array, States]]
"""From the gradients of a step's new states to those of W x and of the old states."""


class _Function(NamedTuple):
    value: Callable[..., Array]
    """Of xp, the alpha and beta if it has them, and x."""
    slope: Callable[..., Array]
    """Of the same, and then the value."""
    defaults: tuple[float, ...] = ()


# Slopes such as 1 - y * y would lose their digits where a gate saturates.
_FUNCTIONS = {
    "sigmoid": _Function(lambda xp, x: 1 / (1 + xp.exp(-x)), lambda xp, x, y: y / (1 + xp.exp(x))),
    "tanh": _Function(lambda xp, x: xp.tanh(x), lambda xp, x, y: 1 / xp.cosh(x) ** 2),
    "relu": _Function(lambda xp, x: xp.maximum(x, 0), lambda xp, x, y: x > 0),
    "softsign": _Function(
        lambda xp, x: xp.where(xp.isinf(x), xp.sign(x), x / (1 + abs(x))),
        lambda xp, x, y: (1 + abs(x)) ** -2,
    ),
    "softplus": _Function(
        lambda xp, x: xp.maximum(x, 0) + xp.log1p(xp.exp(-abs(x))),
        lambda xp, x, y: -xp.expm1(-y),
    ),
    "leakyrelu": _Function(
        lambda xp, a, x: xp.where(x < 0, a * x, x),
        lambda xp, a, x, y: xp.where(x > 0, 1, xp.full_like(x, a)),
        (0.01,),
    ),
    "thresholdedrelu": _Function(
        lambda xp, a, x: xp.where(x < a, 0, x), lambda xp, a, x, y: x >= a, (1.0,)
    ),
    "elu": _Function(
        lambda xp, a, x: xp.where(x < 0, a * xp.expm1(x), x),
        lambda xp, a, x, y: xp.where(x > 0, 1, a * xp.exp(x)),
        (1.0,),
    ),
    "affine": _Function(lambda xp, a, b, x: a * x + b, lambda xp, a, b, x, y: a, (1.0, 0.0)),
    "scaledtanh": _Function(
        lambda xp, a, b, x: a * xp.tanh(b * x),
        lambda xp, a, b, x, y: a * b / xp.cosh(b * x) ** 2,
        (1.0, 1.0),
    ),
    "hardsigmoid": _Function(
        lambda xp, a, b, x: xp.minimum(xp.maximum(a * x + b, 0), 1),
        lambda xp, a, b, x, y: xp.where((y > 0) & (y < 1), xp.full_like(x, a), 0),
        (0.2, 0.5),
    ),
}


class Activation(NamedTuple):
    xp: Any
    function: _Function
    parameters: tuple[float, ...]
    clip: float | None = None

    def _clipped(self, x: Array) -> Array:
        return (
            x if self.clip is None else self.xp.minimum(self.xp.maximum(x, -self.clip), self.clip)
        )

    def __call__(self, x: Array) -> Array:
        return self.function.value(self.xp, *self.parameters, self._clipped(x))

    def back(self, g: Array, x: Array, y: Array) -> Array:
        d = g * self.function.slope(self.xp, *self.parameters, self._clipped(x), y)
        return d if self.clip is None else self.xp.where(abs(x) > self.clip, 0, d)


def activations_named(
    xp: Any, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    unused = iter(alphas), iter(betas)
    return [
        Activation(xp, function, tuple(map(next, unused, function.defaults)))
        for function in map(_FUNCTIONS.__getitem__, names)
    ]


class Cell:
    """A layer's step in one direction."""

    def __init__(
        self,
        xp: Any,
        recurrence: Array,
        bias: Array,
        functions: Sequence[Activation],
        clip: float | None,
    ) -> None:
        """`bias` is the recurrence's."""
        self.xp, self.recurrence, self.bias, self.output = xp, recurrence, bias, functions[-1]
        self.gate, self.candidate = (
            functions[i % len(functions)]._replace(clip=clip) for i in (0, 1)
        )
        self.products: dict[range, list[tuple[Array, Array]]] = defaultdict(list)
        """For some rows of R, each product with them that was gone back through: its gradient, and
        the other factor. R's gradient is then one large product."""

    def step(self, inputs: Array, states: States) -> tuple[States, Back]:
        """`inputs` is W x plus its bias, and may be overwritten."""
        raise NotImplementedError

    def recalled(self, h: Array, rows: slice = slice(None)) -> Array:
        """R h plus its bias, for some of the gates' rows."""
        product = self.xp.matmul(h, self.recurrence[rows].T)
        product += self.bias[rows]
        return product

    def recalled_back(self, d: Array, h: Array, rows: slice = slice(None)) -> Array:
        self.products[range(len(self.recurrence))[rows]].append((d, h))
        return self.xp.matmul(d, self.recurrence[rows])


class ElmanCell(Cell):
    def step(self, inputs: Array, states: States) -> tuple[States, Back]:
        (h,) = states
        inputs += self.recalled(h)
        following = self.gate(inputs)

        def back(dh: Array) -> tuple[Array, States]:
            d = self.gate.back(dh, inputs, following)
            return d, (self.recalled_back(d, h),)

        return (following,), back


class GruCell(Cell):
    def __init__(self, *arguments: Any, linear_before_reset: bool) -> None:
        super().__init__(*arguments)
        self.linear_before_reset = linear_before_reset

    def step(self, inputs: Array, states: States) -> tuple[States, Back]:
        (h,), join = states, partial(self.xp.concatenate, axis=1)
        size = h.shape[1]
        first, last = slice(2 * size), slice(2 * size, None)
        gate_sums, candidate_sums = inputs[:, first], inputs[:, last]
        gate_sums += self.recalled(h, first)
        gates = self.gate(gate_sums)
        update, reset = gates[:, :size], gates[:, size:]
        if self.linear_before_reset:
            resettable = self.recalled(h, last)
            candidate_sums += reset * resettable
        else:
            resettable = h
            candidate_sums += self.recalled(reset * h, last)
        candidate = self.candidate(candidate_sums)

        def back(dh: Array) -> tuple[Array, States]:
            dcandidate = self.candidate.back(dh * (1 - update), candidate_sums, candidate)
            if self.linear_before_reset:
                dproduct, dold = dcandidate, self.recalled_back(dcandidate * reset, h, last)
            else:
                dproduct = self.recalled_back(dcandidate, reset * h, last)
                dold = dproduct * reset
            dgates = join([dh * (h - candidate), dproduct * resettable])
            dgates = self.gate.back(dgates, gate_sums, gates)
            dold += dh * update + self.recalled_back(dgates, h, first)
            return join([dgates, dcandidate]), (dold,)

        return ((1 - update) * candidate + update * h,), back


class LstmCell(Cell):
    def __init__(
        self,
        *arguments: Any,
        input_forget: bool,
        peepholes: Array | None,
        dpeepholes: Array | None,
    ) -> None:
        """Going back adds to `dpeepholes`."""
        super().__init__(*arguments)
        self.input_forget, self.peepholes, self.dpeepholes = input_forget, peepholes, dpeepholes

    def step(self, inputs: Array, states: States) -> tuple[States, Back]:
        h, old = states
        inputs += self.recalled(h)
        sums = inputs.reshape(len(h), 4, h.shape[1]).swapaxes(0, 1)
        peeks = None if self.peepholes is None else self.peepholes.reshape(3, 1, h.shape[1])
        if peeks is None:
            admit, emit, keep = self.gate(sums[:3])
        else:
            sums[::2] += peeks[::2] * old
            admit, keep = self.gate(sums[::2])
        keep = 1 - admit if self.input_forget else keep
        candidate = self.candidate(sums[3])
        c = keep * old + admit * candidate
        if peeks is not None:
            sums[1] += peeks[1] * c
            emit = self.gate(sums[1])
        shown = self.output(c)

        def back(dh: Array, dc: Array) -> tuple[Array, States]:
            demit = self.gate.back(dh * shown, sums[1], emit)
            dc = dc + self.output.back(dh * emit, c, shown)
            if peeks is not None:
                dc += demit * peeks[1]
            if self.input_forget:
                dadmit, dkeep = dc * (candidate - old), self.xp.zeros_like(dc)
            else:
                dadmit, dkeep = dc * candidate, self.gate.back(dc * old, sums[2], keep)
            dadmit, dold = self.gate.back(dadmit, sums[0], admit), dc * keep
            if peeks is not None:
                dold += dadmit * peeks[0] + dkeep * peeks[2]
                terms = [dadmit * old, demit * c, dkeep * old]
                self.dpeepholes += self.xp.concatenate(terms, axis=1).sum(axis=0)
            dcandidate = self.candidate.back(dc * admit, sums[3], candidate)
            d = self.xp.concatenate([dadmit, demit, dkeep, dcandidate], axis=1)
            return d, (self.recalled_back(d, h), dold)

        return (emit * shown, c), back

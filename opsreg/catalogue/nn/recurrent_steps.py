"""Recurrent layers as a `scan` of plainer ops, from which their higher gradients are derived."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from opsreg import ops
from opsreg.catalogue.composing import Tensor, filled, move_axis, positions, scan
from opsreg.core.dtypes import compute_dtype, promote
from opsreg.core.registry import BUILTINS, lookup

Tensors: TypeAlias = Sequence[Tensor]
_ACTIVATION_COUNTS = {"rnn": 1, "gru": 2, "lstm": 3}


def _own(op: str, *inputs: Any, **attributes: Any) -> Tensor:
    """A call of the built-in op, even within a formula and where a user's has taken its name."""
    return lookup(BUILTINS, op)(*inputs, **attributes)


ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    **{x: (partial(_own, x), ()) for x in ("sigmoid", "tanh", "relu", "softsign", "softplus")},
    "leakyrelu": (lambda a, x: _own("select", x > 0, x, a * x), (0.01,)),
    "thresholdedrelu": (lambda a, x: _own("select", x < a, 0, x), (1.0,)),
    "elu": (lambda a, x: _own("elu", x, alpha=a), (1.0,)),
    "affine": (lambda a, b, x: a * x + b, (1.0, 0.0)),
    "scaledtanh": (lambda a, b, x: a * _own("tanh", b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda a, b, x: _own("clip", a * x + b, 0, 1), (0.2, 0.5)),
}
"""Each function takes its alpha and beta first, if it has them. Their defaults follow it."""


class Cell(NamedTuple):
    """What a step does after its products. It serves the definition, and the kernels' formulas."""

    op: str
    activations: tuple[tuple[str, tuple[float, ...]], ...]
    """The name and the parameters of each."""
    clip: float | None
    input_forget: bool
    linear_before_reset: bool

    @classmethod
    def of(cls, op: str, direction: int, options: Mapping[str, Any]) -> "Cell":
        unused, each = (iter(options["alphas"]), iter(options["betas"])), _ACTIVATION_COUNTS[op]
        named = [(x, tuple(map(next, unused, ACTIVATIONS[x][1]))) for x in options["activations"]]
        flags = options.get("input_forget", False), options.get("linear_before_reset", False)
        return cls(op, tuple(named[-each:] if direction else named[:each]), options["clip"], *flags)

    def _activated(self, index: int, x: Tensor) -> Tensor:
        """An LSTM's c, which is the third, is not clipped."""
        name, parameters = self.activations[index]
        if self.clip is not None and index < 2:
            x = _own("clip", x, -self.clip, self.clip)
        return ACTIVATIONS[name][0](*parameters, x)

    def reset(self, gate_sum: Tensor, x: Tensor) -> Tensor:
        return self._activated(0, gate_sum) * x

    def step(self, sums: Tensors, peepholes: Tensors, states: Tensors) -> tuple[Tensor, ...]:
        """The next states, from W x + R h + bias for each gate.

        With linear_before_reset, a GRU's candidate comes in two parts: that of h, then that of x.
        """
        if self.op == "rnn":
            return (self._activated(0, sums[0]),)
        if self.op == "gru":
            update, candidate = self._activated(0, sums[0]), sums[-1]
            if self.linear_before_reset:
                candidate = candidate + self.reset(sums[1], sums[2])
            return ((1 - update) * self._activated(1, candidate) + update * states[0],)

        def gate(index: int, c: Tensor) -> Tensor:
            own = sums[index]
            return self._activated(0, own + peepholes[index] * c if peepholes else own)

        admit = gate(0, states[1])
        keep = 1 - admit if self.input_forget else gate(2, states[1])
        c = keep * states[1] + admit * self._activated(1, sums[3])
        return gate(1, c) * self._activated(2, c), c


def blocks(x: Tensor, count: int, size: int) -> list[Tensor]:
    """The parts of the last axis that belong to each gate."""
    return [] if x is None else [x[..., at * size : (at + 1) * size] for at in range(count)]


def _advanced(cell: Cell, parts: Tensors, inputs: Tensor, *states: Tensor) -> tuple[Tensor, ...]:
    """The next states, from W x plus its bias."""
    (recurrence, bias, peepholes), h = parts, states[0]
    size = recurrence.shape[1]

    def recalled(h: Tensor, rows: slice = slice(None)) -> Tensor:
        product = ops.matmul(h, recurrence[rows], transpose_y=True)
        return product if bias is None else product + bias[rows]

    if cell.op != "gru":
        sums = inputs + recalled(h)
        gates = [sums] if cell.op == "rnn" else blocks(sums, 4, size)
        return cell.step(gates, blocks(peepholes, 3, size), states)
    first, last = slice(2 * size), slice(2 * size, None)
    gates = blocks(inputs[:, first] + recalled(h, first), 2, size)
    if cell.linear_before_reset:
        return cell.step([*gates, recalled(h, last), inputs[:, last]], [], states)
    candidate = inputs[:, last] + recalled(cell.reset(gates[1], h), last)
    return cell.step([*gates, candidate], [], states)


def _scanned(
    advance: Any, inputs: Tensor, active: Tensor, initial: Sequence[Tensor], reverse: bool
) -> list[Tensor]:
    """y and the last states. A step that is not active leaves the states as they are."""

    def step(states: tuple[Tensor, ...], now: tuple[Tensor, Tensor]) -> tuple[Any, Tensor]:
        sums, is_active = now
        following = advance(sums, *states)
        if is_active is None:
            return following, following[0]
        kept = map(partial(ops.select, is_active), following, states)
        return tuple(kept), ops.select(is_active, following[0], 0)

    last, y = scan(step, tuple(initial), (inputs, active), reverse=reverse)
    return [y, *last]


def _direction(
    op: str, index: int, x: Tensor, active: Tensor, *parts: Tensor, **options: Any
) -> list[Tensor]:
    """`parts` are the weights, the recurrence, the bias, and then the inputs after lengths."""
    weights, recurrence, bias, *initial = (
        None if part is None else part[index].astype(x.dtype) for part in parts
    )
    inputs, (rows, hidden) = ops.matmul(x, weights, transpose_y=True), parts[1].shape[1:]
    if bias is not None:
        inputs, bias = inputs + bias[:rows], bias[rows:]
    peepholes = initial.pop() if op == "lstm" else None
    advance = partial(_advanced, Cell.of(op, index, options), (recurrence, bias, peepholes))
    initial = [filled(x, [x.shape[1], hidden], 0) if h is None else h for h in initial]
    reverse = bool(index) or options["direction"] == "reverse"
    return _scanned(advance, inputs, active, initial, reverse)


def layer(op: str, x: Tensor, *inputs: Tensor, batch_first: bool, **options: Any) -> Any:
    weights, recurrence, bias, lengths, *later = inputs
    dtype, active = promote(x.dtype, weights.dtype, recurrence.dtype), None
    if batch_first:
        x = move_axis(x, 0, 1)
        later[:2] = [None if h is None else move_axis(h, 0, 1) for h in later[:2]]
    x = x.astype(compute_dtype(dtype))
    if lengths is not None:
        active = positions(x, x.shape[0])[:, None, None] < lengths[:, None]
        x = ops.select(active, x, 0)  # padding may hold anything, even NaN
    ways = [
        _direction(op, index, x, active, weights, recurrence, bias, *later, **options)
        for index in range(2 if options["direction"] == "bidirectional" else 1)
    ]
    y, *last = (ops.stack(*each, axis=-3) for each in zip(*ways, strict=True))
    if lengths is not None:
        last = [ops.select(lengths[:, None] > 0, h, 0) for h in last]
    return tuple(move_axis(z, -2, 0 if batch_first else -2).astype(dtype) for z in (y, *last))

"""Makes up the inputs of a model that its user did not give."""

import math
import numbers
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opsreg.conformance.reports.markup import printable
from opsreg.core.errors import Mismatch, OpError, suggestion
from opsreg.core.kernel import CPU
from opsreg.core.limits import require_size
from opsreg.core.spec import Shape, TensorSpec
from opsreg.graph.ir import Graph, describe, spec_of_array
from opsreg.graph.runtime.feeds import checked_feeds
from opsreg.graph.runtime.placement import moved

_HOW_TO_GIVE = "with --inputs FILE.npz (in Python, dims= and inputs=)."


def random_feeds(
    graph: Graph, given: Mapping[str, Any], dims: Mapping[str, int], limit: int, open_size: int = 1
) -> dict[str, Any]:
    """`given`, checked, and seeded random arrays for the other inputs that have no default.

    A named dimension takes its size from `given` or `dims`. Otherwise an open batch is 1, and any
    other size `open_size`. Integers are 0 or 1, which suits indices and masks, and a lone one is 1,
    which suits a length.
    """
    for argument, mapping in {"inputs": given, "dims": dims}.items():
        if not isinstance(mapping, Mapping):
            raise Mismatch(argument, "a dict by name", type(mapping).__name__)
    for name in given.keys() - graph.inputs:
        raise OpError(f"the model has no input named {name!r}.{suggestion(name, graph.inputs)}")
    feeds = {name: moved(x, CPU) for name, x in checked_feeds(given, graph.specs).items()}
    known = _named_sizes(graph, feeds, dims)
    random = np.random.default_rng(0)
    for name in (name for name in graph.inputs if name not in feeds and name not in graph.defaults):
        spec = graph.specs[name]
        if not isinstance(spec, TensorSpec):
            problem = f"cannot make up the input {name!r}, which is {describe(spec)}"
            raise OpError(f"{problem}. Give it {_HOW_TO_GIVE}")
        shape = []
        for axis, dim in enumerate(spec.shape):
            usual = 1 if axis == 0 and spec.rank > 1 else open_size
            shape.append(dim if isinstance(dim, int) else known.get(dim and str(dim), usual))
        require_size(shape, spec.dtype, limit)
        if spec.dtype.kind in "biuO":
            integers = random.integers(math.prod(shape) == 1, 2, shape)
            feeds[name] = integers.astype(str if spec.dtype.hasobject else spec.dtype)
        else:
            feeds[name] = random.standard_normal(shape, np.float32).astype(spec.dtype, copy=False)
    return checked_feeds(feeds, graph.specs)


def _named_sizes(graph: Graph, feeds: Mapping[str, Any], dims: Mapping[str, int]) -> dict[Any, int]:
    shapes = {name: getattr(graph.specs[name], "shape", ()) for name in graph.inputs}
    names = _dimension_names(shapes.values())
    sizes = dict.fromkeys(_dimension_names(x[:1] for x in shapes.values() if len(x) > 1), 1)
    for name, size in dims.items():
        if name not in names or not isinstance(size, numbers.Integral) or int(size) < 0:
            raise Mismatch("dims", f"a size for a name in {names}", f"{name!r}: {size!r}")
        sizes[name] = int(size)
    for name in filter(shapes.get, feeds):
        pairs = zip(shapes[name], feeds[name].shape, strict=True)
        sizes.update({str(dim): size for dim, size in pairs if isinstance(dim, str)})
    return sizes


def _dimension_names(shapes: Iterable[Shape]) -> list[str]:
    return list(dict.fromkeys(str(dim) for x in shapes for dim in x if isinstance(dim, str)))


def with_advice(
    error: OpError, graph: Graph, feeds: Mapping[str, Any], suspects: Sequence[str]
) -> OpError:
    """The error, saying how to replace the random inputs that may have caused it."""
    if not suspects:
        return error
    made_up = ", ".join(f"{name} {describe(spec_of_array(feeds[name]))}" for name in suspects)
    named = _dimension_names(getattr(graph.specs[name], "shape", ()) for name in suspects)
    options = " ".join(f"--dim {shlex.quote(f'{dim}=SIZE')}" for dim in named)
    start = f"Choose their sizes with {options}, or give" if named else "Give"
    message = (
        f"{error}\nThe cause may be these random inputs: {made_up}. "
        f"{start} {', '.join(map(repr, suspects))} {_HOW_TO_GIVE}"
    )
    return OpError(
        printable(message), op=error.op, argument=error.argument, constraint=error.constraint
    )

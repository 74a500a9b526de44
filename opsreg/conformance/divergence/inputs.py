"""The feeds of a comparison."""

import numbers
import shlex
from collections.abc import Collection, Mapping
from typing import Any

import attrs
import numpy as np

from opsreg.conformance.divergence.parts import Values
from opsreg.conformance.reports.markup import printable
from opsreg.core.dtypes import FLOATS
from opsreg.core.errors import Mismatch, OpError, suggestion
from opsreg.core.kernel import CPU
from opsreg.core.spec import TensorSpec
from opsreg.graph.ir import Graph, describe, spec_of_array
from opsreg.graph.runtime.feeds import checked_feeds, random_feeds
from opsreg.graph.runtime.placement import moved

OPEN_SIZE = 32
"""For a dimension that the model leaves open. Along an axis of size 1, most faults do not show."""
_IN_PYTHON = "in Python, dims= and inputs="


def feeds_for(
    graph: Graph, given: Mapping[str, Any], dims: Mapping[str, int], limit: int
) -> dict[str, Any]:
    """`given`, checked, and seeded random arrays for the other inputs that have no default."""
    for argument, mapping in {"inputs": given, "dims": dims}.items():
        if not isinstance(mapping, Mapping):
            raise Mismatch(argument, "a dict by name", type(mapping).__name__)
    for name in given.keys() - graph.inputs:
        raise OpError(f"the model has no input named {name!r}.{suggestion(name, graph.inputs)}")
    specs = {n: spec for n in graph.inputs if isinstance(spec := graph.specs[n], TensorSpec)}
    sizes = {str(d): OPEN_SIZE for s in specs.values() for d in s.shape if isinstance(d, str)}
    for name, size in dims.items():
        if name not in sizes or not isinstance(size, numbers.Integral) or int(size) < 0:
            raise Mismatch("dims", f"sizes for names in {sorted(sizes)}", f"{name!r}: {size!r}")
    batches = (spec.shape[0] for spec in specs.values() if spec.rank > 1)
    sizes.update({str(dim): 1 for dim in batches if isinstance(dim, str)})
    sizes.update({name: int(size) for name, size in dims.items()})
    made_up = {name: _without_unnamed(spec) for name, spec in specs.items() if name not in given}
    for name in graph.inputs:
        if name not in (*specs, *given, *graph.defaults):
            problem = f"cannot make up the input {name!r}, which is {describe(graph.specs[name])}"
            raise OpError(f"{problem}. Give it with --inputs FILE.npz ({_IN_PYTHON}).")
    feeds = random_feeds(attrs.evolve(graph, specs={**graph.specs, **made_up}), given, sizes, limit)
    return {name: moved(feed, CPU) for name, feed in checked_feeds(feeds, graph.specs).items()}


def _without_unnamed(spec: TensorSpec) -> TensorSpec:
    sizes = [1 if axis == 0 and spec.rank > 1 else OPEN_SIZE for axis in range(spec.rank)]
    shape = [size if dim is None else dim for dim, size in zip(spec.shape, sizes, strict=True)]
    return TensorSpec(tuple(shape), spec.dtype)


def same_feeds(feeds: Values, graph: Graph) -> dict[str, Any]:
    """Those of the feeds that a second model takes, in its own float dtypes."""
    if missing := [name for name in graph.inputs if name not in {**feeds, **graph.defaults}]:
        raise Mismatch("against", f"a model whose inputs are among {list(feeds)}", missing)

    def converted(feed: Any, spec: Any) -> Any:
        are_floats = all(getattr(each, "dtype", "") in FLOATS for each in (feed, spec))
        with np.errstate(over="ignore"):
            return feed.astype(spec.dtype, copy=False) if are_floats else feed

    taken = {n: converted(feeds[n], graph.specs[n]) for n in graph.inputs if n in feeds}
    return checked_feeds(taken, graph.specs)


def with_advice(error: OpError, graph: Graph, feeds: Values, suspects: Collection[str]) -> OpError:
    """The error, saying how to replace the random inputs that may have caused it."""
    names = [name for name in feeds if name in suspects]
    if not names:
        return error
    made_up = ", ".join(f"{name} {describe(spec_of_array(feeds[name]))}" for name in names)
    dims = (getattr(graph.specs[name], "shape", ()) for name in names)
    named = dict.fromkeys(str(dim) for shape in dims for dim in shape if isinstance(dim, str))
    options = " ".join(f"--dim {shlex.quote(f'{dim}=SIZE')}" for dim in named)
    start = f"Choose their sizes with {options}, or give" if named else "Give"
    message = (
        f"{error}\nThe cause may be these random inputs: {made_up}. "
        f"{start} {', '.join(map(repr, names))} with --inputs FILE.npz ({_IN_PYTHON})."
    )
    return OpError(
        printable(message), op=error.op, argument=error.argument, constraint=error.constraint
    )

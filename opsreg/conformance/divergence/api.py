"""`diff`."""

import numbers
import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import attrs
import numpy as np
import onnx

from opsreg.conformance.divergence.drift import Side, follow
from opsreg.conformance.divergence.excerpts import Source
from opsreg.conformance.divergence.parts import Cutter, Engine, Values
from opsreg.conformance.divergence.replay import UNOPTIMIZED, Replay
from opsreg.conformance.divergence.results import Diff, Skip
from opsreg.conformance.divergence.steps import Step, StepFailed, node_steps
from opsreg.conformance.peers.backends import KNOWN_RUNTIMES, Prepare, load_backend
from opsreg.conformance.random_inputs import random_feeds, with_advice
from opsreg.core.dtypes import FLOATS
from opsreg.core.errors import Mismatch
from opsreg.core.registry import Registry
from opsreg.graph.ir import Graph
from opsreg.graph.runtime.context import MAX_TENSOR_BYTES
from opsreg.graph.runtime.feeds import checked_feeds
from opsreg.graph.runtime.session import parsed_device
from opsreg.onnx.loading import Model, graph_of, read_source

MODEL_TOLERANCE = 1e-4
"""Two models whose outputs are nearer than this differ by little more than float32's rounding."""
OPEN_SIZE = 32
"""For a dimension that the model leaves open. Along an axis of size 1, most faults do not show."""


def diff(
    model: Model,
    against: Model = "onnxruntime",
    *,
    inputs: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    device: str = "cpu",
    tolerance: float | None = None,
    registry: Registry | None = None,
    max_tensor_bytes: int = MAX_TENSOR_BYTES,
) -> Diff:
    """Run a model on two sides, and report how far their values drift and which nodes are wrong.

    One side is opsreg on `device`. The other is "onnxruntime", "onnx.reference", opsreg on another
    device ("cuda", "cuda:1", "cpu"), "unoptimized", which checks the optimiser, or a second model,
    whose values are matched by name.
    Inputs that are not given are random, and `dims` sets the sizes of their named dimensions.
    An output whose relative error exceeds `tolerance` fails. For two models it defaults to 1e-4.
    """
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise Mismatch("tolerance", "a number of 0 or more", repr(tolerance))
    ours = Engine(device, max_tensor_bytes, optimizes_bodies=against == UNOPTIMIZED)
    other = _other_side(against, ours)
    proto, path = read_source(model)
    graph = graph_of(proto, path, registry, max_tensor_bytes)
    given = {} if inputs is None else inputs
    feeds = random_feeds(graph, given, {} if dims is None else dims, max_tensor_bytes, OPEN_SIZE)
    made_up = tuple(name for name in feeds if name not in given)
    source = Source(proto, _with_inputs(graph, feeds), path)
    try:
        if other is None:
            result = _against_model(source, against, feeds, ours)
        else:
            result = _against_runtime(Replay(source, other[0], ours, other[1]), feeds)
    except StepFailed as failure:
        step, error = failure.args
        used = _inputs_of(step, source.graph)
        raise with_advice(error, graph, feeds, [x for x in made_up if x in used]) from None
    tolerance = result.tolerance if tolerance is None else float(tolerance)
    return attrs.evolve(result, tolerance=tolerance, random_inputs=made_up)


def _against_runtime(replay: Replay, feeds: Values) -> Diff:
    found = replay.steps(feeds)
    result = replay.run(found, feeds)
    steps = [each for each in found if isinstance(each, Step)]
    ours, theirs = (Side(steps, feeds, partial(replay.results, ours=x)) for x in (True, False))
    return attrs.evolve(result, **follow(ours, theirs, replay.source.graph.outputs))


def _against_model(source: Source, other: Model, feeds: Values, engine: Engine) -> Diff:
    proto, path = read_source(other)
    graph = graph_of(proto, path, source.graph.registry, engine.max_tensor_bytes)
    other_feeds = _same_feeds(feeds, graph)
    outputs = source.graph.outputs
    ours = _side(source.model, source.graph, feeds, engine)
    theirs = _side(proto, _with_inputs(graph, other_feeds), other_feeds, engine)
    shared = ours.names & theirs.names
    if shared.isdisjoint(outputs):
        expected = f"a model that computes one of {list(outputs)}"
        raise Mismatch("against", expected, list(graph.outputs))
    unmatched = [name for name in outputs if name not in shared and name not in feeds]
    skipped = (Skip(name, "output", "the other model has no such value") for name in unmatched)
    return Diff(
        (str(source.path or "the first model"), str(path or "the second model")),
        len(shared),
        (),
        tuple(skipped),
        tolerance=MODEL_TOLERANCE,
        of_two_models=True,
        **follow(ours, theirs, outputs),
    )


def _same_feeds(feeds: Values, graph: Graph) -> dict[str, Any]:
    """Those of the feeds that a second model takes, in its own float dtypes."""
    if missing := [name for name in graph.inputs if name not in {**feeds, **graph.defaults}]:
        raise Mismatch("against", f"a model whose inputs are among {list(feeds)}", missing)

    def converted(feed: Any, spec: Any) -> Any:
        are_floats = all(getattr(each, "dtype", "") in FLOATS for each in (feed, spec))
        with np.errstate(over="ignore"):
            return feed.astype(spec.dtype, copy=False) if are_floats else feed

    taken = {n: converted(feeds[n], graph.specs[n]) for n in graph.inputs if n in feeds}
    return checked_feeds(taken, graph.specs)


def _side(model: onnx.ModelProto, graph: Graph, feeds: Values, engine: Engine) -> Side:
    steps = [each for each in node_steps(model, graph) if isinstance(each, Step)]
    return Side(steps, feeds, lambda step, values: engine(step.plain, values))


def _inputs_of(step: Step, graph: Graph) -> set[str]:
    """The inputs that a step depends on. If it is the other model's, any of them may be."""
    if not all(name in graph.specs for name in step.plain.outputs):
        return set(graph.inputs)
    return set(Cutter(graph).part(step.plain.outputs, graph.inputs).inputs)


def _other_side(against: Model, ours: Engine) -> tuple[tuple[str, str], Engine | Prepare] | None:
    """What to call the two sides, and how to run the second. None if that is a second model."""
    own_device = parsed_device(ours.device)
    if isinstance(against, os.PathLike | bytes | onnx.ModelProto):
        return None
    if against == UNOPTIMIZED:
        return ("optimized", UNOPTIMIZED), attrs.evolve(ours, optimizes_bodies=False)
    if (name := str(against)) in KNOWN_RUNTIMES:
        return ("opsreg", name), load_backend(name, for_diff=True)
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        if name.endswith(".onnx") or os.path.exists(name):  # noqa: PTH110  (it never raises)
            return None
        expected = f"{', '.join(KNOWN_RUNTIMES)}, {UNOPTIMIZED}, a device or a model's file"
        raise Mismatch("against", expected, repr(against))
    if parsed_device(name) == own_device:
        raise Mismatch("against", f"another device than {ours.device!r}", repr(against))
    return (ours.device, name), attrs.evolve(ours, device=name)


def _with_inputs(graph: Graph, feeds: Values) -> Graph:
    """The inputs that are left to their defaults become constants."""
    unfed = {name: array for name, array in graph.defaults.items() if name not in feeds}
    constants = {**graph.constants, **unfed}
    return attrs.evolve(graph, inputs=tuple(feeds), constants=constants, defaults={})

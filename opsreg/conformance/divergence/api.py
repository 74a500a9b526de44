"""`diff`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import onnx

from opsreg.conformance.divergence.excerpts import Source
from opsreg.conformance.divergence.inputs import feeds_for
from opsreg.conformance.divergence.parts import Engine, Values
from opsreg.conformance.divergence.replay import Replay
from opsreg.conformance.divergence.results import Diff
from opsreg.conformance.divergence.runtimes import PEERS, Peer
from opsreg.conformance.divergence.steps import node_steps, optimized_steps
from opsreg.core.errors import Mismatch
from opsreg.core.registry import Registry
from opsreg.graph.ir import Graph
from opsreg.graph.passes import PASSES
from opsreg.graph.runtime.context import MAX_TENSOR_BYTES, Runtime
from opsreg.graph.runtime.session import parsed_device
from opsreg.onnx.loading import load, read_model

UNOPTIMIZED = "unoptimized"


def diff(
    model: str | os.PathLike[str] | bytes | onnx.ModelProto,
    against: str = "onnxruntime",
    *,
    inputs: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    device: str = "cpu",
    registry: Registry | None = None,
    max_tensor_bytes: int = MAX_TENSOR_BYTES,
) -> Diff:
    """Replay each node of a model on two sides from the same inputs, and report where they differ.

    One side is opsreg on `device`. The other is "onnxruntime", "onnx.reference", opsreg on another
    device ("cuda", "cuda:1", "cpu"), or "unoptimized", which checks the optimiser.
    Inputs that are not given are random, and `dims` sets the sizes of their named dimensions.
    """
    ours = Engine(device, max_tensor_bytes, optimizes_bodies=against == UNOPTIMIZED)
    sides, theirs = _other_side(against, ours)
    graph = load(model, registry=registry, max_tensor_bytes=max_tensor_bytes)
    feeds = feeds_for(
        graph, {} if inputs is None else inputs, {} if dims is None else dims, max_tensor_bytes
    )
    source = _source(model, _taking(graph, feeds))
    replay = Replay(source, sides, ours, theirs)
    if against != UNOPTIMIZED:
        return replay.run(list(node_steps(source.model, source.graph)), feeds)
    runtime = Runtime(parsed_device(device), registry, max_tensor_bytes, tuple(PASSES))
    return replay.run(list(optimized_steps(source.graph, feeds, runtime)), feeds)


def _other_side(against: str, ours: Engine) -> tuple[tuple[str, str], Engine | Peer]:
    """What to call the two sides, and how to run the second."""
    own_device = parsed_device(ours.device)
    if against == UNOPTIMIZED:
        return ("optimized", against), attrs.evolve(ours, optimizes_bodies=False)
    if isinstance(against, str) and against in PEERS:
        return ("opsreg", against), PEERS[against]()
    if not re.fullmatch(r"cpu|cuda.*", str(against)):
        raise Mismatch("against", f"{', '.join(PEERS)}, {UNOPTIMIZED} or a device", repr(against))
    if parsed_device(against) == own_device:
        raise Mismatch("against", f"another device than {ours.device!r}", repr(against))
    return (ours.device, against), attrs.evolve(ours, device=against)


def _taking(graph: Graph, feeds: Values) -> Graph:
    """The graph in which the inputs that are left to their defaults are constants."""
    unfed = {name: array for name, array in graph.defaults.items() if name not in feeds}
    constants = {**graph.constants, **unfed}
    return attrs.evolve(graph, inputs=tuple(feeds), constants=constants, defaults={})


def _source(model: str | os.PathLike[str] | bytes | onnx.ModelProto, graph: Graph) -> Source:
    if isinstance(model, bytes):
        model = onnx.ModelProto.FromString(model)
    if isinstance(model, onnx.ModelProto):
        return Source(model, graph, None)
    return Source(read_model(model), graph, Path(model).parent)

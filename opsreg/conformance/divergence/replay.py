"""Runs each step on both sides from the same inputs, so that no error reaches the next step."""

from collections import deque
from collections.abc import Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from opsreg.conformance.divergence.distance import distance
from opsreg.conformance.divergence.excerpts import Source, subgraph_runs
from opsreg.conformance.divergence.judging import Referee, Verdict, judge
from opsreg.conformance.divergence.parts import Engine, Values, is_random, tensors
from opsreg.conformance.divergence.results import Diff, Divergence, Skip
from opsreg.conformance.divergence.steps import Step, node_steps, optimized_steps, walk
from opsreg.conformance.peers.backends import Prepare
from opsreg.core.dtypes import FLOATS
from opsreg.core.errors import OpError
from opsreg.graph.passes import PASSES
from opsreg.graph.runtime.context import Runtime
from opsreg.graph.runtime.session import parsed_device

UNOPTIMIZED = "unoptimized"

Finding: TypeAlias = Divergence | Skip


@attrs.frozen
class Replay:
    source: Source
    sides: tuple[str, str]
    ours: Engine
    theirs: Engine | Prepare

    def steps(self, feeds: Values) -> list[Step | Skip]:
        graph = self.source.graph
        plain = list(node_steps(self.source.model, graph))
        if self.sides[1] != UNOPTIMIZED:
            return plain
        limit, device = self.ours.max_tensor_bytes, parsed_device(self.ours.device)
        runtime = Runtime(device, graph.registry, limit, tuple(PASSES))
        try:
            return list(optimized_steps(graph, feeds, runtime))
        except OpError:  # it may be no fault of the optimiser's, but a node's that cannot run
            self.run(plain, feeds)
            raise

    def run(self, steps: Sequence[Step | Skip], feeds: Values) -> Diff:
        found: dict[int, list[Finding]] = {}
        compared = 0

        def replay(step: Step, values: Values) -> list[Any]:
            nonlocal compared
            results, whole = self._replayed(step, values)
            inner = self._inside(step, values, every_run=isinstance(whole, Divergence))
            inner_diverges = any(isinstance(each, Divergence) for each in inner)
            is_explained = isinstance(whole, Divergence) and inner_diverges
            found[id(step)] = inner if whole is None or is_explained else [whole, *inner]
            compared += not isinstance(whole, Skip)
            return results

        deque(walk([each for each in steps if isinstance(each, Step)], feeds, replay), maxlen=0)
        findings = [finding for each in steps for finding in found.get(id(each), [each])]
        divergences = tuple(each for each in findings if isinstance(each, Divergence))
        skipped = tuple(each for each in findings if isinstance(each, Skip))
        return Diff(self.sides, compared, divergences, skipped)

    def _inside(self, step: Step, values: Values, every_run: bool) -> list[Finding]:
        """What the nodes of a step's subgraph show, in its first run or the first that diverges."""
        findings: list[Finding] = []
        for path, iteration, source, feeds in subgraph_runs(self.source, step, values, self.ours):
            replay = attrs.evolve(self, source=source)
            result = replay.run(replay.steps(feeds), feeds)
            when = "" if iteration is None else f"in iteration {iteration}, "
            findings = [attrs.evolve(d, message=when + d.message) for d in result.divergences]
            findings = [
                attrs.evolve(each, node=f"{path}/{each.node}")
                for each in (*findings, *result.skipped)
            ]
            if result.divergences or not every_run:
                break
        return findings

    def results(self, step: Step, values: Values, *, ours: bool) -> list[Any] | None:
        """One side's results. Where it fails, as `run` reports, the other stands in."""
        outcomes = (self._attempt(step, values, ours=side) for side in (ours, not ours))
        return next((each for each in outcomes if not isinstance(each, Exception)), None)

    def _attempt(self, step: Step, values: Values, *, ours: bool) -> list[Any] | Exception:
        try:
            if ours:
                return self.ours(step.ours, values)
            if isinstance(self.theirs, Engine):
                return self.theirs(step.plain, values)
            model, feeds = self.source.excerpt(step, values)
            return self.theirs(model.SerializeToString())(feeds)
        except Exception as error:  # another runtime, or a kernel under test, may raise anything
            is_past_limit = isinstance(error, OpError) and error.constraint == "max_tensor_bytes"
            if is_past_limit or isinstance(error, MemoryError):
                raise
            return error

    def _replayed(self, step: Step, values: Values) -> tuple[list[Any], Divergence | Skip | None]:
        """The results to go on with, and what there is to report."""
        if is_random(step.plain):
            return self.ours(step.ours, values), Skip(step.name, step.op, "its results are random")
        ours, theirs = (self._attempt(step, values, ours=side) for side in (True, False))
        if isinstance(ours, Exception):
            if isinstance(theirs, Exception):
                raise ours
            failure = Verdict(f"only {self.sides[0]} fails: {_summary(ours)}")
            return theirs, self._divergence(step, values, theirs, failure)
        if isinstance(theirs, Exception):
            if not isinstance(self.theirs, Engine):
                reason = f"{self.sides[1]} cannot run it: {_summary(theirs)}"
                return ours, Skip(step.name, step.op, reason)
            failure = Verdict(f"only {self.sides[1]} fails: {_summary(theirs)}")
            return ours, self._divergence(step, values, ours, failure)
        referee = Referee(step.plain, values, Engine("cpu", self.ours.max_tensor_bytes))
        # The unoptimised side computes merged values again, and must get what it is given.
        results = ours if step.ours is step.plain else theirs
        verdict = judge(ours, theirs, referee)
        if verdict is None:
            blank = Skip(step.name, step.op, "its results are all NaN")
            return results, blank if _is_all_nan(step.plain.outputs, ours) else None
        if verdict.errors and verdict.errors[1] < verdict.errors[0]:
            results = theirs
        divergence = self._divergence(step, values, results, verdict)
        return results, attrs.evolve(divergence, relative_error=distance(ours, theirs).relative)

    def _divergence(
        self, step: Step, values: Values, results: list[Any], verdict: Verdict
    ) -> Divergence:
        named = dict(zip(step.plain.outputs, results, strict=True))
        model, inputs = self.source.excerpt(step, values, named)
        errors = dict(zip(self.sides, verdict.errors, strict=False))
        return Divergence(
            node=step.name,
            op=step.op,
            message=verdict.message,
            errors=errors,
            nearer=min(errors, key=errors.__getitem__) if len(set(errors.values())) > 1 else None,
            model=model,
            inputs=inputs,
        )


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def _is_all_nan(names: Sequence[str], results: Sequence[Any]) -> bool:
    """Two sides agree on NaN whatever they compute."""
    arrays = [x for _, x in tensors(names, results) if x.size]
    return bool(arrays) and all(x.dtype in FLOATS and np.isnan(x).all() for x in arrays)

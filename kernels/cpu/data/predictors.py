"""Forests, with several walks at once so that their loads overlap and no test is a branch."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from opsreg.core import buffers
from opsreg.core.dtypes import FLOAT32, FLOAT64, Array, DType
from opsreg.core.spec import TensorSpec, sizes_of

from ...portable.data.ml import NODE, forest_of
from ..arrays.launching import Function, job_for, load, store, tuned
from ..arrays.strided_copy import dense
from ..jit.code import F64, I32, I64, Code, Value, Variable
from ..threads.pool import MOST_CHUNKS

_WALKS_AT_ONCE = 8
"""How many walks, each of a row down a tree, go in step."""


def _child(nodes: Value, place: Value, row: Value, dtype: DType) -> Value:
    node = nodes.offset(place.at_least(0) * NODE.itemsize)
    threshold, value = node.word(0, F64), load(row, node.word(1), dtype)
    reached, passed, is_nan = (
        each.cast("zext", I64)
        for each in (value >= threshold, value > threshold, value.differs(value))
    )
    child = node.offset((reached + passed + is_nan * 3) * 4 + 16).load(I32).cast("sext", I64)
    return (place < 0).select(place, child)


def _emit_sums(code: Code, dtype: DType, leaf_dtype: DType, result_dtype: DType) -> None:
    """A unit is a row. Walks go tree by tree, so that one stays in the cache for all the rows."""
    y, sums, x, leaves, nodes, roots = code.pointers(6)
    width, targets, trees, divisor = code.words(4)
    start, stop = code.arguments[2:]
    sums.offset(start * targets * 8).clear((stop - start) * targets * 8)
    tree, row = Variable(code.constant(0)), Variable(start)
    for _ in code.repeat_while(lambda: tree.value < trees):
        walks = []
        for _ in range(_WALKS_AT_ONCE):
            place = Variable(roots.word(tree.value.at_most(trees - 1)))
            walks.append((place, row.value, tree.value < trees))
            is_last = (row.value + 1).equals(stop)
            tree.value += is_last.cast("zext", I64)
            row.value = is_last.select(start, row.value + 1)

        def some_walk(walks: list[Any] = walks) -> Any:
            return reduce(operator.and_, (place.value for place, _, _ in walks)) >= 0

        features = [x.offset(number * width * dtype.itemsize) for _, number, _ in walks]
        for _ in code.repeat_while(some_walk):
            for (place, _, _), own in zip(walks, features, strict=True):
                place.value = _child(nodes, place.value, own, dtype)
        for target in code.range(0, targets):
            for place, number, is_real in walks:
                at = number * targets + target
                with code.when(is_real):
                    score = load(leaves, ~place.value * targets + target, leaf_dtype)
                    store(sums, at, FLOAT64, load(sums, at, FLOAT64) + score)
    for at in code.range(start * targets, stop * targets):
        store(y, at, result_dtype, load(sums, at, FLOAT64) / divisor.cast("sitofp", F64))


@tuned("forest_scores", fewest=1)
def _forest_scores(
    x: TensorSpec, leaves: TensorSpec, aggregate: str, outputs: Sequence[TensorSpec], **trees: Any
) -> Function | None:
    if aggregate in ("min", "max") or not {x.dtype, leaves.dtype} <= {FLOAT32, FLOAT64}:
        return None
    forest, shape, dtype = forest_of(**trees), sizes_of(outputs[0]), outputs[0].dtype
    nodes, count = forest.nodes, len(forest.roots)
    sizes = (sizes_of(x)[1], shape[1], count, max(count, 1) if aggregate == "mean" else 1)
    work, most = shape[0] * max(count, 1) * 16, min(MOST_CHUNKS, -(-shape[0] // _WALKS_AT_ONCE))
    job = job_for(_emit_sums, (x.dtype, leaves.dtype, dtype), sizes, shape[0], work, most)

    def run(x: Array, leaves: Array) -> Array:
        y, sums = buffers.empty(shape, dtype), buffers.empty(shape, FLOAT64)
        job.run((y, sums, dense(x), dense(leaves), nodes, forest.roots))
        return y

    return run

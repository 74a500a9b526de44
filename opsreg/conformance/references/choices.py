"""What an op leaves to each library, such as which of several equal elements to choose."""

import math
from collections.abc import Sequence

import numpy as np

from opsreg.conformance.cases.case import NORMS, Case, forward_of, is_builtin, same_values
from opsreg.conformance.references.table import options_of
from opsreg.conformance.references.windows import window_contents
from opsreg.core.dtypes import FLOATS, Array

_FOLLOW_A_CHOICE = ("max_pool", "global_max_pool", "reduce_max", "reduce_min", "top_k")
_WITHOUT_A_VARIANCE = ("rms_norm", "lp_normalize")
_WITH_ZERO_WEIGHTS = ("signal", "sampling", "resize", "detection")
"""How far a NaN spreads in these depends on whether a weight of 0 is multiplied or skipped."""
_UNDEFINED_ON_NAN = ("reductions", "pooling", "sorting", "quantization", "ml", "random", "casts")


def is_open_to_others(case: Case) -> bool:
    """Whether the case asks for more than another library's version of the op promises."""
    op = case.op
    if op.formula:
        return False
    has_a_variance = is_builtin(op) and op.family in NORMS and op.name not in _WITHOUT_A_VARIANCE
    if has_a_variance and case.has_overflowing_squares:
        return True  # the variance itself is too large for its dtype
    if is_builtin(op) and op.name == "attention" and np.isinf(case.operands[0]).any():
        return True  # a product of minus infinity may or may not hide its key
    if not op.gradient_of and not (is_builtin(op) and op.family in _WITH_ZERO_WEIGHTS):
        return False
    # At a tie a gradient is a matter of convention, and at NaN or infinity there is none.
    is_finite = all(np.isfinite(x).all() for x in case.operands)
    if not is_finite or not op.gradient_of:
        return not is_finite
    goes_to_the_largest = is_builtin(op) and op.gradient_of in _FOLLOW_A_CHOICE
    return case.is_coarse or (goes_to_the_largest and _has_ties(case.inputs[0]))


def is_left_open_by_onnx(case: Case) -> bool:
    """Whether opsreg settles something here that ONNX's specification does not."""
    op = case.op
    if not is_builtin(op):
        return False
    is_discrete = op.name == "hardmax" or any(y.dtype not in FLOATS for y in case.outputs)
    if op.family in _UNDEFINED_ON_NAN and (is_discrete or op.family in ("ml", "random")):
        return not all(np.isfinite(x).all() for x in case.operands)
    if op.name.endswith("_window") or op.name == "affine_grid":
        return 1 in case.outputs[0].shape[op.name == "affine_grid" :]  # a lone point has no place
    return op.name in ("reduce_mean", "global_average_pool") and not case.arrays[0].size


def cancelling_terms(case: Case) -> float:
    """How large the terms may be in a norm, or its gradient, whose result x can hardly change.

    That is a norm of up to three elements, or of one if it has no variance. Otherwise it is 0.
    """
    op, given = forward_of(case.op), case.attributes
    is_norm = is_builtin(op) and op.family in NORMS and op.name != "local_response_norm"
    if not (is_norm and case.size) or op.formula or len(case.arrays) < 2:
        return 0.0
    x, *others = case.arrays
    if "axes" in given or "axis" in given:
        count = math.prod(x.shape[axis] for axis in given.get("axes", [given.get("axis")]))
    elif op.name == "batch_norm_training":
        count = x.size // max(1, others[0].size)
    else:
        count = x.size // max(1, len(x) * given.get("groups", math.prod(x.shape[1:2])))
    if count > (1 if op.name in _WITHOUT_A_VARIANCE else 3):
        return 0.0
    sizes = (abs(each.astype(np.float64)) for each in case.arrays)
    factors = (float(each.max(initial=1, where=np.isfinite(each))) for each in sizes)
    return math.prod(factors) / math.sqrt(given.get("epsilon") or 1e-5)


def has_a_choice(case: Case) -> bool:
    """Whether more than one index may be right."""
    return is_builtin(case.op) and case.op.name in _VALID and _has_ties(case.inputs[0])


def _has_ties(x: Array) -> bool:
    return bool(np.unique(x.astype(np.float64)).size < x.size)


def with_our_choices(case: Case, results: Sequence[Array], ours: Sequence[Array]) -> list[Array]:
    """The results, with each index that is as good as the expected one changed to it."""
    valid = _VALID.get(case.op.name) if is_builtin(case.op) else None
    if valid is None:
        return list(results)
    return [*results[:-1], np.where(valid(case, results[-1], ours[-1]), ours[-1], results[-1])]


def _top_k(case: Case, indices: Array, ours: Array) -> Array:
    x, axis = case.inputs[0], case.attributes["axis"]
    inside = (indices >= 0) & (indices < x.shape[axis])
    picked, wanted = (np.take_along_axis(x, each * inside, axis) for each in (indices, ours))
    are_distinct = np.diff(np.sort(indices, axis), axis=axis).all(axis, keepdims=True)
    return inside & are_distinct & same_values(picked, wanted)


def _max_pool_indices(case: Case, indices: Array, ours: Array) -> Array:
    x, options = case.inputs[0], options_of(case)
    picked = wanted = np.zeros(ours.shape, x.dtype)
    inside = np.zeros(ours.shape, bool)
    for values, positions in window_contents(x, options):
        inside |= (positions == indices) & (positions >= 0)
        picked = np.where(positions == indices, values, picked)
        wanted = np.where(positions == ours, values, wanted)
    return inside & same_values(picked, wanted)


_VALID = {"top_k": _top_k, "max_pool_indices": _max_pool_indices}

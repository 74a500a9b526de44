"""The public functions of the kit."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from opsreg.conformance.cases.case import LAYOUTS, Case, forward_of
from opsreg.conformance.cases.choosing import Selection
from opsreg.conformance.cases.making import Cases, declared_dtypes, float32_first
from opsreg.conformance.cases.recipes import Recipe
from opsreg.conformance.references.evaluation import Evaluator
from opsreg.conformance.reports.results import Failure, Report, Result
from opsreg.conformance.runner import Settings, run_cases, run_declaration, run_dtype
from opsreg.conformance.subjects import Subject, chosen_devices, subjects_of
from opsreg.core.attributes import Attribute
from opsreg.core.dtypes import FLOAT32, Array, DType, as_dtype
from opsreg.core.errors import Mismatch, OpError
from opsreg.core.kernel import PORTABLE
from opsreg.core.opdef import OpDef, Sample, as_names
from opsreg.core.registry import GLOBAL, Registry, as_registry, lookup
from opsreg.dispatch.binding import bind

__all__ = ["Failure", "Report", "Result", "check", "replay"]

EFFORTS = ("full", "light")
EVERY_CASE = Selection()


def check(
    op: str | OpDef,
    implementation: Callable[..., Any] | None = None,
    dtypes: Iterable[Any] | None = None,
    *,
    devices: Iterable[str] | None = None,
    effort: str = "full",
    seed: int = 0,
    tails: bool = True,
    registry: Registry | None = None,
    reference: Callable[..., Any] | None = None,
    samples: Iterable[Sample | Sequence[Any]] = (),
    ranges: Mapping[str, tuple[float, float]] | None = None,
    where: Callable[..., Any] | None = None,
) -> Report:
    """Test `implementation(*arrays, **attributes)`, or else every kernel of the op and its `_bp`.

    `dtypes` defaults to all that the op declares. `devices` holds "cpu" or "cuda"; by default
    kernels run on every device there is, and an implementation gets NumPy arrays. An `effort` of
    "light" runs a few small cases. `tails=False` accepts a tail that is lost to cancellation.

    `reference` is called like an implementation, on float64, and is trusted. `samples` are more
    calls to try. `ranges` keeps inputs, by name, within (low, high), and a case runs only if
    `where(*arrays, **attributes)` is true.
    """
    op = lookup(as_registry(registry), op)
    selection = selection_of([op], dtypes, samples, ranges, where)
    settings = settings_of(registry, effort, seed, tails, selection, {op: reference})
    names = None if devices is None else as_names(devices)
    places = chosen_devices(names, for_callable=implementation is not None)
    results: list[Result] = []
    for each in [op] if implementation is not None else with_gradient(op, settings.registry):
        subjects = subjects_of(each, implementation, places, settings.registry)
        results.extend(results_of(each, subjects, settings))
    return Report(tuple(results))


def replay(
    op: str | OpDef,
    inputs: Sequence[Array],
    attributes: Mapping[str, Any] | None = None,
    *,
    implementation: Callable[..., Any] | None = None,
    kernel: str = PORTABLE,
    layouts: Sequence[str] | None = None,
    device: str = "cpu",
    registry: Registry | None = None,
    reference: Callable[..., Any] | None = None,
) -> None:
    """Apply every check to one call, and raise AssertionError unless it passes.

    A failure's snippet calls this. `inputs` are NumPy arrays, which are laid out as `layouts` says.
    """
    op = lookup(as_registry(registry), op)
    settings = settings_of(registry, references={op: reference})
    arranged, bound = bind(op, inputs, attributes or {})
    layouts = tuple(layouts or ["C"] * len(arranged))
    if len(layouts) != len(arranged) or not set(layouts) <= set(LAYOUTS):
        raise Mismatch("layouts", f"one of {LAYOUTS} for each input", layouts)
    case = Case(op, tuple(x if x is None else np.asarray(x) for x in arranged), bound, layouts)
    places = chosen_devices([device], for_callable=True)
    found = subjects_of(op, implementation, places, settings.registry)
    subjects = [each for each in found if each.function is not None or each.name == kernel]
    if not subjects:
        raise OpError(f"{op.name} has no kernel named {kernel!r} on {device}", op=op.name)
    dtype = case.arrays[0].dtype.name if case.arrays else ""
    report = Report(tuple(run_cases(op, dtype, [case], subjects, settings)))
    if not report.passed:
        raise AssertionError(str(report))


def settings_of(
    registry: Registry | None,
    effort: str = "full",
    seed: int = 0,
    tails: bool = True,
    selection: Selection = EVERY_CASE,
    references: Mapping[OpDef, Any] | None = None,
) -> Settings:
    effort = Attribute("effort", "str", choices=EFFORTS).convert(effort)
    seed = Attribute("seed", "int").convert(seed)
    if seed < 0:
        raise Mismatch("seed", "0 or more", seed)
    given = {op: each for op, each in (references or {}).items() if each is not None}
    for each in itertools.filterfalse(callable, given.values()):
        raise Mismatch("reference", "a callable", type(each).__name__)
    evaluator = Evaluator(as_registry(registry), given)
    return Settings(evaluator, effort == "light", seed, tails, selection)


def selection_of(
    ops: Sequence[OpDef],
    dtypes: Any,
    samples: Iterable[Any] = (),
    ranges: Mapping[str, Any] | None = None,
    where: Any = None,
) -> Selection:
    if not (where is None or callable(where)):
        raise Mismatch("where", "a callable", type(where).__name__)
    names = sorted({part.name for op in ops for part in op.inputs})
    limits = {}
    for name, given in (ranges or {}).items():
        if name not in names:
            raise Mismatch("ranges", f"the name of an input ({', '.join(names)})", repr(name))
        ends = Attribute("ranges", "floats").convert(given)
        if len(ends) != 2 or ends[0] > ends[1]:
            raise Mismatch("ranges", f"(low, high) for {name}", given)
        limits[name] = ends
    usable = [_usable(ops[0], x) for x in ([samples] if isinstance(samples, Sample) else samples)]
    return Selection(None if dtypes is None else _wanted(ops, dtypes), usable, limits, where)


def _usable(op: OpDef, given: Any) -> Sample:
    """A sample that the op refuses would never run, and so must not look like a pass."""
    if not isinstance(given, Sample | tuple | list):
        raise Mismatch("samples", "a Sample, or a tuple of inputs", type(given).__name__)
    sample = given if isinstance(given, Sample) else Sample(*given)
    forward = forward_of(op)
    if op.gradient_of and len(sample.inputs) == len(op.inputs):  # the kit makes its own g
        sample = Sample(*sample.inputs[: -op.upstream], **sample.attributes)
    errors = []
    for dtype in float32_first(op):
        cases = Cases(forward, dtype, Evaluator(GLOBAL))
        try:
            _ = cases.forward(Recipe.of(forward, sample)).outputs
        except OpError as error:
            errors.append(error)
        else:
            return sample
    raise OpError(f"a sample is refused: {errors[0]}", op=op.name)


def _wanted(ops: Sequence[OpDef], dtypes: Any) -> list[DType]:
    """A dtype that was asked for and never tested must not look like a pass."""
    is_one = isinstance(dtypes, str | type | np.dtype)
    wanted = list(dict.fromkeys(map(as_dtype, [dtypes] if is_one else dtypes)))
    declared = list(map(declared_dtypes, ops))
    for dtype in wanted:
        if not any(dtype in each for each in declared):
            raise Mismatch("dtypes", f"dtypes that {ops[0].name} takes ({declared[0]})", dtype)
    return wanted


def with_gradient(op: OpDef, registry: Registry) -> list[OpDef]:
    """A lone call cannot repeat the draws of a definition that takes no seed, and is refused."""
    needs_key = op.random and op.definition is not None and "seed" not in op.argument_names
    return [op, lookup(registry, op.gradient)] if op.gradient and not needs_key else [op]


def results_of(op: OpDef, subjects: Sequence[Subject], settings: Settings) -> Iterator[Result]:
    wanted, dtypes = settings.selection.dtypes, settings.selection.dtypes_of(op)
    dtypes = sorted(dtypes, key=wanted.index) if wanted else dtypes
    if dtypes and all(subject.function is None for subject in subjects):
        yield from run_declaration(op, settings.registry)
    chief = dtypes if wanted is not None else [FLOAT32] if FLOAT32 in dtypes else dtypes[:1]
    # One of opsreg's kernels may serve only some dtypes, or only calls that are not small.
    is_whole = not settings.light and settings.selection == EVERY_CASE
    must_run = [each.function is None and (is_whole or not each.is_own) for each in subjects]
    for dtype in dtypes:
        found = run_dtype(op, dtype, subjects, settings, is_chief=dtype in chief)
        results = [attrs.evolve(x, must_run=must) for x, must in zip(found, must_run, strict=True)]
        results = results or [Result(op.name, dtype.name, "no kernel", "cpu", 0, (), ())]
        if wanted is not None and not any(each.cases or each.unsupported for each in results):
            failure = Failure("cases", f"{dtype.name} was asked for, but no case ran in it")
            results[-1] = attrs.evolve(results[-1], failures=(*results[-1].failures, failure))
        yield from results

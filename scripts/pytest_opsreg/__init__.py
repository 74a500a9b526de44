"""The pytest plugin: one test for each op and dtype.

    @pytest.mark.opsreg("elu", implementation=my_elu, xfail={"float16": "overflows"})
    def test_elu(conformance):
        assert conformance.passed, conformance

Every pytest run loads this module before any conftest.py, which may still have to set variables
such as OPENBLAS_NUM_THREADS. So it lies outside opsreg, which it imports only for a marked test.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from opsreg.conformance.reports.results import Report

_USAGE = "opsreg(*ops, implementation=None, dtypes=None, xfail={}, **options)"


def pytest_configure(config: pytest.Config) -> None:
    purpose = "give the `conformance` fixture a report for each op and dtype"
    config.addinivalue_line("markers", f"{_USAGE}: {purpose}")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("opsreg")
    if marker is not None and "conformance" not in metafunc.fixturenames:
        pytest.fail("a test marked opsreg must take the `conformance` fixture", pytrace=False)
    if marker is not None:
        cells = list(_cells(*marker.args, **marker.kwargs))
        if not cells:  # pytest would make this a skip, which looks like success
            pytest.fail("the opsreg marker selects no op and dtype", pytrace=False)
        metafunc.parametrize("conformance", cells, indirect=True)


def _cells(
    *ops: Any, dtypes: Any = None, xfail: Mapping[str, str] | None = None, **options: Any
) -> Iterator[Any]:
    from opsreg.conformance.api import selection_of
    from opsreg.core.registry import as_registry, lookup

    registry = as_registry(options.get("registry"))
    chosen = [lookup(registry, op) for op in ops]
    selection = selection_of(chosen, dtypes)
    unused = dict(xfail or {})
    for op in chosen:
        for dtype in selection.dtypes_of(op):
            name = f"{op.name}-{dtype.name}"
            keys = [key for key in xfail or () if key in (name, op.name, dtype.name)]
            unused = {key: why for key, why in unused.items() if key not in keys}
            marks = [
                pytest.mark.xfail(reason=why, raises=AssertionError, strict=True)
                for key, why in (xfail or {}).items()
                if key in keys
            ]
            yield pytest.param({"op": op, "dtypes": [dtype], **options}, id=name, marks=marks)
    if unused:
        pytest.fail(f"xfail names no test: {', '.join(map(repr, unused))}", pytrace=False)


@pytest.fixture
def conformance(request: pytest.FixtureRequest) -> "Report":
    """The report of `opsreg.conformance.check` for one op and dtype of the `opsreg` marker."""
    from opsreg.conformance.api import check

    if not hasattr(request, "param"):
        pytest.fail(f"the `conformance` fixture needs @pytest.mark.{_USAGE}", pytrace=False)
    return check(**request.param)

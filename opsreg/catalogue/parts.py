"""Names that have moved. Import them from their own modules."""

from opsreg.catalogue.checks import (
    axis_or_none_in_range,
    indexed_slices,
    indices_fit_inside,
    require_index_tuples,
)
from opsreg.catalogue.host_inputs import host_integers, length, of_shape, shape_valid
from opsreg.catalogue.signatures import COMPLEX, INDICES, LIKE_X, SORTABLE, X, axis_names
from opsreg.core.dtypes import NUMBERS as ORDERED
from opsreg.core.rules import exceeds, product, unknown, with_dim

__all__ = [
    "COMPLEX",
    "INDICES",
    "LIKE_X",
    "ORDERED",
    "SORTABLE",
    "X",
    "axis_names",
    "axis_or_none_in_range",
    "exceeds",
    "host_integers",
    "indexed_slices",
    "indices_fit_inside",
    "length",
    "of_shape",
    "product",
    "require_index_tuples",
    "shape_valid",
    "unknown",
    "with_dim",
]

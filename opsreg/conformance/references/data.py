"""References for the simple ops on text and on tables."""

from typing import Any

import numpy as np

from opsreg.conformance.references.table import moving, reference
from opsreg.core.dtypes import Array


@reference(exact=True)
def string_concat(x: Array, y: Array) -> Array:
    return np.asarray(np.frompyfunc("{}{}".format, 2, 1)(x, y), object)


@moving()
def label_encode(x: Array, keys: Array, values: Array, default: Array) -> Array:
    def as_key(each: Any) -> Any:
        return each if each == each else None

    places = {as_key(key): place for place, key in enumerate(keys.tolist())}
    found = [places.get(as_key(each), len(keys)) for each in x.ravel().tolist()]
    return np.concatenate([values, default.ravel()])[np.array(found, int)].reshape(x.shape)

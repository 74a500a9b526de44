"""The one rectifier that is not a formula."""

from typing import Any

from opsreg.core.dtypes import Array

from ..support import portable, widened


@portable()
def crelu(xp: Any, x: Array) -> Array:
    x = widened(x)
    return xp.maximum(xp.concatenate([x, -x], axis=-1), 0)


@portable()
def crelu_bp(xp: Any, x: Array, g: Array) -> Array:
    x, g, width = widened(x), widened(g), x.shape[-1]
    return xp.where(x > 0, g[..., :width], xp.where(x < 0, -g[..., width:], 0))

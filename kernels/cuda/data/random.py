"""Random numbers. Without a seed, a draw is one launch."""

from ...portable.data.random import Draws
from ..indexed import compiled

Draws.register("cuda", ("cuda",), compiled)

"""What passes between the dispatcher and a kernel."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import attrs
import numpy as np

from opsreg.core.dtypes import Array
from opsreg.core.errors import OpError
from opsreg.core.opdef import OpDef
from opsreg.core.spec import TensorSpec

PORTABLE = "portable"
"""The name of the kernel that every op has."""


@attrs.frozen(cache_hash=True)
class Device:
    kind: str
    """"cpu" or "cuda"."""
    index: int = 0

    def __attrs_post_init__(self) -> None:
        if self.kind == "cuda":
            require_cupy()

    @property
    def xp(self) -> Any:
        """The array module of this device: NumPy or CuPy."""
        return np if self.kind == "cpu" else require_cupy()

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.index}"


CPU = Device("cpu")

_INSTALL = (
    "install opsreg with its extra `cuda12` or `cuda13`, "
    "whichever matches the CUDA version that nvidia-smi shows"
)


@cache
def require_cupy() -> Any:
    """CuPy with a GPU and a compiler behind it, or an error that says what is missing."""
    try:
        import cupy
    except ImportError as error:
        raise OpError(f"CUDA needs CuPy: {_INSTALL}") from error
    if not cupy.is_available():
        raise OpError("CUDA needs an NVIDIA GPU and its driver: CuPy is installed but finds none")
    from cuda import pathfinder

    try:
        cupy.cuda.nvrtc.getVersion()
    except pathfinder.DynamicLibNotFoundError as error:
        raise OpError(f"CUDA needs NVRTC, NVIDIA's compiler: {_INSTALL}") from error
    if pathfinder.find_nvidia_header_directory("cudart") is None:
        raise OpError(f"CUDA needs the CUDA toolkit's headers: {_INSTALL}")
    return cupy


def missing_library(error: Exception) -> OpError | None:
    """What to say if `error` comes from CuPy's first use of an absent library, such as cuBLAS."""
    from cuda.pathfinder import DynamicLibNotFoundError

    cause = error.__cause__ or error
    if not isinstance(cause, DynamicLibNotFoundError):
        return None
    name = re.search(r'"(.*?)"', str(cause))
    return OpError(f"on CUDA it needs NVIDIA's library {name[1] if name else cause}: {_INSTALL}")


@attrs.frozen(eq=False)
class Call:
    """A call that has passed every check, without its data."""

    op: OpDef
    inputs: tuple[Any, ...]
    """A TensorSpec for each input in declared order, or None for an absent optional one."""
    attributes: Mapping[str, Any]
    """Every attribute, defaults included."""
    outputs: tuple[TensorSpec, ...]

    @property
    def arguments(self) -> dict[str, Any]:
        """What a rule can ask for."""
        return {**self.op.by_input_name(self.inputs), **self.attributes}


Runner: TypeAlias = Callable[[Sequence[Array], Sequence[Array] | None], tuple[Array, ...]]
"""Takes the arrays that `Call.inputs` describes, with any strides, and the outputs to fill or None.

An output never overlaps an input, unless it is that very view and declares that it overwrites it.
A plan may call opsreg's own runners on placeholders, to record their jobs: see `buffers.recorder`.
"""


@attrs.frozen(eq=False)
class Kernel:
    """One implementation of an op."""

    name: str
    devices: tuple[str, ...]
    bind: Callable[[Call, Device], Runner | None]
    """Does the work that depends on the signature alone. None gives way to the next kernel."""
    returns_views: bool = False
    """Whether a result may share memory with an input."""
    bind_fused: Callable[[Call, Call, Device], Runner | None] | None = None
    """Like `bind`, for the call and then a formula whose first input is its result."""
    indexed: Callable[..., Any] | None = None
    """The indexed formula that it runs, which each device's compiler then takes too."""
    takes_symbols: bool = False
    """Whether it can be bound and run on `any_size`'s symbols, in place of sizes and arrays."""

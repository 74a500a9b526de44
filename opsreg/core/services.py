"""All that a lower layer takes from a higher one. Each is imported when it is first needed."""

import importlib
from functools import cache
from typing import Any

from opsreg.core.locks import importing

MODULE_OF = {
    # Calling an OpDef.
    "execute": "opsreg.dispatch.execution",
    # A name that no registry has.
    "only_in_libnd4j": "opsreg.nd4j.loading",
    # A call on Dask arrays.
    "execute_chunked": "opsreg.dask.chunked",
    # Tracing a definition.
    "output_specs": "opsreg.graph.definitions.shapes",
    "probe": "opsreg.graph.definitions.shapes",
    "definition_kernel": "opsreg.graph.definitions.kernel",
    "scan": "opsreg.graph.scanning",
    # A Session of a file.
    "load": "opsreg.onnx",
    # The CPU's compiler.
    "copied": "opsreg.kernels.cpu.arrays.strided_copy",
    "copy_into": "opsreg.kernels.cpu.arrays.strided_copy",
    "Recorder": "opsreg.kernels.cpu.threads.recording",
    "Rehearsal": "opsreg.kernels.cpu.threads.rehearsing",
    # One wait for all the indices of a run on a GPU.
    "checking_indices": "opsreg.kernels.cuda.faults",
}


@cache
def service(name: str) -> Any:
    with importing():
        return getattr(importlib.import_module(MODULE_OF[name]), name)

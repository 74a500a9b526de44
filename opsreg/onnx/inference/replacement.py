"""`replace_onnxruntime`, and the modules that it puts in onnxruntime's place."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from opsreg.core.errors import OpError
from opsreg.onnx.inference import binding, descriptions, errors, options, session

VERSION = "1.32.0"
"""The release whose interface this follows. Packages compare it with the least that they need."""


class _Finder:
    """Answers `importlib.metadata`, which packages ask whether onnxruntime is installed."""

    def find_spec(self, *request: Any) -> None:
        """The modules are all in `sys.modules` already."""

    def find_distributions(self, context: Any = None) -> list[Any]:
        from importlib import metadata  # slow to import, and whoever asks has it already

        class Distribution(metadata.Distribution):
            def read_text(self, filename: str) -> str | None:
                header = f"Metadata-Version: 2.1\nName: onnxruntime\nVersion: {VERSION}\n"
                return {"METADATA": header, "top_level.txt": "onnxruntime\n"}.get(filename)

            def locate_file(self, path: Any) -> Any:
                raise FileNotFoundError(path)

        name = getattr(context, "name", None) or "onnxruntime"
        return [Distribution()] if name.lower() == "onnxruntime" else []


def _ignored(*args: Any, **kwargs: Any) -> None:
    """opsreg has no telemetry and no log, and CuPy finds its own libraries."""


def _contents() -> dict[str, dict[str, Any]]:
    """The names in each module, with a package before those in it."""
    sessions = [session.InferenceSession, binding.IOBinding, binding.OrtValue]
    native: list[Any] = [
        *(options.ExecutionMode, options.ExecutionOrder, options.GraphOptimizationLevel),
        *(options.RunOptions, options.SessionOptions, options.get_available_providers),
        *(options.get_device, descriptions.ModelMetadata, descriptions.NodeArg),
    ]
    ignored = [
        *("disable_telemetry_events", "enable_telemetry_events", "preload_dlls"),
        *("set_default_logger_severity", "set_default_logger_verbosity"),
    ]
    names = {each.__name__: each for each in [*sessions, *native]} | {
        **dict.fromkeys(ignored, _ignored),
        "SessionIOBinding": binding.IOBinding,
        "get_all_providers": lambda: [options.CUDA_PROVIDER, options.CPU_PROVIDER],
        "get_version_string": lambda: VERSION,
    }
    exceptions = {kind.__name__: kind for kind in vars(errors).values() if isinstance(kind, type)}
    exceptions |= dict.fromkeys(("EPFail", "EngineError", "NoModel"), errors.Fail)
    exceptions["NotImplemented"] = errors.Unsupported
    return {
        "": names | {"__version__": VERSION},
        ".capi": {},
        ".capi._pybind_state": names | exceptions,
        ".capi.onnxruntime_pybind11_state": names | exceptions,
        ".capi.onnxruntime_inference_collection": {each.__name__: each for each in sessions},
        ".transformers": {},
        ".transformers.io_binding_helper": {"TypeHelper": descriptions.TypeHelper},
    }


def replace_onnxruntime() -> None:
    """From here on in this process, `import onnxruntime` gives opsreg's, installed or not.

    Call it before importing onnxruntime, or a package that does. A second call does nothing.
    """
    if (present := sys.modules.get("onnxruntime")) is not None:
        if getattr(present, "InferenceSession", None) is session.InferenceSession:
            return
        raise OpError(
            "onnxruntime has been imported already, and what imported it would go on using it: "
            "call replace_onnxruntime() before importing it, or any package that does"
        )
    for suffix, names in _contents().items():
        name = f"onnxruntime{suffix}"
        module = module_from_spec(ModuleSpec(name, None, origin=__file__, is_package=True))
        vars(module).update(names, __file__=__file__)
        sys.modules[name] = module
        if suffix:
            parent, _, child = name.rpartition(".")
            setattr(sys.modules[parent], child, module)
    sys.meta_path.insert(0, _Finder())

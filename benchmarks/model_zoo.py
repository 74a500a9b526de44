"""The benchmarked models, with their inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import built_models

Feeds = dict[str, Any]


class Model(NamedTuple):
    path: Callable[[], str]
    feeds: Feeds
    tolerance: float | None = 1e-4
    """Relative to the largest output. None where a model amplifies rounding too much to compare."""


def _downloaded(repository: str, name: str) -> str:
    from huggingface_hub import hf_hub_download

    return str(hf_hub_download(repository, name))


def minilm() -> str:
    return _downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def piper() -> str:
    return _downloaded(
        "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    )


def resnet50() -> str:
    return built_models.onnx_classifier("resnet50")[0]


def tokens(batch: int, length: int) -> Feeds:
    ids = np.random.default_rng(0).integers(30522, size=(batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def phonemes(count: int) -> Feeds:
    """The noise scales are 0, so that both runtimes make the same number of samples."""
    return {
        "input": np.random.default_rng(0).integers(1, 130, (1, count)),
        "input_lengths": np.array([count], np.int64),
        "scales": np.array([0, 1, 0], np.float32),
    }


_IMAGE = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)

MODELS = {
    "MiniLM 1x16": Model(minilm, tokens(1, 16)),
    "MiniLM 8x128": Model(minilm, tokens(8, 128)),
    "ResNet-50": Model(resnet50, {"gpu_0/data_0": _IMAGE}),
    "Piper": Model(piper, phonemes(40), 1e-3),
}

_TOLERANCES = {
    **dict.fromkeys(("kokoro", "minilm_int8", "mobilenet_qdq", "mobilenet_qoperator")),
    "minilm_fp16": 1e-2,
    **dict.fromkeys(("smollm2_step", "smollm2_prompt"), 1e-3),
}
NAMES = [*MODELS, *built_models.MODELS]


def model_named(name: str) -> Model:
    if name in MODELS:
        return MODELS[name]
    path, feeds = built_models.MODELS[name]()
    return Model(lambda: path, feeds, _TOLERANCES.get(name, 1e-4))

"""Fetches or builds the larger zoo's models. Each function gives a path and seeded feeds.

Building needs the extra `zoo`.
"""

# Nearly every line calls an exporter that has no types.
# mypy: ignore-errors

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs

CACHE = Path(os.environ.get("ZOO_CACHE") or platformdirs.user_cache_path("opsreg-benchmarks"))


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def tokens(high, *shape):
    return np.random.default_rng(0).integers(1, high, shape)


def hub(repo, file="onnx/model.onnx"):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repo, file)


def cached(name, build):
    path, done = CACHE / f"{name}.onnx", CACHE / f"{name}.done"
    if not done.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        build(str(path))
        done.touch()
    return str(path)


def export(model, call, feeds, outputs, path, dynamo, axes=None):
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *xs):
            return call(self.model, *xs)

    options = {"dynamic_axes": axes, "opset_version": 17}
    if dynamo:
        shapes = tuple(
            dict.fromkeys((axes or {}).get(n, {}), torch.export.Dim.DYNAMIC) for n in feeds
        )
        options = {"dynamic_shapes": (shapes,) if axes else None, "verbose": False}
    torch.onnx.export(
        Wrapper().eval(),
        tuple(map(torch.from_numpy, feeds.values())),
        path,
        dynamo=dynamo,
        input_names=list(feeds),
        output_names=outputs,
        **options,
    )


def kokoro(file="onnx/model.onnx"):
    feeds = {
        "input_ids": tokens(150, 1, 20),
        "style": 0.1 * normal(1, 256),
        "speed": np.float32([1]),
    }
    return hub("onnx-community/Kokoro-82M-v1.0-ONNX", file), feeds


def minilm(kind):
    source, ids = hub("Xenova/all-MiniLM-L6-v2"), tokens(30000, 4, 64)

    def build(path):
        import onnx
        from onnxruntime.transformers import float16, optimizer
        from onnxruntime.transformers.onnx_model import OnnxModel

        if kind == "fp16":
            model = OnnxModel(
                float16.convert_float_to_float16(onnx.load(source), keep_io_types=True)
            )
        elif kind == "q4":
            from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

            quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
            quantizer.process()
            model = quantizer.model
        else:
            model = optimizer.optimize_model(
                source, "bert", num_heads=12, hidden_size=384, opt_level=1
            )
        model.save_model_to_file(path)

    published = {"fp32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
    path = (
        hub("Xenova/all-MiniLM-L6-v2", published[kind])
        if kind in published
        else cached(f"minilm_{kind}", build)
    )
    return path, {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def smollm2(dynamo: bool = True, new: int = 1, past: int = 32) -> tuple[str, dict[str, Any]]:
    """One decoding step with a KV cache."""

    def inputs(new, past):
        kv = {f"past_{i}": normal(1, 3, past, 64) for i in range(60)}
        return {
            "input_ids": tokens(49000, 1, new),
            "attention_mask": np.ones((1, past + new), np.int64),
            "position_ids": np.arange(past, past + new)[None],
            **kv,
        }

    def build(path):
        import torch
        from transformers import AutoModelForCausalLM, DynamicCache

        def call(model, ids, mask, positions, *kv):
            cache = DynamicCache()
            for i in range(30):
                cache.update(kv[2 * i], kv[2 * i + 1], i)
            out = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
            return out.logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

        model = AutoModelForCausalLM.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32, attn_implementation="eager"
        )
        feeds = inputs(4, 5)
        axes = {
            n: {2: "past"} if "past" in n else {1: "total" if "mask" in n else "new"} for n in feeds
        }
        export(
            model, call, feeds, ["logits", *(f"present_{i}" for i in range(60))], path, dynamo, axes
        )

    return cached(f"smollm2_{'dynamo' if dynamo else 'script'}", build), inputs(new, past)


def whisper(dynamo=True):
    """The encoder on 30 s of features, and the decoder on 4 tokens."""
    feeds = {"features": normal(1, 80, 3000), "ids": np.array([[50258, 50259, 50359, 50363]])}

    def build(path):
        from transformers import WhisperForConditionalGeneration as Whisper

        export(
            Whisper.from_pretrained("openai/whisper-tiny"),
            lambda m, x, ids: m(x, decoder_input_ids=ids, use_cache=False).logits,
            feeds,
            ["logits"],
            path,
            dynamo,
        )

    return cached(f"whisper_{'dynamo' if dynamo else 'script'}", build), feeds


def dinov2(dynamo=True):
    feeds = {"pixels": normal(1, 3, 224, 224)}

    def build(path):
        from transformers import AutoModel

        export(
            AutoModel.from_pretrained("facebook/dinov2-small"),
            lambda m, x: m(x).last_hidden_state,
            feeds,
            ["hidden"],
            path,
            dynamo,
        )

    return cached(f"dinov2_{'dynamo' if dynamo else 'script'}", build), feeds


def vision(name, side=224, dynamo=False):
    """One of `vision_networks`, with random weights."""

    def build(path):
        import torch

        from benchmarks import vision_networks

        torch.manual_seed(0)
        net, x = getattr(vision_networks, name)(), normal(2, 3, side, side)
        net(torch.from_numpy(x))  # sets the batch norm statistics
        export(net, lambda m, x: m(x), {"x": x}, ["y"], path, dynamo, {"x": {0: "N"}})

    path = cached(f"{name.lower()}_{'dynamo' if dynamo else 'script'}", build)
    return path, {"x": normal(1, 3, side, side)}


def onnx_classifier(name: str, feed: str = "gpu_0/data_0") -> tuple[str, dict[str, Any]]:
    """One of those that come with onnx, with random weights."""

    def build(path):
        import onnx

        from tests.onnx.classifiers import classifier

        model = classifier(name, np.random.default_rng(0))
        # ONNX Runtime would not fold weights that are listed as inputs too.
        stored = {tensor.name for tensor in model.graph.initializer}
        for weight in [each for each in model.graph.input if each.name in stored]:
            model.graph.input.remove(weight)
        onnx.save(model, path)

    return cached(name, build), {feed: normal(1, 3, 224, 224)}


def mobilenet_int8(form="QDQ"):
    source, feeds = vision("mobilenet")

    def build(path):
        from types import SimpleNamespace

        from onnxruntime import quantization as q

        reader = SimpleNamespace(
            get_next=partial(next, ({"x": x} for x in normal(4, 1, 3, 224, 224)), None)
        )
        q.quantize_static(
            source,
            path,
            reader,
            quant_format=q.QuantFormat[form],
            per_channel=True,
            activation_type=q.QuantType.QUInt8,
        )

    return cached(f"mobilenet_{form.lower()}", build), feeds


def sklearn(kind):
    def build(path):
        from skl2onnx import to_onnx
        from sklearn import datasets, ensemble, linear_model, pipeline, preprocessing

        x, y = datasets.make_classification(2000, 30, n_informative=10, n_classes=3, random_state=0)
        model = {
            "logreg": pipeline.make_pipeline(
                preprocessing.StandardScaler(), linear_model.LogisticRegression()
            ),
            "forest": ensemble.RandomForestClassifier(100, max_depth=10, random_state=0),
            "boosting": ensemble.GradientBoostingRegressor(random_state=0),
        }[kind].fit(x, y)
        options = {"zipmap": False} if kind == "forest" else None  # logreg keeps the default ZipMap
        Path(path).write_bytes(
            to_onnx(model, np.float32(x[:1]), options=options).SerializeToString()
        )

    return cached(f"sklearn_{kind}", build), {"X": normal(1000, 30)}


MODELS: dict[str, Any] = {
    "kokoro": kokoro,
    "minilm_fp16": partial(minilm, "fp16"),
    "minilm_int8": partial(minilm, "int8"),
    "minilm_q4": partial(minilm, "q4"),
    "minilm_ortopt": partial(minilm, "ortopt"),
    "smollm2_step": smollm2,
    "smollm2_prompt": partial(smollm2, new=384, past=2),
    "whisper_tiny": whisper,
    "dinov2_small": dinov2,
    "mobilenet": partial(vision, "mobilenet", dynamo=True),
    "mobilenet_qdq": mobilenet_int8,
    "mobilenet_qoperator": partial(mobilenet_int8, "QOperator"),
    "regnet": partial(vision, "regnet"),
    "unet": partial(vision, "unet", 256),
    "detector": partial(vision, "Detector", 640),
    "squeezenet": partial(onnx_classifier, "squeezenet", "data_0"),
    "shufflenet": partial(onnx_classifier, "shufflenet"),
    "densenet": partial(onnx_classifier, "densenet121", "data_0"),
    "inception": partial(onnx_classifier, "inception_v1", "data_0"),
    "sklearn_logreg": partial(sklearn, "logreg"),
    "sklearn_forest": partial(sklearn, "forest"),
}

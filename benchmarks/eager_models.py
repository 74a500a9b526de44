"""Some of the benchmarked models as PyTorch modules: the same layers, with random weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

Tensors = Mapping[str, Any]


def _minilm(tensors: Tensors) -> tuple[Any, Callable[[Any], object]]:
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return BertModel(config, add_pooling_layer=False), lambda model: model(**tensors)


def _half_minilm(tensors: Tensors) -> tuple[Any, Callable[[Any], object]]:
    model, call = _minilm(tensors)
    return model.half(), call


def _resnet50(tensors: Tensors) -> tuple[Any, Callable[[Any], object]]:
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    return model, lambda model: model(*tensors.values())


def _smollm2(tensors: Tensors) -> tuple[Any, Callable[[Any], object]]:
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    layers = {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = LlamaConfig(vocab_size=49152, hidden_size=576, intermediate_size=1536, **layers)
    cache = DynamicCache()
    for layer in range(30):
        cache.update(tensors[f"past_{2 * layer}"], tensors[f"past_{2 * layer + 1}"], layer)
    inputs = {name: x for name, x in tensors.items() if not name.startswith("past")}

    def call(model: Any) -> None:
        model(**inputs, past_key_values=cache)
        cache.crop(-inputs["input_ids"].shape[1])

    return LlamaForCausalLM(config), call


_TWINS = {"MiniLM": _minilm, "minilm_fp16": _half_minilm, "ResNet": _resnet50, "smollm2": _smollm2}


def eager_twin(name: str, feeds: Tensors, device: str) -> Callable[[], object] | None:
    make = next((make for start, make in _TWINS.items() if name.startswith(start)), None)
    if make is None:
        return None
    model, call = make({key: torch.tensor(x, device=device) for key, x in feeds.items()})
    model = model.to(device).eval()

    def run() -> object:
        with torch.no_grad():
            return call(model)

    return run

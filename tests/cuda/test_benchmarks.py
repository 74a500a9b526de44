"""The GPU benchmark runs, at small sizes. Without a GPU, PyTorch's side is on the CPU."""

import numpy as np
import pytest

from opsreg.graph import Builder
from opsreg.onnx import save

from .emulation import STATE

torch = pytest.importorskip("torch")
pytest.importorskip("matplotlib")
TORCH_DEVICE = "cpu" if STATE.installed else "cuda"


@pytest.fixture
def gpu(cupy, monkeypatch):
    from benchmarks import gpu

    monkeypatch.setattr(gpu, "CALLS", 1)
    monkeypatch.setattr(gpu, "ROUNDS", 1)
    return gpu


def test_the_catalogue_is_checked_against_pytorch_and_timed(gpu):
    inputs = {"cumsum": [(4, 6, 5)], "top_k": [(3, 40), np.array(10)]}
    small = [each._replace(inputs=inputs[each.op]) for each in gpu.chosen_by(list(inputs))]
    _, *rows, summary = gpu.catalogue(small, TORCH_DEVICE)
    assert [row.split()[1] for row in rows] == ["cumsum", "cumsum_bp", "cumsum", "top_k"]
    assert "4 calls: median" in summary
    with pytest.raises(AssertionError, match="cumsum"):
        list(gpu.catalogue([small[0]._replace(torch=torch.neg)], TORCH_DEVICE))


def test_a_model_is_checked_against_the_cpu_and_timed(gpu, tmp_path):
    g = Builder()
    save(g.build(y=g.input("x", (9,)) * np.arange(9, dtype="f4")), path := tmp_path / "ramp.onnx")
    model = gpu.Model(lambda: str(path), {"x": np.ones(9, "f4")})
    assert gpu.model_row("ramp", model, TORCH_DEVICE).startswith("| ramp | | ")

"""Where work runs, what is refused, and what `out` may overlap."""

from unittest.mock import Mock

import numpy as np
import pytest

import opsreg
from opsreg import OpError
from opsreg.core.kernel import require_cupy

from .emulation import STATE
from .support import activity, assert_close, normal, upload


@pytest.fixture
def second_gpu(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    return cupy.cuda.Device(1)


def test_the_watch_sees_launches_and_downloads():
    x = upload(normal(8))
    assert activity(lambda: (x + x) + x) == (2, False)
    assert activity(x.get).waited


def test_mixed_inputs_are_refused_by_name():
    x, g = normal(4), upload(normal(4))
    with pytest.raises(OpError, match=r"lrelu_bp.*x on cpu, g on cuda:0"):
        opsreg.execute("lrelu_bp", x, g)
    with pytest.raises(OpError, match=r"x on cuda:0, out on cpu"):
        opsreg.execute("lrelu", g, out=x)
    with pytest.raises(OpError, match=r"x on cpu, out on cuda:0"):
        opsreg.execute("lrelu", x, out=g)


def test_two_gpus_are_refused_by_name(second_gpu):
    with second_gpu:
        g = upload(normal(4))
    with pytest.raises(OpError, match=r"x on cuda:0, g on cuda:1"):
        opsreg.execute("lrelu_bp", upload(normal(4)), g)


@pytest.mark.parametrize("op", ["lrelu", "softmax", "crelu"])
def test_work_runs_on_the_arrays_device(cupy, second_gpu, op):
    with second_gpu:
        x = upload(normal((2, 4)))
    before = len(STATE.launches)
    y = opsreg.execute(op, x)
    assert (y.device.id, cupy.cuda.runtime.getDevice()) == (1, 0)
    assert all(device == 1 for _, device, _ in STATE.launches[before:])
    with second_gpu:
        assert_close(y, opsreg.execute(op, normal((2, 4))))


def test_a_python_scalar_joins_the_arrays_device():
    x = normal((2, 4))
    on_gpu = upload(x)
    assert_close(opsreg.execute("prelu", on_gpu, 0.25, shared_axes=1), np.where(x < 0, x / 4, x))
    assert not activity(lambda: opsreg.execute("prelu", on_gpu, 0.25, shared_axes=1)).waited


@pytest.mark.parametrize(
    "views",
    [lambda a: (a, a), lambda a: (a, a.T), lambda a: (a[:-1], a[1:]), lambda a: (a, a[::-1])],
    ids=["same", "transposed", "shifted", "reversed"],
)
@pytest.mark.parametrize("op", ["lrelu", "softmax"])
def test_an_overlapping_out_gets_the_right_answer(op, views):
    host = normal((70, 70))
    x, out = views(upload(host))
    opsreg.execute(op, x, out=out)
    assert_close(out, opsreg.execute(op, views(host)[0], kernel="portable"))


def test_a_broadcast_out_is_refused_though_cupy_would_write_it(cupy):
    row = upload(np.zeros(3, np.float32))
    with pytest.raises(OpError, match=r"lrelu: out: .*broadcast"):
        opsreg.execute("lrelu", upload(normal((2, 3))), out=cupy.broadcast_to(row, (2, 3)))
    assert not row.get().any()


class Foreign:
    """Another library's array, of which only DLPack is known."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dlpack_arrays_are_used_without_a_copy(dtype):
    host = normal(9, dtype)
    x = upload(host)
    opsreg.execute("lrelu", Foreign(x), out=Foreign(x))
    assert_close(x, opsreg.execute("lrelu", host))


def test_a_pytorch_tensor_on_the_gpu(cupy):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("not verified without a GPU: PyTorch's CUDA tensors")
    x = torch.linspace(-3, 3, 24, device="cuda").reshape(4, 6).T
    y = opsreg.execute("elu", x)
    assert isinstance(y, cupy.ndarray)
    torch.testing.assert_close(torch.from_dlpack(y), torch.nn.functional.elu(x))


def not_found(library):
    from cuda.pathfinder import DynamicLibNotFoundError

    return DynamicLibNotFoundError(f'Failure finding "{library}": No such file')


@pytest.mark.parametrize("missing", ["NVRTC", "headers"])
def test_a_missing_compiler_is_named(cupy, monkeypatch, missing):
    x = upload(normal(3))
    if missing == "NVRTC":
        monkeypatch.setattr(cupy.cuda.nvrtc, "getVersion", Mock(side_effect=not_found("libnvrtc")))
    else:
        monkeypatch.setattr("cuda.pathfinder.find_nvidia_header_directory", lambda name: None)
    require_cupy.cache_clear()
    with pytest.raises(OpError, match=f"{missing}.*cuda12"):
        opsreg.execute("elu", x, registry=opsreg.Registry())


def test_a_missing_library_is_named(cupy, monkeypatch):
    error = ImportError()  # as CuPy reports it
    error.__cause__ = not_found("libcublas.so.13")
    monkeypatch.setattr("opsreg.kernels.cuda.blas.gemm", Mock(side_effect=error))
    x = upload(normal(2))
    with pytest.raises(OpError, match=r"matmul: .*libcublas.so.13: install .*cuda13"):
        opsreg.execute("matmul", x, x)


def test_a_numpy_only_kernel_says_so():
    registry = opsreg.Registry()
    opsreg.declare("reverse", inputs=["x"], kernel=lambda x: x[::-1], registry=registry)
    with pytest.raises(OpError, match=r"reverse.*no kernel for cuda"):
        opsreg.execute("reverse", upload(normal(3)), registry=registry)

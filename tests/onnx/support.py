"""Helpers for tests of ONNX operators.

    model = one_node("Softmax", x, opset=11, axis=1)     # None is an absent input
    run(model, x); run_onnxruntime(model, x)             # each gives a list of outputs
    assert_matches_onnxruntime("Softmax", x, opset=11, axis=1)

onnx's node cases, by a regular expression on their names:

    python -m tests.onnx.support 'softmax|hardmax' [--traceback] [--symbolic]
"""

import argparse
import getpass
import pickle
import re
import sys
import tempfile
import traceback
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

import opsreg
from opsreg.core.files import atomic_write


def one_node(op_type, *inputs, opset=21, outputs=1, domain="", constants=(), **attributes):
    """A model of one node. The inputs at the positions in `constants` become initializers."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)]
    present = [(i, np.asarray(x)) for i, x in enumerate(inputs) if x is not None]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(
                names[i], helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            for i, x in present
            if i not in constants
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [numpy_helper.from_array(x, names[i]) for i, x in present if i in constants],
    )
    opsets = {"": 21, domain: opset}
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10)


def parse(text, opset=21):
    """A model from a graph in ONNX's text syntax."""
    imports = f'"" : {opset}, "opsreg" : 1, "local" : 1'
    return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")


def _feeds(model, inputs):
    """Takes the inputs as `one_node` took them, or only those of the graph."""
    names = [each.name for each in model.graph.input]
    if len(inputs) != len(names):
        inputs = [inputs[int(name[1:])] for name in names]
    return {
        n: x if isinstance(x, list) else np.asarray(x) for n, x in zip(names, inputs, strict=True)
    }


def run(model, *inputs):
    return list(opsreg.onnx.backend.prepare(model).run(_feeds(model, inputs)))


def onnxruntime_session(model, optimize=False):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    # Without VNNI its sums of uint8 times int8 saturate. This has it convert constant weights.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run_onnxruntime(model, *inputs):
    return onnxruntime_session(model).run(None, _feeds(model, inputs))


def without_shapes(model, *, ranks=True):
    """A copy whose inputs have unknown sizes, or even unknown ranks."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for each in copy.graph.input:
        if each.type.HasField("tensor_type"):
            for dim in each.type.tensor_type.shape.dim:
                dim.Clear()
            if not ranks:
                each.type.tensor_type.ClearField("shape")
    return copy


def assert_same(actual, expected, rtol=1e-5, atol=1e-6):
    """Arrays, or lists of them, have the same shapes and dtypes, and close values."""
    if expected is None:
        assert actual is None
    elif isinstance(expected, list | tuple):
        assert isinstance(actual, list | tuple) and len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, rtol, atol)
    else:
        expected = np.asarray(expected)
        assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
        if expected.dtype.kind in "OU":
            np.testing.assert_array_equal(actual, expected)
            return
        assert actual.dtype == expected.dtype, f"dtype {actual.dtype}, expected {expected.dtype}"
        if expected.dtype.name == "bfloat16":
            actual, expected, rtol = actual.astype("f4"), expected.astype("f4"), max(rtol, 2**-6)
        if expected.dtype.kind in "biu" or rtol == atol == 0:
            np.testing.assert_array_equal(actual, expected)
        else:
            np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def assert_matches_onnxruntime(op_type, *inputs, rtol=1e-5, atol=1e-6, **options):
    """Also with the sizes left out of the model, as they are in most real ones."""
    model = one_node(op_type, *inputs, **options)
    expected = run_onnxruntime(model, *inputs)
    for variant in (model, without_shapes(model)):
        assert_same(run(variant, *inputs), expected, rtol, atol)


class Case(NamedTuple):
    name: str
    serialized: bytes
    data_sets: list
    rtol: float
    atol: float

    @property
    def model(self):
        return onnx.ModelProto.FromString(self.serialized)


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


def _generated_cases():
    from onnx.backend.test.loader import load_model_tests

    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    return [
        (case.name, case.model.SerializeToString(), _plain(case.data_sets), case.rtol, case.atol)
        for case in cases
    ]


@cache
def node_cases():
    """onnx's node cases by name. Generating them is slow, so they are kept in the temp folder."""
    folder = Path(tempfile.gettempdir(), f"opsreg-tests-{getpass.getuser()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"node-cases-{onnx.__version__}-{np.__version__}.pickle"
    if not path.exists():
        with atomic_write(path) as file:
            pickle.dump(_generated_cases(), file)
    return {fields[0]: Case(*fields) for fields in pickle.loads(path.read_bytes())}


def expected_failures():
    """Why each node case that fails does so, by its name."""
    lines = Path(__file__).with_name("expected_failures.txt").read_text().splitlines()
    return dict(line.split(": ", 1) for line in lines if line and not line.startswith("#"))


def check_case(case, model=None, device="CPU"):
    prepared = opsreg.onnx.backend.prepare(model or case.model, device)
    for inputs, expected in case.data_sets:
        assert_same(prepared.run(inputs), expected, case.rtol, case.atol)


def main():
    parser = argparse.ArgumentParser(description="Run onnx's node cases.")
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--traceback", action="store_true")
    parser.add_argument("--symbolic", action="store_true", help="leave sizes out of the models")
    args = parser.parse_args()
    cases = [case for name, case in node_cases().items() if re.search(args.pattern, name)]
    failed = 0
    for case in cases:
        try:
            check_case(case, without_shapes(case.model) if args.symbolic else None)
        except Exception as error:
            failed += 1
            print(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:240]}")
            if args.traceback:
                traceback.print_exc()
    print(f"{len(cases) - failed} of {len(cases)} cases pass")
    sys.exit(failed > 0 or not cases)


if __name__ == "__main__":
    main()

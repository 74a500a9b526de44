"""Other libraries' names lead to the right op, and descriptions say how an op is made."""

import numpy as np
import pytest

import opsreg
from opsreg import ops
from opsreg.cli.catalogue import entry
from opsreg.cli.wording import onnx_names
from opsreg.core.other_names import OTHER_NAMES, RECIPES, hint, lead
from opsreg.formula import where
from tests.cli.test_cli import invoke, output, parsed
from tests.helpers import refused

KNOWN = [name for op in opsreg.list_ops() for name in op.names]
SLOPE = 0.5


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("silu", "swish"),
        ("SiLU", "swish"),
        ("cat", "concat"),
        ("np.concatenate", "concat"),
        ("torch.clamp_", "clip"),
        ("max", "reduce_max"),
        ("Max", "maximum"),
        ("sum", "reduce_sum"),
        ("Sum", "add"),
        ("LayerNormalization", "layer_norm"),
        ("LogSoftmax", "log_softmax"),
        ("HardSigmoid", "clipped_linear"),
        ("Linear", "matmul"),
        ("log10", "log"),
    ],
)
def test_a_name_leads_to_its_op_but_does_not_run_it(name, op):
    with refused(f"unknown op {name!r}", repr(op)):
        opsreg.execute(name, [1.0])
    assert op in {line.split(" ")[0] for line in output(f"list {name}").splitlines()[2:4]}
    assert f"\n{op}(" in f"\n{output(f'describe {name}')}"
    assert name in invoke(f"describe {name}").stderr


def test_a_name_that_means_something_else_here_says_so():
    result = invoke("describe linear")
    assert result.stdout.startswith("identity(") and "matmul(" in result.stderr
    assert "conv2d is conv," in invoke("describe conv2d").stderr
    assert invoke("describe leakyrelu").stderr == ""


@pytest.mark.parametrize(
    "name", ["eigh", "cond", "isin", "cummax", "nanmax", "adamw", "", "x" * 9999]
)
def test_no_hint_is_better_than_a_wrong_one(name):
    assert hint(name, KNOWN) == ""


@pytest.mark.parametrize("name", ["sotfmax", "softmx", "softmaxx", "softnax"])
def test_a_slip_is_corrected(name):
    assert hint(name, KNOWN) == " Did you mean 'softmax'?"


def test_the_tables_name_only_ops():
    assert {*OTHER_NAMES, *(op for op, _ in RECIPES.values())} <= set(KNOWN)


def test_no_numpy_function_is_taken_for_a_slip():
    ufuncs = [name for name in dir(np) if isinstance(getattr(np, name), np.ufunc)]
    assert [name for name in ufuncs if hint(name, KNOWN) and not lead(name, KNOWN).ops] == []


def test_every_onnx_operator_leads_to_an_op_that_corresponds_to_it():
    for operator in {name for op in opsreg.list_ops() for name in onnx_names(op)}:
        found = map(opsreg.get_op, lead(operator, KNOWN).ops)
        assert any(operator in onnx_names(op) for op in found), operator


def test_a_description_has_the_onnx_operator_and_the_formula():
    assert "In ONNX: LeakyRelu." in output("describe lrelu")
    assert "where(x < 0, slope * x, x)" in output("describe lrelu")
    assert parsed("describe erf")["onnx"] == ["Erf"]
    described = parsed("describe conv")
    assert [described[key] for key in ("onnx", "formula", "definition")] == [["Conv"], None, None]


def test_the_source_of_a_users_op_comes_with_what_it_uses(registry):
    def leaky(x):
        return where(x < 0, SLOPE * x, x)

    @opsreg.elementwise(registry=registry, name="relu", replace=True)
    def twice(x):
        """Not repeated."""
        return leaky(leaky(x))

    assert entry(twice)["onnx"] == ()
    assert entry(twice)["formula"] == (
        "def twice(x):\n    return leaky(leaky(x))\n\n"
        "def leaky(x):\n    return where(x < 0, SLOPE * x, x)\n\nSLOPE = 0.5"
    )
    defined = opsreg.define(lambda x: ops.exp(x) - x, name="rise", registry=registry)
    assert entry(defined)["definition"] == "lambda x: ops.exp(x) - x"
    typed = opsreg.define(eval("lambda x: x + x"), name="typed", registry=registry)
    assert entry(typed)["definition"] is None

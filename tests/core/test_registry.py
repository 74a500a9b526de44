"""Names, scopes, replacement and plugins."""

import importlib.util
from pathlib import Path

import attrs
import pytest

import opsreg
from opsreg import Registry, execute, get_op, list_ops
from opsreg.core.services import MODULE_OF, service
from tests.helpers import refused, run_python


def test_a_declaration_is_frozen_and_found_by_synonym():
    op = get_op("leakyrelu")
    assert op is get_op("lrelu") and op.gradient == "lrelu_bp"
    assert get_op("layer_norm").input_count == (2, 3)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        op.name = "other"


def test_the_list_has_each_op_once_in_order():
    names = [op.name for op in list_ops()]
    assert names == sorted(set(names))
    assert "lrelu" in names and not {"leakyrelu", "leakyreluderivative_bp"} & set(names)


@pytest.mark.parametrize("name", ["sigmod", "Sigmoid"])
def test_a_misspelt_name_gets_a_suggestion(name):
    with refused(repr(name), "Did you mean 'sigmoid'?"):
        execute(name, [1.0])


@pytest.mark.parametrize("name", [None, 3, ["relu"]])
def test_a_name_that_is_no_string(name):
    with refused("the name of an op", type(name).__name__):
        execute(name, [1.0])


def test_a_scope_sees_its_parent_and_never_changes_it(registry):
    child = Registry(registry)
    opsreg.elementwise(lambda x: 2 * x, name="twice", registry=registry)
    opsreg.elementwise(lambda x: 3 * x, name="thrice", registry=child)
    assert [execute(name, 1, registry=child) for name in ("relu", "twice", "thrice")] == [1, 2, 3]
    assert "thrice" not in registry and "twice" not in Registry()
    assert len(list_ops(registry=child)) == len(list_ops()) + 4


@pytest.mark.parametrize(
    "options", [{"name": "relu"}, {"synonyms": ["leakyrelu"]}, {"gradient_synonyms": ["ReluGrad"]}]
)
def test_a_taken_name_is_refused_and_nothing_is_added(options, registry):
    with refused("replace=True"):
        opsreg.elementwise(lambda x: x, registry=registry, **{"name": "fresh", **options})
    assert list_ops(registry=registry) == list_ops()


def test_a_replacement_reaches_synonyms_gradients_and_children(registry):
    child, x = Registry(registry), execute("identity", [-100])
    assert execute("leakyrelu", x, registry=child) == -1
    opsreg.elementwise(lambda x: 2 * x, name="lrelu", registry=registry, replace=True)
    assert execute("leakyrelu", x, registry=child) == -200
    assert execute("lrelu_bp", x, [1], registry=child) == 2
    assert execute("leakyrelu", x) == -1


def test_a_replacement_without_a_gradient_hides_the_old_one(registry):
    opsreg.elementwise(lambda x: x, name="tanh", derivative=False, registry=registry, replace=True)
    assert "tanh_bp" not in registry and "TanhGrad" not in registry
    assert len(list_ops(registry=registry)) == len(list_ops()) - 1
    assert execute("tanh_bp", 0, 1) == 1


def test_plugins_add_ops_and_a_broken_one_only_warns(tmp_path):
    entry_points = "broken = no_such_module\nmodule = extra\nfunction = extra:declare"
    source = (
        "opsreg.elementwise(lambda x: 2 * x, name='twice')\n"
        "def declare(): opsreg.elementwise(lambda x: 3 * x, name='thrice')"
    )
    script = f"""
    {installed(tmp_path, entry_points, source)}
    import warnings
    with warnings.catch_warnings(record=True) as caught:
        print(opsreg.execute("twice", 1), opsreg.execute("thrice", 1))
    print(*(each.message for each in caught))
    """
    results, warning = run_python(script).splitlines()
    assert results == "2.0 3.0"
    assert warning.startswith("plugin 'broken' failed: ModuleNotFoundError")


def installed(folder, entry_points, source):
    metadata = folder / "extra-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: extra\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[opsreg.ops]\n{entry_points}\n")
    (folder / "extra.py").write_text(f"import opsreg\n{source}\n")
    return f"import sys, numpy as np, opsreg; sys.path.append({str(folder)!r})\n"


MARKED_RELU = "opsreg.register_kernel('relu', lambda x, **_: 0 * x + 7, name='marked')"
IN_A_SESSION = """
g = opsreg.graph.Builder()
print(opsreg.Session(g.build(y=g.relu(g.input("x", ())))).run({"x": np.float32(1)})["y"])
"""


@pytest.mark.parametrize("call", ["print(opsreg.execute('relu', 1.0))", IN_A_SESSION])
def test_a_plugin_that_only_adds_a_kernel_serves_the_first_call(tmp_path, call):
    assert run_python(installed(tmp_path, "kernels = extra", MARKED_RELU) + call) == "7.0"


def test_a_plugin_may_call_ops_while_the_user_imports_it(tmp_path):
    source = f"opsreg.execute('tanh', 0.0)\ndef add(): {MARKED_RELU}"
    script = "import extra; print(opsreg.execute('relu', 1.0))"
    assert run_python(installed(tmp_path, "kernels = extra:add", source) + script) == "7.0"


def test_a_plugin_that_was_interrupted_is_loaded_again(tmp_path):
    source = f"import sys\nif not hasattr(sys, 'again'): raise KeyboardInterrupt\n{MARKED_RELU}"
    script = """
try:
    opsreg.execute("relu", 1.0)
except KeyboardInterrupt:
    sys.again = True
    print(opsreg.execute("relu", 1.0))
"""
    assert run_python(installed(tmp_path, "kernels = extra", source) + script) == "7.0"


def test_without_plugins_a_call_makes_no_slow_search():
    script = "import sys, opsreg; opsreg.ops.relu(1.0); print('importlib.metadata' in sys.modules)"
    assert run_python(script) == "False"


_FAMILIES = """
import sys, opsreg
def imported():
    paths = [name.split(".") for name in sys.modules if name.startswith("opsreg.catalogue.")]
    return {path[3] for path in paths if len(path) == 4}
"""


def test_a_family_is_imported_when_it_is_first_needed():
    script = """
assert not imported()
opsreg.elementwise(lambda x: 2 * x, name="doubled")
assert "doubled" in opsreg.Registry() and not imported()
assert opsreg.ops.leakyrelu([-1.0], alpha=0.5) == -0.5 and imported() == {"rectifiers"}
plans = opsreg.core.registry.GLOBAL._plans
assert opsreg.get_op("tanh_bp_bp").gradient_of == "tanh_bp"
assert opsreg.get_op("_loose_concat") and opsreg.core.registry.GLOBAL._plans is plans
try:
    opsreg.elementwise(lambda x: x, name="sub")
except opsreg.OpError as error:
    assert "belongs to op 'subtract'" in str(error)
else:
    raise AssertionError("the name of an op that was not yet declared was free")
"""
    run_python(_FAMILIES + script)


def test_threads_that_ask_at_once_find_every_name_in_the_index():
    script = """
from concurrent.futures import ThreadPoolExecutor
from opsreg.core.registry import BUILTINS, builtin_names
names = sorted(builtin_names())
with ThreadPoolExecutor(8) as pool:
    assert len(names) > 300 and all(pool.map(BUILTINS.__contains__, names))
"""
    run_python(_FAMILIES + script)


def test_a_family_that_ctrl_c_cut_short_is_declared_again():
    script = """
from opsreg.declaring import family
add_ops = family.add_ops
def interrupted(registry, op, *others, **options):
    add_ops(registry, op, *others, **options)
    if op.name == "elu":
        raise KeyboardInterrupt
family.add_ops = interrupted
try:
    opsreg.get_op("lrelu")
except KeyboardInterrupt:
    family.add_ops = add_ops
assert family.add_ops is add_ops
assert opsreg.get_op("lrelu") is sys.modules["opsreg.catalogue.elementwise.rectifiers"].lrelu
"""
    run_python(_FAMILIES + script)


@pytest.mark.parametrize("name", MODULE_OF)
def test_a_service_is_where_its_table_says(name):
    if ".cuda." in MODULE_OF[name]:  # importing it would need CuPy
        source = Path(importlib.util.find_spec(MODULE_OF[name]).origin).read_text("utf-8")
        assert f"\ndef {name}(" in source
    else:
        assert callable(service(name))

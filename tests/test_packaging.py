"""The direction of imports, the cost of `import opsreg`, and installed copies."""

import ast
import graphlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tomllib
import venv
from pathlib import Path
from textwrap import indent

import pytest

ROOT = Path(__file__).parents[1]

LAYERS = [
    {"core"},
    {"formula", "ops"},
    {"declaring"},
    {"catalogue"},
    {"dispatch"},
    {"graph"},
    {"onnx", "nn", "nd4j", "torch"},
    {"conformance", "dask"},
    {"cli"},
    {"__main__"},
]
HEAVY = {"click", "cupy", "dask", "llvmlite", "ml_dtypes", "onnx", "re2", "rich", "scipy", "torch"}


def modules():
    """Each source file, by its name once installed."""
    found = {}
    for folder, package in [("opsreg", "opsreg"), ("kernels", "opsreg.kernels")]:
        for path in (ROOT / folder).rglob("*.py"):
            found[".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts])] = (
                path
            )
    return found


def imported_names(module, source):
    """Every name that the source imports, inside functions too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            yield from (f"{base}.{alias.name}" for alias in node.names)


def wrong_imports(module, source):
    part = module.split(".")[1]
    if part == "kernels":
        allowed = {"core", "formula", "catalogue", "kernels"}
    else:
        level = next(index for index, layer in enumerate(LAYERS) if part in layer)
        allowed = {part}.union(*LAYERS[:level])
    # The names of the package itself come from dispatch and below.
    known = {"kernels"}.union(*LAYERS)
    for name in imported_names(module, source):
        package, inner, *_ = f"{name}.".split(".")
        target = inner if inner in known else "dispatch"
        if package == "kernels" or (package == "opsreg" and target not in allowed):
            yield f"{module} imports {name}"


def test_imports_point_one_way():
    sources = {name: path.read_text("utf-8") for name, path in modules().items()}
    del sources["opsreg.__init__"]
    assert [wrong for each in sources.items() for wrong in wrong_imports(*each)] == []


def test_no_modules_import_each_other_in_a_circle():
    paths = {name.removesuffix(".__init__"): (name, path) for name, path in modules().items()}

    def imported_modules(name, path):
        for each in imported_names(name, path.read_text("utf-8")):
            module = each if each in paths else each.rpartition(".")[0]
            if module in paths and module != "opsreg":
                yield module

    needs = {module: set(imported_modules(*each)) - {module} for module, each in paths.items()}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(paths)


@pytest.mark.parametrize(
    ("module", "source"),
    [
        ("opsreg.core.spec", "def f():\n  from opsreg.dispatch import api"),
        ("opsreg.catalogue.nn.softmax", "import opsreg"),
        ("opsreg.graph.builder", "from .. import onnx"),
        ("opsreg.dispatch.plan", "import opsreg.kernels.cpu"),
        ("opsreg.kernels.cpu.softmax", "from opsreg import execute"),
        ("opsreg.kernels.cpu.softmax", "from kernels.common import cache"),
    ],
)
def test_a_wrong_import_is_noticed(module, source):
    assert len(list(wrong_imports(module, source))) == 1


def run(*command, cwd=ROOT, **variables):
    env = {**{k: v for k, v in os.environ.items() if not k.startswith("GIT_")}, **variables}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_import_and_a_small_call_load_no_heavy_library():
    script = """
import sys, numpy, opsreg
x = numpy.ones((2, 8), "float32")
opsreg.execute("prelu_bp", x, x[0], opsreg.execute("softmax", opsreg.execute("elu", x)))
opsreg.nn.PReLU().forward(x)
print(*sys.modules)
"""
    loaded = set(run(sys.executable, "-c", script).split())
    assert "opsreg.kernels.portable.formula" in loaded
    assert not loaded & HEAVY


def test_a_session_does_not_import_what_builds_and_differentiates_graphs():
    script = "import sys, opsreg; opsreg.Session; print(*sys.modules)"
    loaded = set(run(sys.executable, "-c", script).split())
    assert "opsreg.graph.runtime.session" in loaded
    assert not loaded & {"opsreg.graph.builder", "opsreg.graph.autodiff.control"}


def test_every_subpackage_is_listed():
    """setuptools silently leaves out one that is not."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {name.rpartition(".")[0] for name in modules()} | {"pytest_opsreg"}


def test_every_public_subpackage_is_an_attribute():
    """In a new interpreter, since importing a subpackage sets the attribute too."""
    script = """
import opsreg
for name in "nd4j", "graph", "nn", "onnx", "conformance":
    assert getattr(opsreg, name).__name__ == f"opsreg.{name}"
"""
    run(sys.executable, "-c", script)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a fresh repository, so that a build leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("source")
    for name in ("opsreg", "kernels", "scripts"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run(*git, *arguments, cwd=folder)
    return folder


UNRELATED_CONFTEST = """
import sys
assert "pytest_opsreg" in sys.modules and not {"numpy", "opsreg"} & set(sys.modules)
"""
MARKED_TEST = """
import pytest

@pytest.mark.opsreg("relu", dtypes=["float32"], effort="light")
def test_relu(conformance):
    assert conformance.passed
"""


def test_the_pytest_plugin_imports_nothing_until_its_marker_is_used(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (module,) = project["entry-points"]["pytest11"].values()
    (tmp_path / "test_unrelated.py").write_text("def test():\n" + indent(UNRELATED_CONFTEST, " "))
    variables = {"PYTHONPATH": str(ROOT / "scripts"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    printed = run(sys.executable, "-m", "pytest", "-p", module, cwd=tmp_path, **variables)
    assert "1 passed" in printed


MAIN_JOB = """
import importlib.util, sys, numpy as np, opsreg
assert opsreg.__file__.startswith(sys.prefix), opsreg.__file__
x = np.tile(np.float32([-4, 2]), (64, 512))
y = opsreg.execute("prelu", x, np.float32([0.25]), shared_axes=(1,), kernel="cpu")
assert (y == np.tile([-1, 2], (64, 512))).all()
assert sys.modules["opsreg.kernels.cpu.formula"].__file__.startswith(sys.prefix)
import opsreg.conformance, opsreg.graph, opsreg.nn, opsreg.onnx
print(opsreg.__path__[0])
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(source, repository, tmp_path):
    pip = [sys.executable, "-m", "pip"]
    target = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, repository, cwd=tmp_path)
        (target,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    outside = {"cwd": tmp_path, "PYTHONPATH": ""}
    run(*pip, "--python", python, "install", "--no-deps", "--no-compile", target, **outside)
    # The dependencies are borrowed from this environment, without its editable installs.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    (packages / "dependencies.pth").write_text("\n".join(borrowed))

    installed = Path(run(python, "-c", MAIN_JOB, **outside).strip())
    checkout_only = {Path("kernels/__init__.py")}
    sources = files(repository / "opsreg") | files(repository, "kernels")
    assert files(installed) == sources - checkout_only
    assert "The ggml authors" in (installed / "kernels/portable/quantize/LICENSE.ggml").read_text()
    assert (installed / "onnx/schemas.txt").is_file()
    assert not (packages / "kernels").exists()
    (tmp_path / "conftest.py").write_text(UNRELATED_CONFTEST)
    (tmp_path / "test_marked.py").write_text(MARKED_TEST)
    plugin = ["-p", "opsreg.conformance.plugin"]
    only_ours = {**outside, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "1 passed" in run(python, "-m", "pytest", *plugin, "test_marked.py", **only_ours)
    printed = run(python.with_name("opsreg"), "run", "lrelu", "[-4, 2]", "alpha=0.25", **outside)
    assert "[-1.,  2.]" in printed


def files(root, folder=""):
    paths = (path for path in (root / folder).rglob("*") if path.is_file())
    return {path.relative_to(root) for path in paths if path.suffix != ".pyc"}

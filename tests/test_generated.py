"""schemas/ and docs/ops/ against the declarations that they come from."""

import copy
import json

import jsonschema
import pytest

from opsreg.core.registry import BUILTINS, all_ops
from scripts.generate import ROOT, generated_files, regenerate, stale_files


@pytest.fixture(scope="module")
def files():
    return generated_files()


@pytest.fixture(scope="module")
def validator(files):
    schema = json.loads(files["schemas/ops.schema.json"])
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_the_committed_files_are_current():
    assert not list(stale_files(ROOT)), "run `python -m scripts.generate`"


def test_changed_missing_and_surplus_files_are_found_and_mended(tmp_path):
    regenerate(tmp_path)
    (tmp_path / "schemas/rectifiers.json").write_text("{}")
    (tmp_path / "schemas/gone.json").write_text("{}")
    (tmp_path / "docs/ops/README.md").unlink()
    stale = ["docs/ops/README.md", "schemas/gone.json", "schemas/rectifiers.json"]
    assert list(stale_files(tmp_path)) == stale
    regenerate(tmp_path)
    assert not stale_files(tmp_path)


def test_every_op_is_in_a_valid_schema_and_in_the_reference(files, validator):
    ops = all_ops(BUILTINS)
    listed = []
    for family in {op.family for op in ops}:
        document = json.loads(files[f"schemas/{family}.json"], parse_constant=pytest.fail)
        validator.validate(document)
        listed += [entry["name"] for entry in document["ops"]]
    assert sorted(listed) == [op.name for op in ops]
    for op in ops:
        page = files[f"docs/ops/{op.family}.md"]
        assert f"`{op.name}(" in page
        assert (f"\n## {op.name}\n" in page) == (op.gradient_of is None)


def test_the_json_schema_names_every_field_and_refuses_a_wrong_document(files, validator):
    document = json.loads(files["schemas/rectifiers.json"])
    document["ops"] = [entry for entry in document["ops"] if entry["name"] == "prelu"]
    assert validator.is_valid(document)
    assert not validator.is_valid({**document, "schema_version": 2})
    parts = ("inputs", "outputs", "attributes", "constraints")
    for find in [lambda op: op, *(lambda op, part=part: op[part][0] for part in parts)]:
        for field in find(document["ops"][0]):
            lacking = copy.deepcopy(document)
            del find(lacking["ops"][0])[field]
            assert not validator.is_valid(lacking), field


def test_a_formula_is_shown_under_its_name(files):
    page = files["docs/ops/logic.md"]
    assert "def less(x: Expr, y: Expr) -> Expr:\n    return f.cast(x < y, BOOL)" in page
    assert "def bitwise_xor(" in page
    assert not [path for path, text in files.items() if "\nlambda " in text]


def test_arithmetic_is_not_read_as_markdown(files):
    page = files["docs/ops/rectifiers.md"]
    assert r"alpha \* x below 0" in page
    assert "**0 is the last axis" in page

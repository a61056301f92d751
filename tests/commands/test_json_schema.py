import json
import re

import pytest
import yaml

from pipeline.base.errors import Where
from pipeline.commands.json_schema import schema_text
from pipeline.config.load import KEYS
from pipeline.config.tree import read_yaml
from pipeline.ops import built_in_ops
from tests.harness import ROOT

SCHEMA = json.loads(schema_text())
CONFIGS = sorted(ROOT.glob("configs/**/*.yaml"))


def mistakes(text):
    validator = pytest.importorskip("jsonschema").Draft7Validator
    return list(validator(SCHEMA).iter_errors(read_yaml(text, Where("config"))))


def outline(tree, path=""):
    """Keys, choices and defaults, which do not vary with pydantic's release."""
    if isinstance(tree, list):
        return {line for item in tree for line in outline(item, path)}
    if not isinstance(tree, dict):
        return {f"{path}={tree}"} if path.endswith(("/enum", "/const", "/default", "/description")) else {path}
    return {line for key, value in tree.items() for line in outline(value, path + f"/{key}" * (key != "anyOf"))}


def test_the_shipped_schema_is_current():
    def facts(schema):
        return {line if "=" in line else line.rpartition("/")[0] for line in outline(schema)}

    assert facts(json.loads((ROOT / "configs/schema.json").read_text())) == facts(SCHEMA), "run: make schema"


def test_it_has_every_key_and_every_attribute():
    pytest.importorskip("jsonschema").Draft7Validator.check_schema(SCHEMA)
    assert SCHEMA["properties"].keys() == set(KEYS)
    for op in built_in_ops().values():
        assert SCHEMA["definitions"][op.__name__]["properties"].keys() == op.model_fields.keys()


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.name)
def test_each_shipped_config_points_at_it_and_fits_it(path):
    named = re.match(r"# yaml-language-server: \$schema=(\S+)\n", path.read_text())
    assert named and (path.parent / named[1]).resolve() == (ROOT / "configs/schema.json").resolve()
    assert not mistakes(path.read_text())


def test_the_configs_in_the_manual_fit_it():
    for page in ROOT.glob("docs/*.md"):
        for text in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S):
            assert isinstance(yaml.safe_load(text), dict) and not mistakes(text), page


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        ("{precision: FP16, dims: {batch: 8, n: {max: '5'}}, verify: null}", True),
        ("{builder: {architectures: 9.0, fuse: $(on)}, outputs: [a, {name: b, dtype: fp16}]}", True),
        ("ops: [{name: a, op: LeakyRelu, attrs: {alpha: 1}}, {name: b, block: c, repeat: 2}]", True),
        ("ops: [{name: a, op: mean, inputs: x, attrs: {axis: rank - 1}}]", True),
        ("custom_ops: {a: {attrs: {b: 'list[int]', c: {type: int, default: 1}}}}", True),
        ("precison: fp16", False),
        ("precision: fp17", False),
        ("dims: {batch: {maxi: 5}}", False),
        ("ops: [{name: a, op: mean, attrs: {axes: 1}}]", False),
        ("ops: [{name: a, op: linear, weights: {wieght: w}}]", False),
        ("blocks: {b: {ops: [{op: relu}]}}", False),
    ],
)
def test_it_takes_what_validate_takes_and_marks_slips(text, fits):
    assert (not mistakes(text)) == fits

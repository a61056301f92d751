import contextlib
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.config.layers import parse_assignments

CLEAN = """\
precision: fp16
weights: w.npz
dims: {batch: {min: 1, opt: 2, max: 8}}
inputs:
  x: {dtype: float32, shape: [batch, 4]}
ops:
  - {name: norm, op: layer_norm, attrs: {epsilon: 0.00001}}
  - {name: act, op: gelu}
outputs: [act]
"""
BLOCKS = """\
params: {depths: [1, 2], twice: "$(2 * depths[1])"}
inputs: {x: {shape: [twice]}}
blocks:
  residual:
    params: {on: true}
    ops:
      - {name: act, op: gelu, when: $(on)}
      - {name: sum, op: add, inputs: [x, act]}
  stage:
    params: {depth: null}
    ops:
      - {name: blocks, block: residual, repeat: $(depth), params: {on: $(i == 0)}}
ops:
  - name: stages
    block: stage
    repeat: 2
    precision: bf16
    params:
      depth: $(depths[i])
outputs: [stages.0, stages]
"""


@pytest.fixture
def write(tmp_path):
    np.savez(tmp_path / "w.npz", **{"norm.weight": np.ones(4)})

    def write(text, name="model.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def summary(path, *assignments):
    network = pipeline.validate(path, parse_assignments(assignments)).network
    return (
        network.inputs,
        network.domain.profiles,
        [(n.name, n.op, (n.input_names, n.specs), n.precision) for n in network.nodes],
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "---\n" + CLEAN + "---\n",
        CLEAN.replace("0.00001", "1e-5"),
        CLEAN.replace("0.00001", "'1E-5'").replace("max: 8", 'max: "8"').replace("4]", "'4']"),
        CLEAN.replace("fp16", "FP16").replace("float32", "Float32"),
        CLEAN.replace("max: 8", "max: 08"),
        "params: {base: &base {op: gelu}}\n" + CLEAN.replace("op: gelu", "<<: *base"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, text):
    assert summary(write(text, "café noir.yaml")) == summary(write(CLEAN))


BOMB = "params:\n  a0: &a0 [1, 1]\n" + "".join(f"  a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 35))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("- 1", "not a mapping"),
        (CLEAN + "precision: fp32\n", r":10: precision: duplicate key; it is also on line 1"),
        (CLEAN.replace("  x:", "\tx:"), ":5: .*not tabs"),
        (CLEAN.replace("precision: ", "precision:\u00a0"), ":2: .*no-break space"),
        (f"```yaml\n{CLEAN}```", ":1: .*Markdown fences"),
        (b"name: caf\xe9\n", "not UTF-8"),
        ("extends: model.yaml\n", "a cycle: model.yaml -> model.yaml"),
        ("extends: gone.yaml\n", ":1: extends: cannot read"),
        ("a: !!python/object/apply:os.getcwd []", "tags"),
        ("a: " + "[" * 50 + "]" * 50, "nested more than 40"),
        ("params:\n  a0: 1\n" + "".join(f"  a{i + 1}: [$(a{i})]\n" for i in range(2000)), "nested more than 40"),
        (BOMB, "more than 1,000,000 values"),
        (BLOCKS.replace("repeat: 2", "repeat: 1000000000"), "more than 50,000"),
        (BLOCKS.replace("block: residual", "block: stage"), "a cycle: stage -> stage"),
        (BLOCKS.replace("depth: $(depths[i])", "dpeth: 1"), "did you mean 'depth'"),
        (CLEAN + "name: ../up\n", "is not a name"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_with_its_cause(write, text, message):
    with pytest.raises(pipeline.ConfigError, match=message):
        pipeline.validate(write(text))


def test_extends_merges_mappings_and_keeps_paths_relative_to_their_file(write):
    write("name: parent\n" + CLEAN, "base.yaml")
    validated = pipeline.validate(write("extends: ../base.yaml\ndims: {batch: {max: 5}}\n", "sub/child.yaml"))
    assert validated.config.name == "child"
    span = validated.network.domain.profiles[0]["batch"]
    assert (span.min, span.opt, span.max) == (1, 2, 5)


def test_set_reaches_dims_and_ops_by_name(write):
    inputs, _, nodes = summary(write(CLEAN), "dims.batch=8", "ops.act.precision=fp32", "ops.0.attrs.epsilon=1e-3")
    assert inputs["x"].shape == (8, 4)
    assert (nodes[0][1].epsilon, nodes[0][3], nodes[1][3]) == (1e-3, "fp16", "fp32")
    with pytest.raises(pipeline.ConfigError, match=r"--set: precison: .*did you mean 'precision'"):
        summary(write(CLEAN), "precison=fp32")


def test_blocks_repeat_nest_and_skip(write):
    network = pipeline.validate(write(BLOCKS)).network
    assert [(node.name, *node.input_names) for node in network.nodes] == [
        ("stages.0.blocks.0.act", "x"),
        ("stages.0.blocks.0.sum", "x", "stages.0.blocks.0.act"),
        ("stages.1.blocks.0.act", "stages.0"),
        ("stages.1.blocks.0.sum", "stages.0", "stages.1.blocks.0.act"),
        ("stages.1.blocks.1.sum", "stages.1.blocks.0.sum", "stages.1.blocks.0.sum"),
    ]
    assert list(network.outputs) == ["stages.0", "stages"] and network.inputs["x"].shape == (4,)
    assert {node.precision for node in network.nodes} == {"bf16"}


def test_the_most_specific_choice_wins(write):
    overrides = "overrides=[{match: '*.1.*.act', precision: fp32}, {match: '*.act', precision: fp16}]"
    assert [node[3] for node in summary(write(BLOCKS), overrides)[2]] == ["fp16", "bf16", "fp32", "bf16", "bf16"]
    assert summary(write(BLOCKS), overrides, "blocks.residual.ops.act.precision=bf16")[2][2][3] == "bf16"


def test_several_profiles(write):
    network = pipeline.validate(write(CLEAN + "profiles: [{batch: 1}, {batch: {min: 4, opt: 8, max: 16}}]")).network
    assert [case.dims["batch"] for case in network.domain.cases()] == [1, 4, 8, 16]


JUNK = [
    "",
    "null",
    "[]",
    "{}",
    "-1",
    "0",
    "1e999",
    "x",
    "[x, x]",
    "{a: 1}",
    "$(",
    "$(depths)",
    "true",
    "2**70",
    "[[1]]",
]


@settings(max_examples=1500)
@given(st.sampled_from([CLEAN, BLOCKS]), st.data())
def test_no_mutation_ends_in_a_traceback(tmp_path_factory, text, data):
    folder = tmp_path_factory.getbasetemp()
    np.savez(folder / "w.npz", **{"norm.weight": np.ones(4)})
    for _ in range(data.draw(st.integers(1, 2))):
        spans = [m.span() for pattern in (r"[\w.]+", r"\[[^][]*\]", r"\{[^{}]*\}") for m in re.finditer(pattern, text)]
        start, end = data.draw(st.sampled_from(spans))
        text = text[:start] + data.draw(st.sampled_from(JUNK)) + text[end:]
    (folder / "fuzz.yaml").write_text(text)
    with contextlib.suppress(pipeline.ConfigError):
        assert pipeline.validate(folder / "fuzz.yaml").network.nodes

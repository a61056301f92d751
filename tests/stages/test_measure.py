"""The search around `impl: auto`. The times here are made up: only standard TensorRT can give real ones."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.backends.selection import BACKENDS, within_limits
from pipeline.base.targets import DEFAULT_TARGET
from pipeline.runtime import editions
from pipeline.stages import compile as compiling
from pipeline.stages import measure
from pipeline.stages.build import fingerprint
from tests.harness import ROOT, Model, lower, noise, one_op
from tests.swin import small_swin

TENSORRT = BACKENDS["tensorrt"]
FAMILIES = {"a": frozenset({"a0", "a1"}), "b": frozenset({"b0"}), "c": frozenset({"c0"})}


def test_ops_that_fuse_are_one_family(tmp_path):
    path, _ = small_swin(tmp_path, embed=96, depths=(2,), heads=(3,))
    network = pipeline.validate(path, {"impl": "auto", "overrides": [{"match": "head.fc", "impl": "native"}]}).network
    families = measure.families_of(network, DEFAULT_TARGET, True)
    assert {"attention_block", "mlp"} <= families.keys()
    members = list(itertools.chain(*families.values()))
    assert sorted(members) == sorted(node.name for node in network.nodes if node.name != "head.fc")
    for kind, ops in families.items():
        lowered = lower(measure.with_plugins(network, ops), "tensorrt")
        assert {node.kind for node in lowered.nodes if node.kernel} == {kind}
    assert "mlp" not in measure.families_of(network, DEFAULT_TARGET, False)


@settings(max_examples=200)
@given(gains=st.tuples(*[st.sampled_from([-20, -10, 10, 20])] * 3), broken=st.sets(st.sampled_from("abc")))
def test_it_keeps_the_fastest_that_verifies(gains, broken):
    tried = []

    def trial(plugins, to_beat):
        tried.append(plugins)
        used = {kind: gain for (kind, ops), gain in zip(FAMILIES.items(), gains, strict=True) if ops & plugins}
        if (ms := 100 - sum(used.values())) < to_beat and broken & used.keys():
            raise pipeline.VerificationError("differs from\nthe reference")
        return ms

    found = measure.search(FAMILIES, frozenset({"a0"}), trial)
    good = [ops for (kind, ops), gain in zip(FAMILIES.items(), gains, strict=True) if gain > 0 and kind not in broken]
    assert {name[0] for name in found.plugins} == {name[0] for ops in good for name in ops}
    assert len(tried) == len(set(tried)) == len(found.trials) <= 4 + len(FAMILIES)
    assert found.trials[0].families == {"a": "mixed", "b": "native", "c": "native"}
    assert "verified" in next(entry for entry in found.trials if entry.label == found.kept).outcome


def test_a_gain_within_the_noise_changes_nothing():
    found = measure.search(FAMILIES, FAMILIES["b"], lambda plugins, _: 100 if plugins == FAMILIES["b"] else 99)
    assert (found.plugins, found.kept) == (["b0"], "the default")
    assert found.trials[1].outcome == "99 ms, which is not 2% less than 100 ms"


def test_the_default_stays_if_nothing_verifies():
    def trial(plugins, to_beat):
        raise pipeline.VerificationError("too far")

    found = measure.search(FAMILIES, FAMILIES["b"], trial)
    assert (found.plugins, found.kept) == (["b0"], None)
    assert {entry.outcome for entry in found.trials} == {"failed: too far"}


@pytest.fixture
def config(tmp_path):
    ops = [{"name": "a", "op": "gelu", "inputs": ["x"]}, {"name": "b", "op": "softmax"}]
    return Model(ops, {"x": noise((2, 8))}).write(tmp_path, builder={"measure": True})


def test_the_choice_is_built_recorded_and_cached(config, tmp_path, monkeypatch):
    def try_engine(compiled, to_beat):
        tried.append({node.name: node.impl for node in compiled.network.nodes})
        return 1 if tried[-1] == {"a": "plugin", "b": "native"} else 2

    def settled(**overrides):
        return measure.settle(compiling._compile(pipeline.validate(config, overrides), TENSORRT))

    tried = []
    monkeypatch.setattr(measure, "try_engine", try_engine)
    monkeypatch.setattr(measure, "cache_dir", lambda _: tmp_path)
    first = settled()
    assert [node.impl for node in first.network.nodes] == ["plugin", "native"] and len(tried) == 3
    assert first.impl_search.kept == "with gelu"
    assert first.variant(first.validated.network).impl_search == first.impl_search
    assert fingerprint(settled()) == fingerprint(first) != fingerprint(replace(first, impl_search=None))
    assert settled(**{"builder.measure": False}).impl_search is None and settled(impl="plugin").impl_search is None
    assert len(tried) == 3
    (record,) = tmp_path.glob("*.json")
    record.write_text(record.read_text().replace('"a"', '"b"'))
    assert settled().impl_search == first.impl_search and len(tried) == 6
    settled(**{"verify.seed": 1})
    assert len(tried) == 9


def test_other_back_ends_have_nothing_to_measure(config):
    compiled = pipeline.compile(config, {"backend": "cuda"})
    assert measure.settle(compiled) is compiled


def test_tensorrt_gets_no_plugin_on_bytes(tmp_path):
    model = one_op("reverse_roll", [noise((4, 4, 3), "uint8")], {"window_size": 2, "input_resolution": 4})
    validated = pipeline.validate(model.write(tmp_path))
    assert not compiling._compile(validated, TENSORRT).libraries
    assert not measure.families_of(validated.network, DEFAULT_TARGET, True)
    with pytest.raises(pipeline.ConfigError, match="cannot have bool or uint8"):
        compiling._compile(pipeline.validate(model.write(tmp_path, impl="plugin")), TENSORRT)


def test_tensorrt_gets_no_plugin_whose_workspace_peaks_between_the_corners():
    def limited(workspace, **keys):
        keys["custom_ops.pixel_norm.workspace"] = workspace
        return within_limits(pipeline.validate(ROOT / "configs/custom/pixel_norm.yaml", keys).network, TENSORRT)

    assert limited("n * h").nodes[0].impl == "plugin"
    assert limited("h % 64", impl="auto").nodes[0].impl == "native"
    with pytest.raises(pipeline.ConfigError, match="is larger between them"):
        limited("h % 64")


@pytest.mark.gpu
def test_a_trial_times_an_engine_and_verifies_only_a_winner(config):
    """On the cuda back end, which shares all of a trial but TensorRT's builder."""
    overrides = {"backend": "cuda", "precision": "fp16"}
    assert 0 < measure.try_engine(pipeline.compile(config, overrides), float("inf")) < 100
    strict = pipeline.compile(config, overrides | {"verify.relative_error": 1e-9})
    assert measure.try_engine(strict, 0) > 0
    with pytest.raises(pipeline.VerificationError):
        measure.try_engine(strict, float("inf"))


@pytest.mark.gpu
@pytest.mark.skipif(not editions.installed_version("tensorrt"), reason="standard TensorRT is not installed")
def test_on_standard_tensorrt(config, tmp_path):
    manifest = pipeline.build(config, {"backend": "tensorrt"}, tmp_path / "out").manifest
    found = manifest.impl_search
    assert manifest.verified == "gpu" and found.kept and all(entry.ms for entry in found.trials)
    assert sorted(op.name for op in manifest.ops if op.impl == "plugin") == found.plugins

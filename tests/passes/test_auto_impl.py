"""Which ops `impl: auto` makes plugins on standard TensorRT."""

import pytest

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.base.targets import Target
from pipeline.commands.explain import explain
from tests.harness import error_of, lower, noise
from tests.swin import small_swin


@pytest.fixture(scope="module")
def swin(tmp_path_factory):
    return small_swin(tmp_path_factory.mktemp("swin"), embed=96, depths=(2,), heads=(3,))


def lowered(path, backend="tensorrt", architecture=90, fusion=True, **overrides):
    network = pipeline.validate(path, {"impl": "auto", **overrides}).network
    return lower(network, backend, target=Target((architecture,)), fusion=fusion)


def kernels(network):
    return {node.covers: (node.kind, node.kernel.constants) for node in network.nodes if node.kernel}


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_each_plugin_is_fused_as_on_the_cuda_back_end(swin, precision, architecture):
    mixed, plugins = (kernels(lowered(swin[0], b, architecture, precision=precision)) for b in ("tensorrt", "cuda"))
    assert mixed and all(plugins.get(covers) == kernel for covers, kernel in mixed.items())
    assert len(mixed) < len(plugins)


def test_blocks_are_plugins_and_the_rest_is_native(swin):
    network, image = lowered(swin[0]), noise((2, 3, 56, 56))
    assert [node.kind for node in network.nodes if node.kernel] == ["attention_block", "mlp"] * 2
    assert error_of(CpuModel(network)(image=image)["logits"], swin[1](image)) < 1e-2
    reasons = {row[0]: row[-1] for row in explain(swin[0], {"impl": "auto", "backend": "tensorrt"})[0].rows}
    assert reasons["layers.0.blocks.0.mlp.fc1"] == "auto keeps fused ops whole"
    assert reasons["head.fc"] == "auto leaves it to TensorRT"


def test_a_block_that_cannot_fuse_stays_native(swin):
    broken = lowered(swin[0], overrides=[{"match": "layers.0.blocks.0.mlp.act", "impl": "native"}])
    assert [kind for kind, _ in kernels(broken).values()] == ["attention_block", "attention_block", "mlp"]
    unfused = {kind for kind, _ in kernels(lowered(swin[0], fusion=False)).values()}
    assert unfused == {"window_partition", "window_attention", "reverse_roll"}

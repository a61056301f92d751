import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import pipeline
from tests.harness import Model, cli, noise
from tests.swin import small_swin


def refusal(path, overrides=None):
    with pytest.raises(pipeline.ConfigError) as caught:
        pipeline.validate(path, overrides)
    return str(caught.value)


def test_a_deeper_checkpoint_is_refused_with_its_keys_grouped(tmp_path):
    path, _ = small_swin(tmp_path, depths=(2, 12))
    done = cli("engine", path, "--set", "params.depths=[2, 2]", "--out", tmp_path / "out")
    assert done.returncode == 2 and "no op reads 130 of the 193 tensors" in done.stderr
    assert "layers.1.blocks.2.* to layers.1.blocks.11.* (130)" in done.stderr and "ignore_weights" in done.stderr


@pytest.mark.parametrize(
    ("key", "shown", "advice"),
    [
        ("absolute_pos_embed", "absolute_pos_embed", "depths and ops"),
        ("norm0.weight", "norm0.*", "depths and ops"),
        ("layers.0.blocks.0.attn.qkv.lora_A.weight", "layers.0.blocks.0.attn.qkv.lora_A.*", "Merge the LoRA adapter"),
    ],
)
def test_an_extra_tensor_is_refused_unless_it_is_ignored_or_a_known_buffer(tmp_path, key, shown, advice):
    path, _ = small_swin(tmp_path)
    extra = {key: noise((4,)), "layers.0.blocks.0.attn.relative_position_index": np.arange(4)}
    save_file(load_file(tmp_path / "small.safetensors") | extra, tmp_path / "more.safetensors")
    weights = {"weights": tmp_path / "more.safetensors"}
    message = refusal(path, weights)
    assert "no op reads 1 of" in message and advice in message and f"`ignore_weights: ['{shown}']`" in message
    assert pipeline.validate(path, weights | {"ignore_weights": [shown]}).network.nodes


def test_a_bias_that_an_op_does_not_list_is_refused_with_the_line_to_add(tmp_path):
    ops = [{"name": "y", "op": "conv2d", "weights": {"filter": "conv.weight"}}]
    model = Model(ops, {"x": noise((1, 2, 5, 5))}, {"conv.weight": noise((3, 2, 3, 3)), "conv.bias": noise((3,))})
    assert "Op y lists its weights, so add `bias: conv.bias`" in refusal(model.write(tmp_path))

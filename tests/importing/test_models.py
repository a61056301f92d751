"""A small seeded model of each kind goes through `init` and `engine`, with no edits."""

import numpy as np
import pytest

import pipeline
from pipeline.stages.initialize import init
from tests.harness import ROOT, needs_rtx, noise
from tests.importing.models import from_torch

RESNET = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1]}
ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def export(folder, kind, exporter):
    import torch
    import transformers as t

    torch.manual_seed(0)
    inputs, outputs, axes = {"image": noise((2, 3, 32, 32))}, ["logits"], None
    if kind == "resnet":
        model = t.ResNetForImageClassification(t.ResNetConfig(**RESNET, num_labels=10))
    elif kind == "vit":
        model = t.ViTForImageClassification(t.ViTConfig(**ENCODER, image_size=32, patch_size=8, num_labels=10))
    elif kind == "detr":
        sizes = {
            "encoder_layers": 1,
            "decoder_layers": 1,
            "encoder_ffn_dim": 32,
            "decoder_ffn_dim": 32,
            "num_queries": 5,
        }
        backbone = t.ResNetConfig(**RESNET, out_features=["stage2"])
        model = t.DetrForObjectDetection(t.DetrConfig(backbone_config=backbone, d_model=32, **sizes))
        outputs = ["logits", "pred_boxes"]
    else:
        model = t.BertModel(t.BertConfig(**ENCODER, vocab_size=50, max_position_embeddings=64))
        inputs = {"input_ids": np.arange(12).reshape(2, 6), "attention_mask": np.tri(2, 6, 3, dtype=np.int64)}
        outputs, axes = ["last_hidden_state", "pooler_output"], {0: "batch", 1: "sequence"}
    return init(from_torch(folder, model.eval(), inputs, exporter, outputs=outputs, axes=axes), folder)[0]


@needs_rtx
@pytest.mark.parametrize(
    ("kind", "exporter"),
    [
        ("resnet", "torchscript"),
        ("vit", "torchscript"),
        ("detr", "torchscript"),
        ("bert", "torchscript"),
        ("bert", "dynamo"),
    ],
)
def test_init_then_engine(tmp_path, kind, exporter):
    config = export(tmp_path, kind, exporter)
    bundle = pipeline.build(config, {"backend": "tensorrt-rtx"}, tmp_path / "fp16")
    report = bundle.report
    assert (bundle.path / "model.engine").stat().st_size and report["verification"]["reference"] == "model.onnx"
    assert {op["precision"] for op in report["ops"] if op["op"] in ("linear", "conv2d")} == {"fp16"}
    assert bundle.manifest["profiles"][0]["batch"]["max"] > 1
    if kind == "bert":
        assert bundle.manifest["profiles"][0]["sequence"]["max"] == 64 and "range: [0, 49]" in config.read_text()
    if kind in ("resnet", "vit"):
        keys = {"backend": "tensorrt-rtx", "precision": "int8", "calibration.data": ROOT / "configs/photos"}
        report = pipeline.verify(config, keys | {"verify.data": ROOT / "configs/photos"}, tmp_path / "int8").report
        assert report["eight_bit_share"] > 0.5

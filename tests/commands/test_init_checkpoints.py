"""`init` on a checkpoint gives the library's own answers, from the photo on, or refuses it."""

import json
import re

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import save_file

import pipeline
from pipeline.accuracy.photos import read_photo
from pipeline.base.errors import Where
from pipeline.commands.config_text import flow
from pipeline.commands.evaluate import Model
from pipeline.commands.initialize_checkpoint import init_checkpoint
from pipeline.commands.model_cards import read_card
from pipeline.config.schema import Images
from pipeline.config.tree import read_yaml
from tests.classifiers import LABELS, PHOTOS, command, host, photos, saved_by_transformers, seeded
from tests.harness import error_of, noise
from tests.swin import timm_swin


def from_photos(config):
    model = Model.of_config(config)
    return model.on_photos(PHOTOS)["logits"], model.classes


@pytest.mark.parametrize(
    ("family", "more"),
    [("swin", {}), ("vit", {"layer_norm_eps": 0.01}), ("resnet", {}), ("resnet", {"layer_type": "basic"})],
)
def test_a_model_from_transformers(tmp_path, monkeypatch, family, more):
    expected = saved_by_transformers(host(monkeypatch, tmp_path / "hub", "acme/tuned"), family, **more)
    path, _ = init_checkpoint("hf://acme/tuned", tmp_path)
    found, classes = from_photos(path)
    assert path.name == "tuned.yaml" and error_of(found, expected) < 1e-5 and classes.labels == LABELS


TIMM = {
    "swin_tiny_patch4_window7_224": {"img_size": 56, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2]},
    "vit_tiny_patch16_224": {"img_size": 32, "embed_dim": 24, "depth": 2},
    "resnet18": {"layers": [1, 2, 1, 1], "channels": [64, 8, 8, 8]},
    "resnext50_32x4d": {"layers": [1, 1, 1, 1], "channels": [16, 16, 16, 16], "cardinality": 2, "base_width": 16},
}


@pytest.mark.parametrize("name", TIMM)
def test_a_folder_from_timm(tmp_path, name):
    size = TIMM[name].get("img_size", 40)
    model = seeded(lambda: timm.create_model(name, num_classes=24, **TIMM[name]), size)
    data = timm.data.resolve_model_data_config(model) | {"input_size": (3, size, size)}
    timm.models._hub.save_for_hf(model, tmp_path / "tuned", {"label_names": LABELS}, TIMM[name], data_config=data)
    expected = model(torch.stack([*map(timm.data.create_transform(**data), photos())]))
    found, classes = from_photos(init_checkpoint(str(tmp_path / "tuned"), tmp_path / "elsewhere")[0])
    assert error_of(found, expected) < 1e-5 and classes.labels == LABELS


def microsofts(state):
    """Microsoft's Swin ends a stage with its patch merging, and saves its masks."""
    earlier = lambda match: f"layers.{int(match[1]) - 1}.downsample"  # noqa: E731
    state = {re.sub(r"layers\.(\d)\.downsample", earlier, k).replace("head.fc", "head"): v for k, v in state.items()}
    return state | {"layers.0.blocks.1.attn_mask": torch.zeros(64, 4, 4)}


BARE = {
    "swin": (lambda: torchvision.models.SwinTransformer([4, 4], 8, [2, 2], [1, 2], [7, 7]), 56, None),
    "vit": (lambda: torchvision.models.VisionTransformer(32, 8, 2, 3, 24, 8), 32, 3),
    "resnet": (lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1]), 224, None),
    "microsoft": (lambda: timm_swin.__wrapped__(64, 2, 8, (2, 2, 1), (1, 2, 2)), 64, None),
}


@pytest.mark.parametrize("name", BARE)
def test_a_bare_checkpoint_runs_on_arrays_but_not_on_photos(tmp_path, name):
    make, size, heads = BARE[name]
    model, image = seeded(make, size), noise((1, 3, size, size))
    state = microsofts(model.state_dict()) if name == "microsoft" else model.state_dict()
    torch.save({"model": {f"module.{key}": value for key, value in state.items()}, "epoch": 3}, tmp_path / "a.pth.tar")
    path, said = init_checkpoint(str(tmp_path / "a.pth.tar"), tmp_path, heads=heads)
    found = pipeline.reference(path, {"image": image})["logits"]
    assert path.name == "a.yaml" and error_of(found, model(torch.from_numpy(image))) < 1e-5 and "`images`" in said
    done = command(f"reference {path} --input {PHOTOS[0]}")
    assert done.exit_code == 2 and "Set `images`" in done.stderr


def test_like_lends_the_settings_but_not_the_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = saved_by_transformers(tmp_path / "base", "vit")
    save_file(transformers.ViTForImageClassification.from_pretrained("base").state_dict(), "tuned.safetensors")
    assert "Give --heads, or --like" in command("init tuned.safetensors").stderr
    assert command("init tuned.safetensors --like base").exit_code == 0
    found, classes = from_photos("tuned.yaml")
    assert error_of(found, expected) < 1e-5 and classes.labels is None
    assert "already exists" in command("init tuned.safetensors --like base").stderr
    assert "`trt-pipeline init` writes one" in command("engine tuned.safetensors").stderr


TIMM_CARD = {"architecture": "resnet50", "input_size": [3, 24, 24], "mean": [0.5], "std": [0.2]}


@pytest.mark.parametrize(
    ("config", "processor", "message"),
    [
        ({"model_type": "swinv2"}, {}, "model_type is 'swinv2'"),
        ({"model_type": "vit", "hidden_act": "gelu_new"}, {}, "hidden_act = 'gelu_new'"),
        ({"model_type": "resnet", "downsample_in_bottleneck": True}, {}, "downsample_in_bottleneck"),
        ({"model_type": "swin"}, {"image_processor_type": "DonutImageProcessor"}, "Donut"),
        ({"model_type": "swin"}, {"size": {"height": 224, "width": 448}}, "size = "),
        ({"model_type": "swin"}, {"size": {"shortest_edge": 224}}, "size = "),
        ({"model_type": "swin"}, {"do_resize": False}, "do_resize"),
        ({"model_type": "swin"}, {"image_mean": "grey"}, "not as transformers or timm write"),
        (TIMM_CARD | {"architecture": "resnetblur50"}, {}, "resnetblur50"),
        (TIMM_CARD | {"global_pool": "max"}, {}, "global_pool"),
        (TIMM_CARD | {"model_args": {"act_layer": "silu"}}, {}, "act_layer"),
        (TIMM_CARD | {"crop_mode": "border"}, {}, "crop_mode"),
        ({"architecture": "resnet50"}, {}, "'input_size' is missing"),
        ("{", {}, "not valid JSON"),
        ({"model_type": "swin"}, {}, "not those of a family"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, config, processor, message):
    (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
    with pytest.raises(pipeline.InputError, match=message):
        init_checkpoint(str(tmp_path), tmp_path)
    assert not list(tmp_path.glob("*.yaml"))


def assert_same_pixels(card, transform, sides):
    photo = Image.fromarray(noise((*sides, 3), "uint8"))
    found = read_photo(photo, (3, card.size, card.size), Images(**card.images))
    np.testing.assert_allclose(found, transform(photo), rtol=1e-5, atol=1e-5)


any_sides = st.tuples(st.integers(4, 90), st.integers(4, 90))


@settings(max_examples=40)
@given(
    any_sides,
    st.sampled_from(["center", "squash"]),
    st.floats(0.6, 1),
    st.sampled_from(["bicubic", "bilinear", "nearest", "lanczos"]),
)
def test_pixels_equal_timms(sides, mode, share, interpolation):
    data = {"crop_mode": mode, "crop_pct": share, "interpolation": interpolation}
    transform = timm.data.create_transform(24, mean=[0.5], std=[0.2], **data)
    assert_same_pixels(read_card(TIMM_CARD | data, dict), transform, sides)


@pytest.mark.parametrize(
    ("kind", "stored"),
    [
        ("ViT", {"size": 24, "do_normalize": False}),
        ("ViT", {"size": {"shortest_edge": 29}, "do_center_crop": True, "crop_size": 24, "do_rescale": False}),
        ("DeiT", {"size": 27, "crop_size": {"height": 24, "width": 24}, "rescale_factor": 1 / 128}),
        ("ConvNext", {"size": 24, "crop_pct": 0.9}),
        ("ConvNext", {}),
    ],
)
@given(sides=any_sides)
def test_pixels_equal_those_of_transformers(kind, stored, sides):
    card = read_card({"model_type": "vit"}, lambda: stored | {"feature_extractor_type": f"{kind}FeatureExtractor"})
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**stored)
    assert_same_pixels(card, lambda photo: processor(photo).pixel_values[0], sides)


@settings(max_examples=100)
@given(st.text("a1 .:#,]'\"\\\n\x8a\u2028é😀") | st.sampled_from(["null", "True", ".5", "a: b", "hf://a/b@c", "#"]))
def test_text_in_a_config_reads_back_as_it_was(text):
    assert read_yaml(f"key: {flow([text])}", Where("config")) == {"key": [text]}

"""The tutorial, run as it is written. `make test ARGS="-m pretrained"` runs it on the real model with no GPU."""

import re

import pytest

from pipeline.runtime.gpu import find_gpu
from tests.classifiers import LABELS, PHOTOS, command, host, saved_by_transformers
from tests.serving.server import HOST, Unavailable, serving
from tests.serving.test_server import simulate
from tests.test_docs import TUTORIAL, blocks

MODEL = "microsoft/swin-tiny-patch4-window7-224"
MODELS = [
    "seeded",
    pytest.param("pretrained", marks=pytest.mark.pretrained),
    pytest.param("gpu", marks=pytest.mark.gpu),
]


@pytest.mark.filterwarnings("ignore::pipeline.runtime.engine.UnverifiedWarning")
@pytest.mark.parametrize("model", MODELS)
def test_it_leads_from_a_checkpoint_to_a_served_label(tmp_path, monkeypatch, capsys, model):
    monkeypatch.chdir(tmp_path)
    label, has_gpu = "espresso", not isinstance(find_gpu(), str)
    if model == "seeded":  # a ViT, which TensorRT-RTX builds in seconds; a Swin's int8 kernels take nvcc minutes
        logits = saved_by_transformers(host(monkeypatch, tmp_path / "hub", MODEL), "vit")
        label = LABELS[logits[[path.stem for path in PHOTOS].index("coffee")].argmax()]
    for line in "".join(blocks(TUTORIAL, "sh")).splitlines():
        done, name = command(line.removeprefix("trt-pipeline ")), line.split()[1]
        if name == "run" and not has_gpu:
            assert done.exit_code == 3 and "no GPU" in done.stderr
            continue
        assert done.exit_code == 0, f"{line}\n{done.output}"
        if name in ("reference", "run"):
            assert re.match(rf"configs/photos/coffee.jpg\n +[\d.]+%  {label}\n", done.stdout), done.output
        if name == "reference" and model != "seeded":
            assert done.stdout == blocks(TUTORIAL, "text")[0]

    local, client = blocks(TUTORIAL, "python")
    if has_gpu:
        exec(local, {})
    else:
        (config,) = tmp_path.glob("*.yaml")  # the simulation reads it inside the export, which has no shipped configs
        text = config.read_text().replace("shipped:", "configs/").replace("precision: fp16", "precision: fp32")
        config.write_text(text.replace("images:", "images:\n  uint8: true"))
        simulate(tmp_path / "build/models/classifier", config)
    try:
        with serving(tmp_path / "build/models") as server:
            exec(client.replace("127.0.0.1:8001", f"{HOST}:{server.grpc_port}"), {})
    except Unavailable as error:
        pytest.skip(f"all but the server has passed: {error}")
    assert capsys.readouterr().out.splitlines() == [label] * (2 if has_gpu else 1)

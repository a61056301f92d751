"""Swin-T exported to ONNX from timm and from transformers, by both of PyTorch's exporters, beside configs/swin.yaml."""

import multiprocessing
import os
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import timm
import torch
import typer
import yaml
from safetensors.torch import load_file

import pipeline
from benchmarks.measure import engine_timer, medians, relative_error
from benchmarks.models import export as to_onnx
from benchmarks.swin import CONFIGS, MODELS, PRETRAINED, _photos, timm_model
from pipeline.frontends.yaml.checkpoints import timm_name
from pipeline.frontends.yaml.weights import download
from pipeline.report.tables import Table
from pipeline.report.terminal import print_table
from pipeline.stages.build import start_engine
from pipeline.stages.compile import Compiled

BATCHES = (1, 32, 128)
EXPORTS = [(library, exporter) for exporter in ("dynamo", "torchscript") for library in ("transformers", "timm")]
YAML = "configs/swin.yaml"
MAX_ERROR, MAX_SLOWDOWN = 0.005, 1.1


class Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.model(image).logits


def torch_model(library: str, weights: Path) -> torch.nn.Module:
    """Returns the model on the CPU in float32, with eager attention, as dynamo cannot export the fused one."""
    model = timm.create_model(MODELS["swin-t"][1])
    state = timm.models.swin_transformer.checkpoint_filter_fn(load_file(weights), model)
    if library == "transformers":
        import transformers

        config = transformers.SwinConfig.from_dict({"num_labels": 1000}, attn_implementation="eager")
        theirs = transformers.SwinForImageClassification(config)
        with torch.no_grad():
            for name, parameter in theirs.named_parameters():
                source, part = timm_name(name)
                parameter.copy_(state[source] if part is None else state[source].chunk(3)[part])
        return Logits(theirs).eval().requires_grad_(False)
    model.load_state_dict(state)
    return model.eval().requires_grad_(False)


def export(library: str, exporter: str, weights: Path, folder: Path) -> Path:
    """Returns a config with the dims of configs/swin.yaml."""
    torch.set_num_threads(2)
    path, inputs = folder / f"{library}-{exporter}.onnx", {"image": torch.zeros(2, 3, 224, 224)}
    to_onnx(torch_model(library, weights), inputs, ["logits"], {"image": {0: "batch"}}, path, exporter, opset=20)
    dims = yaml.safe_load((CONFIGS / "swin.yaml").read_text())["dims"]
    config = path.with_suffix(".yaml")
    config.write_text(yaml.safe_dump({"onnx": path.name, "precision": "fp16", "dims": dims}))
    return config


def _plugins(compiled: Compiled) -> list[Any]:
    return [(node.kind, node.kernel and node.kernel.constants) for node in compiled.network.nodes]


def _compare(compiled: dict[str, Compiled], weights: Path) -> tuple[Table, bool]:
    """Returns the table, and whether every import met both limits."""
    engines, rows, met = {name: start_engine(one) for name, one in compiled.items()}, [], True
    models = {"timm": timm_model("swin-t", weights)}
    if any(name.startswith("transformers") for name in engines):
        models["transformers"] = torch_model("transformers", weights).cuda()
    for batch in BATCHES:
        image = _photos("swin-t", batch)
        expected = {library: model(image) for library, model in models.items()}
        times = medians({name: engine_timer(engine, {"image": image}) for name, engine in engines.items()})
        for name, engine in engines.items():
            error = relative_error(engine(image=image)["logits"], expected.get(name.split(",")[0], expected["timm"]))
            ratio = times[name] / times[YAML]
            met &= error <= MAX_ERROR and ratio <= MAX_SLOWDOWN
            rows.append([name, str(batch), f"{error:.2e}", f"{times[name]:.3f}", f"{ratio:.3f}"])
    title = f"Swin-T in fp16, cuda back end on {engines[YAML].gpu.name}; error against PyTorch in float32, on photos"
    return Table(title, ["model", "batch", "relative error", "ms", "time / YAML"], rows), met


def main(
    weights: Annotated[Path | None, typer.Option(help="A local copy of Swin-T's weights, from timm.")] = None,
    gpu: Annotated[bool, typer.Option(help="Without it, only the plugins are compared.")] = True,
) -> None:
    weights, failed = (weights or download(PRETRAINED)).absolute(), False
    workers = min(len(EXPORTS), len(os.sched_getaffinity(0)))
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool,
    ):
        jobs = {", ".join(kind): pool.submit(export, *kind, weights, Path(folder)) for kind in EXPORTS}
        compiled = {YAML: pipeline.compile(CONFIGS / "swin.yaml", {"weights": weights, "backend": "cuda"})}
        for name, job in jobs.items():
            try:
                compiled[name] = pipeline.compile(job.result(), {"backend": "cuda"})
            except Exception:  # the other exports are still worth timing
                print(f"{name} failed:\n{traceback.format_exc(-3)[-3000:]}")
                failed = True
                continue
            same = _plugins(compiled[name]) == _plugins(compiled[YAML])
            count = len(compiled[name].network.nodes)
            print(
                f"{name}: {count} launches, {'the same plugins as' if same else 'NOT the plugins of'} {YAML}",
                flush=True,
            )
        if gpu:
            table, met = _compare(compiled, weights)
            print_table(table)
            failed |= not met
    raise typer.Exit(int(failed))


if __name__ == "__main__":
    typer.run(main)

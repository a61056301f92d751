"""Swin-T on a folder of photos, against timm in float32 from the same weights file."""

from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

import pipeline
from benchmarks.swin import CONFIGS, PRETRAINED, timm_model
from pipeline.accuracy.photos import list_photos, read_photo
from pipeline.frontends.yaml.weights import download
from pipeline.report.tables import Table
from pipeline.report.terminal import print_table
from pipeline.stages.build import start_engine

BATCH = 100


def main(
    photos: Path,
    precision: Annotated[str, typer.Option(help="Separated by commas.")] = "fp32,fp16,bf16,int8,fp8",
    weights: Annotated[Path | None, typer.Option(help="A local copy of Swin-T's weights.")] = None,
) -> None:
    config, weights = CONFIGS / "swin.yaml", weights or download(PRETRAINED)
    options = pipeline.validate(config, {"weights": weights}).config.settings.images
    images = np.stack([read_photo(path, (3, 224, 224), options) for path in list_photos(photos)])
    batches = [images[first : first + BATCH] for first in range(0, len(images), BATCH)]
    model = timm_model("swin-t", weights)
    expected = np.concatenate([model(torch.from_numpy(batch).cuda()).cpu().numpy() for batch in batches])

    def row(label: str, found: np.ndarray) -> list[str]:
        wanted = expected[: len(found)]
        error, same = np.linalg.norm(found - wanted) / np.linalg.norm(wanted), found.argmax(1) == wanted.argmax(1)
        return [label, str(len(found)), f"{error:.2e}", f"{same.mean():.1%}"]

    rows = [
        row("reference, on the CPU", pipeline.reference(config, {"image": images[:16]}, {"weights": weights})["logits"])
    ]
    for name in precision.split(","):
        engine = start_engine(pipeline.compile(config, {"weights": weights, "precision": name}))
        logits = np.concatenate([engine(image=batch)["logits"] for batch in batches])
        rows.append(row(f"{name}, {engine.manifest.backend} on {engine.gpu.name}", logits))
    print_table(Table("Swin-T against timm in float32", ["engine", "photos", "relative error", "same top-1"], rows))


if __name__ == "__main__":
    typer.run(main)

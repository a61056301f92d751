"""`init`: writes a config for an ONNX file, with ranges that the model was checked to take."""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from pipeline.dims import Shape
from pipeline.errors import ConfigError, InputError
from pipeline.importing.boundary import file_inputs
from pipeline.importing.building import SIZE_HINT
from pipeline.importing.reading import read_model
from pipeline.importing.starter import Ranges, guesses, table_sizes
from pipeline.stages.validate import validate


def _scalar(text: str) -> str:
    """As YAML that reads back as this text."""
    plain = re.fullmatch(r"[A-Za-z_./][\w./-]*", text, re.ASCII) and text.lower() not in ("null", "true", "false")
    return text if plain else json.dumps(text, ensure_ascii=False)


def _text(model: Path, folder: Path, shapes: Mapping[str, Shape], dims: Ranges, tables: Mapping[str, int]) -> str:
    lines = [
        "# Build it with `trt-pipeline engine`. `trt-pipeline explain` shows how each node will run.",
        f"onnx: {_scalar(os.path.relpath(model.parent.resolve() / model.name, folder.resolve()))}",
        "precision: fp16   # fp32, bf16, or int8 and fp8 with calibration data",
        "",
    ]
    if dims:
        lines += ["dims:   # the sizes that the engine takes; it is fastest at opt"]
        lines += [f"  {name}: {json.dumps(span).replace(chr(34), '')}" for name, span in dims.items()]
        lines += [""]
    if remark := frozen_batch(shapes, dims):
        lines += [f"# {remark}", ""]
    if tables:
        lines += ["inputs:   # where verification draws values from, when it has no data"]
        lines += [f"  {_scalar(name)}: {{range: [0, {rows - 1}]}}" for name, rows in tables.items()]
        lines += [""]
    photos = any(len(shape) == 4 and shape[1] in (1, 3) for shape in shapes.values())
    data = "photos" if photos else "samples.npz"
    lines += [f"# Real samples: {'a folder of images, or ' * photos}an .npz file keyed by input name."]
    lines += [f"# verify: {{data: {data}}}", f"# calibration: {{data: {data}}}"]
    lines += ["# images: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}"] * photos
    lines += ["", "# By the name or the type of a node:", "# overrides:", "#   - {match: Softmax, precision: fp32}"]
    return "\n".join(lines) + "\n"


def frozen_batch(shapes: Mapping[str, Shape], dims: Ranges) -> str | None:
    for size in next(iter(shapes.values()))[:1]:
        if isinstance(fixed := size if isinstance(size, int) else dims.get(str(size)), int):
            where = "" if isinstance(size, int) else " inside the model"
            return (
                f"The export froze the batch size at {fixed}{where}. For other sizes, export it with a dynamic batch."
            )
    return None


def init(model: Path, folder: Path) -> tuple[Path, str | None]:
    """Returns the config's path, and a remark if the batch size is frozen.

    If no ranges make the model valid, the config is still written, for the user to complete, and the error is raised.
    """
    path = folder / f"{model.stem}.yaml"
    if path.exists():
        raise InputError(f"{path} already exists; move it away, or choose another folder with --out")
    if "$(" in os.path.relpath(model, folder):
        raise InputError(f"a config would read the `$(` in {model} as an expression; rename the file")
    shapes = {name: shape or () for name, (_, shape) in file_inputs(read_model(model)).items()}
    folder.mkdir(parents=True, exist_ok=True)
    found = _fitting(model, shapes)
    dims, tables = found or (next(guesses(shapes)), {})
    path.write_text(_text(model, folder, shapes, dims, tables), "utf-8")
    if not found:
        try:
            validate(path)
        except ConfigError as error:
            raise InputError(f"wrote {path}, but it does not build yet:\n{error}") from None
    return path, frozen_batch(shapes, dims)


def _fitting(model: Path, shapes: Mapping[str, Shape]) -> tuple[Ranges, dict[str, int]] | None:
    with tempfile.TemporaryDirectory(prefix="trt-pipeline-") as name:
        draft = Path(name) / "draft.yaml"
        for dims in guesses(shapes):
            draft.write_text(_text(model, draft.parent, shapes, dims, {}), "utf-8")
            try:
                return dims, table_sizes(validate(draft, {"builder.recognize": False}).network)
            except ConfigError as error:
                if not any(problem.message.endswith(SIZE_HINT) for problem in error.problems):
                    break
    return None

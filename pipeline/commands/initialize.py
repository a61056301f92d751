"""`init` for an ONNX file: writes a config with ranges that the model was checked to take."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipeline.base.errors import ConfigError, shortened
from pipeline.base.logging import note
from pipeline.commands.config_text import HEADING, comment, flow, new_config, path_from, write_config
from pipeline.commands.range_search import Choice, RangeSearch, Shapes
from pipeline.frontends.onnx.boundary import file_inputs
from pipeline.frontends.onnx.building import SizeFailures
from pipeline.frontends.onnx.dynamic_quantization import REMARK, ROUNDING_OPS
from pipeline.frontends.onnx.reading import read_model
from pipeline.frontends.onnx.starter import Kind, Ranges, is_fixed, sides_of
from pipeline.ir import Network
from pipeline.passes.integers import input_roles
from pipeline.stages.validate import validate

PRECISION = "fp16"
_NEW_EXPORT = "For other sizes, export it with a dynamic batch."


def _sizes(declared: Shapes, shapes: Shapes, ranges: Ranges, rows: Mapping[str, int]) -> dict[str, Any]:
    """Returns the config's `dims` and `inputs`. `rows` holds the size of the table that each index input looks up."""
    inputs: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, shape in shapes.items():
        if shape != declared[name]:
            inputs[name]["shape"] = [size if isinstance(size, int) else str(size) for size in shape]
        if name in rows:
            inputs[name]["range"] = [0, rows[name] - 1]
    dims = {
        name: span.min if is_fixed(span) else span.model_dump(exclude_defaults=True) for name, span in ranges.items()
    }
    return {"dims": dims, "inputs": dict(inputs)}


def _lines(model: str, sizes: Mapping[str, Any]) -> list[str]:
    lines = [
        HEADING,
        f"onnx: {flow(model)}",
        f"precision: {PRECISION}   # fp32, bf16, or int8 and fp8 with calibration data",
    ]
    ranged = any("range" in keys for keys in sizes["inputs"].values())
    headings = {
        "dims": "dims:   # the sizes that the engine takes; it is fastest at opt",
        "inputs": "inputs:   # without data, verification draws values from each range" if ranged else "inputs:",
    }
    for key, entries in sizes.items():
        if entries:
            lines += ["", headings[key], *(f"  {flow(name)}: {flow(entry)}" for name, entry in entries.items())]
    return lines


def _examples(shapes: Shapes) -> list[str]:
    """Returns comments that show the keys which a user is most likely to add."""
    photos = any(len(shape) == 4 and {shape[1], shape[3]} & {1, 3} for shape in shapes.values())
    data = "photos" if photos else "samples.npz"
    lines = [f"# Real samples: {'a folder of images, or ' if photos else ''}an .npz file keyed by input name."]
    lines += [f"# verify: {{data: {data}}}", f"# calibration: {{data: {data}}}"]
    if photos:
        lines += ["# images: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}", "# labels: labels.txt"]
    lines += ["", "# By the name or the type of a node:", "# overrides:", "#   - {match: Softmax, precision: fp32}"]
    return lines


def _static_batch(choice: Choice) -> int | None:
    """Returns the batch size if no dim is a batch, and the inputs agree on a first axis that can be one."""
    shapes = [shape for shape in choice.shapes.values() if len(shape) > 1]
    lone_image = any(len(shape) == 3 and (sides_of(shape) or shape == (3, shape[2], shape[2])) for shape in shapes)
    leading = {shape[0] for shape in shapes}
    if Kind.BATCH in choice.kinds.values() or lone_image or len(leading) != 1:
        return None
    return size if isinstance(size := leading.pop(), int) else None


def _remarks(choice: Choice) -> Iterator[str]:
    """Yields what was chosen for each dim, and why."""
    if size := _static_batch(choice):
        yield f"The export froze the batch size at {size}. {_NEW_EXPORT}"
    for name, kept in choice.merged.items():
        yield f"{name} is merged into {kept}, because the model needs them to be equal."
    alike = defaultdict(list)
    for name, span in choice.ranges.items():
        alike[span, choice.kinds[name], choice.reasons.get(name)].append(name)
    for (span, kind, reason), dims in alike.items():
        steps = f" in steps of {span.multiple_of}" if span.multiple_of > 1 else ""
        sizes = f"fixed at {span.min}" if is_fixed(span) else f"{span.min} to {span.max}{steps}"
        why = f"because {shortened(reason, 300)}" if reason else f"the usual range for {kind.value}"
        yield f"{', '.join(dims)}: {sizes}, {why}."
        if kind is Kind.BATCH and is_fixed(span):
            yield f"The export froze the batch size at {span.min} inside the model. {_NEW_EXPORT}"


def _search(model: Path, declared: Shapes) -> Choice:
    def load(shapes: Shapes, ranges: Ranges) -> Network | None:
        keys = {"onnx": model, "precision": PRECISION, "builder.recognize": False}
        try:
            return validate(model.with_suffix(".onnx"), keys | _sizes(declared, shapes, ranges, {})).network
        except SizeFailures:
            raise
        except ConfigError:
            return None

    return RangeSearch(declared, load).run()


def _study(model: Path) -> tuple[Shapes, dict[str, Any], list[str]]:
    """Returns the shapes that the file declares, the `dims` and `inputs` for it, and remarks on what was chosen."""
    file = read_model(model)
    declared = {name: shape or () for name, (_, shape) in file_inputs(file).items()}
    choice = _search(model, declared)
    roles = input_roles(choice.network) if choice.network else {}
    rows = {name: role.rows for name, role in roles.items() if role.kind == "index"}
    remarks = list(_remarks(choice)) if choice.network else []
    if any(node.op_type in ROUNDING_OPS for node in file.model.graph):
        remarks.append(f"{REMARK}.")
    return declared, _sizes(declared, choice.shapes, choice.ranges, rows), remarks


def default_settings(model: Path) -> dict[str, Any]:
    """Returns the keys that `init` would write besides `onnx`, and tells the user about them."""
    _, sizes, remarks = _study(model)
    for remark in [
        f"{model} has no config, so these defaults hold unless you set others:",
        f"precision: {PRECISION}.",
        *remarks,
    ]:
        note("init", remark)
    return {"precision": PRECISION, **sizes}


def init(model: Path, folder: Path) -> tuple[Path, str]:
    """Returns the config's path, and lines that say which sizes were chosen and why.

    If no ranges make the model valid, the config is still written, for the user to complete, and the error is raised.
    """
    path, written = new_config(folder, model.stem), path_from(folder, model)
    declared, sizes, remarks = _study(model)
    comments = [line for remark in remarks for line in comment(remark)]
    write_config(path, [_lines(written, sizes), comments, _examples(declared)])
    return path, "\n".join(remarks)

"""`init`: writes a config for an ONNX file, with ranges that the model was checked to take."""

import json
import os
import re
import tempfile
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from pipeline.base.errors import ConfigError, InputError, shortened
from pipeline.commands.range_search import Choice, RangeSearch, Shapes
from pipeline.config.schema import Range
from pipeline.frontends.onnx.boundary import file_inputs
from pipeline.frontends.onnx.building import SizeFailures
from pipeline.frontends.onnx.dynamic_quantization import REMARK, ROUNDING_OPS
from pipeline.frontends.onnx.reading import read_model
from pipeline.frontends.onnx.starter import Kind, Ranges, is_fixed, sides_of
from pipeline.ir import Network
from pipeline.passes.integers import input_roles
from pipeline.stages.validate import validate

_HEADING = "# Build it with `trt-pipeline engine`. `trt-pipeline explain` shows how each node will run."
_NEW_EXPORT = "For other sizes, export it with a dynamic batch."


def _scalar(text: str) -> str:
    """Returns YAML that reads back as this text."""
    plain = re.fullmatch(r"[A-Za-z_./][\w./-]*", text, re.ASCII) and text.lower() not in ("null", "true", "false")
    return text if plain else json.dumps(text, ensure_ascii=False)


def _comment(text: str) -> list[str]:
    printable = "".join(letter if letter.isprintable() else " " for letter in text)
    return textwrap.wrap(printable, 120, initial_indent="# ", subsequent_indent="#   ")


def _range_text(span: Range) -> str:
    keys = ", ".join(f"{key}: {value}" for key, value in span.model_dump(exclude_defaults=True).items())
    return str(span.min) if is_fixed(span) else f"{{{keys}}}"


def _settings(
    model: Path, folder: Path, declared: Shapes, shapes: Shapes, ranges: Ranges, rows: Mapping[str, int]
) -> list[str]:
    """Returns the config's keys. `rows` holds the size of the table that each index input looks up."""
    lines = [
        f"onnx: {_scalar(os.path.relpath(model.parent.resolve() / model.name, folder.resolve()))}",
        "precision: fp16   # fp32, bf16, or int8 and fp8 with calibration data",
    ]
    if ranges:
        lines += ["", "dims:   # the sizes that the engine takes; it is fastest at opt"]
        lines += [f"  {name}: {_range_text(span)}" for name, span in ranges.items()]
    inputs = defaultdict(list)
    for name, shape in shapes.items():
        if shape != declared[name]:
            inputs[name].append(f"shape: {list(shape)}")
        if name in rows:
            inputs[name].append(f"range: [0, {rows[name] - 1}]")
    if inputs:
        lines += ["", "inputs:   # without data, verification draws values from each range" if rows else "inputs:"]
        lines += [f"  {_scalar(name)}: {{{', '.join(keys)}}}" for name, keys in inputs.items()]
    return lines


def _examples(shapes: Shapes) -> list[str]:
    """Returns comments that show the keys which a user is most likely to add."""
    photos = any(len(shape) == 4 and {shape[1], shape[3]} & {1, 3} for shape in shapes.values())
    data = "photos" if photos else "samples.npz"
    lines = [f"# Real samples: {'a folder of images, or ' if photos else ''}an .npz file keyed by input name."]
    lines += [f"# verify: {{data: {data}}}", f"# calibration: {{data: {data}}}"]
    if photos:
        lines += ["# images: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}"]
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
    with tempfile.TemporaryDirectory(prefix="trt-pipeline-") as name:
        draft = Path(name) / "draft.yaml"

        def load(shapes: Shapes, ranges: Ranges) -> Network | None:
            draft.write_text("\n".join(_settings(model, draft.parent, declared, shapes, ranges, {})), "utf-8")
            try:
                return validate(draft, {"builder.recognize": False}).network
            except SizeFailures:
                raise
            except ConfigError:
                return None

        return RangeSearch(declared, load).run()


def init(model: Path, folder: Path) -> tuple[Path, str]:
    """Returns the config's path, and lines that say which sizes were chosen and why.

    If no ranges make the model valid, the config is still written, for the user to complete, and the error is raised.
    """
    path = folder / f"{model.stem}.yaml"
    if path.exists():
        raise InputError(f"{path} already exists; move it away, or choose another folder with --out")
    if "$(" in os.path.relpath(model, folder):
        raise InputError(f"a config would read the `$(` in {model} as an expression; rename the file")
    file = read_model(model)
    declared = {name: shape or () for name, (_, shape) in file_inputs(file).items()}
    folder.mkdir(parents=True, exist_ok=True)
    choice = _search(model, declared)
    roles = input_roles(choice.network) if choice.network else {}
    rows = {name: role.rows for name, role in roles.items() if role.kind == "index"}
    remarks = list(_remarks(choice)) if choice.network else []
    if any(node.op_type in ROUNDING_OPS for node in file.model.graph):
        remarks.append(f"{REMARK}.")
    parts = [
        [_HEADING, *_settings(model, folder, declared, choice.shapes, choice.ranges, rows)],
        [line for remark in remarks for line in _comment(remark)],
        _examples(declared),
    ]
    path.write_text("\n\n".join("\n".join(lines) for lines in parts if lines) + "\n", "utf-8")
    try:
        validate(path)
    except ConfigError as error:
        raise InputError(f"wrote {path}, but it does not build yet:\n{error}") from None
    return path, "\n".join(remarks)

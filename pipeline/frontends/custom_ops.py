"""Checks the declarations under `custom_ops`, and makes an op class of each."""

from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field, create_model

from pipeline.base.dtypes import DTYPES, FLOATS
from pipeline.base.errors import Problem, suggest
from pipeline.config.custom import Declaration, parse_combination, parse_dtype
from pipeline.config.fields import Integer, Many, SizeField, parse
from pipeline.config.load import Config
from pipeline.config.schema import MAX_RANK
from pipeline.config.tree import Map
from pipeline.frontends.yaml.onnx_ops import onnx_entry, onnx_names
from pipeline.ir import Depends, ShapeError, Tensor, require
from pipeline.ops import built_in_ops
from pipeline.ops.custom import Combination, CustomOp, Declared

_FIELDS: dict[str, Any] = {
    "bool": bool,
    "int": Annotated[Integer, Field(ge=-(2**31), lt=2**31)],
    "int64": SizeField,
    "float": Annotated[float, Field(ge=-3.4e38, le=3.4e38)],
    "string": Annotated[str, Field(max_length=4000, pattern=r"^[^\x00]*$")],
}
_FIELDS |= {
    f"{kind}s": Annotated[Many[item], Field(max_length=4096)]  # type: ignore[valid-type]
    for kind, item in (_FIELDS | {"int64": Integer}).items()
}


def custom_ops(config: Config, problems: list[Problem]) -> dict[str, type[CustomOp] | None]:
    """Returns the class of each declared op, or None for a declaration with a mistake."""
    tree = config.tree.get("custom_ops") or Map()
    if not isinstance(tree, Map):
        problems.append(Problem(config.at("custom_ops"), "'custom_ops' must map each op's name to its declaration"))
        return {}
    ops: dict[str, type[CustomOp] | None] = dict.fromkeys(tree)
    for name, body in tree.items():
        try:
            require(name not in built_in_ops(), f"'{name}' is a built-in op; choose another name")
            if spec := parse(Declaration, body, tree.places[name], problems):
                ops[name] = _op_class(config, name, spec, problems)
        except ShapeError as error:
            problems.append(Problem(config.at("custom_ops", name, *error.key), str(error)))
    return ops


def reads_data(operands: Iterable[Tensor | None]) -> bool:
    """Tells whether a node of a standard op works on the inputs' data, so that a custom op of its name replaces it.

    A node that computes on shapes and constants stays standard, because the shapes of later ops may follow from it.
    """
    return any(tensor and tensor.depends == Depends.DATA for tensor in operands)


def _op_class(config: Config, name: str, spec: Declaration, problems: list[Problem]) -> type[CustomOp] | None:
    names = [*spec.inputs, *spec.outputs, *spec.attrs]
    for word in names:
        require(names.count(word) == 1, f"'{word}' names two of the inputs, outputs and attributes")
    _check_outputs(spec)
    source = config.file(spec.source, "custom_ops", name, "source")
    require(source.is_file(), f"there is no file {source}", "source")
    numpy = None
    if spec.reference and spec.reference.numpy:
        file, _, function = spec.reference.numpy.rpartition(":")
        numpy = config.file(file, "custom_ops", name, "reference", "numpy"), function
        require(numpy[0].is_file(), f"there is no file {numpy[0]}", "reference", "numpy")
    _check_onnx_reference(spec)

    # An attribute goes by an alias, so that its name cannot clash with those of Op.
    fields: dict[str, Any] = {}
    before = len(problems)
    for index, (key, attr) in enumerate(spec.attrs.items()):
        default: Any = ...
        if attr.default is not None:
            holder: Any = create_model("Default", __config__=CustomOp.model_config, value=(_FIELDS[attr.type], ...))
            where = config.at("custom_ops", name, "attrs", key, "default")
            parsed = parse(holder, {"value": attr.default}, where, problems)
            default = parsed and parsed.value
        fields[f"attr_{index}"] = (_FIELDS[attr.type], Field(default, alias=key))
    kind = create_model("Custom", __base__=CustomOp, **fields)
    kind.op, kind.declared = name, Declared(spec, source, _combinations(spec), numpy)
    kind.inputs = kind.weights = tuple(spec.inputs)
    kind.optional = tuple(slot for slot, declared in spec.inputs.items() if declared.optional)
    kind.has_reference, kind.has_native = spec.reference is not None, bool(spec.reference and spec.reference.onnx)
    return kind if len(problems) == before else None


def _check_outputs(spec: Declaration) -> None:
    always = [slot for slot, declared in spec.inputs.items() if not declared.optional]
    aliases = [output.alias for output in spec.outputs.values()]
    for name, output in spec.outputs.items():
        for key, like in (("alias", output.alias), ("shape", output.shape)):
            message = f"'{like}' is not an input that is always there; {suggest(like, always)}"
            require(not isinstance(like, str) or like in always, message, "outputs", name, key)
        if output.alias:
            plain = output.shape in (None, output.alias) and output.dtype in (None, output.alias)
            require(plain, f"an alias has the dtype and shape of {output.alias}; leave them out", "outputs", name)
            require(aliases.count(output.alias) == 1, f"two outputs alias {output.alias}", "outputs", name, "alias")
        else:
            listed = isinstance(output.shape, list | tuple) and len(output.shape) <= MAX_RANK
            message = f"shape must be the name of an input, or a list of up to {MAX_RANK} sizes; found {output.shape!r}"
            require(listed or isinstance(output.shape, str), message, "outputs", name, "shape")


def _combinations(spec: Declaration) -> list[Combination]:
    """Returns the combinations of types. Without `formats`, there is one for each floating type, all LINEAR."""
    fixed: dict[str, str] = {}
    follows = {
        name: out.alias or out.dtype for name, out in spec.outputs.items() if out.alias or out.dtype in spec.inputs
    }
    for side in ("inputs", "outputs"):
        for name, tensor in getattr(spec, side).items():
            if tensor.dtype and name not in follows:
                fixed[name] = parse_dtype(tensor.dtype) or ""
                message = f"'{tensor.dtype}' is not a dtype; {suggest(tensor.dtype, DTYPES)}"
                require(fixed[name], message, side, name, "dtype")
    names = [*spec.inputs, *spec.outputs]
    if not spec.formats:
        return [{name: (fixed.get(follows.get(name) or name, dtype), "LINEAR") for name in names} for dtype in FLOATS]
    combinations = []
    for index, text in enumerate(spec.formats):
        try:
            combination = dict(zip(names, parse_combination(text, len(names)), strict=True))
        except ValueError as error:
            raise ShapeError(str(error), "formats", index) from None
        for name, (dtype, layout) in combination.items():
            wanted = fixed.get(name) or combination[follows.get(name) or name][0]
            require(dtype == wanted, f"'{text}' makes {name} {dtype}, but it is declared {wanted}", "formats", index)
            alias = spec.outputs[name].alias if name in spec.outputs else None
            message = f"'{text}' gives {name} and {alias}, which it aliases, different formats"
            require(not alias or combination[alias][1] == layout, message, "formats", index)
        combinations.append(combination)
    return combinations


def _check_onnx_reference(spec: Declaration) -> None:
    if not (spec.reference and spec.reference.onnx):
        return
    known = {*spec.inputs, *spec.attrs}
    for index, step in enumerate(spec.reference.onnx):
        message = f"'{step.op}' is not an ONNX op; {suggest(step.op, onnx_names('A'))}"
        require(onnx_entry(step.op), message, "reference", "onnx", index, "op")
        for item in step.inputs:
            numbers = all(isinstance(n, int | float) for n in (item if isinstance(item, list) else [item]))
            fits = item in known if isinstance(item, str) else numbers
            message = f"unknown tensor {item!r}; {suggest(item, sorted(known))}"
            require(fits, message, "reference", "onnx", index, "inputs")
        known.update(step.outputs)
    for name in spec.outputs:
        require(name in known, f"no step makes the output '{name}'", "reference", "onnx")

"""The inputs and outputs of an ONNX file, as the config's `dims`, `inputs` and `outputs` settle them."""

import keyword
import re
from collections.abc import Mapping

import onnx_ir as ir

from pipeline.base.dims import Dim, Size, evaluate, names, solve
from pipeline.base.dtypes import DTYPES, FLOATS
from pipeline.base.errors import InputError, Problem, suggest
from pipeline.base.expressions import load_size
from pipeline.config.load import Config
from pipeline.config.schema import MAX_RANK, Input
from pipeline.frontends.boundary import check_input
from pipeline.frontends.onnx.reading import File
from pipeline.ir import Depends, Domain, ShapeError, Spec, Tensor, require
from pipeline.ir.domain import Condition

_DTYPES = {traits.onnx: dtype for dtype, traits in DTYPES.items()} | {ir.DataType.DOUBLE: "float32"}


def _identifier(text: str) -> str:
    word = re.sub(r"[^A-Za-z0-9_]+", "_", text).strip("_")[:60]
    return word if word.isidentifier() and not keyword.iskeyword(word) else f"dim_{word}"


def _size(axis: int | ir.SymbolicDim, tensor: str, index: int) -> Size:
    """Returns the size of an axis. A dynamic one with no name is `batch` if it is first, or else `INPUT_AXIS`."""
    if isinstance(axis, int) and axis > 0:
        return axis
    text = None if isinstance(axis, int) else axis.value and str(axis.value)
    if not text or text == "?":
        return Dim.named(_identifier(f"{tensor}_{index}") if index else "batch")
    if re.fullmatch(r"(\d+ ?\* ?)?[A-Za-z_]\w{0,59}( ?[+-] ?\d+)?", text, re.ASCII) and not keyword.iskeyword(text):
        return load_size(text)
    return Dim.named(_identifier(text))


def _checked_name(value: ir.Value, file: File) -> str:
    name = value.name or ""
    if not name or not isinstance(name, str):
        raise InputError(f"{file.path} has an input or output named {name!r}, which is not text; rename it")
    return name


def file_inputs(file: File) -> dict[str, tuple[str, tuple[Size, ...] | None]]:
    """Returns each input's dtype and, if the file gives it, shape."""
    inputs = {}
    for value in [value for value in file.model.graph.inputs if value.const_value is None]:
        name = _checked_name(value, file)
        if not isinstance(value.type, ir.TensorType) or value.type.dtype not in _DTYPES:
            raise InputError(f"the input '{name}' of {file.path} is {value.type}, not one of {', '.join(DTYPES)}")
        shape = None if value.shape is None else tuple(_size(axis, name, i) for i, axis in enumerate(value.shape))
        inputs[name] = (_DTYPES[value.type.dtype], shape)
    if not inputs:
        raise InputError(f"{file.path} has no inputs")
    return inputs


def _input(dtype: str, shape: tuple[Size, ...] | None, given: Input | None, dims: Mapping[str, Size]) -> Input:
    changed = given.model_fields_set if given else set()
    if given and "dtype" in changed:
        fits = given.dtype == dtype or {given.dtype, dtype} <= {*FLOATS}
        require(fits, f"the file's input is {dtype}, so it cannot be {given.dtype}", "dtype")
        dtype = given.dtype
    if given and "shape" in changed:
        if shape is not None:
            fits = len(shape) == len(given.shape)
            fits = fits and all(isinstance(a, Dim) or a == b for a, b in zip(shape, given.shape, strict=True))
            message = f"the export froze this input at {list(shape)}, so it cannot be {list(given.shape)}"
            require(fits, f"{message}; export the model again with dynamic axes", "shape")
        shape = given.shape
    elif shape is None:
        raise ShapeError("the file does not give this input's shape; write it here", "shape")
    elif missing := sorted(names(*shape) - dims.keys()):
        example = ", ".join(f"{name}: {{min: 1, opt: 8, max: 32}}" for name in missing)
        raise ShapeError(
            f"the file's input is {list(shape)}; give each dim a number or a range, as in `dims: {{{example}}}`"
        )
    else:
        shape = tuple(evaluate(size, dims) for size in shape)
    require(len(shape) <= MAX_RANK, f"a tensor has at most {MAX_RANK} axes")
    return Input.model_construct(dtype=dtype, shape=shape, range=given and given.range)


def settled_inputs(file: File, config: Config, domain: Domain, problems: list[Problem]) -> dict[str, Input]:
    found, inputs = file_inputs(file), {}
    for name in config.inputs.keys() - found.keys():
        message = f"{file.path} has no input '{name}'; {suggest(name, found)}"
        problems.append(Problem(config.at("inputs", name), message))
    for name, (dtype, shape) in found.items():
        try:
            inputs[name] = _input(dtype, shape, config.inputs.get(name), config.dims)
            check_input(inputs[name], domain)
        except ShapeError as error:
            where = config.at("inputs", name, *error.key) if name in config.inputs else config.at("onnx")
            problems.append(Problem(where, f"input '{name}': {error}"))
    if not problems:
        _check_dims(file, config, inputs, problems)
    return inputs


def _check_dims(file: File, config: Config, inputs: Mapping[str, Input], problems: list[Problem]) -> None:
    """Refuses a dim that no input uses, which would promise sizes that the engine does not take."""
    shapes = [shape or () for _, shape in file_inputs(file).values()]
    symbols, readable = names(*(size for shape in shapes for size in shape)), solve([i.shape for i in inputs.values()])
    first, written = next(iter(inputs.values())).shape[:1], str(config.tree.get("inputs"))
    for name, size in config.dims.items():
        if name in readable or (isinstance(size, int) and (name in symbols or name in written or first == (size,))):
            continue
        if name in symbols:
            message = f"the dim '{name}' cannot be read from the inputs' shapes at run time; fix it"
        elif first and isinstance(shapes[0] and shapes[0][0], int) and ("batch" in name.lower() or not symbols):
            message = (
                f"{file.path} has no dim '{name}': the export froze the batch size at {first[0]}, in the input "
                f"{list(shapes[0])}. Remove the dim, or export the model again with a dynamic batch"
            )
        else:
            message = f"{file.path} has no dim '{name}'; {suggest(name, sorted(symbols))}"
        problems.append(Problem(config.at("dims", name), message))


def chosen_outputs(file: File, config: Config, problems: list[Problem]) -> dict[str, ir.Value]:
    found = {_checked_name(value, file): value for value in file.model.graph.outputs}
    for output, where in config.outputs:
        if output.name not in found:
            problems.append(Problem(where, f"{file.path} has no output '{output.name}'; {suggest(output.name, found)}"))
    chosen = {output.name: found[output.name] for output, _ in config.outputs if output.name in found} or found
    for name in [name for name, value in chosen.items() if value in file.model.graph.inputs]:
        problems.append(Problem(config.at("onnx"), f"'{name}' is an input too; list the other outputs under `outputs`"))
    return chosen


def frozen_batch_in(value: ir.Value, result: Tensor, domain: Domain) -> ShapeError | None:
    """Returns an error if the file declares an output to have the dynamic batch, but its nodes give a fixed one."""
    declared, spec = _size(value.shape[0], "", 1) if value.shape else 0, result.spec
    dynamic = isinstance(declared, Dim) and str(declared) in domain.profiles[0] and result.depends == Depends.DATA
    if not (dynamic and spec.rank and isinstance(spec.shape[0], int)) or declared in spec.shape:
        return None
    message = f"the output '{value.name}' is declared to start with {declared}, but the nodes make it {spec}"
    return ShapeError(message, condition=Condition(declared - spec.shape[0], lambda gap: gap == 0))


def output_spec(value: ir.Value, spec: Spec, config: Config, problems: list[Problem]) -> Spec:
    """Returns an output's type. A floating one has the file's, unless the config gives another."""
    declared = _DTYPES.get(value.dtype or 0)
    dtype = declared if spec.floating and declared in FLOATS else spec.dtype
    for output, where in config.outputs:
        if output.name == value.name and output.dtype:
            if output.dtype != dtype and not {output.dtype, dtype} <= {*FLOATS}:
                problems.append(Problem(where, f"'{output.name}' is {dtype}, so it cannot be {output.dtype}"))
            dtype = output.dtype
    return spec.typed(dtype)

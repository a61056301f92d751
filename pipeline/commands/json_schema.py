"""`schema`: the config's JSON Schema, made from the models that check it.

It is for editors, so it takes all that a config may hold, such as `$(expression)` in any value and a mapping that
`extends` completes. `validate` is the stricter.
"""

import ast
import inspect
import itertools
import json
import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from pipeline.config.custom import Declaration
from pipeline.config.schema import Block, BlockEntry, Input, Names, OpEntry, Output, Settings
from pipeline.ops import built_in_ops

Schema = dict[str, Any]


class Config(Names, Settings):
    """A network for trt-pipeline."""

    extends: str | None = None
    """A config to start from: a path, or `shipped:swin.yaml`. Mappings merge; lists and scalars are replaced."""
    inputs: dict[str, Input] = {}
    """The network's inputs, by name."""
    blocks: dict[str, Block] = {}
    """Lists of ops to use more than once."""
    custom_ops: dict[str, Declaration] = {}
    """Your own kernels."""
    ops: list[Any] = []
    """The network: ops, and uses of blocks."""
    outputs: list[Output] = []
    """The tensors that the engine returns."""


def field_docs(model: type) -> dict[str, str]:
    """Returns the docstrings under a model's fields. pydantic can read them at import, but that slows every command."""
    docs = {}
    for owner in (owner for owner in reversed(model.__mro__) if owner.__module__.startswith("pipeline.")):
        for pair in itertools.pairwise(ast.iter_child_nodes(ast.parse(inspect.getsource(owner)).body[0])):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docs[name] = inspect.cleandoc(text)
    return docs


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _either(*schemas: Schema) -> Schema:
    options = [option for one in schemas for option in (one["anyOf"] if one.keys() == {"anyOf"} else [one])]
    return {"anyOf": [option for index, option in enumerate(options) if option not in options[:index]]}


def _any_case(word: str) -> str:
    return "".join(
        f"[{letter}{letter.upper()}]" if letter.isalpha() else re.sub(r"[].[]", r"\\\g<0>", letter) for letter in word
    )


class _Lenient(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Schema:
        found, docs = super().model_schema(schema), field_docs(schema["cls"])
        for name in docs.keys() & found.get("properties", {}).keys():
            found["properties"][name]["description"] = docs[name]
        return found

    def default_schema(self, schema: Any) -> Schema:
        """Shows a default only if it is a scalar."""
        plain = isinstance(schema.get("default"), bool | int | float | str)
        return super().default_schema(schema) if plain else self.generate_inner(schema["schema"])

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def tuple_schema(self, schema: Any) -> Schema:
        """Replaces `prefixItems`, which editors' draft 7 lacks, with `items`. A tuple's items here share one type."""
        found = super().tuple_schema(schema)
        return found | {"items": found.pop("prefixItems")[0]} if "prefixItems" in found else found

    def function_before_schema(self, schema: Any) -> Schema:
        """Adds the shorthand that a `before` validator accepts, such as one item in place of a list."""
        found = super().function_before_schema(schema)
        if spellings := getattr(schema["function"]["function"], "spellings", None):
            pattern = {"type": "string", "pattern": f"^({'|'.join(map(_any_case, spellings))})$"}
            return _either(found, pattern, *[{"type": "number"}] * any(map(str.isdigit, spellings)))
        match found:
            case {"type": "integer"}:
                return _either(found, {"type": "string"})
            case {"items": item}:
                return _either(found, item)
            case {"properties": properties}:
                return _either(found, next(iter(properties.values())))
        return found


def _loosen(schema: Any, partial: bool) -> None:
    """Lets an expression stand for any value, and drops `required` if the mapping may be `partial`."""
    if not isinstance(schema, dict):
        return

    def value(one: Any) -> Any:
        if not isinstance(one, dict) or not (one.keys() - {"description"}):
            return one
        _loosen(one, partial)
        notes = {key: one.pop(key) for key in ("description", "default") if key in one}
        return notes | _either(one, _ref("expression"))

    for key in ("title", "le", "lt"):  # pydantic leaves bounds that follow a validator under its own names
        schema.pop(key, None)
    if "anyOf" in schema and "additionalProperties" in schema:  # a model with a shorter form
        schema["anyOf"][0]["additionalProperties"] = schema.pop("additionalProperties")
    if partial:
        schema.pop("required", None)
    for option in schema.get("anyOf", ()):
        _loosen(option, partial)
    for key in {"items", "additionalProperties"} & schema.keys():
        schema[key] = value(schema[key])
    if "properties" in schema:
        schema["properties"] = {name: value(one) for name, one in schema["properties"].items()}


def _op_entry(entry: Schema) -> Schema:
    """Describes each built-in op by name, with its attributes and weights. Other names are ONNX's or custom."""
    named = [{"const": name, "description": inspect.getdoc(op)} for name, op in built_in_ops().items()]
    entry["properties"]["op"] = _either(*named, {"type": "string"})
    cases = []
    for name, op in built_in_ops().items():
        slots = {"properties": {slot: {"type": "string"} for slot in op.weights}, "additionalProperties": False}
        properties = {"attrs": _either(_ref(op.__name__), {"type": "null"}, _ref("expression")), "weights": slots}
        cases.append(
            {"if": {"properties": {"op": {"const": name}}, "required": ["op"]}, "then": {"properties": properties}}
        )
    return entry | {"allOf": cases}


def config_schema() -> Schema:
    whole: list[Any] = [OpEntry, BlockEntry, *built_in_ops().values()]
    _, found = models_json_schema(
        [(model, "validation") for model in (*whole, Config)],
        ref_template="#/definitions/{model}",
        schema_generator=_Lenient,
    )
    definitions = found["$defs"]
    for name, definition in definitions.items():
        _loosen(definition, partial=all(name != model.__name__ for model in whole))
    config = definitions.pop("Config")
    for option in config["properties"].values():  # a key with no value is as good as none
        option |= _either({"anyOf": option["anyOf"]}, {"type": "null"})
    for holder in (config, definitions["Block"]):
        holder["properties"]["ops"]["anyOf"][0]["items"] = _ref("entry")
    definitions |= {
        "OpEntry": _op_entry(definitions["OpEntry"]),
        "entry": _either(_ref("OpEntry"), _ref("BlockEntry")),
        "expression": {"type": "string", "pattern": r"\$\(|^[-+]?[.0-9]+([eE][-+]?[0-9]+)?$"},
    }
    return {"$schema": "http://json-schema.org/draft-07/schema#", **config, "definitions": definitions}


def schema_text() -> str:
    """Returns the schema, with one line for each definition."""
    schema = config_schema()
    lines = [f" {json.dumps(name)}: {json.dumps(one)}" for name, one in schema.pop("definitions").items()]
    return f'{json.dumps(schema)[:-1]}, "definitions": {{\n' + ",\n".join(lines) + "\n}}\n"

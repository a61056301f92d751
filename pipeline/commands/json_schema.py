"""`schema`: the config's JSON Schema, made from the models that check it.

It is for editors, so it takes all that a config may hold, such as `$(expression)` in any value and a mapping that
`extends` completes. `validate` is the stricter.
"""

import inspect
import json
import re
from typing import Any

from pydantic import Field
from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from pipeline.config.custom import Declaration
from pipeline.config.schema import Block, BlockEntry, Input, Names, OpEntry, Output, Settings
from pipeline.ops import OPS

Schema = dict[str, Any]


class Config(Names, Settings):
    """A network for trt-pipeline."""

    extends: str | None = None
    """A config to start from. Mappings merge key by key; lists and scalars are replaced."""
    inputs: dict[str, Input] = Field({}, description="The network's inputs, by name.")
    blocks: dict[str, Block] = Field({}, description="Lists of ops to use more than once.")
    custom_ops: dict[str, Declaration] = Field({}, description="Your own kernels.")
    ops: list[Any] = Field([], description="The network: ops, and uses of blocks.")
    outputs: list[Output] = Field([], description="The tensors that the engine returns.")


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

    def default_schema(self, schema: Any) -> Schema:
        """Only plain defaults are shown."""
        plain = isinstance(schema.get("default"), bool | int | float | str)
        return super().default_schema(schema) if plain else self.generate_inner(schema["schema"])

    def str_schema(self, schema: Any) -> Schema:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def tuple_schema(self, schema: Any) -> Schema:
        """Draft 7, which editors read, has no `prefixItems`. Our tuples' items are all alike."""
        found = super().tuple_schema(schema)
        return found | {"items": found.pop("prefixItems")[0]} if "prefixItems" in found else found

    def function_before_schema(self, schema: Any) -> Schema:
        """A validator that runs first is there to take a shorter way of writing the value."""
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
    """The built-in ops by name, each with its own attributes and weights. Other names are ONNX's or custom."""
    named = [{"const": name, "description": inspect.getdoc(op)} for name, op in OPS.items()]
    entry["properties"]["op"] = _either(*named, {"type": "string"})
    cases = []
    for name, op in OPS.items():
        slots = {"properties": {slot: {"type": "string"} for slot in op.weights}, "additionalProperties": False}
        properties = {"attrs": _either(_ref(op.__name__), {"type": "null"}, _ref("expression")), "weights": slots}
        cases.append(
            {"if": {"properties": {"op": {"const": name}}, "required": ["op"]}, "then": {"properties": properties}}
        )
    return entry | {"allOf": cases}


def config_schema() -> Schema:
    whole: list[Any] = [OpEntry, BlockEntry, *OPS.values()]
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
    """One line for each definition."""
    schema = config_schema()
    lines = [f" {json.dumps(name)}: {json.dumps(one)}" for name, one in schema.pop("definitions").items()]
    return f'{json.dumps(schema)[:-1]}, "definitions": {{\n' + ",\n".join(lines) + "\n}}\n"

"""The declaration of a custom op."""

import keyword
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from pipeline.base.dtypes import DTYPES
from pipeline.base.errors import suggest
from pipeline.config.fields import Identifier, Many, Model, choice, shorthand
from pipeline.config.schema import FLOAT_DTYPES, MAX_RANK

AttrType = Literal["bool", "int", "int64", "float", "string", "ints", "int64s", "floats", "strings"]
_LISTS = {
    form.format(kind): f"{kind}s" for kind in ("int", "int64", "float", "string") for form in ("list[{}]", "{}[]")
}

# What TensorRT 11 takes in a plugin. It has dropped float16:CHW4.
DTYPE_FORMATS = {dtype: ("LINEAR",) for dtype in DTYPES} | {
    "float32": ("LINEAR", "CHW32"),
    "float16": ("LINEAR", "CHW2", "HWC8", "HWC16", "DHWC8"),
    "int8": ("LINEAR", "CHW4", "CHW32"),
}
_TAKEN = (
    "alignas alignof asm auto bool case catch char const constexpr decltype default delete do double enum explicit "
    "export extern false float friend goto inline int long mutable namespace new noexcept nullptr operator private "
    "protected public register short signed sizeof static struct switch template this throw true typedef typeid "
    "typename union unsigned using virtual void volatile xor "
    "attrs created inputs num_inputs num_outputs outputs state stream tactic workspace workspace_bytes"
)


def _member(name: str) -> str:
    if name in _TAKEN.split() or keyword.iskeyword(name) or name.startswith("_"):
        raise ValueError(f"'{name}' is reserved in kernels or expressions; rename it")
    return name


Member = Annotated[Identifier, AfterValidator(_member)]
Sizes = Annotated[tuple[int | str, ...], Field(max_length=MAX_RANK)]


def parse_dtype(text: str) -> str | None:
    """Returns the dtype that `text` spells, such as float16 for `FP16`, or None if it spells none."""
    word = FLOAT_DTYPES.get(text.strip().lower(), text.strip().lower())
    return word if word in DTYPES else None


def parse_combination(text: str, count: int) -> list[tuple[str, str]]:
    """Returns the dtype and format of each input and then each output, from one entry of `formats`."""
    parts = text.split("+")
    if len(parts) != count:
        raise ValueError(f"'{text[:200]}' has {len(parts)} entries, but the op has {count} inputs and outputs")
    pairs = []
    for part in parts:
        name, colon, layout = part.partition(":")
        layout = layout.strip().upper() if colon else "LINEAR"
        if not (dtype := parse_dtype(name)):
            raise ValueError(f"'{name.strip()[:50]}' in '{text[:200]}' is not a dtype; {suggest(name, DTYPES)}")
        if layout not in DTYPE_FORMATS[dtype]:
            raise ValueError(f"TensorRT has no {dtype}:{layout[:50]}; {dtype} takes {', '.join(DTYPE_FORMATS[dtype])}")
        pairs.append((dtype, layout))
    return pairs


class CustomInput(Model):
    dtype: str | None = None
    """The input's dtype. By default it is floating-point, in the op's precision."""
    shape: Sizes | None = None
    """A new name stands for the axis's length. Anything else is an expression that the axis must equal."""
    optional: bool = False


class CustomOutput(Model):
    dtype: str | None = None
    """A dtype, or the name of an input. By default floating, in the op's precision."""
    shape: Any = None
    """A list of expressions, or the name of an input."""
    alias: str | None = None
    """The input that this output overwrites in place. The output has that input's dtype and shape."""


class CustomAttr(Model):
    type: Annotated[AttrType, choice(AttrType, str="string", **_LISTS)]
    default: Any = None

    _bare = shorthand("type")


class OnnxStep(Model):
    op: str
    inputs: Many[Any] = ()
    """The step's operands: tensors, attributes or numbers."""
    outputs: Many[str]
    attrs: dict[str, Any] = {}


class Reference(Model):
    numpy: Annotated[str, Field(pattern=r"^.+\.py:\w+$")] | None = None
    """`FILE.py:FUNCTION`. It takes the inputs and attributes by name, and returns the outputs in order."""
    onnx: Annotated[tuple[OnnxStep, ...], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _one(self) -> Self:
        if (self.numpy is None) == (self.onnx is None):
            raise ValueError("give one of numpy and onnx")
        return self


class Declaration(Model):
    source: str
    inputs: Annotated[dict[Member, CustomInput], Field(min_length=1, max_length=256)]
    outputs: Annotated[dict[Member, CustomOutput], Field(min_length=1, max_length=256)]
    attrs: dict[Member, CustomAttr] = {}
    workspace: int | str | None = None
    """The size of the kernel's scratch memory, in bytes."""
    formats: Many[str] = ()
    reference: Reference | None = None

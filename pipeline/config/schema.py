"""The keys of a config."""

import keyword
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from pipeline.base.dtypes import DType
from pipeline.bundle.manifest import Activation, CropOffset, Fit, Interpolation
from pipeline.config.fields import Identifier, Many, Model, Name, Natural, Positive, SizeField, choice, shorthand

Backend = Literal["auto", "tensorrt", "tensorrt-rtx", "cuda"]
Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
Impl = Literal["auto", "native", "plugin"]
Architecture = Literal["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]

FLOAT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
FLOAT_PRECISIONS = {dtype: precision for precision, dtype in FLOAT_DTYPES.items()}
EIGHT_BIT = ("int8", "fp8")
# The type of the tensors between ops. An 8-bit op quantises its own operands.
PRECISION_DTYPES = FLOAT_DTYPES | dict.fromkeys(EIGHT_BIT, "float16")
PrecisionField = Annotated[Precision, choice(Precision, **FLOAT_PRECISIONS)]
ImplField = Annotated[Impl, choice(Impl)]
DTypeField = Annotated[DType, choice(DType, **FLOAT_DTYPES)]
_SM = {spelling: f"sm_{n}" for n in (75, 80, 86, 89, 90, 100, 120) for spelling in (f"{n}", f"sm{n}", f"{n / 10}")}
MAX_RANK = 8


class Range(Model):
    """The values that a dim takes. A plain number fixes it."""

    min: Positive
    opt: Positive
    max: Annotated[Positive, Field(lt=2**40)]
    multiple_of: Positive = 1

    _fixed = shorthand("min", "opt", "max")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        found = f"found min {self.min}, opt {self.opt}, max {self.max}"
        if not self.min <= self.opt <= self.max:
            raise ValueError(f"needs min <= opt <= max; {found}")
        if any(value % self.multiple_of for value in (self.min, self.opt, self.max)):
            raise ValueError(f"min, opt and max must be multiples of {self.multiple_of}; {found}")
        return self


Dims = Annotated[dict[Identifier, Range], Field(max_length=64)]


class Names(Model):
    """What expressions can refer to."""

    params: dict[Identifier, Any] = {}
    """Constants for expressions. One may refer to those before it."""
    dims: Dims = {}
    """Named sizes: a number, or `{min, opt, max}` with an optional `multiple_of`."""
    profiles: Annotated[tuple[Dims, ...], Field(max_length=32)] = ()
    """Optimisation profiles. Each replaces some of `dims`."""

    @model_validator(mode="after")
    def _usable(self) -> Self:
        dims = {name for profile in (self.dims, *self.profiles) for name in profile}
        if clash := sorted(dims & self.params.keys()):
            raise ValueError(f"'{clash[0]}' is both a dim and a param; rename one")
        if reserved := [name for name in [*dims, *self.params] if keyword.iskeyword(name)]:
            raise ValueError(f"'{reserved[0]}' is a reserved word in expressions; rename it")
        for number, profile in enumerate(self.profiles):
            if missing := sorted(dims - profile.keys() - self.dims.keys()):
                raise ValueError(f"profiles[{number}] lacks the dim '{missing[0]}'; add it there or under dims")
        return self


class Input(Model):
    dtype: DTypeField = "float32"
    shape: Annotated[tuple[SizeField, ...], Field(max_length=MAX_RANK)]
    range: tuple[float, float] | None = None
    """The range that `verify` draws random values from when it has no data."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.range and self.range[0] > self.range[1]:
            raise ValueError(f"range must be [low, high]; found {list(self.range)}")
        return self


class Output(Model):
    name: Name
    dtype: DTypeField | None = None

    _bare = shorthand("name")


class ImportedInput(Input):
    """What a config adds to an input of an ONNX file. A key that is left out keeps the file's value."""

    shape: Annotated[tuple[SizeField, ...], Field(max_length=MAX_RANK)] = ()


class ImportedOutput(Output):
    name: str


class Choice(Model):
    precision: PrecisionField | None = None
    impl: ImplField | None = None


class Override(Choice):
    match: str
    """A glob on op names and, for an ONNX file, on the names and types of its nodes."""


class Entry(Choice):
    name: Name
    inputs: Many[Name] | None = None
    """The tensors that the entry reads. By default, the results of the entry before."""
    outputs: Many[Name] | None = None
    when: bool = True


class OpEntry(Entry):
    op: str
    attrs: Any = None
    weights: dict[str, str] | None = None


class BlockEntry(Entry):
    block: str
    params: dict[Identifier, Any] = {}
    repeat: Natural | None = None
    index: Identifier = "i"


class Block(Model):
    inputs: Many[Name] = ("x",)
    params: dict[Identifier, Any] = {}
    ops: Annotated[list[Any], Field(min_length=1)]
    outputs: Many[Name] | None = None


class Images(Model):
    """How a photo becomes a network input."""

    resize: Positive | None = None
    """The shorter side after resizing, before the centre crop to the input's size. Defaults to no margin."""
    mean: Many[float] = (0.0,)
    std: Many[Annotated[float, Field(gt=0)]] = (1.0,)
    fit: Annotated[Fit, choice(Fit)] = "crop"
    """With `squash`, both sides are resized to `resize`, or to the input's, whatever the aspect ratio."""
    interpolation: Annotated[Interpolation, choice(Interpolation)] = "bicubic"
    crop_offset: Annotated[CropOffset, choice(CropOffset)] = "round"
    """How half of an odd margin is rounded: `round` as in torchvision and timm, or `floor` as in transformers."""
    uint8: bool = False
    """Whether the engine takes the image as uint8 `[N, H, W, C]`, and normalises it itself."""

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Leaves out the keys after `std` at their defaults, as calibration files hold a digest of this text."""
        shown = {"resize", "mean", "std", *self.model_dump(exclude_defaults=True)}
        return ((key, value) for key, value in super().__repr_args__() if key in shown)


class Labels(Model):
    """The names of a classifier's classes."""

    names: str | tuple[str, ...]
    """A list; a text file with one on each line; or a Hugging Face `config.json`, as a path or an `hf://` address."""
    output: str | None = None
    """The output that holds the scores. Defaults to the one that has a column for each label."""
    activation: Annotated[Activation, choice(Activation)] | None = None
    """What turns the scores into probabilities. Defaults to `softmax`, unless the network ends in one or a sigmoid."""

    _bare = shorthand("names")


Method = Literal["max", "percentile", "mse"]


class Calibration(Model):
    data: str | None = None
    method: Annotated[Method, choice(Method)] = "mse"
    percentile: Annotated[float, Field(gt=0, le=100)] = 99.99
    max_samples: Positive = 512
    file: str | None = None
    """The file in which the scales are kept. Defaults to the cache."""


class Verify(Model):
    data: str | None = None
    relative_error: Annotated[float, Field(ge=0)] | None = None
    element_error: Annotated[float, Field(ge=0)] | None = None
    """The limit on one element's error, relative to its distance from the mean plus the spread around it."""
    cosine: Annotated[float, Field(ge=-1, le=1)] | None = None
    top1: Annotated[float, Field(ge=0, le=1)] | None = None
    mend: bool = True
    """Whether to raise the precision of some ops when a limit is missed."""
    max_samples: Positive = 512
    seed: Natural = 0


class Profile(Model):
    warmup: Natural = 10
    runs: Positive = 100


class Builder(Model):
    architectures: Many[Annotated[Architecture, choice(Architecture, **_SM)]] = ()
    """The GPU architectures that plugins are compiled for. Defaults to the local GPU, or sm_90."""
    portable: bool = False
    """Whether to leave out the kernels that only Hopper runs."""
    recognize: bool = True
    """Whether to look for built-in ops among the nodes of an ONNX file."""
    fuse: bool = True
    tune: bool = True
    """Whether the cuda and tensorrt back ends time each plugin's tactics, when there is a GPU."""
    measure: bool = False
    """Whether standard TensorRT settles `impl: auto` by building and timing each family of plugins."""
    workspace_mib: Positive | None = None
    optimization_level: Annotated[Natural, Field(le=5)] = 3
    timing_cache: bool = True
    tf32: bool = False

    @property
    def numbers(self) -> tuple[int, ...]:
        """Returns the architectures as sorted numbers, such as 90 for `sm_90`."""
        return tuple(sorted({int(name.removeprefix("sm_")) for name in self.architectures}))


class Settings(Model):
    """The keys that do not describe the graph."""

    name: Name | None = None
    backend: Annotated[Backend, choice(Backend, tensorrt_rtx="tensorrt-rtx")] = "auto"
    precision: PrecisionField = "fp32"
    impl: ImplField = "auto"
    weights: str | None = None
    ignore_weights: Many[str] = ()
    """Globs for the tensors in `weights` that no op is meant to read."""
    onnx: str | None = None
    overrides: tuple[Override, ...] = ()
    images: Images = Images()
    labels: Labels | None = None
    calibration: Calibration = Calibration()
    verify: Verify = Verify()
    profile: Profile = Profile()
    builder: Builder = Builder()

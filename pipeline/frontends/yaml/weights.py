"""Opens weights in a `.safetensors`, `.npz` or PyTorch file, or in shards. Each is read when it is needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

import numpy as np
from safetensors import SafetensorError, safe_open

from pipeline.base.arrays import PICKLE_SUFFIXES, NpzFile
from pipeline.base.dtypes import numpy_dtype
from pipeline.base.errors import InputError
from pipeline.frontends.yaml.hub import Hosted, in_folder, read_json
from pipeline.frontends.yaml.pickles import read_state_dict
from pipeline.ir import Spec

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
"""The names that a Hugging Face folder may have for its weights, in the order of preference."""
_SAFETENSORS_TYPES = {"I8": "int8", "I32": "int32", "I64": "int64", "U8": "uint8", "BOOL": "bool"}
_SAFETENSORS_TYPES |= dict.fromkeys(["F64", "F32", "F16", "BF16"], "float32")
_TORCH_FLOATS = ("float64", "float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Weights:
    paths: Sequence[Path] = ()
    """The file that was opened, and then its shards if it is an index."""
    stored_specs: dict[str, Spec] = field(default_factory=dict)
    """The tensors under the file's own keys. Every floating one counts as float32."""
    stored: Callable[[str], np.ndarray] = np.asarray
    aliases: dict[str, list[str]] = field(default_factory=dict)
    """For each further name, the file's keys that it stands for. Several are joined along their first axis."""
    specs: dict[str, Spec] = field(init=False)
    """The tensors under every name by which they can be read."""

    def __post_init__(self) -> None:
        specs = dict(self.stored_specs)
        for name, keys in self.aliases.items():
            first = self.stored_specs[keys[0]]
            specs[name] = first.shaped(len(keys) * first.shape[0], *first.shape[1:]) if keys[1:] else first
        object.__setattr__(self, "specs", specs)

    @property
    def path(self) -> Path | None:
        return self.paths[0] if self.paths else None

    def keys_of(self, name: str) -> list[str]:
        """Returns the file's keys that a name stands for."""
        return self.aliases.get(name, [name])

    def read(self, name: str) -> np.ndarray:
        arrays = [self.stored(key) for key in self.keys_of(name)]
        return (np.concatenate(arrays) if arrays[1:] else arrays[0]).astype(self.specs[name].dtype, copy=False)


def open_weights(path: Path) -> Weights:
    """Opens a file, an index of shards, or the weights in a Hugging Face folder."""
    if path.is_dir():
        path = in_folder(path, WEIGHT_FILES)
    return _open_shards(path) if _is_index(path) else _open_file(path)


def _open_file(path: Path) -> Weights:
    if path.suffix.lower() in PICKLE_SUFFIXES:
        return _open_pickle(path)
    if path.suffix.lower() == ".npz":
        archive = NpzFile(path)
        specs = {name: Spec(_widened(dtype), shape) for name, (dtype, shape) in archive.headers().items()}
        return Weights([path], specs, archive.read)
    try:
        file = safe_open(path, framework="numpy")
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from None
    parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)

    def stored(name: str) -> np.ndarray:
        if parts[name].get_dtype() == "BF16":
            numpy_dtype("bfloat16")  # registers the type with NumPy
        return file.get_tensor(name)

    types = {name: _SAFETENSORS_TYPES.get(part.get_dtype(), part.get_dtype()) for name, part in parts.items()}
    return Weights([path], {name: Spec(types[name], tuple(part.get_shape())) for name, part in parts.items()}, stored)


def _widened(dtype: np.dtype) -> str:
    return "float32" if dtype.kind == "f" or dtype == "V2" else dtype.name


def _open_pickle(path: Path) -> Weights:
    tensors, specs = read_state_dict(path), {}
    for name, tensor in tensors.items():
        if tensor.is_meta or tensor.is_sparse:
            raise InputError(f"'{name}' in {path} is sparse or has no data; save dense weights")
        dtype = str(tensor.dtype).removeprefix("torch.")
        specs[name] = Spec("float32" if dtype in _TORCH_FLOATS else dtype, tuple(tensor.shape))

    def stored(name: str) -> np.ndarray:
        tensor = tensors[name].detach()
        return (tensor.float() if tensor.is_floating_point() else tensor).contiguous().numpy()

    return Weights([path], specs, stored)


def _is_index(path: Path) -> bool:
    return path.name.endswith(".index.json")


def _shard_names(index: Path) -> list[str]:
    shards = read_json(index).get("weight_map")
    if not (isinstance(shards, dict) and shards and all(isinstance(name, str) for name in shards.values())):
        raise InputError(f"{index} has no `weight_map` from each tensor to its file")
    for name in shards.values():
        if Path(name).name != name:
            raise InputError(f"{index} names the shard '{name}', but a shard must lie beside its index")
    return sorted(set(shards.values()))


def _open_shards(index: Path) -> Weights:
    paths = [index.with_name(name) for name in _shard_names(index)]
    holders: dict[str, Weights] = {}
    for shard in map(_open_file, paths):
        for name in holders.keys() & shard.specs.keys():
            raise InputError(f"'{name}' is in both {holders[name].path} and {shard.path}")
        holders |= dict.fromkeys(shard.specs, shard)
    specs = {name: shard.specs[name] for name, shard in holders.items()}
    return Weights([index, *paths], specs, lambda name: holders[name].stored(name))


def download(address: str) -> Path:
    """Returns the weights file that `hf://owner/model[@revision][/file]` names, with any shards beside it."""
    hosted = Hosted.parse(address)
    path = hosted.fetch([hosted.file] if hosted.file else WEIGHT_FILES)
    if _is_index(path):
        inside = PurePosixPath(hosted.file or path.name)
        commit = path.parts[-1 - len(inside.parts)]  # the cache names a snapshot's folder after its commit
        for name in _shard_names(path):
            replace(hosted, revision=commit).fetch([str(inside.with_name(name))])
    return path

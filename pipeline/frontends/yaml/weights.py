"""Opens weights in a `.safetensors` or `.npz` file, or at an `hf://` address. Each is read when it is needed."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from pipeline.base.arrays import NpzFile
from pipeline.base.dtypes import numpy_dtype
from pipeline.base.errors import InputError, MachineError
from pipeline.base.files import refuse_pickle
from pipeline.ir import Spec

_SAFETENSORS_TYPES = {"I8": "int8", "I32": "int32", "I64": "int64", "U8": "uint8", "BOOL": "bool"}
_SAFETENSORS_TYPES |= dict.fromkeys(["F64", "F32", "F16", "BF16"], "float32")


@dataclass(frozen=True)
class Weights:
    path: Path | None = None
    specs: dict[str, Spec] = field(default_factory=dict)
    """Every floating weight counts as float32."""
    stored: Callable[[str], np.ndarray] = np.asarray
    aliases: dict[str, list[str]] = field(default_factory=dict)
    """For each name that is not in the file, the file's keys that it stands for."""

    @property
    def keys(self) -> list[str]:
        """The names as the file has them."""
        return [name for name in self.specs if name not in self.aliases]

    def read(self, name: str) -> np.ndarray:
        return self.stored(name).astype(self.specs[name].dtype, copy=False)


def open_weights(path: Path) -> Weights:
    if path.is_dir():
        path = path / "model.safetensors"
    refuse_pickle(
        path, "Convert it with safetensors.torch.save_file(torch.load(PATH, weights_only=True), 'model.safetensors')"
    )
    if path.suffix.lower() == ".npz":
        archive = NpzFile(path)
        specs = {name: Spec(_widened(dtype), shape) for name, (dtype, shape) in archive.headers().items()}
        return Weights(path, specs, archive.read)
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
    return Weights(path, {name: Spec(types[name], tuple(part.get_shape())) for name, part in parts.items()}, stored)


def _widened(dtype: np.dtype) -> str:
    return "float32" if dtype.kind == "f" or dtype == "V2" else dtype.name


def download(address: str) -> Path:
    """Returns the file that `hf://owner/model[@revision][/file]` names. A cached one needs no network."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    match = re.fullmatch(r"hf://([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(?:/(.+?))?/?", address)
    if not match:
        raise InputError(f"expected hf://owner/model[@revision][/file], found '{address}'")
    repository, revision, file = match[1], match[2], match[3] or "model.safetensors"
    try:
        cached = hub.try_to_load_from_cache(repository, file, revision=revision)
        return Path(cached if isinstance(cached, str) else hub.hf_hub_download(repository, file, revision=revision))
    except errors.LocalEntryNotFoundError:
        raise MachineError(
            f"cannot download {address}: Hugging Face is out of reach. Set `weights` to a file"
        ) from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        raise InputError(f"Hugging Face did not serve {file} of {repository}: {str(error).splitlines()[0]}") from None

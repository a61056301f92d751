"""Reads a PyTorch checkpoint with PyTorch's `weights_only` loader, which runs no code from the file."""

import argparse
import importlib.util
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.base.errors import InputError, MachineError, shortened

MODEL_KEYS = ("state_dict", "model", "model_state_dict")
"""Training scripts save the weights under one of these, beside the optimiser's state."""
OLDEST_TORCH = "2.6"
"""In earlier releases a crafted file can run code in spite of `weights_only` (CVE-2025-32434)."""
MAX_NESTING = 4


def _plain_data() -> list[Any]:
    """Returns what training scripts save beside their tensors, and is only data: their arguments and their scores."""
    scalar = np.float64().__reduce__()[0]
    dtypes = [type(np.dtype(code)) for code in ("f4", "f8", "i4", "i8")]
    renamed = [(scalar, "numpy.core.multiarray.scalar"), (OrderedDict, "yacs.config.CfgNode")]
    return [argparse.Namespace, np.dtype, scalar, *dtypes, *renamed]


def _load(path: Path) -> Any:
    if not importlib.util.find_spec("torch"):
        raise MachineError(f"{path} is a pickle, which only PyTorch may open. Install torch, or save it as safetensors")
    import torch

    if torch.__version__ < OLDEST_TORCH:  # this string compares as a version
        raise MachineError(f"{path} is a pickle, which PyTorch opens safely only from {OLDEST_TORCH} on. Upgrade torch")
    try:
        with torch.serialization.safe_globals(_plain_data()), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # PyTorch's errors have no common base
        if isinstance(error, pickle.UnpicklingError) and (held := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(
                f"{path} is a pickle that holds {held[1]}, which could run code if it were opened. "
                "Save the weights alone, with torch.save(model.state_dict(), PATH)"
            ) from None
        cause = error.strerror if isinstance(error, OSError) else "it is damaged, or is not a saved state_dict"
        raise InputError(f"cannot read {path} as a PyTorch checkpoint: {cause}") from None


def read_state_dict(path: Path) -> dict[str, Any]:
    """Returns the model's tensors by name, wherever a training script has nested them."""
    content = _load(path)
    import torch

    def tensors(entries: Any) -> dict[str, Any]:
        items = entries.items() if isinstance(entries, Mapping) else ()
        return {str(name): value for name, value in items if isinstance(value, torch.Tensor)}

    for _ in range(MAX_NESTING):
        if not isinstance(content, Mapping):
            break
        nested = [key for key in MODEL_KEYS if isinstance(content.get(key), Mapping)][:1]
        nested = nested or [key for key, value in content.items() if tensors(value)]
        if len(nested) > 1:
            raise InputError(
                f"{path} holds weights under each of {shortened(', '.join(map(str, nested)))}. "
                f"Save the ones to use under '{MODEL_KEYS[0]}', or alone"
            )
        if not nested:
            break
        content = content[nested[0]]
    if not tensors(content):
        raise InputError(f"{path} holds no state_dict. Save one with torch.save(model.state_dict(), PATH)")
    return tensors(content)

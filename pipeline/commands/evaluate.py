"""Runs a config's reference, or a bundle, on given inputs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.base.dtypes import numpy_dtype, widened
from pipeline.base.errors import InputError
from pipeline.bundle.bundle import Bundle
from pipeline.runtime.engine import load


def reference(
    config: str | Path, inputs: Mapping[str, np.ndarray], overrides: Mapping[str, Any] | None = None
) -> dict[str, np.ndarray]:
    """Computes the float32 reference, on the CPU. Floating inputs may be of any floating type."""
    from pipeline.accuracy.reference import reference_of
    from pipeline.passes.precision import float32_reference
    from pipeline.stages.validate import validate

    network = float32_reference(validate(config, overrides).network)
    for node in network.nodes:
        if not node.op.has_reference:
            raise InputError(f"op {node.name} has no reference; add one to the declaration of {node.op.op}")
    signature = network.signature
    signature.check_names(inputs)
    arrays = {name: np.asarray(inputs[name]) for name in network.inputs}
    arrays = {name: array.astype("float32") if array.dtype == "float64" else array for name, array in arrays.items()}
    for name, array in arrays.items():
        signature.check_dtype(name, widened(array.dtype.name))
    signature.match([array.shape for array in arrays.values()])
    return dict(reference_of(network)[0](**arrays))


def run_bundle(path: Path, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Runs a bundle on the GPU. A bfloat16 input may be given as float32, as an .npz file has no bfloat16."""
    signature = Bundle.open(path).manifest
    signature.check_names(inputs)
    arrays = {}
    for name, spec in signature.inputs.items():
        stands_in = spec.dtype == "bfloat16" and inputs[name].dtype == "float32"
        arrays[name] = inputs[name].astype(numpy_dtype(spec.dtype)) if stands_in else inputs[name]
        signature.check_dtype(name, arrays[name].dtype.name)
    signature.match([array.shape for array in arrays.values()])
    return load(path)(**arrays)

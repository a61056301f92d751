"""Finds the ranges that native 8-bit layers need, from real data, and keeps them in a readable file."""

import json
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.accuracy.samples import Samples
from pipeline.base.errors import InputError
from pipeline.base.files import cache_dir, digest, write_json
from pipeline.base.logging import note, progress
from pipeline.config.schema import Calibration
from pipeline.ir.network import Network, Node
from pipeline.ops.quantization import LARGEST, round_to
from pipeline.passes.lowering import needs
from pipeline.passes.precision import float32_reference

FORMAT_VERSION = 2
LEAST_PHOTOS = 32
"""If the data has fewer photos than this, random crops of them are added to reach it."""


class Histogram:
    """Counts magnitudes by the top 16 bits of their float32 form, so its size does not grow with the data."""

    _CENTRES = ((np.arange(0x7F80, dtype=np.uint32) << 16) | 0x8000).view(np.float32).astype(np.float64)

    def __init__(self) -> None:
        self.counts = np.zeros(1 << 15, np.int64)
        self.top = 0.0

    def add(self, values: np.ndarray) -> None:
        magnitudes = np.abs(values, dtype=np.float32).ravel()
        self.counts += np.bincount(magnitudes.view(np.uint32) >> 16, minlength=1 << 15)
        self.top = float(np.maximum(self.top, magnitudes.max()))

    def threshold(self, options: Calibration, precision: str) -> float:
        """Returns the magnitude that should map to the largest 8-bit value, by the method in `options`."""
        if options.method == "max" or not 0 < self.top < np.inf:
            return self.top
        used = np.flatnonzero(self.counts[1:]) + 1  # zeros are exact at any scale
        centres, counts = self._CENTRES[used], self.counts[used]
        if options.method == "percentile":
            index = np.searchsorted(counts.cumsum(), counts.sum() * options.percentile / 100)
            return min(self.top, float(centres[index]))

        def squared_error(threshold: float) -> Any:
            step = threshold / LARGEST[precision]
            rounded = round_to(np.minimum(centres, threshold) / step, precision).astype(np.float64) * step
            return counts @ (rounded - centres) ** 2

        return float(min(self.top * np.geomspace(1, 1 / 64, 128), key=squared_error))


def _measure(
    source: Network, wanted: Mapping[str, tuple[Node, str]], samples: Samples, options: Calibration
) -> dict[str, float]:
    from pipeline.accuracy.cpu import CpuModel  # ONNX is slow to import, and a rerun does not need it

    nodes = {node.name: node for node in source.nodes}
    tensors = {key: nodes[node.name].inputs[slot].name for key, (node, slot) in wanted.items()}
    histograms = {name: Histogram() for name in tensors.values()}
    model = CpuModel(float32_reference(source.yielding({name: source.tensors[name] for name in histograms})))
    dims = source.small_batch(1)
    with progress("calibrating") as advance:
        while samples.unused() or (samples.photos and min(filter(None, samples.used.values())) < LEAST_PHOTOS):
            for name, values in model(**samples.draw(dims)).items():
                histograms[name].add(values)
            advance()
    return {key: float(histograms[name].threshold(options, wanted[key][0].precision)) for key, name in tensors.items()}


def _read(path: Path, users: bool) -> dict[str, Any]:
    """Reads a calibration file. A damaged one in the cache counts as missing, but the user's own is an error."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] in (1, FORMAT_VERSION) and isinstance(stored["thresholds"], dict):
            return stored
        cause = f"it has format version {stored['format_version']}, and this release reads up to {FORMAT_VERSION}"
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = repr(error)
    if users:
        raise InputError(f"cannot read {path} as a calibration file: {cause}")
    return {}


def stored_keys(file: Path | None) -> set[str]:
    """Returns the keys of the thresholds that the user's calibration file holds."""
    return set(_read(file, users=True).get("thresholds", ())) if file else set()


def _fits_version_1(stored: Mapping[str, Any], source: Network, wanted: Collection[str]) -> bool:
    """Tells whether a file in format 1 is for this network.

    That format's digest of the model covers its weights and its ops, with each weight spelled `weights/KEY:DTYPE`. For
    ONNX ops it cannot be computed any more, so there the file must name some of the same ops, and is then rewritten.
    """
    if source.literal:
        return not stored["thresholds"].keys().isdisjoint(wanted)
    graph = []
    for node in source.nodes:
        operands = {s: f"weights/{t.name}:{t.spec.dtype}" if t.constant else t.name for s, t in node.inputs.items()}
        graph.append((node.name, node.op.op, node.op, operands))
    return stored.get("model") == digest(source.weights.digest if source.weights.paths else None, graph)


def calibrate(source: Network, lowered: Network, samples: Samples, file: Path | None) -> tuple[Network, dict[str, Any]]:
    """Returns the lowered network with its thresholds, and the content of the calibration file."""
    wanted = needs(lowered)
    settings = samples.config.settings
    options = settings.calibration
    origin = {"model": source.digest()}
    if samples.data:
        origin["data"] = digest(samples.digest(), settings.images, options.max_samples, source.small_batch(1))
        origin["method"] = f"percentile {options.percentile}" if options.method == "percentile" else options.method
    path = file or cache_dir("calibration") / f"{digest(origin, samples.seed)[:32]}.json"
    stored = _read(path, users=bool(file))
    if migrating := stored.get("format_version") == 1 and _fits_version_1(stored, source, wanted):
        stored |= {"format_version": FORMAT_VERSION, "model": origin["model"]}
    if any(stored.get(key) != value for key, value in origin.items()):
        stored = {"format_version": FORMAT_VERSION, **origin, "thresholds": {}}
    missing = {key: place for key, place in wanted.items() if key not in stored["thresholds"]}
    if missing and not samples.data:
        node, slot = next(iter(missing.values()))
        stale = f"{file} has none for this model. " if file else ""
        raise InputError(
            f"op {node.name} is a native {node.precision} layer, so the range of {slot} must be calibrated. {stale}"
            "Set calibration.data to real samples, or use impl: plugin, which needs none"
        )
    if missing:
        stored["thresholds"] |= _measure(source, missing, samples, options)
    thresholds: dict[str, dict[str, float]] = {}
    for key, (node, slot) in wanted.items():
        value = stored["thresholds"][key]
        if not (isinstance(value, int | float) and 0 < value < np.inf):
            where = "on the calibration data" if key in missing else f"in {path}"
            raise InputError(f"{slot} of op {node.name} has the range {value} {where}, which gives no usable scale")
        thresholds.setdefault(node.name, {})[slot] = value
    if missing or (migrating and source.literal and os.access(path.parent, os.W_OK)):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, stored)
    if missing:
        note("build", f"calibrated {len(missing)} tensors on {max(samples.used.values())} samples ({origin['method']})")
    nodes = [replace(node, thresholds=thresholds.get(node.name, {})) for node in lowered.nodes]
    return replace(lowered, nodes=nodes), stored

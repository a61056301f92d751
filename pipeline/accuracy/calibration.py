"""Finds the ranges that native 8-bit layers need, from real data, and keeps them in a readable file."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.checks.samples import Samples
from pipeline.config.schema import Calibration
from pipeline.errors import InputError
from pipeline.files import cache_dir, digest, write_json
from pipeline.graph.network import Network, Node
from pipeline.graph.precision import float32_reference
from pipeline.ops.quantization import LARGEST, round_to
from pipeline.report.progress import note, progress

FORMAT_VERSION = 1
LEAST_PHOTOS = 32
"""With fewer photos than this, crops of them make up the number."""


class Histogram:
    """Of magnitudes, by the top 16 bits of their float32 form. Its size is fixed, and the order of samples is moot."""

    _CENTRES = ((np.arange(0x7F80, dtype=np.uint32) << 16) | 0x8000).view(np.float32).astype(np.float64)

    def __init__(self) -> None:
        self.counts = np.zeros(1 << 15, np.int64)
        self.top = 0.0

    def add(self, values: np.ndarray) -> None:
        magnitudes = np.abs(values, dtype=np.float32).ravel()
        self.counts += np.bincount(magnitudes.view(np.uint32) >> 16, minlength=1 << 15)
        self.top = float(np.maximum(self.top, magnitudes.max()))

    def threshold(self, options: Calibration, precision: str) -> float:
        if options.method == "max" or not 0 < self.top < np.inf:
            return self.top
        used = np.flatnonzero(self.counts[1:]) + 1  # zeros are exact at any scale
        centres, counts = self._CENTRES[used], self.counts[used]
        if options.method == "percentile":
            return min(
                self.top, float(centres[np.searchsorted(counts.cumsum(), counts.sum() * options.percentile / 100)])
            )

        def squared_error(threshold: float) -> Any:
            step = threshold / LARGEST[precision]
            return (
                counts
                @ (round_to(np.minimum(centres, threshold) / step, precision).astype(np.float64) * step - centres) ** 2
            )

        return float(min(self.top * np.geomspace(1, 1 / 64, 128), key=squared_error))


def needs(network: Network) -> dict[str, tuple[Node, str]]:
    """The operands that must be calibrated, by the key that the file has for each."""
    return {
        f"{node.name}/{slot}/{node.precision}": (node, slot)
        for node in network.nodes
        if node.impl == "native" and (site := network.site(node)).quantized
        for slot in node.op.calibrated(site)
    }


def _measure(
    source: Network, wanted: Mapping[str, tuple[Node, str]], samples: Samples, options: Calibration
) -> dict[str, float]:
    from pipeline.checks.cpu import CpuModel  # ONNX is slow to import, and a rerun does not need it

    nodes = {node.name: node for node in source.nodes}
    tensors = {key: nodes[node.name].inputs[slot] for key, (node, slot) in wanted.items()}
    histograms = {name: Histogram() for name in tensors.values()}
    model = CpuModel(float32_reference(source.yielding({name: source.tensors[name] for name in histograms})))
    dims = source.small_batch(1)
    with progress("calibrating") as advance:
        while samples.unused(options.max_samples) or (
            samples.photos and min(filter(None, samples.used.values())) < LEAST_PHOTOS
        ):
            for name, values in model(**samples.draw(dims)).items():
                histograms[name].add(values)
            advance()
    return {key: float(histograms[name].threshold(options, wanted[key][0].precision)) for key, name in tensors.items()}


def _read(path: Path, users: bool) -> dict[str, Any]:
    """A damaged file in the cache is made again. The user's own is never overwritten unread."""
    try:
        stored = json.loads(path.read_bytes())
        if stored["format_version"] == FORMAT_VERSION and isinstance(stored["thresholds"], dict):
            return stored
        cause = f"it has format version {stored['format_version']}, and this release reads version {FORMAT_VERSION}"
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = repr(error)
    if users:
        raise InputError(f"cannot read {path} as a calibration file: {cause}")
    return {}


def calibrate(
    source: Network, lowered: Network, samples: Samples, file: Path | None
) -> tuple[Network, dict[str, Any] | None]:
    """The lowered network with its thresholds, and the content of the calibration file."""
    if not (wanted := needs(lowered)):
        return lowered, None
    settings = samples.config.settings
    options = settings.calibration
    graph = [(node.name, node.op.op, node.op, node.inputs) for node in source.nodes]
    origin = {"model": digest(source.weights.digest, graph)}
    if samples.data:
        origin["data"] = digest(samples.digest(), settings.images, options.max_samples, source.small_batch(1))
        origin["method"] = f"percentile {options.percentile}" if options.method == "percentile" else options.method
    path = file or cache_dir("calibration") / f"{digest(origin)[:32]}.json"
    stored = _read(path, users=bool(file))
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
    if missing:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, stored)
        note("build", f"calibrated {len(missing)} tensors on {max(samples.used.values())} samples ({origin['method']})")
    return replace(
        lowered, nodes=[replace(node, thresholds=thresholds.get(node.name, {})) for node in lowered.nodes]
    ), stored

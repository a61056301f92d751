"""Writes small configs, and runs them on the CPU or launches their plugins one by one on the GPU."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
import yaml
from cuda.bindings import driver as cu
from hypothesis import settings

import pipeline
from pipeline.accuracy.cpu import CpuModel
from pipeline.backends.selection import BACKENDS
from pipeline.base.dims import concrete
from pipeline.base.dtypes import numpy_dtype
from pipeline.config.schema import FLOAT_DTYPES
from pipeline.passes import lowering
from pipeline.runtime import editions
from pipeline.runtime.gpu import DeviceBuffer, Stream, get_gpu, ok
from pipeline.runtime.plugins import Call, Plugin, load_library
from pipeline.stages.build import build_bundle
from pipeline.stages.compile import calibrated

ROOT = Path(__file__).parents[1]
RELEASED = ROOT / "tests/bundle/released"
PYTHONPATH = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
TOLERANCE = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 1e-2, "int8": 0.025, "fp8": 0.06}
GUARD = 256

precisions = pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
forms = pytest.mark.parametrize("form", ["native", pytest.param("plugin", marks=pytest.mark.gpu)])
needs_rtx = pytest.mark.skipif(not editions.installed_version("tensorrt-rtx"), reason="TensorRT-RTX is not installed")


def lower(network, backend, **options):
    """Lowers a network for the back end of this name. The options are `target` and `fusion`."""
    return lowering.lower(network, BACKENDS[backend].capabilities, **options)


def many(count, fewer):
    """`make sanitize` takes the smaller number, as its tools are slow."""
    return count if settings.default.max_examples > 2 else fewer


def noise(shape, precision="fp32", seed=0, scale=1.0):
    """Values that the precision, or dtype, holds exactly."""
    dtype = FLOAT_DTYPES.get(precision, precision)
    random = np.random.default_rng([seed, *shape])
    if "int" in dtype:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray(random.standard_normal(shape, np.float32) * scale).astype(numpy_dtype(dtype))


def double(array):
    import torch

    return None if array is None else torch.from_numpy(np.asarray(array, np.float64))


def error_of(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1)


def write_config(folder, config, weights=None, name="model"):
    if weights:
        arrays = {key: np.asarray(value) for key, value in weights.items() if value is not None}
        np.savez(folder / "weights.npz", **arrays)
        config = {"weights": "weights.npz", **config}
    path = folder / f"{name}.yaml"
    path.write_text(yaml.safe_dump(json.loads(json.dumps(config)), sort_keys=False))
    return path


def cli(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, "-m", "pipeline", *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": PYTHONPATH} | environment
    )


@dataclass
class Model:
    """A config with its inputs and weights."""

    ops: list
    inputs: dict
    weights: dict = field(default_factory=dict)
    precision: str = "fp32"
    shapes: dict = field(default_factory=dict)
    """Declared in place of the inputs' own."""
    extra: dict = field(default_factory=dict)

    def write(self, folder, **settings):
        inputs = {
            name: {"dtype": array.dtype.name, "shape": self.shapes.get(name, array.shape)}
            for name, array in self.inputs.items()
        }
        outputs = self.ops[-1].get("outputs", [self.ops[-1]["name"]])
        if self.precision in ("int8", "fp8"):
            np.savez(folder / "data.npz", **self.inputs)
            settings = {"calibration": {"data": "data.npz", "method": "max"}} | settings
        config = {"precision": self.precision, "inputs": inputs, "ops": self.ops, "outputs": outputs}
        return write_config(folder, config | self.extra | settings, self.weights)

    def results(self, form, misaligned=False):
        """A list of outputs for each way that the form can run: one for each tactic of a plugin."""
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if form == "native":
                return [self._simulate(folder, "native", "tensorrt-rtx")]
            config = self.write(folder, backend="cuda", builder={"tune": False, **self.extra.get("builder", {})})
            return launch_plugins(config, self.inputs, misaligned)

    def _simulate(self, folder, impl, backend):
        validated = pipeline.validate(self.write(folder, impl=impl))
        network, _ = calibrated(validated, lower(validated.network, backend))
        return list(CpuModel(network)(**self.inputs).values())

    def check(self, form, *expected, tolerance=None):
        """A plugin is also given pointers that are aligned only to their element."""
        tolerance = TOLERANCE[self.precision] if tolerance is None else tolerance
        for misaligned in (False, True) if form == "plugin" else (False,):
            for tactic, outputs in enumerate(self.results(form, misaligned)):
                for found, wanted in zip(outputs, expected, strict=True):
                    error = error_of(found, wanted)
                    assert error <= tolerance, f"error {error:.3g} with tactic {tactic}, misaligned {misaligned}"

    def build_with_rtx(self, folder):
        bundle = pipeline.build(self.write(folder, backend="tensorrt-rtx"), out=folder / "rtx", check=False)
        assert (bundle.path / "model.engine").stat().st_size > 0
        assert {op.impl for op in bundle.manifest.ops} == {"native"}


def one_op(op, inputs, attrs=None, weights=None, precision="fp32", outputs=1, **more):
    """`inputs` is a list of arrays, named x0, x1 and so on."""
    names = {f"x{index}": array for index, array in enumerate(inputs)}
    weights = {slot: value for slot, value in (weights or {}).items() if value is not None}
    entry = {"name": "y", "op": op, "inputs": list(names), "attrs": attrs or {}, "weights": {s: s for s in weights}}
    entry |= {"outputs": [f"y{index}" for index in range(outputs)]} if outputs > 1 else {}
    return Model([entry], names, weights, precision, **more)


def dynamic(**ranges):
    """Model's `extra`, from (min, opt, max) or (min, opt, max, multiple_of)."""
    keys = ("min", "opt", "max", "multiple_of")
    return {"dims": {name: dict(zip(keys, values, strict=False)) for name, values in ranges.items()}}


class Guarded:
    """Device memory full of NaN, with a band on each side that must stay as it is."""

    def __init__(self, stream, nbytes, offset=0):
        self.stream, self.nbytes, self.start = stream, nbytes, GUARD + offset
        self.memory = DeviceBuffer(stream.gpu, nbytes + 2 * GUARD + offset)
        self.pointer = self.memory.pointer + self.start
        ok(cu.cuMemsetD8Async(self.memory.pointer, 0xFF, self.memory.nbytes, stream.handle))

    def write(self, array):
        array = np.ascontiguousarray(array)
        self.stream.copy(self.pointer, array.ctypes.data, array.nbytes)
        self.stream.synchronize()
        return self

    def read(self):
        content = np.empty(self.memory.nbytes, np.uint8)
        self.stream.copy(content.ctypes.data, self.memory.pointer, content.nbytes)
        self.stream.synchronize()
        assert (content[: self.start] == 0xFF).all() and (content[-GUARD:] == 0xFF).all(), "wrote outside a tensor"
        return content[self.start : -GUARD]


def launch_plugins(config, inputs, misaligned=False):
    """Builds a config for the cuda back end, and returns a list of its outputs for each tactic."""
    compiled = pipeline.compile(config)
    with tempfile.TemporaryDirectory() as folder:
        return _launch(compiled.network, build_bundle(compiled, Path(folder)), inputs, misaligned)


def _launch(network, bundle, inputs, misaligned):
    """Runs the plan only as a captured graph on a stream of its own, so a launch that allocates or strays fails."""
    plan = bundle.plan
    offsets = {weight.name: weight.offset for weight in plan.weights}
    dims, _ = network.signature.match([array.shape for array in inputs.values()])
    with get_gpu() as gpu:
        stream = Stream(gpu)
        for name, needs in bundle.manifest.plugins.items():
            load_library(bundle.path / "plugins" / name, needs)
        steps = [(Plugin(step.plugin), step.tensors) for step in plan.steps]
        stored = np.fromfile(bundle.path / "weights.bin", np.uint8)
        weights = Guarded(stream, stored.nbytes).write(stored) if stored.nbytes else None
        choices = [Call(plugin, dims).tactics() for plugin, _ in steps]
        results = []
        for tactic in range(1 if misaligned else max(map(len, choices))):
            specs = {name: network.tensors[name] for _, names in steps for name in names if name not in offsets}
            tensors = {
                name: Guarded(stream, spec.nbytes(dims), numpy_dtype(spec.dtype).itemsize * misaligned)
                for name, spec in specs.items()
            }
            for name in inputs.keys() & tensors.keys():
                tensors[name].write(inputs[name])
            pointers = {name: tensor.pointer for name, tensor in tensors.items()}
            pointers |= {name: weights.pointer + offset for name, offset in offsets.items()}
            calls = [
                Call(step[0], dims, tactic if tactic in valid else 0)
                for step, valid in zip(steps, choices, strict=True)
            ]
            workspaces = [Guarded(stream, call.workspace_bytes()) for call in calls]

            def enqueue(calls=calls, workspaces=workspaces, pointers=pointers):
                for call, workspace, (_, names) in zip(calls, workspaces, steps, strict=True):
                    call.launch([pointers[name] for name in names], workspace.pointer, stream.address)

            graph = stream.capture(enqueue)
            stream.launch(graph)
            contents = {name: tensor.read() for name, tensor in tensors.items()}
            for workspace in workspaces:
                workspace.read()
            outputs = network.outputs.items()
            results.append(
                [contents[n].copy().view(numpy_dtype(s.dtype)).reshape(concrete(s.shape, dims)) for n, s in outputs]
            )
        return results

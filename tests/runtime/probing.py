"""The probe, a kernel library that needs no GPU, as a layer for both adapters."""

import struct
import subprocess
from dataclasses import replace
from pathlib import Path

from pipeline.backends.network_file import describe_layer
from pipeline.backends.tensorrt_tuning import with_tuning
from pipeline.base.dims import Dim, concrete
from pipeline.base.specs import Spec
from pipeline.bundle.plan import PluginSpec, Tuned
from pipeline.compiler.units import PLUGIN_SRC
from pipeline.config.schema import Range

HERE = Path(__file__).parent
N, M = Dim.named("n"), Dim.named("m")
PROBE = PluginSpec(
    "blocks.0.probe",
    "probe.so",
    (),
    struct.pack("<3q", 5, 0, 0),
    [(8, N * M), (16, (3 - N) // 2)],
    [Spec("float16", (4 * N, 3)), None, Spec("int8", (N + 1, 2, 2), "CHW32")],
    [Spec("float32", (N, M)), Spec("bfloat16", ())],
    (),
)
RANGE = [{"n": 1, "m": 1}, {"n": 6, "m": 2}, {"n": 9, "m": 8}]
FIRST_VERSION_TEXT = (
    "probe.so 050000000000000000000000000000000000000000000000 1 2 axis 2 0 // axis 0 0 4 2 8 * dim 0 dim 1 16 + + "
    "// + dim 1 1 2 * dim 1 -1 1 3 2 1 0 * dim 1 4 3 -1 3 3 3 + dim 1 1 2 2 2 2 0 0 dim 1 dim 0 0 2 0 "
    "blocks.0.probe"
)
"""What the first release stored for PROBE. Engines hold such text, so it must never be regenerated."""
PROFILES = [
    {"n": Range(min=4, opt=4, max=8, multiple_of=4), "m": Range(min=1, opt=2, max=4)},
    {"n": Range(min=3, opt=3, max=9, multiple_of=3), "m": Range(min=5, opt=5, max=8)},
]
REFUSAL = (
    "op blocks.0.probe: the inputs have m = {m}, n = {n}, but the engine was built for m from 1 to 4 in steps of 1, "
    "n from 4 to 8 in steps of 4; or m from 5 to 8 in steps of 1, n from 3 to 9 in steps of 3"
)
FAILURES = {"launch": -1, "workspace": -2, "tactics": -3, "crash": -4}


def compile_probe(folder):
    library = folder / PROBE.library
    command = ["g++", "-std=c++17", "-shared", "-fPIC", f"-I{PLUGIN_SRC}", HERE / "probe.cpp", "-o", library]
    subprocess.run(command, check=True)
    return library


def failing(plugin, failure):
    return replace(plugin, attrs=struct.pack("<3q", FAILURES[failure], 0, 0))


def tuned(layer):
    """Returns the probe's layer with tactic 1, which needs 2400 bytes there, at RANGE's opt, and 2 at its max."""
    choices = [Tuned("GPU", dims, {PROBE.name: name}) for dims, name in zip(RANGE[1:], "12", strict=True)]
    return with_tuning(layer, choices, 1600)


def input_shapes(plugin, dims):
    hidden = describe_layer(plugin)[1]
    carrier = [tuple(dims[name] for name in hidden)] if hidden else []
    return [concrete(spec.shape, dims) for spec in plugin.inputs if spec] + carrier

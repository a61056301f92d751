"""Runs the host code of a network's plugins as if on a given GPU, and lists what each launch would need of it.

The plugins are compiled as they are for a bundle, but linked to recorder.cpp in place of the CUDA runtime. What a
kernel needs by itself comes from ptxas. No kernel runs, so this says nothing about results.
"""

import ctypes
import functools
import os
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import pipeline
from pipeline.accuracy.cases import verification_cases
from pipeline.backends.network_file import write_network
from pipeline.base.files import digest, file_digest
from pipeline.base.targets import Target
from pipeline.compiler.cache import LibraryCache
from pipeline.compiler.toolchain import _library_flags, compile_unit, find_toolchain, flags, run_nvcc
from pipeline.compiler.units import PLUGIN_SRC, units_of
from pipeline.runtime.plugins import Call, Plugin, load_library
from tests.harness import lower

RECORDER = Path(__file__).with_name("recorder.cpp")
NVCC = Path(__file__).with_name("nvcc.sh")
USAGE = re.compile(
    rb"Compiling entry function '(?P<kernel>\w+)' for 'sm_(?P<architecture>\d+)a?'\n.*\n"
    rb".* (?P<spills>\d+) bytes spill stores.*\n"
    rb".*Used (?P<registers>\d+) registers(.* (?P<shared>\d+) bytes smem)?"
)


@dataclass(frozen=True)
class Card:
    architecture: int
    multiprocessors: int
    shared_kib: int
    """The most that one block can have, from the table of compute capabilities in the CUDA programming guide."""


CARDS = {
    "T4": Card(75, 40, 64),
    "A100": Card(80, 108, 163),
    "A10": Card(86, 72, 99),
    "L4": Card(89, 58, 99),
    "H100": Card(90, 132, 227),
    "B200": Card(100, 148, 227),
    "RTX 5090": Card(120, 170, 99),
}
DISTINCT = (75, 80, 89, 90, 120)
"""Between them, these take every branch on the architecture in the kernels, and have every size of shared memory."""
SPILLS = {"window_attention_kernel": 32, "tensor_core_kernel": 16, "scan_tiles": 4}
"""The most bytes that these kernels spill on sm_80 and sm_89, in any of their forms. The others spill none."""


@dataclass(frozen=True)
class Launch:
    card: str
    op: str
    tactic: str
    kernel: str
    blocks: int
    threads: int
    dynamic_bytes: int
    opted_in: int
    attributes: int
    spills: int
    registers: int
    static_bytes: int

    def faults(self):
        """Yields each reason for which the card would refuse this launch, and a spill on sm_80 or sm_89."""
        card, shared = CARDS[self.card], self.static_bytes + self.dynamic_bytes
        if shared > (card.shared_kib if self.opted_in else 48) << 10:
            yield f"{shared} bytes of shared memory"
        # Each of the four schedulers has 16,384 registers, and hands them to its warps 256 at a time.
        if self.threads > 1024 or -(-self.threads // 128) * -(-self.registers // 8) * 256 > 16384:
            yield f"{self.threads} threads with {self.registers} registers"
        if self.blocks < 1 or self.threads < 1:
            yield "an empty grid"
        if self.attributes and card.architecture < 90:
            yield "a cluster or an early start"
        if card.architecture in (80, 89) and self.spills > sum(n for word, n in SPILLS.items() if word in self.kernel):
            yield f"{self.spills} bytes spilled by {self.kernel}"


@functools.cache
def _recorder():
    """Returns the recorder's path and its functions. Its symbols have a version, so PyTorch's cannot replace them."""
    linking = "-Xlinker=-soname=librecorder.so,--default-symver"
    options = ["recorder.cpp", "-shared", "-cudart=none", "-Xcompiler=-fPIC", linking, _library_flags("cublasLt")[0]]
    build = functools.partial(run_nvcc, find_toolchain(), RECORDER, {"recorder.cpp": RECORDER}, options)
    path = LibraryCache().fetch(digest(file_digest(RECORDER), options, find_toolchain()), "recorder", build).path
    functions = ctypes.CDLL(str(path))
    functions.recorder_take.restype = ctypes.c_char_p
    return path, functions


def _compile(cache, target, unit):
    """Returns the unit's library. What ptxas said is appended to it, so that the cache keeps the two together."""
    toolchain = find_toolchain()
    options = ["--resource-usage", "-cudart=none", "recorder.so", *flags(unit, target)]

    def build(folder):
        (folder / "recorder.so").symlink_to(_recorder()[0])
        (folder / "real_nvcc").symlink_to(toolchain.nvcc)
        library, inputs = compile_unit(replace(toolchain, nvcc=str(NVCC)), unit, options, folder)
        library.write_bytes(library.read_bytes() + (folder / "said").read_bytes())
        return library, inputs

    key = digest(unit.source, unit.preamble, options, toolchain, PLUGIN_SRC, _recorder()[0].name)
    return cache.fetch(key, unit.label, build).path


def _usage(library):
    """Returns the spilled bytes, registers and static shared memory of each kernel, by name and architecture."""
    return {
        (found["kernel"].decode(), int(found["architecture"])): [
            int(found[name] or 0) for name in ("spills", "registers", "shared")
        ]
        for found in USAGE.finditer(library.read_bytes())
    }


def _attempts(step, weights, cases):
    """Launches every tactic at every size, and the default with misaligned activations too. Yields each one's name."""
    plugin = Plugin(step.plugin)
    for case in cases:
        names = Call(plugin, case.dims).tactic_names()
        for tactic, offset in [(0, 8), *((tactic, 0) for tactic in range(len(names)))]:
            pointers = [(n << 40) + (0 if name in weights else offset) for n, name in enumerate(step.tensors, 1)]
            Call(plugin, case.dims, tactic).launch(pointers, 1 << 50, 0)
            yield names[tactic]


def launches(network, target):
    """Returns the distinct launches of a lowered network, on the card of each of the target's architectures."""
    recorder, units = _recorder()[1], units_of(network)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        libraries = dict(zip(units, pool.map(functools.partial(_compile, LibraryCache(), target), units), strict=True))
    usage = {path.name: _usage(path) for path in libraries.values()}
    for unit, path in libraries.items():
        load_library(path, unit.needs)
    with tempfile.TemporaryDirectory() as folder:
        plan = write_network(network, libraries, Path(folder))

    found, cases, weights = set(), verification_cases(network.domain, seed=0), {weight.name for weight in plan.weights}
    for name, card in CARDS.items():
        if card.architecture not in target.architectures:
            continue
        recorder.recorder_select(card.architecture, card.multiprocessors, card.shared_kib << 10)
        for step in plan.steps:
            for tactic in _attempts(step, weights, cases):
                for kernel, *numbers in map(str.split, recorder.recorder_take().decode().splitlines()):
                    needs = usage[step.plugin.library][kernel, card.architecture]
                    found.add(Launch(name, step.plugin.name, tactic, kernel, *map(int, numbers), *needs))
    return found


def lowered(config, architectures=DISTINCT, keys=None):
    validated = pipeline.validate(config, {"backend": "cuda", **(keys or {})})
    return lower(validated.network, "cuda", target=Target(architectures), fusion=validated.config.settings.builder.fuse)


def check_limits(config, architectures=DISTINCT, keys=None):
    """Compiles a config for these architectures, checks each launch against their limits, and returns its kernels."""
    network = lowered(config, architectures, keys)
    found = launches(network, Target(architectures))
    assert {CARDS[launch.card].architecture for launch in found} == set(architectures)
    faults = {f"{one.card}: {one.op} ({one.tactic}) has {fault}" for one in found for fault in one.faults()}
    assert not faults, "; ".join(sorted(faults))
    return [node.kernel.source for node in network.nodes]

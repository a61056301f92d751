"""The C interface. With no GPU, its programs run kernel libraries for the host, against a stand-in for CUDA."""

import ctypes
import os
import random
import re
import shutil
import struct
import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import pipeline
from benchmarks.c_example import compile_example
from pipeline.base.dims import Dim, arithmetic, concrete
from pipeline.base.dtypes import DTYPES
from pipeline.base.files import file_digest, write_json
from pipeline.base.specs import Spec
from pipeline.bundle.bundle import Bundle
from pipeline.bundle.manifest import Batching, Manifest
from pipeline.bundle.plan import Plan, PluginSpec, Step, Tuned, Weight
from pipeline.bundle.records import dump
from pipeline.compiler.toolchain import find_toolchain
from pipeline.compiler.units import PLUGIN_SRC
from pipeline.runtime import launcher
from pipeline.runtime.engine import UnverifiedWarning
from pipeline.runtime.gpu import find_gpu
from pipeline.runtime.plugins import load_library
from pipeline.serving.c_export import export_c
from tests.harness import ROOT, noise

HERE = Path(__file__).parent
SANITIZERS = ["-fsanitize=address", "-fsanitize=undefined", "-fno-sanitize-recover"]
GPU, STREAM = "Some GPU", 64
N, M, COUNT = Dim.named("n"), Dim.named("m"), Dim.named("kept")
ODD_NAME = 'a "b" */ %s%n \\ 3 é\n#include <x>'
INPUTS = {"x": Spec("float16", (2 * N + 1, 3)), ODD_NAME: Spec("uint8", (N, M))}
OUTPUTS = {"y": Spec("float32", (N, M - 1)), "kept": Spec("int64", (1,)), "rows": Spec("int32", (N + M, 2))}
PROFILES = [
    {"n": {"min": 4, "opt": 4, "max": 8, "multiple_of": 4}, "m": {"min": 1, "opt": 2, "max": 4, "multiple_of": 1}},
    {"n": {"min": 3, "opt": 6, "max": 9, "multiple_of": 3}, "m": {"min": 5, "opt": 7, "max": 8, "multiple_of": 1}},
]
DIMS = [{"n": 4, "m": 2}, {"n": 8, "m": 1}, {"n": 3, "m": 5}, {"n": 9, "m": 8}]
SIZES = [1, 40, N, 9 * M, N * M, 70 - 7 * N, (3 - N) // 2 + 4, arithmetic("min", N, M), arithmetic("max", M - 3, 0)]


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def compile_strictly(tools, *sources, options):
    """Makes objects in `tools`. nvcc only passes such sources on to the host's compiler, with CUDA's headers."""
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-missing-field-initializers"]
    host = ",".join([*options, *warnings, *SANITIZERS])
    run(find_toolchain().nvcc, "-Imodel/src", f"-Xcompiler={host}", "-c", *sources, cwd=tools)


def random_plan(seed):
    """Returns steps that branch, work in place and leave operands out, and whose last one reads all that is left."""
    rng = random.Random(seed)
    weights = [Weight("w0", Spec("float32", (5,)), 0), Weight("w1", Spec("int8", (3, 7)), 256)]
    specs = INPUTS | {weight.name: weight.spec for weight in weights}
    unread, steps = set(), []
    for index in range(count := rng.randint(2, 14)):
        operands = [rng.choice(list(specs)[-4:]), *rng.choices([*specs, None, None], k=rng.randint(0, 3))]
        results = {
            f"t{index}.{number}": Spec(rng.choice(list(DTYPES)), (rng.choice(SIZES), rng.choice(SIZES)))
            for number in range(rng.randint(1, 2))
        }
        if in_place := rng.random() < 0.3:
            results[f"t{index}.0"] = specs[operands[0]]
        elif rng.random() < 0.2:
            results[f"t{index}.0"] = Spec("float16", (N, 3, 2, M), "HWC8")
        if index == count - 1:
            operands, results, in_place = [*operands, *sorted(unread)], OUTPUTS, False
        plugin = PluginSpec(
            f"{ODD_NAME}{index}",
            "digest-numbered.so" if index % 3 == 2 else "digest.so",
            (),
            struct.pack("<2q", in_place, 0),
            [(8, rng.choice(SIZES) * N)],
            [specs.get(name) for name in operands],
            list(results.values()),
            [(0, 0)] if in_place else [],
        )
        steps.append(Step(plugin, [*filter(None, operands), *results]))
        specs, unread = specs | results, unread.difference(operands).union(results)

    def tactics():
        return {s.plugin.name: rng.choice("12" if "numbered" in s.plugin.library else "ab") for s in steps[1:]}

    tuned = [Tuned(gpu, dims, tactics()) for gpu in ("Another GPU", GPU) for dims in DIMS[::2]]
    return Plan(steps, weights, [*tuned, Tuned(GPU, {"n": 4, "m": 1}, tactics(), {"n": 9, "m": 7})])


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    """A folder with the kernel libraries, and with programs that were compiled from an export's own source."""
    folder = tmp_path_factory.mktemp("c")
    (folder / "plugins").mkdir()
    for name, options in (("digest.so", []), ("digest-numbered.so", ["-DNUMBERED"])):
        library = folder / "plugins" / name
        run("g++", "-std=c++17", "-shared", "-fPIC", *options, f"-I{PLUGIN_SRC}", HERE / "digest.cpp", "-o", library)
        load_library(library, ())
    source = export_c(write_bundle(folder / "bundle", folder, random_plan(0)), folder / "model") / "src"
    compile_strictly(folder, source / "trt_pipeline.cpp", HERE / "host_cuda.cpp", options=["-std=c++17"])
    compile_strictly(folder, source / "example.c", HERE / "queries.c", options=["-std=c11", "-pedantic"])
    for program in ("example", "queries"):
        run("g++", *SANITIZERS, f"{program}.o", "trt_pipeline.o", "host_cuda.o", "-o", program, cwd=folder)
    return folder


def write_bundle(folder, tools, plan, **changes):
    shutil.copytree(tools / "plugins", folder / "plugins")
    (folder / "weights.bin").write_bytes(random.Random(0).randbytes(277))
    write_json(folder / "plan.json", dump(plan))
    manifest = Manifest(
        inputs=INPUTS,
        outputs=OUTPUTS,
        profiles=PROFILES,
        trimmed={"rows": (COUNT, 2)},
        name="model",
        backend="cuda",
        verified="gpu",
        tools={},
        ops=[],
        impl_search=None,
        architectures=(86, 90),
        batching=Batching(0),
        plugins={path.name: [] for path in (folder / "plugins").iterdir()},
        files={str(path.relative_to(folder)): file_digest(path) for path in folder.rglob("*.*")},
    )
    bundle = Bundle(folder, replace(manifest, **changes))
    bundle.write_manifest()
    return bundle


def shapes_at(dims):
    return [concrete(spec.shape, dims) for spec in INPUTS.values()]


def inputs_at(dims):
    return {name: random.Random(name).randbytes(spec.nbytes(dims)) for name, spec in INPUTS.items()}


def call(program, model, shapes=(), inputs=(), sm=90):
    """Returns a program's exit code, its standard output as bytes, and its standard error as text."""
    command = [program, model, *(",".join(map(str, shape)) for shape in shapes)]
    environment = os.environ | {"GPU_NAME": GPU, "GPU_SM": str(sm)}
    done = subprocess.run(command, input=b"".join(inputs), capture_output=True, env=environment)
    return done.returncode, done.stdout, done.stderr.decode()


def call_at_opt(tools, model, **options):
    return call(tools / "example", model, (), inputs_at(DIMS[0]).values(), **options)


class HostBuffer:
    def __init__(self, gpu, nbytes):
        self.array = np.zeros(nbytes + 256, np.uint8)
        self.pointer = self.array.ctypes.data + -self.array.ctypes.data % 256


def launch_from_python(bundle, dims, monkeypatch):
    """Returns the bytes of each output."""
    monkeypatch.setattr(launcher, "DeviceBuffer", HostBuffer)
    stream = SimpleNamespace(address=STREAM, copy=ctypes.memmove, synchronize=lambda: None)
    program = launcher.Launcher(bundle, SimpleNamespace(name=GPU), stream).program(dims, 0, stream)
    buffers = {name: HostBuffer(None, spec.nbytes(dims)) for name, spec in (INPUTS | OUTPUTS).items()}
    for name, content in inputs_at(dims).items():
        ctypes.memmove(buffers[name].pointer, content, len(content))
    scratch = HostBuffer(None, program.scratch_bytes)
    program.enqueue({name: buffer.pointer for name, buffer in buffers.items()}, scratch.pointer, stream)
    return {name: ctypes.string_at(buffers[name].pointer, spec.nbytes(dims)) for name, spec in OUTPUTS.items()}


@pytest.mark.parametrize("seed", range(12))
def test_c_launches_what_python_launches(tools, tmp_path, monkeypatch, seed):
    bundle = write_bundle(tmp_path / "bundle", tools, random_plan(seed))
    model = export_c(bundle, tmp_path / "model")
    for dims in DIMS:
        expected = launch_from_python(bundle, dims, monkeypatch)
        code, written, said = call(tools / "example", model, shapes_at(dims), inputs_at(dims).values())
        assert (code, written) == (0, expected["y"] + expected["rows"]), said
        true_shapes = bundle.manifest.true_shapes(dims, {"kept": np.frombuffer(expected["kept"], np.int64)})
        assert all(f"output {name}: {list(shape)}\n" in said for name, shape in true_shapes.items())
        assert f"input {ODD_NAME}: {list(shapes_at(dims)[1])}\n" in said and "tactic" not in said


def test_c_accepts_the_shapes_that_python_accepts(tools):
    manifest, rng, accepted = Bundle.open(tools / "bundle").manifest, random.Random(0), 0
    for _ in range(60):
        shapes = list(map(list, shapes_at({"n": rng.randint(2, 10), "m": rng.randint(1, 9)})))
        if rng.random() < 0.4:
            rng.choice(shapes)[rng.choice([slice(1), slice(1, 2), slice(0)])] = [rng.choice([0, 2, 9, 2**63 - 1])]
        try:
            inputs, accepted = inputs_at(manifest.match(list(map(tuple, shapes)))[0]).values(), accepted + 1
        except pipeline.InputError:
            code, written, said = call(tools / "example", tools / "model", shapes)
            assert (code, written) == (1, b"") and re.match("error: the (input '|inputs have )", said), said
        else:
            assert call(tools / "example", tools / "model", shapes, inputs)[0] == 0
    assert 5 < accepted < 55


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(9, 3, 1), (4, 2)], "the input 'x' must be [n * 2 + 1, 3], but is [9, 3, 1]"),
        ([(10, 3), (4, 2)], "the input 'x' must be [n * 2 + 1, 3], but is [10, 3] (n = 4, m = 2)"),
        (
            [(13, 3), (6, 2)],
            "the inputs have n = 6, m = 2, but the engine was built for n from 4 to 8 in steps of 4, m from 1 to 4 in "
            "steps of 1; or n from 3 to 9 in steps of 3, m from 5 to 8 in steps of 1",
        ),
    ],
)
def test_a_refusal_names_the_cause(tools, shapes, message):
    assert call(tools / "example", tools / "model", shapes) == (1, b"", f"error: {message}\n")


def test_queries_and_wrong_calls(tools):
    code, written, said = call(tools / "queries", tools / "model")
    assert (code, said) == (0, "")
    assert written.decode() == (
        "dtype 0 padded 0 bytes 16 y -1 -1\n"
        "dtype 4 padded 1 bytes 48 rows -1 2\n"
        "dtype 5 padded 0 bytes 8 kept 1\n"
        "min 3 5\nopt 6 7\nmax 9 8\n"
        "ok\n"
        "the scratch memory is null\n"
        "the scratch memory overlaps the output 'rows'\n"
        f"the input '{ODD_NAME}' is not aligned to 256 bytes\n"
        f"the output 'y' overlaps the input '{ODD_NAME}'\n"
        "the input 'x' must be [n * 2 + 1, 3], but its rank is 99\n"
        "an argument of trtp_prepare is null\n"
        "the length of this output depends on data, so its true shape needs the counts\n"
        "the engine has no output of that index\n"
        "the engine is on GPU 0, but this thread's device is 1. Call cudaSetDevice first\n"
    )


@pytest.mark.parametrize("name", ["plan.bin", "weights.bin", "plugins/digest.so"])
def test_a_damaged_or_missing_file_is_refused(tools, tmp_path, name):
    path = shutil.copytree(tools / "model", tmp_path / "model") / name
    content = path.read_bytes()
    places = [0, 22, len(content) // 2, len(content) - 1]
    flipped = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in places]
    for damaged in [*flipped, *(content[:at] for at in places), content + b"\n", None]:
        path.unlink() if damaged is None else path.write_bytes(damaged)
        code, written, said = call_at_opt(tools, tmp_path / "model")
        assert (code, written) == (1, b"") and said.startswith("error: ") and str(path) in said


@pytest.mark.parametrize("sm", [80, 86, 89, 90, 100])
def test_a_gpu_that_cannot_run_the_plugins_is_refused(tools, sm):
    code, _, said = call_at_opt(tools, tools / "model", sm=sm)
    refused = sm in (80, 100)
    assert code == refused and (f"are for sm_86, sm_90, but the {GPU} is sm_{sm}" in said) == refused


def test_a_tactic_that_is_gone_gives_way_to_the_default(tools, tmp_path, monkeypatch):
    plan = random_plan(0)
    name = plan.steps[0].plugin.name
    bundle = write_bundle(tmp_path / "bundle", tools, replace(plan, tuned=[Tuned(GPU, DIMS[0], {name: "gone"})]))
    with pytest.warns(UserWarning) as warned:
        expected = launch_from_python(bundle, DIMS[0], monkeypatch)
    code, written, said = call_at_opt(tools, export_c(bundle, tmp_path / "model"))
    assert (code, written) == (0, expected["y"] + expected["rows"]) and str(warned[0].message) in said


def test_a_plugins_failure_reaches_the_caller(tools, tmp_path):
    plan = random_plan(0)
    first = replace(plan.steps[0].plugin, name="first", attrs=struct.pack("<2q", -1, 0))
    plan = replace(plan, steps=[replace(plan.steps[0], plugin=first), *plan.steps[1:]])
    code, written, said = call_at_opt(tools, export_c(write_bundle(tmp_path / "b", tools, plan), tmp_path / "model"))
    assert (code, written) == (1, b"") and said.endswith("error: the plugin of op first failed: it was told to fail\n")


def test_with_the_real_cuda_runtime_and_no_gpu_the_program_says_so(tools, tmp_path):
    if not isinstance(find_gpu(), str):
        pytest.skip("this machine has a GPU")
    nvcc = find_toolchain().nvcc
    options = [f"-Xcompiler={','.join(SANITIZERS)}", f"-L{Path(nvcc).parents[1] / 'lib'}"]
    run(nvcc, *options, "example.o", "trt_pipeline.o", "-o", tmp_path / "example", cwd=tools)
    assert call(tmp_path / "example", tools / "model")[2].startswith("error: no usable GPU: ")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"verified": "failed", "failure": "too far"}, pipeline.VerificationError, "failed its last verification"),
        ({"verified": "no"}, pipeline.VerificationError, "has not been verified"),
        ({"backend": "tensorrt"}, pipeline.InputError, "runs cuda bundles"),
        ({"files": {"weights.bin": "0"}}, pipeline.InputError, "does not match its checksum"),
    ],
)
def test_a_bundle_that_is_not_fit_to_run_is_not_exported(tools, tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        export_c(write_bundle(tmp_path / "bundle", tools, random_plan(0), **changes), tmp_path / "model")
    assert list(tmp_path.iterdir()) == [tmp_path / "bundle"]


def test_a_bundle_that_was_only_simulated_is_exported_with_a_warning(tools, tmp_path):
    bundle = write_bundle(tmp_path / "bundle", tools, random_plan(0), verified="simulated")
    with pytest.warns(UnverifiedWarning, match="CPU simulation"):
        assert (export_c(bundle, tmp_path / "new" / "model") / "plan.bin").is_file()


def test_an_export_replaces_nothing(tools, tmp_path):
    (tmp_path / "mine").write_text("kept")
    for folder in (tmp_path, tmp_path / "mine", tmp_path / "mine" / "model"):
        with pytest.raises(pipeline.InputError, match="is in the way"):
            export_c(tools / "bundle", folder)
    assert list(tmp_path.iterdir()) == [tmp_path / "mine"] and (tmp_path / "mine").read_text() == "kept"


def test_the_guides_function_compiles(tools, tmp_path):
    (tmp_path / "guide.c").write_text(re.search(r"```c\n(.*?)```", (ROOT / "docs/c.md").read_text(), re.S)[1])
    compile_strictly(tools, tmp_path / "guide.c", options=["-std=c11"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_c_program_gives_the_bits_of_pipeline_load(tmp_path, precision):
    from tests.swin import small_swin

    bundle = pipeline.build(small_swin(tmp_path)[0], {"backend": "cuda", "precision": precision}, tmp_path / "bundle")
    engine, example = pipeline.load(bundle), compile_example(export_c(bundle, tmp_path / "model"))
    for batch in (1, 3, 4, 9):
        image = noise((batch, 3, 56, 56))
        code, written, said = call(example, tmp_path / "model", [image.shape], [image.tobytes()])
        assert (code, written) == (0, engine(image=image)["logits"].tobytes()), said

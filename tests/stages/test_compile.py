import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import pipeline
from pipeline.backends.selection import BACKENDS
from pipeline.base.targets import Target
from pipeline.bundle.bundle import Bundle
from pipeline.compiler.adapter import Headers, find_headers
from pipeline.compiler.cache import LibraryCache, PluginCache
from pipeline.compiler.scratch import scratch_folder
from pipeline.compiler.toolchain import find_toolchain
from pipeline.compiler.units import unit_of
from pipeline.ir.op import Kernel
from pipeline.stages.compile import calibrated, lowered_for
from tests.harness import ROOT, cli, noise, one_op


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_PIPELINE_CACHE", str(tmp_path / "my cache"))
    folder = tmp_path / "kérnels $(x) 'a'"
    folder.mkdir()
    (tmp_path / "value.h").write_text("constexpr int kValue = 1;\n")
    (folder / "my kernel.cu").write_text(
        '#include "../value.h"\nvoid launch(const Call& c) { require(c.tactic == kValue, "no"); }\n'
    )
    return folder / "my kernel.cu"


def get(source, architectures=(90,), **constants):
    return PluginCache(find_toolchain(), Target(architectures)).get(unit_of(Kernel(source, constants)))


def test_the_cache_notices_every_change(source, tmp_path):
    first = get(source)
    assert not first.cached and get(source).cached
    assert not get(source, (80,)).cached and not get(source, kExtra=1).cached
    first.path.write_bytes(b"damaged")
    assert not get(source).cached
    (tmp_path / "value.h").write_text("constexpr int kValue = 2;\n")
    changed = get(source)
    assert not changed.cached and changed.path != first.path


def start(source, prefix="", **options):
    script = "import sys, pathlib; from tests.stages.test_compile import get\n"
    script += f"{prefix}\nprint(get(pathlib.Path(sys.argv[1])).cached)"
    command = [sys.executable, "-c", script, source]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def contents(tmp_path):
    """The cache's libraries, records and scratch folders."""
    cache = tmp_path / "my cache"
    names = [*cache.glob("plugins/*"), *cache.glob("scratch/job-*")]
    return sorted(path.suffix or "scratch" for path in names if path.suffix != ".lock")


def test_eight_builds_share_one_compile(source, tmp_path):
    config = one_op("gelu", [noise((4,))]).write(tmp_path, backend="cuda")

    def build(number):
        return cli("build", config, "--out", tmp_path / f"out{number}", TENSORRT_ROOT=str(tmp_path))

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(build, range(8)))
    assert [done.returncode for done in results] == [0] * 8, [done.stderr for done in results]
    assert sorted("(1 from the cache)" in done.stdout for done in results) == [False] + [True] * 7
    assert contents(tmp_path) == [".json", ".so"]
    for number in range(8):
        Bundle.open(tmp_path / f"out{number}").check()


KILL_AT = """
import fnmatch, os
sys.addaudithook(lambda event, args: event == "os.rename" and fnmatch.fnmatch(args[1], "*/plugins/*{}") and os._exit(9))
"""


def test_killed_compiles_leave_nothing_that_lasts(source, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    worker = start(source, start_new_session=True)
    while worker.poll() is None and not list(tmp_path.glob("my cache/scratch/*/work/tmpxft*")):
        time.sleep(0.02)
    os.killpg(worker.pid, signal.SIGKILL)
    assert worker.communicate() and contents(tmp_path) == ["scratch"]
    for suffix, left in ((".json", ["scratch"]), (".so", [".json", "scratch"])):
        worker = start(source, KILL_AT.format(suffix))
        assert worker.communicate() and worker.returncode == 9 and contents(tmp_path) == left
    assert not get(source).cached and get(source).cached
    assert contents(tmp_path) == [".json", ".so"] and not list((tmp_path / "tmp").glob("[!.]*"))


def test_a_scratch_folder_in_use_is_not_swept(source):
    with scratch_folder() as first, scratch_folder() as second:
        assert first.is_dir() and first != second
    assert not first.exists() and not second.exists()


def test_a_compile_that_runs_out_of_disk_says_so_and_leaves_the_cache_usable(source, tmp_path):
    """The real nvcc writes its library to /dev/full, where every write fails as on a full disk."""
    toolchain, wrapper = find_toolchain(), tmp_path / "nvcc"
    wrapper.write_text(f'#!/bin/sh\nln -s /dev/full plugin.so\nexec "{toolchain.nvcc}" "$@"\n')
    wrapper.chmod(0o755)
    cache = PluginCache(replace(toolchain, nvcc=str(wrapper)), Target((90,)))
    with pytest.raises(pipeline.MachineError, match="the disk that holds the cache is full"):
        cache.get(unit_of(Kernel(source)))
    assert contents(tmp_path) == []
    assert not get(source).cached and get(source).cached


def fetch(header, during=lambda: None):
    """An entry with no compiler, for the cache's own logic."""

    def build(folder):
        (folder / "library").write_bytes(header.read_bytes())
        during()
        return folder / "library", [header]

    return LibraryCache().fetch("key", "label", build)


@pytest.mark.parametrize("suffix", [".json", ".so"])
@pytest.mark.parametrize(
    "content", [None, b"", b"{", b"[]", b'{"library": 1}', b"\xff", b"[" * 10**5], ids=lambda c: str(c)[:20]
)
def test_a_damaged_entry_is_rebuilt(source, suffix, content):
    (damaged,) = fetch(source).path.parent.glob(f"*{suffix}")
    damaged.unlink() if content is None else damaged.write_bytes(content)
    again = fetch(source)
    assert not again.cached and again.path.read_bytes() == source.read_bytes() and fetch(source).cached


def test_a_source_that_is_saved_during_its_compile_is_compiled_again(source):
    fetch(source, lambda: (time.sleep(0.02), source.write_text("new")))
    assert fetch(source).path.read_text() == "new"


@pytest.mark.parametrize(
    ("defines", "tensorrt", "cause"),
    [
        ("TRT_MAJOR_ENTERPRISE 11\n#define TRT_MINOR_ENTERPRISE 1", "11.4.0.106", None),
        ("TRT_MAJOR_ENTERPRISE 11\n#define TRT_MINOR_ENTERPRISE 1", "10.13.3.9", "11.1's, not those of 10.13.3.9"),
        ("NV_TENSORRT_MAJOR 8\n#define NV_TENSORRT_MINOR 6", None, "8.6's, not those of 10.13 or later"),
    ],
)
def test_headers_must_suit_the_installed_tensorrt(tmp_path, monkeypatch, defines, tensorrt, cause):
    monkeypatch.setenv("TENSORRT_ROOT", str(tmp_path))
    (tmp_path / "include").mkdir()
    for name in ("NvInferRuntime.h", "NvInferVersion.h"):
        (tmp_path / "include" / name).write_text(f"#define {defines}\n")
    found = find_headers(tensorrt)
    assert cause in found if cause else found == Headers(tmp_path / "include", (11, 1))


def test_without_headers_it_says_how_to_get_them(tmp_path):
    config = one_op("gelu", [noise((4,))]).write(tmp_path, backend="cuda")
    done = cli("compile", config, TENSORRT_ROOT=str(tmp_path))
    assert done.returncode == 0 and "no C++ adapter" in done.stdout and "libnvinfer-headers-dev" in done.stdout


def test_calibration_data_is_not_opened_unless_a_range_is_needed(tmp_path):
    validated = pipeline.validate(one_op("gelu", [noise((4,))], precision="int8").write(tmp_path))
    (tmp_path / "data.npz").unlink()
    lowered = lowered_for(validated, BACKENDS["cuda"])
    assert calibrated(validated, lowered) == (lowered, None)


def test_an_nvcc_error_is_shown_plainly(source):
    source.write_text("void launch(const Call&) {\n  oops();\n}\n")
    with pytest.raises(pipeline.InputError, match=r'my kernel.cu\(2\): error: identifier "oops" is undefined'):
        get(source)


def test_only_what_the_config_needs_is_compiled(tmp_path):
    compiled = pipeline.compile(one_op("gelu", [noise((4,))]).write(tmp_path, backend="cuda"))
    assert [Path(path).name.split("-")[0] for path in compiled.libraries.values()] == ["elementwise"]


def test_without_nvcc_it_says_how_to_get_it(tmp_path):
    done = cli("compile", one_op("gelu", [noise((4,))]).write(tmp_path, backend="cuda"), NVCC="/no/such/nvcc")
    assert done.returncode == 3 and "pip install 'cuda-toolkit" in done.stderr

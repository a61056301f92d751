import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from pipeline.compiler.cache import PluginCache
from pipeline.compiler.toolchain import Target, find_toolchain
from pipeline.compiler.units import unit_of
from pipeline.ops.base import Kernel
from tests.harness import ROOT, cli, noise, one_op
from tests.swin import small_swin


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


def test_processes_share_one_compile(source):
    script = (
        "import sys, pathlib; from tests.stages.test_compile import get; print(get(pathlib.Path(sys.argv[1])).cached)"
    )
    workers = [
        subprocess.Popen([sys.executable, "-c", script, source], cwd=ROOT, stdout=subprocess.PIPE, text=True)
        for _ in range(4)
    ]
    assert sorted(worker.communicate()[0].strip() for worker in workers) == ["False", "True", "True", "True"]


def test_an_nvcc_error_is_shown_plainly(source):
    source.write_text("void launch(const Call&) {\n  oops();\n}\n")
    with pytest.raises(pipeline.InputError, match=r'my kernel.cu\(2\): error: identifier "oops" is undefined'):
        get(source)


def test_only_what_the_config_needs_is_compiled(tmp_path):
    compiled = pipeline.compile(one_op("gelu", [noise((4,))]).write(tmp_path, backend="cuda"))
    assert [Path(path).name.split("-")[0] for path in compiled.libraries.values()] == ["pointwise"]


def test_without_nvcc_it_says_how_to_get_it(tmp_path):
    done = cli("compile", one_op("gelu", [noise((4,))]).write(tmp_path, backend="cuda"), NVCC="/no/such/nvcc")
    assert done.returncode == 3 and "pip install 'cuda-toolkit" in done.stderr


@pytest.mark.parametrize(
    ("embed", "settings"), [(32, {}), (32, {"builder.fuse": False}), (96, {}), (96, {"precision": "int8"})], ids=str
)
def test_swins_kernels_compile_for_every_architecture(tmp_path, embed, settings):
    architectures = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]
    path, _ = small_swin(tmp_path) if embed == 32 else small_swin(tmp_path, embed=96, depths=(2,), heads=(3,))
    for library in pipeline.compile(
        path, {"backend": "cuda", "builder.architectures": architectures, **settings}
    ).libraries.values():
        content = library.read_bytes()
        assert all(f"-arch {name}".encode() in content for name in architectures), library

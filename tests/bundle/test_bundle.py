"""What loading a bundle refuses, and what it says to do."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pipeline
from pipeline.bundle.bundle import Bundle, seal
from pipeline.runtime import editions
from pipeline.runtime.engine import EXECUTORS
from pipeline.runtime.gpu import Gpu
from tests.harness import cli, noise, one_op


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return one_op("add", [noise((2, 8)), noise((8,))]).write(tmp_path_factory.mktemp("config"), backend="cuda")


@pytest.fixture(scope="module")
def built(config):
    return pipeline.build(config, out=config.parent / "out", check=False)


def check_machine(manifest, gpu):
    return EXECUTORS[manifest.backend].check_machine(manifest, gpu)


def edited(built, folder, change):
    shutil.copytree(built.path, folder, dirs_exist_ok=True)
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_a_manifest_that_an_editor_saved_again_still_opens(built, tmp_path):
    path = edited(built, tmp_path, lambda manifest: manifest.update(note="mine")) / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    Bundle.open(tmp_path).check()


@pytest.mark.parametrize(
    "content", [b"", b"{", b"[]", b"null", b"\xff\xfe\x00", b"[" * 100_000], ids=lambda c: str(c[:4])
)
def test_a_manifest_that_is_not_one(tmp_path, content):
    (tmp_path / "manifest.json").write_bytes(content)
    with pytest.raises(pipeline.InputError, match=r"is damaged.*Rebuild"):
        pipeline.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=3, files=None), "format version 3"),
        (lambda m: m["outputs"]["y"].update(shape=[2, 4]), "does not match its checksum"),
        (lambda m: m["files"].pop("plan.json"), "does not match its checksum"),
        (lambda m: m.update(backend="tensorrt"), "does not match its checksum"),
        (lambda m: m.update(architectures=["sm_90"]), "'architectures' is missing or not valid"),
        (lambda m: m.pop("verified"), "'verified' is missing or not valid"),
    ],
)
def test_an_edited_manifest(built, tmp_path, change, message):
    with pytest.raises(pipeline.InputError, match=f"{message}.*[rR]ebuild"):
        pipeline.load(edited(built, tmp_path, change))


@pytest.mark.parametrize("key", ["files", "plugins"])
@pytest.mark.parametrize("name", ["../x.so", "/tmp/x.so", "plugins/../../x.so", "..", "", "a\0", "a/b/c"])
def test_names_cannot_leave_the_bundle(built, tmp_path, key, name):
    def change(manifest):
        manifest[key][name] = [] if key == "plugins" else "0" * 64
        manifest["checksum"] = seal(manifest)

    with pytest.raises(pipeline.InputError, match="is not a file inside the bundle"):
        pipeline.load(edited(built, tmp_path, change))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=300)
@given(data=st.data(), value=JSON)
def test_any_edit_is_refused_plainly_or_is_harmless(built, data, value):
    def change(node):
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if node[key] and isinstance(node[key], dict | list) and data.draw(st.booleans()):
            change(node[key])
        elif data.draw(st.booleans()):
            node[key] = value
        else:
            del node[key]

    try:
        bundle = Bundle.open(edited(built, built.path.with_name("fuzzed"), change))
        bundle.check()
        check_machine(bundle.manifest, Gpu(0, "GPU", built.manifest.architectures[0]))
    except pipeline.PipelineError as error:
        assert "rebuild" in str(error).lower() or "not a bundle" in str(error)
    else:
        assert all(
            getattr(bundle.manifest, key) == getattr(built.manifest, key)
            for key in ("inputs", "outputs", "plugins", "files")
        )


def test_each_file_is_checked(built, tmp_path):
    for name in built.manifest.files:
        shutil.copytree(built.path, tmp_path, dirs_exist_ok=True)
        (tmp_path / name).write_bytes((built.path / name).read_bytes() + b"\0")
        with pytest.raises(pipeline.InputError, match=f"{name} is missing or does not match its checksum"):
            pipeline.load(tmp_path)


def test_the_advice_to_rebuild_works(built, config, tmp_path):
    out = edited(built, tmp_path / "out", lambda manifest: manifest.pop("inputs"))
    np.savez(tmp_path / "in.npz", x0=noise((2, 8)), x1=noise((8,)))
    done = cli("run", out, "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz")
    assert done.returncode == 2 and "Rebuild the bundle" in done.stderr
    pipeline.build(config, out=out, check=False)
    Bundle.open(out).check()


@pytest.mark.parametrize(
    ("backend", "built_for", "gpu", "installed", "message"),
    [
        ("cuda", [80], 89, None, None),
        ("cuda", [86, 100], 80, None, "plugins are for sm_86, sm_100, but the GPU is sm_80.*builder.architectures"),
        ("cuda", [80], 90, None, "plugins are for sm_80"),
        ("tensorrt", [80], 80, "11.1.0.106", None),
        ("tensorrt", [80], 80, "11.1.0.106.post1", None),
        ("tensorrt", [80], 86, "11.1.0.106", "engine is for sm_80, but the GPU is sm_86. Rebuild"),
        (
            "tensorrt",
            [80],
            80,
            "11.1.1.2",
            "needs tensorrt 11.1.0.106, and this machine has 11.1.1.2.*cu13==11.1.0.106",
        ),
        ("tensorrt", [80], 80, None, "it is not installed"),
        ("tensorrt-rtx", editions.RTX_ARCHITECTURES, 89, "11.1.0.106", None),
        ("tensorrt-rtx", editions.RTX_ARCHITECTURES, 90, "11.1.0.106", "backend: tensorrt or cuda"),
    ],
)
def test_the_machine_must_suit_the_bundle(built, monkeypatch, backend, built_for, gpu, installed, message):
    monkeypatch.setattr(editions, "installed_version", lambda _: installed)
    manifest = replace(built.manifest, backend=backend, architectures=built_for, tools={backend: "11.1.0.106"})
    if message is None:
        assert check_machine(manifest, Gpu(0, "GPU", gpu)) is None
    else:
        with pytest.raises(pipeline.MachineError, match=message):
            check_machine(manifest, Gpu(0, "GPU", gpu))


@pytest.mark.gpu
def test_load_refuses_a_bundle_for_another_gpu(built, tmp_path):
    with pytest.raises(pipeline.MachineError, match="plugins are for sm_50"), pytest.warns(UserWarning):
        pipeline.load(edited(built, tmp_path, lambda manifest: manifest.update(architectures=[50])))

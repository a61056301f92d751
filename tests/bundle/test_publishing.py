"""A build that dies, or runs out of disk, at each thing that it does to the file system."""

import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pipeline
from pipeline.base.files import file_digest
from pipeline.bundle import publishing
from pipeline.bundle.bundle import Bundle
from pipeline.bundle.manifest import Batching, Manifest
from pipeline.bundle.migrations import FORMAT_VERSION
from tests.harness import ROOT, cli, noise, one_op

CONTENTS = {
    "old": ["network.onnx", "plan.json", "plugins/both.so", "plugins/old.so"],
    "new": ["network.onnx", "model.engine", "plugins/both.so", "plugins/new.so"],
}
MINE = ["notes.txt", "plugins/mine.so", "data/deep/x.npz"]
TAKES_SPACE = ("os.mkdir", "os.link", "os.symlink", "shutil.copyfile")
CHANGES = (*TAKES_SPACE, "os.rename", "os.remove", "os.rmdir")


def write(folder, names, text):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def publish(out, which, **manifest):
    with publishing.staging(out) as folder:
        write(folder, [*CONTENTS[which], "report.json", "report.html"], which)
        files = {name: file_digest(folder / name) for name in CONTENTS[which]}
        about = {
            "name": "model",
            "backend": "cuda",
            "tools": {},
            "architectures": (90,),
            "ops": [],
            "impl_search": None,
            "plugins": {},
        }
        bundle = Bundle(
            folder, Manifest({}, {}, [], batching=Batching(0), files=files, **about, **{"verified": "gpu"} | manifest)
        )
        bundle.write_manifest()
        publishing.publish(bundle, out)


def whole(out):
    """Which bundle a plain reader finds there."""
    if not (out / "manifest.json").exists():
        return None
    files = json.loads((out / "manifest.json").read_text())["files"]
    assert {name: file_digest(out / name) for name in files} == files
    (which,) = {(out / name).read_text() for name in [*files, "report.json", "report.html"]}
    return which


def listing(out):
    assert not any(path.is_symlink() for path in out.rglob("*"))
    return {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}


def interrupted(action, step, fault):
    """Runs it in a child that is killed at that change, or finds the disk full from then on. False if it finished."""
    if not (child := os.fork()):
        steps = itertools.count()

        def hook(event, _):
            if event in CHANGES and next(steps) >= step:
                if fault == "kill":
                    os.kill(os.getpid(), signal.SIGKILL)
                if event in TAKES_SPACE:
                    raise OSError(errno.ENOSPC, "No space left on device")

        status = 1
        try:
            sys.addaudithook(hook)
            action()
            status = 0
        except OSError as error:
            status = error.errno
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL if fault == "kill" else errno.ENOSPC)
    return bool(status)


@pytest.mark.parametrize("fault", ["kill", "full"])
@pytest.mark.parametrize(("before", "mine"), [("old", MINE), ("old", []), (None, MINE), (None, [])])
def test_every_step_leaves_one_whole_bundle_and_the_users_files(tmp_path, before, mine, fault):
    seen = []
    for step in itertools.count():
        out = tmp_path / str(step) / "out"
        write(out, mine, "mine")
        if before:
            publish(out, before)
        stopped = interrupted(lambda out=out: publish(out, "new"), step, fault)
        seen.append(whole(out))
        assert [(out / name).read_text() for name in mine] == ["mine"] * len(mine)
        publish(out, "old")
        assert whole(out) == "old" and listing(out) == {*Bundle.open(out).files, *mine}
        if not stopped:
            break
    assert [which for which, _ in itertools.groupby(seen)] == [before, "new"]


def test_a_withdrawal_that_is_killed_leaves_nothing_in_the_way(tmp_path):
    def withdraw(out):
        with publishing.staging(out) as folder:
            publishing.withdraw(Bundle.open(out), folder)

    for step in itertools.count():
        publish(out := tmp_path / str(step), "old", verified="no")
        if not interrupted(lambda out=out: withdraw(out), step, "kill"):
            break
        assert whole(out) in ("old", None)
        publish(out, "new")
    assert step > 10 and listing(out) == set()


def test_a_file_system_without_links_still_gets_its_bundle(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    publish(tmp_path / "out", "old")
    monkeypatch.setattr(Path, "symlink_to", refuse)
    publish(tmp_path / "out", "new")
    assert whole(tmp_path / "out") == "new" and listing(tmp_path / "out") == Bundle.open(tmp_path / "out").files


def test_a_bundle_in_another_format_version_is_replaced(tmp_path):
    publish(tmp_path / "out", "old", format_version=FORMAT_VERSION + 1)
    publish(tmp_path / "out", "new")
    assert whole(tmp_path / "out") == "new"


def test_a_manifest_cannot_have_files_outside_the_bundle_deleted(tmp_path):
    write(tmp_path, ["a.txt", "b.txt", "c.txt"], "mine")
    publish(out := tmp_path / "out", "old")
    (out / "up").symlink_to(tmp_path)
    manifest = json.loads((out / "manifest.json").read_text())
    manifest["files"] |= dict.fromkeys(["../a.txt", str(tmp_path / "b.txt"), "up/c.txt"], "")
    (out / "manifest.json").write_text(json.dumps(manifest))
    publish(out, "new")
    assert whole(out) == "new" and [path.read_text() for path in tmp_path.glob("*.txt")] == ["mine"] * 3


@pytest.mark.parametrize("name", ["manifest.json", "report.html", "model.engine", "plugins", "plugins/new.so/x"])
def test_a_file_of_the_users_with_one_of_our_names_stops_the_build(tmp_path, name):
    write(tmp_path / "out", [name], '{"format_version": 1, "files": {}}')
    with pytest.raises(pipeline.InputError, match="is in the way"):
        publish(tmp_path / "out", "new")
    assert listing(tmp_path / "out") == {name}


@pytest.fixture
def config(tmp_path):
    return one_op("gelu", [noise((64, 64))]).write(tmp_path, backend="cuda")


FAULTY_CLI = """
import os, resource, signal, sys
fault = sys.argv.pop(1)
if fault == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
sys.addaudithook(lambda event, args: event == "os.rename" and str(args[1]).endswith(fault) and os.kill(os.getpid(), 9))
from pipeline.cli import app
app()
"""


def test_a_real_build_that_is_killed_or_cannot_write_leaves_the_last_bundle(config, tmp_path):
    out = tmp_path / "out"
    write(out, MINE, "mine")
    pipeline.compile(config, {"precision": "fp16"})
    good = pipeline.build(config, out=out).manifest
    for fault, code in (("staging/report.json", -9), ("out/plan.json", -9), ("full", 3)):
        command = [sys.executable, "-c", FAULTY_CLI, fault, "engine", config, "--set", "precision=fp16", "--out", out]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == code and "Traceback" not in done.stderr, done.stderr
        moved = Bundle.open(shutil.copytree(out, tmp_path / f"copy-{len(fault)}", symlinks=True))
        moved.check()
        assert moved.manifest == good
    assert "out of disk space" in done.stderr
    bundle = pipeline.build(config, {"precision": "fp16"}, out)
    assert bundle.manifest.ops[0].precision == "fp16" and listing(out) == {*bundle.files, *MINE}


def test_eight_builds_into_one_folder_all_succeed(config, tmp_path):
    def build(precision):
        return cli("build", config, "--set", f"precision={precision}", "--out", tmp_path / "out")

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(build, ["fp16", "fp32"] * 4))
    assert [done.returncode for done in results] == [0] * 8, [done.stderr for done in results]
    bundle = Bundle.open(tmp_path / "out")
    bundle.check()
    assert listing(bundle.path) == bundle.files

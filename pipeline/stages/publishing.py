"""Puts a finished bundle in its place. Until then the old one is untouched, and the user's files always are."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from pipeline.errors import InputError
from pipeline.report.progress import note
from pipeline.runtime.bundle import MANIFEST_FILE, PLUGINS_FOLDER, Bundle

TRUST = ("no", "simulated", "gpu")


def existing(path: Path) -> Bundle | None:
    try:
        return Bundle.open(path)
    except InputError:
        return None


@contextlib.contextmanager
def staging(out: Path) -> Iterator[Path]:
    """An empty folder beside `out`, held against other builds of it."""
    if (out.exists() and not out.is_dir()) or not out.name:
        raise InputError(f"cannot write a bundle to {out}: choose a folder")
    out.parent.mkdir(parents=True, exist_ok=True)
    folder = out.with_name(f".{out.name}.staging")
    with FileLock(out.with_name(f".{out.name}.lock")):
        shutil.rmtree(folder, ignore_errors=True)  # what a killed build left
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def copy_bundle(bundle: Bundle, folder: Path) -> Bundle:
    (folder / PLUGINS_FOLDER).mkdir(parents=True, exist_ok=True)
    for name in _owned(bundle):
        shutil.copy(bundle.path / name, folder / name)
    return Bundle(folder, dict(bundle.manifest))


def _entries(folder: Path) -> set[str]:
    """What a folder holds, as deep as a bundle goes."""
    return {str(path.relative_to(folder)) for path in [*folder.glob("*"), *folder.glob(f"{PLUGINS_FOLDER}/*")]} - {
        PLUGINS_FOLDER
    }


def _owned(bundle: Bundle | None) -> set[str]:
    return bundle.files & _entries(bundle.path) if bundle else set()


def _exchange(left: Path, right: Path) -> bool:
    """Swaps two folders in one step, where the file system can."""
    here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
    return ctypes.CDLL(None).renameat2(here, os.fsencode(left), here, os.fsencode(right), exchange) == 0


def _replace(new: Bundle, out: Path) -> None:
    owned = _owned(existing(out))
    foreign = _entries(out) - owned
    if clashes := sorted(foreign & new.files):
        raise InputError(
            f"{out / clashes[0]} is in the way, and the pipeline did not write it. Move it, or choose another --out"
        )
    if not out.exists():
        new.path.rename(out)
    elif foreign or out == Path.cwd() or not _exchange(new.path, out):
        (out / PLUGINS_FOLDER).mkdir(exist_ok=True)
        for name in sorted(_owned(new), key=lambda name: name == MANIFEST_FILE):
            shutil.move(new.path / name, out / name)
        for name in owned - new.files:
            (out / name).unlink()


def _kept(out: Path, verified: str) -> Path:
    return out.with_name(f"{out.name}.verified-{verified}")


def _put_copy(bundle: Bundle, out: Path) -> None:
    with staging(out) as folder:
        _replace(copy_bundle(bundle, folder), out)


def publish(new: Bundle, out: Path) -> Bundle:
    old = existing(out)
    if old and (verified := old.manifest.get("verified")) in TRUST[TRUST.index(new.manifest["verified"]) + 1 :]:
        _put_copy(old, _kept(out, verified))
        note("build", f"the old bundle was verified ({verified}), so it is kept as {_kept(out, verified)}")
    _replace(new, out)
    return Bundle(out, new.manifest)


def withdraw(bundle: Bundle, scratch: Path) -> None:
    """Takes back a bundle that was published unverified and then failed, and restores the one that it replaced."""
    if kept := next(filter(None, (existing(_kept(bundle.path, level)) for level in reversed(TRUST))), None):
        shutil.rmtree(scratch)
        _replace(copy_bundle(kept, scratch), bundle.path)
        return
    for name in sorted(_owned(bundle), key=lambda name: name != MANIFEST_FILE):
        (bundle.path / name).unlink()

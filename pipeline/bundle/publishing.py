"""Moves a finished bundle into place. The old bundle is untouched until then, and the user's files always are."""

import contextlib
import filecmp
import json
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from filelock import FileLock

from pipeline.base.errors import InputError
from pipeline.base.logging import note
from pipeline.bundle.bundle import MANIFEST_FILE, NETWORK_FILE, PLUGINS_FOLDER, UNLISTED_FILES, Bundle
from pipeline.bundle.manifest import TRUST
from pipeline.bundle.swapping import settle, swap


def existing(path: Path) -> Bundle | None:
    try:
        return Bundle.open(path)
    except InputError:
        return None


def _is_plain(out: Path, name: str) -> bool:
    """Tells whether the name stays inside the folder, with no link or file on the way."""
    parent = (out / name).parent
    return parent.is_relative_to(out) and parent.resolve() == parent and not parent.is_file()


def _owned(out: Path) -> set[str]:
    """Returns the files in `out` that the pipeline wrote, in any format version."""
    try:
        manifest = json.loads((out / MANIFEST_FILE).read_bytes())
        is_ours = {"format_version", "backend", "verified"} <= manifest.keys()
        listed = [*manifest["files"], *UNLISTED_FILES] if is_ours else []
        return {name for name in listed if _is_plain(out, name) and (out / name).is_file()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return set()


def _check_room(out: Path, names: Collection[str]) -> None:
    for name in sorted(set(names) - _owned(out)):
        if os.path.lexists(out / name) or not _is_plain(out, name):
            obstacle = out / name if _is_plain(out, name) else (out / name).parent
            cause = f"{obstacle} is in the way, and no manifest there says that the pipeline wrote it"
            raise InputError(f"{cause}. Move it, or choose another --out")


@contextlib.contextmanager
def staging(out: Path) -> Iterator[Path]:
    """Yields an empty folder beside the resolved path `out`, while holding a lock against other builds of `out`."""
    if not out.name or any(path.exists() and not path.is_dir() for path in (out, *out.parents)):
        raise InputError(f"cannot write a bundle to {out}: choose a folder")
    home = out if out.exists() and not os.access(out.parent, os.W_OK) else out.parent
    home.mkdir(parents=True, exist_ok=True)
    folder = home / f".{out.name}.staging"
    with FileLock(home / f".{out.name}.lock"):
        shutil.rmtree(folder, ignore_errors=True)  # what a killed build left
        settle(out)
        _check_room(out, [NETWORK_FILE, *UNLISTED_FILES])  # before the work, as far as is known
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def copy_bundle(bundle: Bundle, folder: Path) -> Bundle:
    (folder / PLUGINS_FOLDER).mkdir(parents=True, exist_ok=True)
    for name in _owned(bundle.path):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(bundle.path / name, folder / name)
    return Bundle(folder, bundle.manifest)


def _replace(new: Bundle, out: Path, needed: Collection[Path] = ()) -> None:
    """Replaces the bundle at `out` with `new`. The `needed` files, which the config reads, stay as they are."""
    if not out.exists():
        new.path.rename(out)
        return
    kept = {str(path.relative_to(out)) for path in needed if path.is_relative_to(out) and path.is_file()}
    for name in sorted(kept & new.files):
        if not filecmp.cmp(out / name, new.path / name, shallow=False):
            raise InputError(
                f"the config reads {out / name}, which the new bundle would change. "
                "Move it out of the bundle's folder, or choose another --out"
            )
    _check_room(out, new.files - kept)
    swap(out, _owned(out) - kept | kept & new.files, new.path)


def _kept(out: Path, verified: str) -> Path:
    return out.with_name(f"{out.name}.verified-{verified}").resolve()


def publish(new: Bundle, out: Path, needed: Collection[Path] = ()) -> Bundle:
    old = existing(out)
    if old and (verified := old.manifest.verified) in TRUST[TRUST.index(new.manifest.verified) + 1 :]:
        with staging(kept := _kept(out, verified)) as folder:
            _replace(copy_bundle(old, folder), kept)
        note("build", f"the old bundle was verified ({verified}), so it is kept as {kept}")
    _replace(new, out, needed)
    return Bundle(out, new.manifest)


def withdraw(bundle: Bundle, scratch: Path, needed: Collection[Path] = ()) -> None:
    """Takes back a bundle that was published unverified and then failed, and restores the one that it replaced."""
    shutil.rmtree(scratch)
    scratch.mkdir()
    if kept := next(filter(None, (existing(_kept(bundle.path, level)) for level in reversed(TRUST))), None):
        _replace(copy_bundle(kept, scratch), bundle.path, needed)
    else:
        swap(bundle.path, [name for name in _owned(bundle.path) if bundle.path / name not in needed], scratch)

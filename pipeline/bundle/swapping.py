"""Replaces some of a folder's files in one step, and leaves the folder itself and its other files where they are.

Each name first becomes a link, through the one link `current`, to its old content. Pointing `current` at the new
content is the step. Then the files take the places of their links. So whenever the process dies, a reader finds all of
the old files or all of the new, and `settle` tidies up.
"""

import errno
import os
import shutil
from collections.abc import Collection
from pathlib import Path

SWAP_FOLDER = ".trt-pipeline-swap"
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS)


def _files(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def _target(name: Path) -> Path:
    return Path(*[".."] * len(name.parent.parts), SWAP_FOLDER, "current", name)


def settle(folder: Path) -> None:
    """Completes a swap that has switched to the new files, or else undoes it. It needs no free disk space."""
    work = folder / SWAP_FOLDER
    if not work.is_dir():
        return
    for name in _files(work / "old") | _files(work / "new"):
        path = folder / name
        if path.is_symlink() and path.readlink() == _target(name):
            if path.exists():
                (work / "current" / name).replace(path)
            else:
                path.unlink()
    shutil.rmtree(work)


def swap(folder: Path, old: Collection[str], new: Path) -> None:
    """Replaces the files of `folder` that `old` names with the files in the folder `new`, which is consumed."""
    work = folder / SWAP_FOLDER

    def point(path: Path, target: Path) -> None:
        (work / "link").symlink_to(target)
        (work / "link").replace(path)

    work.mkdir()
    try:
        shutil.move(new, work / "new")
        before, after = set(map(Path, old)), _files(work / "new")
        for name in after:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            point(work / "current", Path("old"))
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            for name in after:  # such a file system offers nothing better than one file at a time
                (work / "new" / name).replace(folder / name)
            for name in before - after:
                (folder / name).unlink()
            return
        for name in before:
            (work / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            try:
                os.link((folder / name).resolve(), work / "old" / name)
            except OSError:
                shutil.copy(folder / name, work / "old" / name)
        for name in sorted(before | after):
            point(folder / name, _target(name))
        point(work / "current", Path("new"))
    finally:
        settle(folder)

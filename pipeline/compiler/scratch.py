"""Provides temporary folders, and removes those that killed processes left behind."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from pipeline.base.files import cache_dir


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yields an empty folder in the cache. Its process holds a lock in it, so one whose lock is free was abandoned."""
    parent = cache_dir("scratch")
    with contextlib.ExitStack() as stack:
        with FileLock(parent / "lock"):
            for old in parent.glob("job-*"):
                with contextlib.suppress(Timeout, OSError), FileLock(old / "lock", timeout=0):
                    shutil.rmtree(old)
            folder = Path(tempfile.mkdtemp(prefix="job-", dir=parent))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
            stack.enter_context(FileLock(folder / "lock"))
        (folder / "work").mkdir()
        yield folder / "work"

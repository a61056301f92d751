"""`examples`: copies the shipped configs to where they can be read and changed."""

import os
from pathlib import Path

from pipeline.base.errors import InputError
from pipeline.base.files import shipped, write_atomically


def copy_examples(folder: Path) -> list[Path]:
    """Copies the configs and returns the new files. An existing file is an error, unless it is identical."""
    source = shipped("configs")
    files = [path for path in sorted(source.rglob("*")) if path.is_file() and "__pycache__" not in path.parts]
    contents = {folder / path.relative_to(source): path.read_bytes() for path in files}
    for path, content in contents.items():
        if os.path.lexists(path) and not (path.is_file() and path.read_bytes() == content):
            raise InputError(f"{path} already exists, and is not the shipped file; choose another folder")
    missing = [path for path in contents if not path.exists()]
    for path in missing:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, contents[path])
    return missing

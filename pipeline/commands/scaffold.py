"""`new-op`: writes a working custom op to start from."""

from pathlib import Path

from pipeline.base.errors import InputError
from pipeline.config.fields import identifier
from pipeline.ops import built_in_ops

TEMPLATES = Path(__file__).parents[1] / "templates"


def new_op(name: str, folder: Path) -> list[Path]:
    """Writes the op's config, kernel and reference, and returns their paths in that order."""
    try:
        identifier(name)
    except ValueError as error:
        raise InputError(str(error)) from None
    if name in built_in_ops():
        raise InputError(f"'{name}' is a built-in op; choose another name")
    files = {folder / f"{name}{suffix}": TEMPLATES / f"op{suffix}.in" for suffix in (".yaml", ".cu", ".py")}
    if taken := [path for path in files if path.exists()]:
        raise InputError(f"{taken[0]} already exists; choose another name or folder")
    folder.mkdir(parents=True, exist_ok=True)
    for path, template in files.items():
        path.write_text(template.read_text().replace("@NAME@", name))
    return list(files)

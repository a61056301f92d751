"""The ops. A new built-in op is one file here: a subclass of `Op` that sets `op` is found by its name."""

import functools
import importlib
import pkgutil

from pipeline.ir.op import Op


@functools.cache
def built_in_ops() -> dict[str, type[Op]]:
    """Returns the ops that a config can name, sorted by name."""
    files = [found.name for found in pkgutil.iter_modules(__path__) if not found.ispkg]
    members = (member for name in files for member in vars(importlib.import_module(f"{__name__}.{name}")).values())
    ops = [kind for kind in members if isinstance(kind, type) and issubclass(kind, Op) and "op" in vars(kind)]
    return {kind.op: kind for kind in sorted(ops, key=lambda kind: kind.op) if not kind.internal}

"""Stage 4: compares the engine with the float32 reference. With no GPU, the lowered network is simulated."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.base.files import digest, file_digest
from pipeline.ops.custom import CustomOp
from pipeline.stages.compile import Compiled

if TYPE_CHECKING:
    from pipeline.stages.verifier import Verifier


def verification_key(compiled: Compiled) -> str:
    """Returns a digest that changes whenever the config asks for the same engine to be checked differently."""
    validated, config = compiled.validated, compiled.validated.config
    pinned = [sorted(node.pinned) for node in validated.network.nodes]
    settings = config.settings.verify, config.settings.images, config.inputs, pinned
    scripts = sorted(map(file_digest, python_references(compiled)))
    return digest(settings, validated.samples().digest(), scripts, compiled.gpu)


def python_references(compiled: Compiled) -> set[Path]:
    """Returns the scripts that verification runs. What they import or read is not known, so it is never skipped."""
    ops = (node.op for node in compiled.validated.network.nodes)
    return {op.declared.numpy[0] for op in ops if isinstance(op, CustomOp) and op.declared.numpy}


def verifier_for(compiled: Compiled) -> Verifier:
    from pipeline.stages.verifier import Verifier  # ONNX is slow to import, and a rerun does not need it

    return Verifier(compiled)

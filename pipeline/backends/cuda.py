"""The `cuda` back end, whose engine is a list of plugin launches."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from pipeline.backends.backend import Backend
from pipeline.base.files import write_json
from pipeline.bundle.bundle import PLAN_FILE, WEIGHTS_FILE, Bundle
from pipeline.bundle.plan import Plan, Tuned
from pipeline.bundle.records import dump
from pipeline.config.schema import Builder
from pipeline.ir import Arrays, Network
from pipeline.passes.lowering import Capabilities


class Cuda(Backend):
    name = "cuda"
    capabilities = Capabilities(
        ("plugin",),
        "which needs TensorRT; the cuda back end runs only plugins",
        ("LINEAR", "HWC8"),
        "the cuda back end supplies only LINEAR and HWC8, but {op} needs {formats}; "
        "use backend: tensorrt, or add a combination to its formats",
    )
    requires = ("nvcc", "cuBLASLt", "CUTLASS")
    engine_file = WEIGHTS_FILE
    keeps_fusions = True

    def build(self, bundle: Bundle, network: Network, plan: Plan, options: Builder) -> None:
        write_json(bundle.path / PLAN_FILE, dump(plan))

    def tune(self, bundle: Bundle, cases: Iterable[tuple[Mapping[str, int], Arrays]]) -> None:
        from pipeline.backends.tuning import tune, tuned_ranges
        from pipeline.runtime.engine import Engine

        engine = Engine(bundle)
        tuned = [Tuned(engine.gpu.name, dims, tune(engine, inputs)) for dims, inputs in cases]
        write_json(bundle.path / PLAN_FILE, dump(replace(bundle.plan, tuned=[*tuned, *tuned_ranges(tuned)])))

"""Runs an engine on every verification case, and decides whether it passes."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from pipeline.accuracy.cases import verification_cases
from pipeline.accuracy.cpu import CpuModel
from pipeline.accuracy.divergence import first_divergence
from pipeline.accuracy.footprint import Runner
from pipeline.accuracy.judge import Batch, Judge
from pipeline.accuracy.kernels import KernelCheck
from pipeline.accuracy.limits import feeding_precisions, limits_for, limits_of
from pipeline.accuracy.metrics import Comparison, compare
from pipeline.accuracy.reference import wrong_import
from pipeline.accuracy.samples import Samples
from pipeline.accuracy.signal import LEAST_VALUES
from pipeline.base.errors import PipelineError, VerificationError
from pipeline.base.logging import progress
from pipeline.bundle.bundle import Bundle
from pipeline.bundle.report import CheckedCase, Verification
from pipeline.ir import Arrays, Network, Spec
from pipeline.ir.domain import Case
from pipeline.runtime.engine import Engine
from pipeline.runtime.gpu import Gpu
from pipeline.stages.build import start_engine
from pipeline.stages.compile import Compiled, calibrated, lowered_for

Run = Callable[[Mapping[str, int], Arrays], Arrays]
REAL_DATA = "Set `verify.data` to real samples, or give the inputs a `range`"


@dataclass(frozen=True)
class Miss:
    """How an engine failed verification."""

    message: str
    excess: float = 1.2
    """The error as a multiple of its limit. A missed top-1 has no such figure, and counts as a near miss."""
    batch: Batch | None = None
    """The batch on which it parted from the reference."""
    slot: int = 0
    """The slot of that batch with the largest error."""
    op: str | None = None
    """The op at fault, if that is already known."""
    mendable: bool = True
    """Whether a higher precision could help."""


@dataclass
class _Totals:
    """Accumulates, for each output, the top-1 counts and the reference's range over all the batches."""

    ranked: Counter[str] = field(default_factory=Counter)
    agreed: Counter[str] = field(default_factory=Counter)
    values: Counter[str] = field(default_factory=Counter)
    lowest: dict[str, float] = field(default_factory=dict)
    highest: dict[str, float] = field(default_factory=dict)

    def add(self, batch: Batch, results: Mapping[str, Comparison]) -> None:
        for name, result in results.items():
            self.ranked[name] += result.ranked
            self.agreed[name] += result.same_top1 + result.near_ties
            if (expected := batch.expected.get(name)) is not None and expected.size:
                self.values[name] += expected.size
                self.lowest[name] = min(self.lowest.get(name, np.inf), float(expected.min()))
                self.highest[name] = max(self.highest.get(name, -np.inf), float(expected.max()))


def _stored_precision(dtype: np.dtype) -> frozenset[str]:
    """Returns the precision that an output was saved in, which bounds its accuracy. NumPy saves bfloat16 as `V2`."""
    return frozenset(["bf16" if dtype.kind == "V" else "fp16" if dtype == "float16" else "fp32"])


def _trusted(network: Network) -> dict[str, Spec]:
    """Returns the results of the ops that have no reference."""
    return {name: network.tensors[name] for n in network.nodes if not n.op.has_reference for name in n.result_names}


def _unaffected(network: Network) -> Network:
    """Returns the part that does not depend on an op with no reference."""
    tainted = network.downstream(_trusted(network))
    return network.yielding({name: spec for name, spec in network.outputs.items() if name not in tainted})


def _place(case: Case) -> str:
    return case.label + "".join(f", {dim} = {value}" for dim, value in case.dims.items())


def _worst(results: Mapping[str, Comparison]) -> tuple[str, Comparison] | None:
    failed = [(name, result) for name, result in results.items() if result.failure]
    return max(failed, key=lambda item: item[1].excess, default=None)


def _entry(case: Case, results: Mapping[str, Comparison]) -> CheckedCase:
    return CheckedCase(case.label, case.dims, {name: one.dump() for name, one in results.items()})


class Verifier:
    """Verifies a compiled network, or a form of it with some ops raised. Both are held to the original's limits.

    On a GPU, the reference is given the engine's results for any op that has none, so later ops are still checked.
    """

    def __init__(self, compiled: Compiled) -> None:
        self.validated, self.settings = compiled.validated, compiled.validated.config.settings.verify
        self.on_gpu = isinstance(compiled.gpu, Gpu)
        self.subject = "the engine" if self.on_gpu else "the simulated network"
        self._fed = feeding_precisions(compiled.network)
        self.judge = Judge(self._checkable(compiled.validated.network), limits_for(compiled.network, self.settings))

    def _checkable(self, network: Network) -> Network:
        return network if self.on_gpu else _unaffected(network)

    def simulation(self, compiled: Compiled, source: Network) -> CpuModel:
        """Returns `source` as the back end would lower it, on the CPU. It gives all that the judge compares."""
        source = source.yielding({**self.judge.choices, **self.judge.network.outputs})
        return CpuModel(calibrated(self.validated, self._lower(compiled, source))[0])

    def _lower(self, compiled: Compiled, source: Network) -> Network:
        return lowered_for(replace(self.validated, network=source), compiled.backend)

    def _runner(self, compiled: Compiled, bundle: Bundle) -> Run:
        """Returns a function that computes the padded outputs, and also the inner tensors that the reference needs."""
        source = compiled.validated.network
        if not self.on_gpu:
            model = self.simulation(compiled, source)
            return lambda dims, inputs: self.judge.on_cpu(model, dims, inputs)
        inner = {**_trusted(self.judge.network), **self.judge.choices}
        inner = {name: spec for name, spec in inner.items() if name not in source.outputs}
        # With the same outputs it is fused as the engine is, so it rounds alike and makes the same choices.
        engines = [start_engine(compiled.variant(source.yielding({**inner, **source.outputs})))] if inner else []
        engines.append(Engine(bundle, trims=False))
        return lambda dims, inputs: {name: array for engine in engines for name, array in engine(**inputs).items()}

    def _cases(self, samples: Samples) -> Iterator[Case]:
        domain = self.judge.network.domain
        yield from verification_cases(domain, self.settings.seed)
        while samples.unused():
            yield next(domain.cases(["opt"]))

    def check(self, compiled: Compiled, bundle: Bundle) -> Verification | Miss:
        """Returns the report's `verification`, or how the engine failed.

        Raises VerificationError if the reference says nothing about any engine.
        """
        samples, cases = self.validated.samples(), list[CheckedCase]()
        if self.judge.network.outputs:
            run = self._runner(compiled, bundle)
            if miss := self._against_recorded(run, cases) or self._against_reference(compiled, run, samples, cases):
                return miss
        limits = [self.judge.limits[name] for name in self.validated.network.outputs]
        return Verification(
            mode="gpu" if self.on_gpu else "simulated",
            device=compiled.gpu.name if isinstance(compiled.gpu, Gpu) else "CPU",
            data="seeded values" if samples.data is None else samples.data.name,
            reference=self.judge.label,
            limits=asdict(max(limits, key=lambda one: one.relative_error)),
            cases=cases,
            unverified_ops=[node.name for node in self.validated.network.nodes if not node.op.has_reference],
        )

    def _batch(self, case: Case, inputs: Arrays, found: Arrays) -> Batch:
        batch = self.judge.batch(case.dims, {**inputs, **{name: found[name] for name in _trusted(self.judge.network)}})
        for name, expected in batch.expected.items():
            if expected.dtype.kind == "f" and (count := np.count_nonzero(np.isnan(expected))):
                raise VerificationError(
                    f"the float32 reference, from {self.judge.label}, itself gives {count} NaN in '{name}' "
                    f"({_place(case)}), so no engine can be verified on these inputs. {REAL_DATA}"
                )
        return batch

    def _against_reference(
        self, compiled: Compiled, run: Run, samples: Samples, cases: list[CheckedCase]
    ) -> Miss | None:
        """Compares every case with the reference, and returns the first miss. Passing cases are added to `cases`."""
        kernels, totals = self._kernel_check(compiled), _Totals()
        with progress("verifying") as advance:
            for case in self._cases(samples):
                inputs = samples.draw(case.dims)
                found = run(case.dims, inputs)
                batch = self._batch(case, inputs, found)
                for node, result in kernels(case.dims, inputs) if kernels else ():
                    if result.failure:
                        subject = f"the kernel of op {node.name} ({node.op.op}, {node.precision})"
                        message = f"{subject} differs from its reference ({_place(case)}): {result.failure}"
                        return Miss(message, op=node.name)
                results = self.judge.compare(batch, found, rank=bool(samples.data))
                if miss := self._miss(case, results, batch, "the float32 reference"):
                    return miss
                totals.add(batch, results)
                cases.append(_entry(case, results))
                advance()
        self._require_variation(totals)
        return self._missed_top1(totals, "the reference's")

    def _kernel_check(self, compiled: Compiled) -> KernelCheck | None:
        if not self.on_gpu:
            return None
        lower = functools.partial(self._lower, compiled)
        return KernelCheck(
            compiled.validated.network, lower, lambda part: start_engine(compiled.variant(part)), self.settings
        )

    def _miss(self, case: Case, results: Mapping[str, Comparison], batch: Batch, rival: str) -> Miss | None:
        if not (worst := _worst(results)):
            return None
        name, result = worst
        message = f"{self.subject} differs from {rival} in '{name}' ({_place(case)}): {result.failure}"
        return Miss(message, result.excess, batch, slot=result.worst_slot)

    def _missed_top1(self, totals: _Totals, whose: str) -> Miss | None:
        for name, rows in totals.ranked.items():
            if totals.agreed[name] < (limit := self.judge.limits[name].top1) * rows:
                message = f"{self.subject} has {whose} top-1 in '{name}' on {totals.agreed[name]} of {rows} samples"
                return Miss(f"{message}, and the limit is {limit:.1%}")
        return None

    def _require_variation(self, totals: _Totals) -> None:
        """Raises VerificationError if an output never varies, as an engine that ignores its inputs would pass too."""
        network = self.judge.network
        for name in sorted(network.trimmed.keys() & network.outputs.keys() - totals.lowest.keys()):
            raise VerificationError(
                f"'{name}' is empty in the float32 reference, at every shape, which proves nothing about an engine. "
                f"{REAL_DATA}"
            )
        chosen = network.downstream(self.judge.choices)
        for name in totals.lowest.keys() & network.downstream(network.inputs):
            low, high, floating = totals.lowest[name], totals.highest[name], network.outputs[name].floating
            if name in chosen and not (floating and low == 0):  # the same choice may well be made every time
                continue
            if low == high and (low == 0 or (floating and totals.values[name] >= LEAST_VALUES)):
                raise VerificationError(
                    f"every value of '{name}' in the float32 reference is {low:g}, at every shape, which proves "
                    f"nothing about an engine. {REAL_DATA}"
                )

    def _against_recorded(self, run: Run, cases: list[CheckedCase]) -> Miss | None:
        """Compares the engine with the outputs in `verify.data`, and adds each batch that passes to `cases`."""
        if not (recorded := self.validated.recorded()):
            return None
        rival, totals = f"the outputs in {recorded.archive.path.name}", _Totals()
        outputs = self.judge.network.outputs
        limits = {
            name: limits_of(self._fed[name] | _stored_precision(dtype), outputs[name].dtype, self.settings)
            for name, dtype in recorded.dtypes.items()
            if name in outputs
        }
        case = Case("your outputs", recorded.dims)
        with progress("verifying on your outputs") as advance:
            for inputs, expected in recorded.batches(self.settings.max_samples):
                found = run(case.dims, inputs)
                trimmed = self.judge.signature.trim(case.dims, found)
                results = {name: compare(trimmed[name], expected[name], limits[name], rank=True) for name in limits}
                if _worst(results):
                    batch = self._batch(case, inputs, found)
                    if worst := _worst({n: compare(batch.expected[n], expected[n], limits[n]) for n in limits}):
                        return Miss(
                            f"even in float32, {self.judge.label} and {rival} differ in '{worst[0]}': "
                            f"{worst[1].failure}.\nSo the two are not the same model. Check the ops, their attributes "
                            "and the weights, and that the outputs were computed in eval mode from these very inputs",
                            mendable=False,
                        )
                    if self.judge.selections:  # the reference agrees with them, and can tell a tie from an error
                        results = self.judge.compare(batch, found, rank=True)
                    if miss := self._miss(case, results, batch, rival):
                        return miss
                totals.add(Batch(case.dims, inputs, expected), results)
                cases.append(_entry(case, results))
                advance()
        return self._missed_top1(totals, "your outputs'")

    def error(self, compiled: Compiled, miss: Miss) -> VerificationError:
        """Returns the error for a miss, which names the first op that diverges."""
        if miss.batch is None:
            return VerificationError(miss.message)

        def start(network: Network) -> Runner:
            if self.on_gpu:
                return start_engine(compiled, network)
            return CpuModel(calibrated(self.validated, network)[0])

        source, lowered = self.judge.network, self._checkable(compiled.network)
        # On a GPU the fault may depend on the size of the batch.
        batch = miss.batch if self.on_gpu else self.judge.piece_of(miss.batch, miss.slot)
        limits = limits_for(lowered, self.settings)
        try:
            with progress("looking for the first op that diverges"):
                cause = wrong_import(source, batch.inputs, batch.expected, limits) or first_divergence(
                    source, lowered, start, batch, limits
                )
        except PipelineError as error:
            cause = f"The search for the first op that diverges failed too: {error}"
        return VerificationError(f"{miss.message}.\n{cause or 'No op diverges when each result is read out.'}")

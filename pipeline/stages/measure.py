"""Settles `impl: auto` on standard TensorRT by building with and without each family of plugins.

A family is the ops that one kernel would run, so that those which pay only when fused are switched together. The
search tries the default, every plugin and none, and then turns each family on and off in the best so far.
"""

import contextlib
import json
import statistics
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import replace
from pathlib import Path

from pipeline.backends.tensorrt import TensorRT
from pipeline.base.errors import PipelineError, VerificationError
from pipeline.base.files import cache_dir, digest, write_json
from pipeline.base.logging import note
from pipeline.base.targets import Target
from pipeline.bundle.bundle import Bundle
from pipeline.bundle.manifest import ImplSearch, ImplTrial
from pipeline.bundle.records import Record, dump, load
from pipeline.bundle.report import Verification
from pipeline.compiler.scratch import scratch_folder
from pipeline.ir.network import Network
from pipeline.passes.lowering import lower
from pipeline.runtime.engine import Engine
from pipeline.stages.build import build_bundle, fingerprint
from pipeline.stages.compile import Compiled
from pipeline.stages.validate import Validated
from pipeline.stages.verify import verification_key, verifier_for

GAIN = 0.98
"""A candidate must take less than this share of the best time so far, or it may only be noise."""

Trial = Callable[[Set[str], float], float]
"""A trial takes the ops to run as plugins and the time to beat, and returns milliseconds.

It raises PipelineError if the engine cannot be built, or if it beats the time but does not verify.
"""


def _open_ops(network: Network) -> set[str]:
    """Returns the ops that are left to `auto`, and have both forms."""
    return {
        node.name
        for node in network.nodes
        if node.impl == "auto"
        and node.op.has_native
        and network.has_kernel(node)
        and not TensorRT().cannot_plug_in(network, node)
    }


def with_plugins(network: Network, plugins: Set[str]) -> Network:
    """Returns the network with these open ops as plugins, and the others native."""
    impls = {name: "plugin" if name in plugins else "native" for name in _open_ops(network)}
    return replace(network, nodes=[replace(node, impl=impls.get(node.name, node.impl)) for node in network.nodes])


def families_of(network: Network, target: Target, fusion: bool) -> dict[str, frozenset[str]]:
    """Returns the open ops, by the kernel that would run them."""
    ops, families = _open_ops(network), dict[str, set[str]]()
    for node in lower(with_plugins(network, ops), TensorRT.capabilities, target, fusion).nodes:
        if members := ops.intersection(node.covers):
            families.setdefault(node.kind, set()).update(members)
    return {kind: frozenset(members) for kind, members in families.items()}


def search(families: Mapping[str, frozenset[str]], default: frozenset[str], trial: Trial) -> ImplSearch:
    """Returns the fastest set of plugins that verifies, with a record of every trial."""
    best, best_ms, kept = default, float("inf"), None
    trials: dict[frozenset[str], ImplTrial] = {}

    def candidates() -> Iterator[tuple[str, frozenset[str]]]:
        yield "the default", default
        yield "every plugin", frozenset[str]().union(*families.values())
        yield "no plugins", frozenset()
        for kind, members in families.items():
            yield f"with {kind}", best | members
            yield f"without {kind}", best - members

    for label, plugins in candidates():
        if plugins in trials:
            continue
        used = {
            kind: "plugin" if members <= plugins else "mixed" if members & plugins else "native"
            for kind, members in families.items()
        }
        ms = None
        try:
            ms = trial(plugins, best_ms * GAIN)
        except PipelineError as error:
            outcome = f"failed: {' '.join(str(error).split())[:400]}"
        else:
            if ms < best_ms * GAIN:
                outcome = f"{ms:.3g} ms and verified" + (f", against {best_ms:.3g} ms" if kept else "")
                best, best_ms, kept = plugins, ms, label
            else:
                outcome = f"{ms:.3g} ms, which is not {1 - GAIN:.0%} less than {best_ms:.3g} ms"
        trials[plugins] = ImplTrial(label, used, ms, outcome)
        note("measure", f"{label}: {outcome}")
    return ImplSearch(sorted(best), kept, list(trials.values()))


def latency(validated: Validated, bundle: Bundle) -> float:
    """Returns the geometric mean over the profiles of the median at the opt shapes."""
    engine, samples, settings = Engine(bundle), validated.samples(), validated.config.settings.profile
    return statistics.geometric_mean(
        statistics.median(engine.time(samples.draw(case.dims), settings.warmup, settings.runs).milliseconds)
        for case in validated.network.domain.cases(["opt"])
    )


def try_engine(compiled: Compiled, to_beat: float) -> float:
    """Builds an engine and returns its latency in ms. It is verified only if it is faster than `to_beat`."""
    with scratch_folder() as folder:
        bundle = build_bundle(compiled, folder)
        if (ms := latency(compiled.validated, bundle)) < to_beat:
            outcome = verifier_for(compiled).check(compiled, bundle)
            if not isinstance(outcome, Verification):
                raise VerificationError(outcome.message)
        return ms


def read_cached(kind: type[Record], path: Path) -> Record | None:
    """Returns the record that `write_cached` stored, or None if it is missing or damaged."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        stored, checksum = json.loads(path.read_bytes())
        return load(kind, stored) if checksum == digest(stored) else None
    return None


def write_cached(path: Path, record: object) -> None:
    write_json(path, [dump(record), digest(dump(record))])


def settle(compiled: Compiled) -> Compiled:
    """Returns, with `builder.measure`, the fastest form of the network that verifies. The search is cached."""
    source, settings = compiled.validated.network, compiled.validated.config.settings
    if not settings.builder.measure:
        return compiled
    if len(compiled.backend.capabilities.implementations) == 1:
        note("measure", f"nothing to measure: each op has one form on {compiled.backend.name}")
        return compiled
    if not (families := families_of(source, compiled.target, settings.builder.fuse)):
        note("measure", "nothing to measure: no op with two forms is left to impl: auto")
        return compiled
    key = digest(fingerprint(compiled), verification_key(compiled), settings.profile)
    path = cache_dir("impl") / f"{key[:32]}.json"
    if not (found := read_cached(ImplSearch, path)):
        as_plugins = {name for node in compiled.network.nodes if node.impl == "plugin" for name in node.covers}
        found = search(
            families,
            frozenset(as_plugins & _open_ops(source)),
            lambda plugins, to_beat: try_engine(compiled.variant(with_plugins(source, plugins)), to_beat),
        )
        write_cached(path, found)
    note("measure", f"kept {found.kept}" if found.kept else "no candidate verified, so the default stays")
    return replace(compiled.variant(with_plugins(source, set(found.plugins))), impl_search=found)

"""Brings the stored files of earlier releases to the present format, in memory. Each file has its own version."""

from collections.abc import Callable
from typing import Any

FORMAT_VERSION = 2
Stored = dict[str, Any]


def _manifest_1(manifest: Stored) -> None:
    manifest.setdefault("impl_search", None)


def _plan_1(plan: Stored) -> None:
    """Gives each weight its type, and each tactic the name that a library with no names has for it."""
    specs = {
        name: spec
        for step in plan["steps"]
        for name, spec in zip(step["tensors"], filter(None, step["plugin"]["inputs"]), strict=False)
    }
    offsets = plan["weights"]
    plan["weights"] = [
        {"name": name, "spec": specs[name], "offset": offsets[name]} for name in offsets if name in specs
    ]
    for entry in plan["tuned"]:
        entry["tactics"] = {op: str(index) for op, index in entry["tactics"].items() if index}


def _report_1(report: Stored) -> None:
    """Gives each output the limit that all of them shared."""
    verification = report.get("verification") or {}
    for case in verification.get("cases", ()):
        for result in case["outputs"].values():
            result.setdefault("limit", verification["limits"]["relative_error"])


_STEPS: dict[str, dict[int, Callable[[Stored], None]]] = {
    "manifest": {1: _manifest_1},
    "plan": {1: _plan_1},
    "report": {1: _report_1},
}


def migrated(kind: str, stored: Stored) -> Stored:
    """Returns `stored`, changed in place. Plans and reports of version 1 do not state their version."""
    while step := _STEPS[kind].get(stored.setdefault("format_version", 1)):
        step(stored)
        stored["format_version"] += 1
    return stored

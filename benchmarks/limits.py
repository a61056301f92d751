"""Time and memory of `validate`, on large configs and on those that it must refuse: python -m benchmarks.limits"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

ENDS = "inputs: {x: {shape: [4]}}\noutputs: [y]\n"


def flat(ops: int) -> str:
    entries = (f"  - {{name: o{i}, op: softmax, attrs: {{axis: 0}}}}\n" for i in range(ops - 1))
    return ENDS + "ops:\n" + "".join(entries) + "  - {name: y, op: relu}\n"


def nested(levels: int, repeat: int, param: str = "0", leaf: str = "{name: a, op: relu}") -> str:
    """Returns a config that has `repeat ** levels` ops."""
    uses = (f"{{name: a, block: b{i}, repeat: {repeat}, params: {{p: {param}}}}}" for i in range(levels))
    blocks = (f"  b{i}: {{params: {{p: 0}}, ops: [{entry}]}}\n" for i, entry in enumerate([leaf, *uses]))
    return ENDS + "blocks:\n" + "".join(blocks) + f"ops: [{{name: y, block: b{levels}}}]\n"


def with_params(*lines: str) -> str:
    return "params:\n" + "".join(f"  {line}\n" for line in lines) + flat(1)


def chain(first: str, step: str, length: int) -> str:
    """Each param is `step`, with the one before in place of @."""
    return with_params(
        f"a0: &a0 {first}", *(f"a{i + 1}: &a{i + 1} " + step.replace("@", f"a{i}") for i in range(length))
    )


LARGE: dict[str, Callable[[int], str]] = {"flat": flat, "repeated": lambda ops: nested(1, ops, "$(i)")}
# Each with what its refusal says.
REFUSED: dict[str, tuple[Callable[[], str], str]] = {
    "alias bomb": (lambda: chain("[1]", "[*@, *@, *@, *@]", 30), "more than 1,000,000 values"),
    "alias bomb of text": (lambda: chain("a" * 4_000_000, "[*@, *@]", 15), "more than 1,000,000 values"),
    "merge bomb": (lambda: chain("{k: 1}", "{<<: [*@, *@]}", 18), "more than 1,000,000 values"),
    "param bomb": (lambda: chain("[1, 1]", "[$(@), $(@)]", 30), "more than 1,000,000 values"),
    "text bomb": (lambda: chain("xx", "$(@)$(@)", 60), "grows past 2000 characters"),
    "deep mapping": (lambda: "a: " + "{a: " * 1_000_000, "nested more than 40"),
    "deep list": (lambda: "- " * 3_000_000, "nested more than 40"),
    "long list": (lambda: with_params("a: [" + "[]," * 2_500_000 + "]"), "more than 250,000 values"),
    "long key": (lambda: with_params("? " + "k" * 2_000_000, ": [" + "1," * 20_000 + "]"), "cannot be used"),
    "large file": (lambda: "#" * (9 << 20), "at most 8 MiB"),
    "duplicate keys": (lambda: "a: 1\n" * 400_000, "the first 100 mistakes"),
    "huge repeat": (lambda: nested(1, 10**12), "more than 50,000 ops"),
    "nested repeats": (lambda: nested(15, 3), "more than 50,000 ops"),
    "nested repeats that differ": (lambda: nested(10, 10, "$(i)"), "more than 50,000 ops"),
    "repeated expression": (
        lambda: nested(1, 49_000, leaf="{name: a, op: relu, when: '$(max(" + "1," * 900 + "1) > 0)'}"),
        "more than 1,000,000 values",
    ),
    "tower of powers": (lambda: with_params("a: $(9 ** 9 ** 9 ** 9)"), "an exponent must be"),
    "growing number": (lambda: chain("3", "$(@ * @)", 10), "does not fit in 64 bits"),
    "long expression": (lambda: with_params("a: $(" + "1+" * 3_000_000 + "1)"), "longer than 2000 characters"),
    "deep expression": (lambda: with_params("a: $(" + "-" * 900 + "1)"), "nests more than 100"),
}


def measure(label: str, path: Path) -> None:
    """Measures the whole command, with Python's start."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "pipeline", "validate", str(path)]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    seconds, code = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
    print(f"{label:28}{code:>5}{seconds:>8.2f}{usage.ru_utime + usage.ru_stime:>8.2f}{usage.ru_maxrss / 1024:>6.0f}")


def main() -> None:
    print(f"{'config':28}{'exit':>5}{'wall s':>8}{'CPU s':>8}{'MiB':>6}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case.yaml")
        for label, make in LARGE.items():
            for ops in (1, 1_000, 10_000):
                path.write_text(make(ops))
                measure(f"{label}, {ops:,} ops", path)
        for label, (text, _) in REFUSED.items():
            path.write_text(text())
            measure(label, path)


if __name__ == "__main__":
    main()

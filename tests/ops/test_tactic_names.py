"""The names that a plugin library gives its tactics."""

import ctypes

import pytest

from pipeline.base.targets import DEFAULT_TARGET
from pipeline.compiler.cache import PluginCache
from pipeline.compiler.toolchain import find_toolchain
from pipeline.compiler.units import unit_of
from pipeline.ir.op import Kernel
from pipeline.runtime.plugins import _RawCall, load_library

LISTED = """
#include "common/tactics.cuh"
std::vector<Alternative> tactics(const Call&) { return {{"wide"}, {"narrow"}}; }
"""


@pytest.mark.parametrize(
    ("hook", "names"),
    [("", []), ("int tactics(const Call&) { return 2; }", [b"1", b"2"]), (LISTED, [b"wide", b"narrow"])],
    ids=["none", "counted", "listed"],
)
def test_each_tactic_has_a_name_and_no_other_index_has(tmp_path, hook, names):
    (source := tmp_path / "kernel.cu").write_text(f"{hook}\nvoid launch(const Call&) {{}}\n")
    unit = unit_of(Kernel(source, operands={}, results=()))
    library = load_library(PluginCache(find_toolchain(), DEFAULT_TARGET).get(unit).path, ())
    attrs = ctypes.c_char()
    calls = [_RawCall(attrs=ctypes.addressof(attrs), tactic=tactic) for tactic in range(-1, len(names) + 2)]
    assert [library.plugin_tactic_name(ctypes.byref(call)) for call in calls] == [None, b"default", *names, None]

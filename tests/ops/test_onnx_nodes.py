"""The installed onnx package's own tests of single nodes, for each op that has a kernel and the types that we have."""

import functools
import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest

import pipeline
from pipeline.base.dtypes import DTYPES
from pipeline.ops.coverage import onnx_ops_with_kernels
from tests.harness import launch_plugins, write_config

LEFT_OUT = {
    "training|dropout.*mask": "only inference is imported",
    "^test_(range|constantofshape)": "their operands must follow from the dims, as in test_generated.py",
    "bitshift.*_int": "ONNX allowed signed types only after opset 22",
    "resize_downsample_scales_.*_align_corners": "before onnx 1.24, their values disagree with ONNX Runtime's",
    "conv.*3d": "convolutions have kernels for one and two spatial axes",
    "averagepool.*large.*pad_is_1_ceil_mode_is_True": "unlike ONNX Runtime, it counts cells past the padding",
}
"""Tests whose names match these are left out, each for its reason. So are those with an empty input."""


@functools.cache
def cases_by_op():
    from onnx.backend.test.case.node import collect_testcases

    found = defaultdict(list)
    with warnings.catch_warnings(action="ignore"):
        for case in collect_testcases():
            graph = case.model.graph
            types = {value.type.tensor_type.elem_type for value in [*graph.input, *graph.output]}
            ours = types <= {traits.onnx for traits in DTYPES.values()}
            single = len(graph.node) == 1 and "_expanded" not in case.name
            if ours and single and all(as_array(value).size for value in case.data_sets[0][0]):
                found[graph.node[0].op_type].append(case)
    return found


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def configure(case, folder):
    """Returns a config, its inputs and its signature. The last inputs become constants, if a shape needs that."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, (opset,) = model.graph, model.opset_import
    opset.version = max(opset.version, 7)  # an op that has never changed is tested in its first opset
    inputs = {value.name: as_array(array) for value, array in zip(graph.input, case.data_sets[0][0], strict=True)}
    settings = {"onnx": "model.onnx", "backend": "cuda", "builder": {"tune": False}}
    while True:
        onnx.save(model, folder / "model.onnx")
        try:
            return (config := write_config(folder, settings)), inputs, pipeline.validate(config).network.signature
        except pipeline.ConfigError:
            if len(inputs) <= 1:
                raise
        graph.initializer.append(onnx.numpy_helper.from_array(inputs.pop(name := graph.input.pop().name), name))


def check(case, folder):
    config, inputs, signature = configure(case, folder)
    for padded in launch_plugins(config, inputs):
        outputs = signature.trim({}, dict(zip(signature.outputs, padded, strict=True))).values()
        for found, expected in zip(outputs, map(as_array, case.data_sets[0][1]), strict=True):
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            if found.dtype.kind in "iub":
                np.testing.assert_array_equal(found, expected)
            else:  # the expected values are rounded at every step, and ours only at the end
                loose = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}[found.dtype.name]
                np.testing.assert_allclose(found.astype(float), expected.astype(float), max(case.rtol, loose), loose)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [*onnx_ops_with_kernels(), "Attention", "RMSNormalization"])
def test_every_case_of_an_op(tmp_path, op):
    cases = [case for case in cases_by_op()[op] if not re.search("|".join(LEFT_OUT), case.name)]
    if not cases:
        pytest.skip(f"onnx has no test of {op} in our types")
    failures = []
    for case in cases:
        try:
            check(case, tmp_path)
        except (AssertionError, pipeline.PipelineError) as error:
            failures.append(f"{case.name}: {error}")
    assert not failures, "\n".join(failures)

"""Tensors of more than 2^31 elements, made and checked on the GPU."""

import pytest
import torch
from torchvision.ops import deform_conv2d

import pipeline
from pipeline.stages.build import start_engine
from tests.harness import noise, one_op

pytestmark = [pytest.mark.gpu, pytest.mark.large]
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "int8": torch.int8}


@pytest.fixture(autouse=True)
def room():
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def run(folder, op, precision, shapes, attrs, weights=None, outputs=1):
    inputs = [torch.empty(shape, dtype=DTYPES[precision], device="cuda").random_(-3, 4) for shape in shapes]
    declared = {f"x{index}": shape for index, shape in enumerate(shapes)}
    model = one_op(op, [noise((1,), precision)] * len(shapes), attrs, weights, precision, outputs, shapes=declared)
    engine = start_engine(
        pipeline.compile(model.write(folder, backend="cuda", calibration={}, builder={"tune": False}))
    )
    results = engine(**dict(zip(declared, inputs, strict=True)))
    return inputs, [torch.from_dlpack(result) for result in results.values()]


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_split(tmp_path, precision):
    (x,), parts = run(
        tmp_path, "split", precision, [(2**21 + 5, 1031)], {"axis": 1, "sections": [1, 1027, 3]}, outputs=3
    )
    assert all(map(torch.equal, parts, x.split([1, 1027, 3], 1)))


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_reverse_roll(tmp_path, precision):
    attrs = {"window_size": 8, "input_resolution": 64, "shift_size": -3}
    (x,), (y,) = run(tmp_path, "reverse_roll", precision, [(64 * 4100, 64, 129)], attrs)
    assert torch.equal(
        y.view(-1, 64, 64, 129),
        x.view(-1, 8, 8, 8, 8, 129).transpose(2, 3).reshape(-1, 64, 64, 129).roll((-3, -3), (1, 2)),
    )


@pytest.mark.parametrize(("precision", "attrs"), [("fp16", {}), ("int8", {"scale_x": 1, "scale_y": 1, "scale_out": 1})])
def test_matmul(tmp_path, precision, attrs):
    (x, y), (z,) = run(tmp_path, "matmul", precision, [(2**20 + 77, 32), (2064, 32)], {"transpose_y": True, **attrs})
    for rows in (slice(0, 500), slice(-500, None)):
        exact = x[rows].float() @ y.float().T
        assert torch.equal(z[rows].float(), exact.clamp(-128, 127) if precision == "int8" else exact)


def test_deformable_conv(tmp_path):
    weight = noise((8, 64, 1, 1), "fp16")
    shapes = [(2100, 64, 128, 128), (2100, 2, 128, 128)]
    (x, offset), (y,) = run(tmp_path, "deformable_conv", "fp16", shapes, {}, {"filter": weight})
    expected = deform_conv2d(x[-2:].double(), offset[-2:].double(), torch.from_numpy(weight).cuda().double())
    assert (y[-2:] - expected).norm() / expected.norm() < 2e-3


def test_generated_kernels(tmp_path):
    (x,), (y,) = run(tmp_path, "Slice", "int8", [(2**21 + 5, 1031)], {"starts": [3], "ends": [1030], "axes": [1]})
    assert torch.equal(y, x[:, 3:1030])
    (x,), (y,) = run(tmp_path, "ReduceMin", "fp16", [(2**21 + 5, 1032)], {"axes": [1], "keepdims": 0})
    assert torch.equal(y, x.amin(1))

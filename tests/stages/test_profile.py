import pytest

import pipeline
from pipeline.ir.sweep import sweep_of
from pipeline.runtime.gpu import find_gpu
from pipeline.runtime.tensorrt import by_op
from pipeline.stages.profile import stage_of
from tests.harness import Model, cli, dynamic, noise, one_op

NAMES = ["exact", "coarse", "after"]


@pytest.fixture
def config(tmp_path):
    return one_op("gelu", [noise((2, 8))]).write(tmp_path, backend="cuda", params={"note": "<script>alert(1)</script>"})


@pytest.mark.skipif(not isinstance(find_gpu(), str), reason="this machine has a GPU")
def test_with_no_gpu_nothing_is_timed(config, tmp_path):
    done = cli("engine", config, cwd=tmp_path)
    assert done.returncode == 0 and "not run: profile (no GPU" in done.stdout and "simulated" in done.stdout
    page = (tmp_path / "build/model/report.html").read_text()
    assert "median" not in done.stdout + page and "<script>" not in page
    assert cli("profile", config, cwd=tmp_path).returncode == 3


@pytest.mark.gpu
def test_the_table_and_the_page_show_latency(config, tmp_path):
    done = cli("profile", config, cwd=tmp_path)
    assert done.returncode == 0 and "Latency: cuda on" in done.stdout and "not run" not in done.stdout
    assert "p99 ms" in (tmp_path / "build/model/report.html").read_text()


def test_tensorrt_layers_are_charged_to_ops():
    layers = {"a.fc|MatMul_3 + a.act|Gelu_5": 1.0, "PWN(a.fc|Add_4)": 0.5, "__myl_Tra_0": 2.0}
    assert by_op(layers, ["a.fc", "a.act"]) == {"a.fc": 1.5, "__myl_Tra_0": 2.0}


def sweep(folder, shape, **settings):
    model = one_op("gelu", [noise((2, 8))], shapes={"x0": shape})
    return sweep_of(pipeline.validate(model.write(folder, **settings)).network)


@pytest.mark.parametrize(
    ("span", "sizes"),
    [
        ((1, 6, 20), [1, 2, 4, 6, 8, 16, 20]),
        ((3, 3, 30, 3), [3, 6, 12, 24, 30]),
        ((1, 1, 2**20), [1, *(2**power for power in range(1, 20, 2)), 2**20]),
        ((4, 4, 4), []),
    ],
)
def test_the_sweep_doubles_the_batch_inside_its_range(tmp_path, span, sizes):
    assert sweep(tmp_path, ["n", 8], **dynamic(n=span)) == [{"n": size} for size in sizes]


def test_the_sweep_holds_other_dims_at_opt_and_skips_profiles_that_cannot(tmp_path):
    profiles = [{"batch": 1}, {"batch": {"min": 7, "opt": 8, "max": 9}}, {"batch": 50, "length": 99}]
    found = sweep(tmp_path, ["batch", "length"], profiles=profiles, **dynamic(length=(1, 5, 10)))
    assert found == [{"batch": batch, "length": 5} for batch in (1, 7, 8, 9)]
    assert sweep(tmp_path, [2, "length"], **dynamic(length=(1, 5, 10))) == []


def test_ops_fall_into_stages_by_name():
    stages = {"layers.2.blocks.11.mlp.fc1": "layers.2", "encoder.layer.10.fc": "encoder.layer.10", "head.fc": "head"}
    assert {name: stage_of(name) for name in stages} == stages and stage_of("fc1") == "fc1"


@pytest.mark.parametrize("where", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_error_by_op_shows_where_error_enters(tmp_path, where):
    ops = [{"name": name, "op": "gelu", "precision": "bf16" if name == "coarse" else "fp32"} for name in NAMES]
    model = Model(ops, {"x": noise((2, 64))}, shapes={"x": ["batch", 64]}, extra=dynamic(batch=(1, 3, 9)))
    report = pipeline.build(model.write(tmp_path, backend="cuda", builder={"fuse": False}), out=tmp_path / "out").report
    trace = report.error_by_op
    errors = {op.name: op.relative_error for op in trace.ops}
    assert list(errors) == NAMES and errors["exact"] < 1e-5 < 5e-4 < min(errors["coarse"], errors["after"]) < 0.02
    assert trace.dims == {"batch": 1} and trace.mode == report.verified
    if where == "gpu":
        assert [point.batch for point in report.profile.sweep] == [1, 2, 3, 4, 8, 9]
        assert {op.stage for op in report.profile.ops} == set(NAMES)

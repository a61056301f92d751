import pytest

from pipeline.runtime.gpu import find_gpu
from pipeline.runtime.tensorrt import by_op
from tests.harness import cli, noise, one_op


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

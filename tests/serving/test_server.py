"""Exported models on a real Triton server. With no GPU, the CPU simulation takes the place of the engine."""

import contextlib
import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pipeline
from pipeline.base.dtypes import DTYPES
from pipeline.runtime.gpu import find_gpu
from pipeline.serving.triton import export_triton
from tests.harness import Model, dynamic, error_of, noise
from tests.serving.server import Refused, Unavailable, serving
from tests.swin import small_swin

pytestmark = pytest.mark.filterwarnings("ignore::pipeline.runtime.engine.UnverifiedWarning")
LARGEST = 8

# This is appended to the exported runtime's engine.py. The simulation is not exported, so it comes from the checkout.
SIMULATED_ENGINE = """
import sys
import pipeline

sys.path += {path!r}
pipeline.__path__ += {package!r}


class Engine:
    def __init__(self, bundle, device):
        from pipeline.accuracy.cpu import CpuModel

        self.signature = bundle.manifest
        self.model = CpuModel(pipeline.validate({config!r}).network)

    def __call__(self, **inputs):
        from pipeline.base.dtypes import numpy_dtype

        for name, array in inputs.items():
            self.signature.check_dtype(name, array.dtype.name)
        dims, _ = self.signature.match([array.shape for array in inputs.values()])
        outputs = self.signature.trim(dims, self.model(**inputs))
        return {{name: outputs[name].astype(numpy_dtype(spec.dtype)) for name, spec in self.signature.results.items()}}
"""


def edit_config(model, old, new):
    text = (model / "config.pbtxt").read_text()
    assert old in text
    (model / "config.pbtxt").write_text(text.replace(old, new))


def simulate(model, config):
    edit_config(model, "KIND_GPU", "KIND_CPU")
    with (model / "1/pipeline/runtime/engine.py").open("a") as file:
        file.write(SIMULATED_ENGINE.format(path=sys.path, package=pipeline.__path__, config=str(config)))


def export(config, repository, name, simulated=False, **options):
    bundle = pipeline.build(config, {"backend": "cuda"}, config.parent / "bundle", check=False)
    model = export_triton(bundle, repository, name, **options).model
    if simulated:
        simulate(model, config)
    return model


@contextlib.contextmanager
def served(repository):
    try:
        with serving(repository) as server:
            yield server
    except Unavailable as reason:
        pytest.skip(str(reason))


def every_dtype(rows, columns=3, seed=0):
    """Makes the inputs of the model `dtypes`. One has no axis but the batch, to which Triton's clients add one."""
    inputs = {dtype: noise((rows, columns, 5), dtype, seed) for dtype in DTYPES if dtype != "bool"}
    return inputs | {"bool": noise((rows, columns, 5), seed=seed) > 0, "label": noise((rows, 1), "int64", seed)}


def dtypes_config(folder):
    """The model flattens each input, so every bit of its outputs is known."""
    shapes = {dtype: ["n", "m", 5] for dtype in DTYPES} | {"label": ["n"]}
    ops = [
        {"name": f"flat_{name}", "op": "reshape", "inputs": [name], "attrs": {"shape": ["n", -1][: len(shape)]}}
        for name, shape in shapes.items()
    ]
    inputs = every_dtype(2)
    outputs = [{"name": f"flat_{name}", "dtype": array.dtype.name} for name, array in inputs.items()]
    extra = dynamic(n=(1, 2, LARGEST), m=(1, 3, 9)) | {"outputs": outputs}
    return Model(ops, inputs, shapes=shapes, extra=extra).write(folder)


def assert_flattened(outputs, inputs):
    assert outputs.keys() == {f"flat_{name}" for name in inputs}
    for name, array in inputs.items():
        found = outputs[f"flat_{name}"]
        assert (found.dtype, found.shape) == (array.dtype, (len(array), array[0].size)), name
        assert found.tobytes() == array.tobytes(), name


def unbatched_config(folder):
    """The model has a softmax across its first axis, and passes a scalar on."""
    ops = [
        {"name": "y", "op": "softmax", "inputs": ["x"], "attrs": {"axis": 0}},
        {"name": "same", "op": "reshape", "inputs": ["scalar"], "attrs": {"shape": []}},
    ]
    extra = dynamic(n=(1, 2, LARGEST)) | {"outputs": ["y", "same"]}
    return Model(ops, {"x": noise((2, 8)), "scalar": noise(())}, shapes={"x": ["n", 8]}, extra=extra).write(folder)


def selecting_config(folder):
    mask = {"mask": noise((2, 8)) > 0}
    return Model([{"name": "y", "op": "NonZero"}], mask, shapes={"mask": ["n", 8]}, extra=dynamic(n=(1, 2, 4))).write(
        folder
    )


@pytest.fixture(scope="module", params=["simulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def server(request, tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    add = functools.partial(export, repository=repository, simulated=request.param == "simulated")
    dtypes = dtypes_config(tmp_path_factory.mktemp("dtypes"))
    add(dtypes, name="dtypes", instances=2)
    add(unbatched_config(tmp_path_factory.mktemp("unbatched")), name="unbatched")
    add(selecting_config(tmp_path_factory.mktemp("selecting")), name="selecting")
    # This copy waits for a full batch, so which requests are joined does not depend on timing.
    edit_config(add(dtypes, name="waiting"), "batching {}", "batching { max_queue_delay_microseconds: 100000000 }")
    with served(repository) as server:
        yield server


@pytest.fixture(params=["http", "grpc"])
def protocol(request):
    if request.param == "grpc":
        pytest.importorskip("tritonclient.grpc", reason="tritonclient is not installed")
    return request.param


@pytest.fixture
def infer(server, protocol):
    return getattr(server, protocol)


def concurrently(infer, model, requests):
    with ThreadPoolExecutor(8) as clients:
        return list(clients.map(functools.partial(infer, model), requests))


def test_concurrent_clients_get_their_own_values_in_every_dtype(infer):
    requests = [every_dtype(1 + seed % LARGEST, 1 + seed % 3, seed) for seed in range(96)]
    for inputs, outputs in zip(requests, concurrently(infer, "dtypes", requests), strict=True):
        assert_flattened(outputs, inputs)


def test_requests_that_run_as_one_batch_get_their_own_rows(server, infer):
    requests = [every_dtype(rows) for rows in (1, 3, LARGEST - 4)]
    for inputs, outputs in zip(requests, concurrently(infer, "waiting", requests), strict=True):
        assert_flattened(outputs, inputs)
    assert server.batch_sizes("waiting") == {LARGEST}


def test_an_unbatched_model_runs_each_request_alone_and_takes_scalars(infer):
    requests = [{"x": noise((1 + seed % 4, 8), seed=seed), "scalar": noise((1,), seed=seed)} for seed in range(24)]
    for inputs, outputs in zip(requests, concurrently(infer, "unbatched", requests), strict=True):
        powers = np.exp(inputs["x"])
        np.testing.assert_allclose(outputs["y"], powers / powers.sum(0), rtol=1e-4, strict=True)
        np.testing.assert_array_equal(outputs["same"], inputs["scalar"], strict=True)


def test_an_output_whose_length_depends_on_data_has_its_true_length(infer):
    requests = [{"mask": noise((1 + seed % 4, 8), seed=seed) > cut} for seed, cut in enumerate([0, 1, -9, 9, 0.5])]
    for inputs, outputs in zip(requests, concurrently(infer, "selecting", requests), strict=True):
        assert outputs.keys() == {"y"}
        np.testing.assert_array_equal(outputs["y"], np.array(np.nonzero(inputs["mask"])), strict=True)


@pytest.mark.parametrize(("columns", "message"), [(10, "m from 1 to 9"), (0, r"but is \[2, 0, 5\]")])
def test_a_shape_that_the_engine_does_not_take_is_the_clients_error(infer, columns, message):
    with pytest.raises(Refused, match=f"(400|INVALID_ARGUMENT).*{message}"):
        infer("dtypes", every_dtype(2, columns))
    assert_flattened(infer("dtypes", every_dtype(2)), every_dtype(2))


def test_with_no_gpu_the_server_stops_and_says_so(tmp_path):
    if not isinstance(find_gpu(), str):
        pytest.skip("this machine has a GPU")
    config = unbatched_config(tmp_path)
    export(config, tmp_path / "models", "as_exported")
    edit_config(export(config, tmp_path / "models", "on_the_cpu"), "KIND_GPU", "KIND_CPU")
    with pytest.raises(Refused) as refusal, served(tmp_path / "models"):
        pass
    assert "as_exported has kind KIND_GPU but no GPUs are available" in str(refusal.value)
    assert "MachineError: no GPU" in str(refusal.value)


@pytest.mark.gpu
def test_swin_gives_the_engines_own_values(tmp_path):
    model = export(small_swin(tmp_path)[0], tmp_path / "models", "swin")
    engine = pipeline.load(model / "1/bundle")
    requests = [{"image": noise((1 + seed % 4, 3, 56, 56), seed=seed)} for seed in range(48)]
    expected = [engine(**inputs)["logits"] for inputs in requests]
    with served(tmp_path / "models") as server:
        for inputs, logits in zip(requests[:4], expected, strict=False):
            np.testing.assert_array_equal(server.http("swin", inputs)["logits"], logits, strict=True)
        replies = concurrently(server.http, "swin", requests)
    # Joined requests run at another batch size, where other tactics may round otherwise.
    rows = np.concatenate(expected)
    for index, row in enumerate(np.concatenate([outputs["logits"] for outputs in replies])):
        errors = [error_of(row, other) for other in rows]
        assert np.argmin(errors) == index and errors[index] < 0.01

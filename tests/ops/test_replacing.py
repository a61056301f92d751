"""A custom op that has the name of a standard op."""

import numpy as np
import pytest

import pipeline
from tests.frontends.models import config_for, from_text
from tests.harness import noise, one_op

KERNEL = """
__global__ void multiply(const T* x, const T* y, T* out, int64_t count) {
  const int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (i < count) out[i] = T(float(x[i]) * float(y[i]));
}
void launch(const Call& call) {
  const int64_t count = call.a.count();
  multiply<<<ceil_div(count, 256), 256, 0, call.stream>>>(call.a.as<T>(), call.b.as<T>(), call.c.as<T>(), count);
}
"""
GRAPH = """g (float[batch, 4, 6] x) => (float[] y) {
  s = Sigmoid(x)  p = Mul(x, s)
  n = Shape<end = 1>(x)  rows = Mul(n, four)  shape = Concat<axis = 0>(rows, six)  y = Reshape(p, shape)
}"""


def declared(folder, name, reference, **keys):
    (folder / "op.cu").write_text(KERNEL)
    step = {"op": reference, "inputs": ["a", "b"], "outputs": ["c"]}
    body = {"source": "op.cu", "inputs": {"a": {}, "b": {}}, "outputs": {"c": {"shape": "a"}}}
    return {name: body | {"reference": {"onnx": [step]}} | keys}


def file_config(folder, custom_ops, **keys):
    path = from_text(folder, GRAPH, {"four": np.array([4]), "six": np.array([6])})
    return config_for(path, custom_ops=custom_ops, **keys)


def test_it_replaces_the_op_in_a_config(tmp_path):
    x, y = noise((2, 3)), noise((2, 3), seed=1)
    path = one_op("Mul", [x, y], extra={"custom_ops": declared(tmp_path, "Mul", "Sub")}).write(tmp_path)
    assert np.array_equal(pipeline.reference(path, {"x0": x, "x1": y})["y"], x - y)


def test_it_replaces_the_nodes_of_a_file_but_not_their_shape_arithmetic(tmp_path):
    network = pipeline.validate(file_config(tmp_path, declared(tmp_path, "Mul", "Mul"))).network
    assert [node.op.custom for node in network.nodes if node.op.op.lower() == "mul"] == [True]
    assert str(network.outputs["y"]) == "[batch * 4, 6]"


def test_a_node_that_does_not_fit_the_declaration_is_refused(tmp_path):
    with pytest.raises(pipeline.ConfigError, match="Sigmoid takes the inputs a, b, but the node has 1"):
        pipeline.validate(file_config(tmp_path, declared(tmp_path, "Sigmoid", "Mul")))


@pytest.mark.gpu
def test_its_kernel_is_verified_against_the_file(tmp_path):
    config = file_config(tmp_path, declared(tmp_path, "Mul", "Mul"), backend="cuda")
    assert pipeline.verify(config, out=tmp_path / "right").manifest.verified == "gpu"
    (tmp_path / "op.cu").write_text(KERNEL.replace("float(x[i]) *", "float(x[i]) +"))
    with pytest.raises(pipeline.VerificationError):
        pipeline.verify(config, {"verify.mend": False}, tmp_path / "wrong")

"""`verify.data` with the outputs that the user's own framework gave."""

import numpy as np
import pytest

import pipeline
from tests.harness import Model, dynamic, noise

WEIGHT = noise((12, 16), seed=3)


def config(folder, rows=20, batch=(2, 8, 8), **arrays):
    x = noise((rows, 16))
    model = Model([{"name": "logits", "op": "linear"}], {"x": x}, {"logits.weight": WEIGHT}, "fp16", {"x": ["n", 16]})
    model.extra = dynamic(n=batch)
    np.savez(folder / "mine.npz", x=x, **{name: make(x) for name, make in arrays.items()})
    return model.write(folder, backend="cuda", verify={"data": "mine.npz"})


@pytest.mark.parametrize(("rows", "batches"), [(1, 1), (5, 1), (20, 3)])
@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_matching_outputs_pass_however_many_rows_there_are(tmp_path, rows, batches, dtype):
    path = config(tmp_path, rows, logits=lambda x: (x @ WEIGHT.T).astype(dtype), labels=lambda x: np.arange(len(x)))
    cases = pipeline.verify(path, out=tmp_path / "out").report.verification.cases
    errors = [case.outputs["logits"].relative_error for case in cases if case.label == "your outputs"]
    assert len(errors) == batches and all(0 < error < 2e-3 for error in errors)


def test_a_config_that_describes_another_model_fails(tmp_path):
    path = config(tmp_path, logits=lambda x: x @ WEIGHT.T + (np.arange(20) == 19)[:, None])
    with pytest.raises(
        pipeline.VerificationError, match=r"even in float32, .* the outputs in mine\.npz differ in 'logits'"
    ):
        pipeline.verify(path, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"logits": lambda x: x}, r"is \[20, 16\], which is not the output \[n, 12\]"),
        ({"logits": lambda x: (x @ WEIGHT.T)[:7]}, "batches of rows that all the arrays share"),
        ({"logits": lambda x: np.zeros((20, 12), int)}, "is int64, but the output is float32"),
        ({"logit": lambda x: x @ WEIGHT.T}, "rename it to 'logits'"),
    ],
)
def test_outputs_that_do_not_fit_are_refused(tmp_path, arrays, message):
    with pytest.raises(pipeline.ConfigError, match=message):
        pipeline.validate(config(tmp_path, **arrays))

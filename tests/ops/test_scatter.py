import numpy as np
import pytest

import pipeline
from tests.harness import dynamic, forms, noise, one_op, precisions

UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def expected(data, coordinates, updates, reduction):
    """NumPy assigns in order, so the last of several updates to one place wins."""
    result = data.astype(data.dtype if data.dtype.kind in "iub" else "float64")
    if reduction == "none":
        result[coordinates] = updates
    else:
        UFUNCS[reduction].at(result, coordinates, updates.astype(result.dtype))
    return result


def along(indices, axis):
    coordinates = list(np.indices(indices.shape))
    coordinates[axis] = indices
    return tuple(coordinates)


def integers(shape, length, dtype="int64"):
    return np.random.default_rng(0).integers(-length, length, shape, dtype)


@forms
@precisions
@pytest.mark.parametrize(("reduction", "axis"), [("none", 1), ("add", 0), ("max", -1)])
def test_elements(form, precision, reduction, axis):
    data, updates = noise((5, 9, 33), precision), noise((4, 9, 30), precision, seed=1)
    indices, attrs = integers(updates.shape, data.shape[axis]), {"axis": axis, "reduction": reduction}
    shapes = {"x0": [5, "n", 33], "x1": [4, "n", 30], "x2": [4, "n", 30]}
    inputs, extra = [data, indices, updates], dynamic(n=(1, 4, 16))
    model = one_op("ScatterElements", inputs, attrs, precision=precision, shapes=shapes, extra=extra)
    model.check(form, expected(data, along(indices, axis), updates, reduction))


@forms
@pytest.mark.parametrize("reduction", ["none", *UFUNCS])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_coordinates(form, reduction, depth):
    data = noise((5, 6, 67))
    indices, updates = integers((3, 40, depth), 5), noise((3, 40, *data.shape[depth:]), seed=1)
    model = one_op("ScatterND", [data, indices, updates], {"reduction": reduction})
    model.check(form, expected(data, tuple(np.moveaxis(indices, -1, 0)), updates, reduction))


@forms
@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [("int64", "none"), ("int64", "add"), ("int64", "min"), ("int32", "mul"), ("int8", "max"), ("bool", "none")],
)
def test_integers_and_booleans(form, dtype, reduction):
    data, updates = (
        noise(shape) > 0 if dtype == "bool" else noise(shape, dtype) >> 4 for shape in ((3, 101), (3, 150))
    )
    indices = integers(updates.shape, 101, "int32")
    ((found,),) = one_op("ScatterElements", [data, indices, updates], {"axis": 1, "reduction": reduction}).results(form)
    np.testing.assert_array_equal(found, expected(data, along(indices, 1), updates, reduction))


@forms
def test_fp16_is_added_in_float32(form):
    inputs = [np.zeros(2, "float16"), np.zeros(5000, "int64"), np.ones(5000, "float16")]
    one_op("ScatterElements", inputs, {"reduction": "add"}, precision="fp16").check(form, [5000, 0], tolerance=0)


@forms
@pytest.mark.parametrize(("dtype", "means"), [("float32", [-7 / 3, 100, 5]), ("int8", [-3, 100, 5])])
def test_the_mean_includes_the_data(form, dtype, means):
    data, updates = np.array([0, 100, 5], dtype), np.array([-3, -4, 100, 100], dtype)
    indices = np.array([[0], [0], [1], [-2]], "int32")
    one_op("ScatterND", [data, indices, updates], {"reduction": "mean"}).check(form, means)


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize(("op", "shape"), [("ScatterElements", (6,)), ("ScatterND", (6, 1))])
def test_an_update_outside_the_data_is_dropped(op, shape, reduction):
    indices = np.array([4, -5, 2**63 - 1, -(2**63), 2**32 + 1, -1]).reshape(shape)
    inputs = [np.zeros(4, "float32"), indices, np.ones(6, "float32")]
    one_op(op, inputs, {"reduction": reduction}).check("plugin", [0, 0, 0, 1], tolerance=0)


@pytest.mark.parametrize(
    ("op", "indices", "updates", "attrs", "message"),
    [
        ("ScatterElements", (2, 5), (2, 5), {}, r"indices \[2, 5\] do not fit the data \[3, 4\]"),
        ("ScatterElements", (2, 4), (1, 4), {}, r"updates must be \[2, 4\]"),
        ("ScatterElements", (2, 4), (2, 4), {"reduction": "median"}, "must be one of none, add"),
        ("ScatterND", (2, 3), (2,), {}, "a fixed length of at most 2"),
        ("ScatterND", (2, 1), (2, 3), {}, r"updates must be \[2, 4\]"),
    ],
)
def test_operands_that_do_not_fit_are_refused(tmp_path, op, indices, updates, attrs, message):
    with pytest.raises(pipeline.ConfigError, match=message):
        pipeline.validate(one_op(op, [noise((3, 4)), integers(indices, 2), noise(updates)], attrs).write(tmp_path))

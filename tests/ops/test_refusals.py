"""Every bad attribute or shape is refused, with its line and the values found."""

import numpy as np
import pytest

import pipeline

DEFORMABLE = "[1, 4, 8, 8]|[1, 18, 6, 6]"
CASES = [
    (
        "reverse_roll",
        "[4, 16, 3]",
        "window_size: 4, input_resolution: [8, 10]",
        r"window_size 4 must divide input_resolution \[8, 10\]",
    ),
    (
        "reverse_roll",
        "[4, 16, 3]",
        "window_size: 4, input_resolution: 8, window_len: 15",
        "is 15, but window_size 4 squared is 16",
    ),
    (
        "reverse_roll",
        "[4, 16, 3]",
        "window_size: 4, input_resolution: 8, window_number: 5",
        r"5 \* window_len 16 is 80, but H \* W is 64",
    ),
    (
        "reverse_roll",
        "[6, 16, 3]",
        "window_size: 4, input_resolution: 8",
        "6 windows, which is not a multiple of the 4",
    ),
    ("reverse_roll", "[4, 9, 3]", "window_size: 4, input_resolution: 8", "windows of 9 tokens"),
    ("reverse_roll", "[4, 16]", "window_size: 4, input_resolution: 8", r"but is \[4, 16\]"),
    ("reverse_roll", "[4, 16, 3]", "window_size: 0, input_resolution: 8", "greater than 0; found 0"),
    ("reverse_roll", "[4, 16, 3]", "window_size: 4, input_resolution: 8, shift: 1", "did you mean 'shift_size'"),
    ("reverse_roll", "[4, 16, 3]", "window_size: 4.5, input_resolution: 8", "whole number, found 4.5"),
    ("split", "[7, 2]", "num: 2", "num 2 must divide .* length 7"),
    ("split", "[7, 2]", "sections: [3, 3]", "add up to 6, but .* length 7"),
    ("split", "[7, 2]", "sections: [-1, -1]", "only one of the sections"),
    ("split", "[7, 2]", "sections: [7, -1]", "leaves nothing"),
    ("split", "[7, 2]", "sections: [9, -2]", "must be positive"),
    ("split", "[7, 2]", "num: 7, sections: [7]", "give one of num and sections"),
    ("split", "[7, 2]", "axis: 2, num: 1", r"axis 2 is outside the input \[7, 2\]"),
    ("split", "[7, 2]", "axis: 1, num: 2", "2 results here, but 1 are named"),
    ("matmul", "[2, 3]|[4, 5]", "", "inner sizes 3 and 4"),
    ("matmul", "[2, 2, 3]|[3, 3, 5]", "", "do not broadcast"),
    ("matmul", "[3]|[3, 5]", "", "at least two axes"),
    ("matmul", "[2, 3]", "", "needs y as an input, or as a weight"),
    ("matmul", "[2, 3]|[3, 5]", "support_int8: true", "precision: int8"),
    ("matmul", "[2, 3]|[3, 5]", "scale_x: 0", "scale_x: .*found 0"),
    ("matmul", "[2, 3]|[3, 5]", "scale_out: 1", "need precision: int8, but it is fp32"),
    ("matmul", "[2, 3], dtype: int8|[3, 5]", "", "x is int8, so scale_x is needed"),
    ("deformable_conv", "[1, 4, 8, 8]|[1, 18, 8, 8]", "", r"offset must be \[1, 18, 6, 6\], but is \[1, 18, 8, 8\]"),
    ("deformable_conv", DEFORMABLE + "|[1, 18, 6, 6]", "", r"mask must be \[1, 9, 6, 6\]"),
    ("deformable_conv", DEFORMABLE, "deformable_groups: 3", "deformable_groups 3 must divide"),
    ("deformable_conv", DEFORMABLE, "groups: 2", "takes 8 channels"),
    ("deformable_conv", DEFORMABLE, "strides: [1, 1, 1]", r"found \[1, 1, 1\]"),
    ("deformable_conv", DEFORMABLE, "paddings: -1", "found -1"),
    ("deformable_conv", DEFORMABLE, "dilations: 4", "is larger than the input"),
    ("reshape", "[2, 3]", "shape: [4, -1]", "6 elements"),
    ("transpose", "[2, 3]", "perm: [0, 0]", "each axis"),
    ("concat", "[2, 3]|[3, 2]", "", "may differ only in axis 0"),
    ("add", "[2, 3]|[2]", "", "do not broadcast"),
    ("relu", "[2], dtype: int32", "", "takes floating tensors, but x is int32"),
]


@pytest.mark.parametrize(("op", "shapes", "attrs", "message"), CASES)
def test_refused(tmp_path, op, shapes, attrs, message):
    np.savez(tmp_path / "w.npz", **{"y.filter": np.ones((6, 4, 3, 3))})
    inputs = ", ".join(f"x{index}: {{shape: {shape}}}" for index, shape in enumerate(shapes.split("|")))
    text = f"weights: w.npz\ninputs: {{{inputs}}}\nops:\n  - {{name: y, op: {op}, attrs: {{{attrs}}}}}\noutputs: [y]\n"
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(pipeline.ConfigError, match=rf"bad.yaml:4: .*{message}") as caught:
        pipeline.validate(tmp_path / "bad.yaml")
    assert caught.value.exit_code == 2

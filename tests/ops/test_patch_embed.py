import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from tests.harness import double, forms, noise, one_op, precisions

small = st.integers(1, 5)


@forms
@precisions
@given(batch=small, channels=small, patch=small, down=small, across=small, embed=st.sampled_from([5, 96]))
@example(batch=2, channels=3, patch=16, down=2, across=3, embed=96)
def test_agrees_with_a_strided_convolution(form, precision, batch, channels, patch, down, across, embed):
    x = noise((batch, channels, down * patch, across * patch), precision)
    weight, bias = noise((embed, channels, patch, patch), precision), noise((embed,), precision)
    expected = F.conv2d(double(x), double(weight), double(bias), stride=patch).flatten(2).mT
    one_op("patch_embed", [x], {}, {"weight": weight, "bias": bias}, precision).check(form, expected)

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from timm.models.swin_transformer import SwinTransformerBlock, window_partition, window_reverse

from tests.harness import double, forms, noise, one_op, precisions


def timm_attention(windows, table, size, height, width, shift, heads):
    """timm's attention with its two linear layers taken out."""
    channels = windows.shape[-1] // 3
    block = SwinTransformerBlock(
        channels, (height, width), heads, window_size=size, shift_size=shift, always_partition=True
    )
    attention = block.double().attn
    attention.qkv = attention.proj = torch.nn.Identity()
    attention.relative_position_bias_table.data = table
    with torch.no_grad():
        return attention(windows, mask=block.attn_mask)


@forms
@precisions
@pytest.mark.parametrize(("size", "head_dim"), [(7, 32), (12, 32), (3, 5), (4, 100)])
@given(
    batch=st.sampled_from([1, 2, 5]),
    down=st.integers(1, 3),
    across=st.integers(1, 3),
    heads=st.integers(1, 3),
    shift=st.integers(0, 11),
    on_map=st.booleans(),
)
@example(batch=33, down=2, across=3, heads=6, shift=2, on_map=True)
def test_agrees_with_timm(form, precision, size, head_dim, batch, down, across, heads, shift, on_map):
    shift, height, width = shift % size, down * size, across * size
    tokens = noise((batch, height * width, 3 * heads * head_dim), precision)
    table = noise(((2 * size - 1) ** 2, heads), precision)
    rolled = double(tokens).view(batch, height, width, -1).roll((-shift, -shift), (1, 2))
    windows = window_partition(rolled, (size, size)).flatten(1, 2)
    expected = timm_attention(windows, double(table), size, height, width, shift, heads)
    if on_map:
        expected = window_reverse(expected.unflatten(1, (size, size)), (size, size), height, width)
        expected = expected.roll((shift, shift), (1, 2)).flatten(1, 2)
    attrs = {"window_size": size, "input_resolution": [height, width], "shift_size": shift, "heads": heads}
    x = tokens if on_map else windows.numpy().astype(tokens.dtype)
    attrs["layout"] = "map" if on_map else "windows"
    one_op("window_attention", [x], attrs, {"relative_position_bias_table": table}, precision).check(form, expected)

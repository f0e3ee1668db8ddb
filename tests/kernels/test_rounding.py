"""Rounding to FP8, MXFP4 and INT4."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from sennit.kernels.dequantize.formats import FP4, QuantFormat
from sennit.kernels.dequantize.rounding import POWER_OF_TWO, Rounding

ROUNDINGS = [
    Rounding("fp8", (4, 6), "float32"),
    Rounding("fp8", (4, 4), "bfloat16"),
    Rounding("fp8", (1, 8), POWER_OF_TWO),
    Rounding("mxfp4", (1, 8), POWER_OF_TWO),
    Rounding("int4", (1, 8), "bfloat16"),
    Rounding("int4", (1, 4), "float16"),
]
NUMBERS = {
    "fp8": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(),
    "mxfp4": torch.tensor([*FP4, *(-value for value in FP4)]),
    "int4": torch.arange(-8.0, 8),
}


@given(st.sampled_from(ROUNDINGS), st.integers(1, 9), st.integers(1, 19), st.integers(-9, 4), st.integers(0, 99))
def test_each_value_gets_the_nearest_number_and_keeps_it(rounding, rows, columns, exponent, seed):
    torch.manual_seed(seed)
    values = torch.randn(2, rows, columns) * 2.0**exponent * (torch.rand(2, rows, 1) > 0.2)
    rounded = rounding(values)
    codes, scales = rounding.quantize(values)

    height, width = rounding.block
    by_row = scales.float().repeat_interleave(height, 1)[:, :rows]
    assert torch.equal(QuantFormat(rounding.format, rows, columns, block=width).dequantize(codes, by_row), rounded)
    choices = by_row.repeat_interleave(width, 2)[..., :columns, None] * NUMBERS[rounding.format]
    torch.testing.assert_close((rounded - values).abs(), (choices - values[..., None]).abs().amin(-1))
    torch.testing.assert_close(rounding(rounded), rounded, rtol=3e-7, atol=0)


def test_int4_keeps_the_values_of_makers_with_and_without_the_code_minus_eight():
    shipped = torch.tensor([[-7.0, 5, 1, 0], [-8, 5, 1, 0], [7, -8, 3, 2], [7, -2, 3, 1]]) * 0.0390625
    assert torch.equal(Rounding("int4", (1, 4), "bfloat16")(shipped), shipped)

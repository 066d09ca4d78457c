"""PyTorch's quantize and dequantize operators under the backend."""

import pytest

import jitdnn.torch
from tests.torch.backend import as_eager, fresh_compiler, torch  # noqa: F401

pytest.importorskip("torch.ao.quantization.fx._decomposed")
decomposed = torch.ops.quantized_decomposed


class Layer(torch.nn.Module):
    """Its scales are powers of two, so that eager PyTorch's floats are exact too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randint(-127, 128, (8, 4, 3, 3), dtype=torch.int8))
        self.register_buffer("scales", 2.0 ** torch.randint(-9, -6, (8,)).double())
        self.register_buffer("zeros", torch.zeros(8, dtype=torch.int64))

    def forward(self, x):
        grid = 2.0**-5, 120, 0, 255, torch.uint8
        x = decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *grid), *grid)
        settings = self.scales, self.zeros, 0, -127, 127, torch.int8
        y = torch.conv2d(x, decomposed.dequantize_per_channel(self.weight, *settings), padding=1)
        return decomposed.quantize_per_tensor(y.relu(), 2.0**-4, -3, -100, 100, torch.int8)


@pytest.mark.parametrize("freeze", [False, True])
def test_a_quantized_layer_is_an_integer_kernel(freeze):
    model, x = Layer(), torch.randn(2, 4, 6, 6)
    as_eager(model, x, freeze=freeze)
    assert "integer_conv" in str(jitdnn.torch.explain(model, x, freeze=freeze))


def test_quantizing_by_channel_to_a_narrower_range():
    def quantized(x, scales, zeros):
        return decomposed.quantize_per_channel(x, scales, zeros, 0, -20, 20, torch.int8)

    as_eager(quantized, torch.randn(2, 9), torch.tensor([0.5, 2.0**-6]), torch.tensor([3, -5]))

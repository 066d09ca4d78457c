"""PyTorch must find the backend by its name, with no import of jitdnn."""

import sys

import torch

model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.GELU())
x = torch.randn(2, 3, 8, 8, requires_grad=True)
found, expected = torch.compile(model, backend="jitdnn")(x), model(x)
torch.testing.assert_close(found, expected)
torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))
assert sys.modules["jitdnn"].cache_info().compiles > 0

"""Time whole models in stock eager PyTorch and after `jitdnn.torch.convert`, in both layouts.

Outputs and gradients are checked first. A training step is the forward pass, a squared-error
loss, the backward pass and an SGD update.
"""

import argparse
import copy
import runpy
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import jitdnn.torch
from jitdnn.tuning.timing import alternate, turn_of

ResNet18 = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "resnet.py"))["ResNet18"]


def generator() -> nn.Module:
    """DCGAN's, for 64x64 images, with 64 base features."""
    layers = nn.Sequential()
    inputs, stride, padding = 100, 1, 0
    for outputs in 512, 256, 128, 64:
        layers.append(nn.ConvTranspose2d(inputs, outputs, 4, stride, padding, bias=False))
        layers.extend([nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
        inputs, stride, padding = outputs, 2, 1
    return layers.extend([nn.ConvTranspose2d(64, 3, 4, 2, 1, bias=False), nn.Tanh()])


def mnist_cnn() -> nn.Module:
    """The network of PyTorch's MNIST example, without its dropout."""
    features = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(
        *features, nn.Flatten(), nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10)
    )


def mlp(width: int) -> nn.Module:
    return nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(width, width), nn.ReLU())))


def tiny_cnn() -> nn.Module:
    layers = nn.Sequential()
    for inputs, outputs in (1, 4), (4, 8):
        layers.append(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
        layers.extend([nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)])
    return layers.extend([nn.Flatten(), nn.Linear(128, 10)])


def encoder(width: int) -> nn.Module:
    """The tanh keeps the last norm from making the loss a constant."""
    layers = (nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0) for _ in range(2))
    return nn.Sequential(*layers, nn.Tanh())


def pooling() -> nn.Module:
    """The PReLU is there to have something to train."""
    return nn.Sequential(nn.PReLU(), nn.MaxPool2d(2, 1), nn.AvgPool2d(2, 1))


def recurrent(kind: type[nn.RNNBase]) -> nn.Module:
    return kind(128, 256, num_layers=2, bidirectional=True)


@dataclass(frozen=True)
class Row:
    title: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    trains: bool = True
    dtype: torch.dtype = torch.float32


ROWS = {
    "resnet-inference": Row("ResNet-18 inference, batch 1", ResNet18, (1, 3, 224, 224), False),
    "resnet-training": Row("ResNet-18 training, batch 8", ResNet18, (8, 3, 224, 224)),
    "dcgan": Row("DCGAN generator training, batch 16", generator, (16, 100, 1, 1)),
    "lstm": Row("LSTM training, batch 32", partial(recurrent, nn.LSTM), (50, 32, 128)),
    "gru": Row("GRU training, batch 32", partial(recurrent, nn.GRU), (50, 32, 128)),
    "cnn-f64": Row("f64 CNN training, batch 64", mnist_cnn, (64, 1, 28, 28), dtype=torch.float64),
    # These gain little or nothing, and must lose no more than 5%.
    "small-mlp": Row("Tiny MLP inference, batch 1", partial(mlp, 16), (1, 16), False),
    "small-mlp-training": Row("Small MLP training, batch 64", partial(mlp, 256), (64, 256)),
    "small-cnn": Row("Tiny CNN inference, batch 1", tiny_cnn, (1, 1, 16, 16), False),
    "small-cnn-training": Row("Tiny CNN training, batch 8", tiny_cnn, (8, 1, 16, 16)),
    "small-gru": Row("GRU inference, one step", partial(nn.GRU, 32, 32), (1, 1, 32), False),
    "small-encoder": Row("Small encoder inference", partial(encoder, 64), (16, 1, 64), False),
    "small-encoder-training": Row("Encoder training, batch 4", partial(encoder, 256), (64, 4, 256)),
    # These are just large enough for jitdnn to take them, and must lose no more either.
    "limit-linear": Row("MLP training, batch 256", partial(mlp, 512), (256, 512)),
    "limit-pooling": Row("Pooling training", pooling, (8, 17, 64, 64)),
    "limit-layer-norm": Row("Layer norm", partial(nn.LayerNorm, 1024), (4096, 1024), False),
    "limit-group-norm": Row("Group norm", partial(nn.GroupNorm, 32, 64), (16, 64, 64, 64), False),
}
HEADINGS = (
    "Work",
    "PyTorch, ms",
    "jitdnn, ms",
    "Speed-up",
    "Channels-last PyTorch, ms",
    "Channels-last jitdnn, ms",
    "Speed-up, both channels-last",
    "Channels-last PyTorch / contiguous jitdnn",
)


class Side:
    """One model in one layout, with its own copy of the parameters."""

    def __init__(self, model: nn.Module, x: Tensor, converts: bool, channels_last: bool) -> None:
        self.model, self.x = copy.deepcopy(model), x
        if channels_last:
            self.model.to(memory_format=torch.channels_last)
            self.x = x.to(memory_format=torch.channels_last)
        if converts:
            jitdnn.torch.convert(self.model)
        # So small a rate keeps the values, and thus the work, alike however long a side runs.
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6)

    def results(self) -> dict[str, Tensor]:
        with torch.set_grad_enabled(self.model.training):
            output = self.model(self.x)
        output = output[0] if isinstance(output, tuple) else output
        if not self.model.training:
            return {"the output": output}
        self.optimizer.zero_grad()
        (output - 0.5).square().mean().backward()
        gradients = {f"{name}.grad": each.grad for name, each in self.model.named_parameters()}
        return {"the output": output.detach(), **gradients}

    def step(self) -> None:
        self.results()
        if self.model.training:
            self.optimizer.step()


def check(row: Row, stock: Side, others: list[Side]) -> None:
    expected = stock.results()
    for side in others:
        for name, found in side.results().items():
            # Rounding flips a few ReLUs, each of which changes gradients by far more than itself.
            limit = 1e-4 if name == "the output" else 3e-2
            error = (found - expected[name]).norm() / expected[name].norm()
            if not error < (1e-9 if row.dtype == torch.float64 else limit):
                sys.exit(f"{row.title}: {name} differs from stock PyTorch's by {error:.1e}")


def measure(row: Row, seconds: float) -> list[str]:
    torch.manual_seed(0)
    model = row.build().to(row.dtype).train(row.trains)
    x = torch.randn(row.shape, dtype=row.dtype)
    layouts = (False, True) if x.dim() == 4 else (False,)
    sides = [Side(model, x, converts, last) for last in layouts for converts in (False, True)]
    check(row, sides[0], sides[1:])
    times = alternate([turn_of(side.step) for side in sides], seconds, rounds=5)

    def time(side: int) -> str:
        milliseconds = 1e3 * statistics.median(times[side])
        return f"{milliseconds:.{1 if milliseconds > 10 else 3}f}"

    def ratio(theirs: int, ours: int) -> str:
        pairs = zip(times[theirs], times[ours], strict=True)
        return f"{statistics.median(a / b for a, b in pairs):.2f}"

    last = [time(2), time(3), ratio(2, 3), ratio(2, 1)] if len(sides) > 2 else ["-"] * 4
    return [row.title, time(0), time(1), ratio(0, 1), *last]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"rows, or parts of their names: {', '.join(ROWS)}"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=10, help="for each row")
    options = parser.parse_args()
    for name in options.names:
        if not any(name in key for key in ROWS):
            parser.error(f"no row is called {name}; there are {', '.join(ROWS)}")

    torch.set_num_threads(options.threads)
    print("|", " | ".join(HEADINGS), "|")
    print("|---|" + "---:|" * (len(HEADINGS) - 1))
    for key, row in ROWS.items():
        if not options.names or any(name in key for name in options.names):
            print("|", " | ".join(measure(row, options.seconds)), "|", flush=True)


if __name__ == "__main__":
    main()

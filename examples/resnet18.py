"""Classify scikit-learn's two photographs with a pretrained ResNet-18, stock and converted."""

import argparse
import copy
import statistics
import sys
from collections.abc import Callable

import extras  # noqa: F401
import torch
from huggingface_hub import hf_hub_download
from resnet import ResNet18
from safetensors.torch import load_file
from sklearn.datasets import load_sample_image
from torch import Tensor, nn
from torch.nn import functional

import jitdnn.torch
from jitdnn.tuning.timing import alternate, turn_of

MODEL = "timm/resnet18.a1_in1k"
PHOTOGRAPHS = "china.jpg", "flower.jpg"
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
SIZE, CROP = 224, 0.95


def load_photograph(name: str) -> Tensor:
    """Its central square, scaled and normalised as the model expects."""
    pixels = torch.tensor(load_sample_image(name)) / 255
    side = int(CROP * min(pixels.shape[:2]))
    top, left = ((length - side) // 2 for length in pixels.shape[:2])
    square = (pixels[top : top + side, left : left + side] - MEAN) / DEVIATION
    batch = square.permute(2, 0, 1)[None]
    return functional.interpolate(batch, SIZE, mode="bicubic", antialias=True)[0]


def inference(model: nn.Module, images: Tensor) -> Callable[[], object]:
    model.eval()
    return torch.no_grad()(lambda: model(images))


def training_step(model: nn.Module, images: Tensor, labels: Tensor) -> Callable[[], object]:
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-4)

    def step() -> None:
        optimizer.zero_grad()
        functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step


def compare(title: str, calls: list[Callable[[], object]], seconds: float) -> None:
    times = alternate([turn_of(call) for call in calls], seconds)
    stock, ours = (1e3 * statistics.median(each) for each in times)
    print(f"{title}: PyTorch {stock:.1f} ms, jitdnn {ours:.1f} ms, {stock / ours:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="for each timing; 0 skips them")
    seconds = parser.parse_args().seconds

    stock = ResNet18().eval()
    stock.load_state_dict(load_file(hf_hub_download(MODEL, "model.safetensors")))
    converted = jitdnn.torch.convert(copy.deepcopy(stock))
    print(jitdnn.torch.report(converted))

    images = torch.stack([load_photograph(name) for name in PHOTOGRAPHS]).contiguous()
    with torch.no_grad():
        expected, logits = stock(images), converted(images)
    chances, labels = logits.softmax(1).max(1)
    for name, chance, label in zip(PHOTOGRAPHS, chances, labels, strict=True):
        print(f"{name}: ImageNet class {label}, with probability {chance:.2f}")
    difference = (logits - expected).abs().max()
    print(f"The logits differ from PyTorch's by at most {difference:.1e}")
    if not difference < 1e-3:
        sys.exit("That is too much.")

    if seconds > 0:
        models = stock, converted
        compare("Inference, batch 1", [inference(each, images[:1]) for each in models], seconds)
        batch = images.repeat(4, 1, 1, 1), labels.repeat(4)
        compare("Training step, batch 8", [training_step(each, *batch) for each in models], seconds)


if __name__ == "__main__":
    main()

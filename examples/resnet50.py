"""Classify a photograph with a pretrained ResNet-50."""

import argparse

import extras  # noqa: F401
import torch
from comparing import check, race
from PIL import Image
from sklearn.datasets import load_sample_image
from transformers import AutoImageProcessor, AutoModelForImageClassification

MODEL = "microsoft/resnet-50"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", nargs="?", type=Image.open, help="default: one of scikit-learn's")
image = parser.parse_args().image or load_sample_image("china.jpg")

pixels = AutoImageProcessor.from_pretrained(MODEL)(image, return_tensors="pt").pixel_values
stock = AutoModelForImageClassification.from_pretrained(MODEL)
compiled = torch.compile(stock, backend="jitdnn", options={"freeze": True})


@torch.no_grad()
def classify(model):
    return model(pixels).logits[0]


expected, logits = race(classify, stock, compiled)
check("logits", expected, logits)
for chance, label in zip(*logits.softmax(0).topk(3), strict=True):
    print(f"{chance:4.0%} {stock.config.id2label[int(label)]}")

"""The networks that whole-model benchmarks use, with seeded random weights and no dropout."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import transformers as hf
from torch import Tensor, nn


class First(nn.Module):
    """Gives a model's first result, which is its logits or its last hidden state."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def resnet(**settings) -> nn.Module:
    return First(hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000, **settings)))


resnet18 = partial(resnet, layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])


def mobilenet() -> nn.Module:
    config = hf.MobileNetV2Config(num_labels=1000, tf_padding=False, classifier_dropout_prob=0)
    return First(hf.MobileNetV2ForImageClassification(config))


_SMALL = {
    "hidden_size": 384,
    "intermediate_size": 1536,
    "hidden_dropout_prob": 0,
    "attention_probs_dropout_prob": 0,
}


def minilm() -> nn.Module:
    return First(hf.BertModel(hf.BertConfig(num_hidden_layers=6, num_attention_heads=12, **_SMALL)))


def vit() -> nn.Module:
    config = hf.ViTConfig(num_labels=1000, num_attention_heads=6, **_SMALL)
    return First(hf.ViTForImageClassification(config))


def whisper() -> nn.Module:
    return First(hf.WhisperModel(hf.WhisperConfig()).encoder)


def gpt2() -> nn.Module:
    config = hf.GPT2Config(n_layer=6, use_cache=False, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return First(hf.GPT2Model(config))


def mlp() -> nn.Module:
    hidden = nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(128, 8))


def images(count: int) -> Callable[[], Tensor]:
    return partial(torch.randn, count, 3, 224, 224)


def tokens(*shape: int) -> Callable[[], Tensor]:
    return partial(torch.randint, 30_000, shape)


class Network(NamedTuple):
    title: str
    make_model: Callable[[], nn.Module]
    make_input: Callable[[], Tensor]

    def build(self, trains: bool) -> tuple[nn.Module, Tensor]:
        """Batch norms get the statistics of one batch, without which the values would vanish."""
        torch.manual_seed(0)
        model, x = self.make_model(), self.make_input()
        if norms := [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]:
            usual = norms[0].momentum
            for momentum in 1.0, usual:
                for norm in norms:
                    norm.momentum = momentum
                with torch.no_grad():
                    model.train(momentum == 1)(x)
        return model.train(trains), x


INFERENCE = {
    "resnet50": Network("ResNet-50, 1 image", resnet, images(1)),
    "resnet18": Network("ResNet-18, 8 images", resnet18, images(8)),
    "mobilenet": Network("MobileNetV2, 1 image", mobilenet, images(1)),
    "minilm-short": Network("MiniLM, 1 x 16", minilm, tokens(1, 16)),
    "minilm": Network("MiniLM, 8 x 128", minilm, tokens(8, 128)),
    "vit": Network("ViT-small, 1 image", vit, images(1)),
    "whisper": Network("Whisper encoder", whisper, partial(torch.randn, 1, 80, 3000)),
    "mlp": Network("MLP, 1 row", mlp, partial(torch.randn, 1, 64)),
}
TRAINING = {
    "resnet18": Network("ResNet-18, 8 images", resnet18, images(8)),
    "mobilenet": Network("MobileNetV2, 8 images", mobilenet, images(8)),
    "minilm": Network("MiniLM, 8 x 128", minilm, tokens(8, 128)),
    "gpt2": Network("GPT-2, 2 x 128", gpt2, tokens(2, 128)),
    "mlp": Network("MLP, 256 rows", mlp, partial(torch.randn, 256, 64)),
}

import re
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(example, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not torch.distributed.is_available(), reason="PyTorch was built without gloo")
def test_two_processes_find_the_gradients_of_one():
    steps = re.findall(r"loss (\S+), gradients differ by (\S+)", run("ddp.py", "--steps=4"))
    losses, differences = (list(map(float, column)) for column in zip(*steps, strict=True))
    assert len(steps) == 4
    assert losses[-1] < losses[0]
    assert max(differences) < 1e-5


def test_the_pretrained_resnet_gives_the_stock_logits():
    for package in "safetensors", "sklearn", "PIL":
        pytest.importorskip(package)
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as failure:
        pytest.skip(f"the model could not be downloaded: {failure}")

    output = run("resnet18.py", "--seconds=0")
    assert "Layers on jitdnn: 42." in output
    assert "china.jpg: ImageNet class 442" in output  # a bell cote
    assert float(re.search(r"at most (\S+)", output)[1]) < 1e-3

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("mlxtend")
image = pytest.importorskip("matplotlib.image")

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(example, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_perceptron_learns_the_digits():
    accuracies = re.findall(r"accuracy ([\d.]+)%", run("mnist_mlp.py"))
    assert float(accuracies[-1]) > 92


def test_the_lstm_learns_the_digits():
    accuracies = re.findall(r"accuracy ([\d.]+)%", run("mnist_lstm.py"))
    assert float(accuracies[-1]) >= 90


def test_the_transformer_learns_a_text(tmp_path):
    text = tmp_path / "text"
    text.write_bytes(b"The quick brown fox jumps over the lazy dog. " * 100)
    output = run("transformer.py", text, "--steps=80", "--sample=20")
    assert float(re.findall(r"([\d.]+) bits a byte", output)[0]) < 0.5
    assert set(output[-21:-1]) <= set(text.read_text())


def test_the_autoencoder_redraws_the_digits(tmp_path):
    picture = tmp_path / "digits.png"
    output = run("autoencoder.py", picture, "--epochs=4")
    first, *_, last = map(float, re.findall(r"squared error ([\d.]+)", output))
    assert last < min(first, 0.025)  # The mean digit scores 0.066.

    pairs = image.imread(picture)[..., 0].reshape(10, 90, 5, 174)[:, 3:-3, :, 3:-3]
    digits, reconstructions = np.split(pairs, 2, axis=-1)
    assert np.corrcoef(digits.ravel(), reconstructions.ravel())[0, 1] > 0.8


def test_the_cnn_learns_the_digits():
    accuracies = re.findall(r"accuracy ([\d.]+)%", run("mnist_cnn.py", "--epochs=2"))
    assert float(accuracies[-1]) >= 93

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("mlxtend")

EXAMPLE = Path(__file__).parents[2] / "examples" / "ops_cnn.py"


def test_the_cnn_learns_the_digits():
    done = subprocess.run([sys.executable, EXAMPLE, "--epochs=2"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(re.findall(r"accuracy ([\d.]+)%", done.stdout)[-1]) >= 92


def test_the_cnn_loses_under_a_point_in_int8_and_bf16():
    command = [sys.executable, EXAMPLE.with_name("mnist_low_precision.py"), "--epochs=1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    f32, int8, bf16 = map(float, re.findall(r"accuracy ([\d.]+)%", done.stdout))
    assert min(int8, bf16) > f32 - 1 > 88

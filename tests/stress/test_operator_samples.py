"""A short cut of `operator_samples.py`. It has its own process, since PyTorch's tests set flags."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")

FEW = "log_softmax _softmax_backward_data nll_loss max_pool2d scatter_add *.reflect unfold"


def test_none_is_wrong_and_few_fall_back(stress):
    choice = ["--most", "20"] if stress else [*FEW.split(), "--types", "float32", "--most", "1"]
    command = [sys.executable, "-m", "tests.stress.operator_samples", *choice]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    counts = ast.literal_eval(re.search("total, models, float32: (.*)", run.stdout)[1])
    assert counts["pass"] > 19 * counts.get("fallback", 0), run.stdout

"""Runs `operator_samples.py` in a process of its own, since PyTorch's tests set flags."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.sweeps import slow

pytestmark = slow
pytest.importorskip("torch")
pytest.importorskip("expecttest")


def test_none_is_wrong_and_few_fall_back():
    command = [sys.executable, "-m", "tests.stress.operator_samples", "--most", "20"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    counts = ast.literal_eval(re.search("total, models, float32: (.*)", run.stdout)[1])
    assert counts["pass"] > 19 * counts.get("fallback", 0), run.stdout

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

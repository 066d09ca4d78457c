import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "ops_lstm.py"


def test_the_lstm_learns_from_unequal_lengths():
    done = subprocess.run([sys.executable, EXAMPLE, "--steps=200"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(re.findall(r"accuracy ([\d.]+)%", done.stdout)[-1]) > 95

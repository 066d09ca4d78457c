import runpy
import subprocess
import sys
from importlib.util import find_spec

import pytest


def run(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_jitdnn_does_not_import_pytorch():
    assert run("import sys, jitdnn.ops; print('torch' in sys.modules)").stdout == "False\n"


def test_a_missing_pytorch_is_named():
    done = run("import sys; sys.modules['torch'] = None; import jitdnn.torch")
    assert "ModuleNotFoundError: jitdnn.torch needs PyTorch" in done.stderr
    assert done.stderr.endswith("pip install 'torch>=2.13'\n")


def test_an_old_pytorch_is_named(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    with pytest.raises(
        ImportError, match=r"later PyTorch than 2\.9\.1.*pip install 'torch>=2\.13'"
    ):
        runpy.run_path(find_spec("jitdnn.torch").origin)

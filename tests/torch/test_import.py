import subprocess
import sys


def run(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


def test_jitdnn_does_not_import_pytorch():
    assert run("import sys, jitdnn.ops; print('torch' in sys.modules)").stdout == "False\n"


def test_a_missing_pytorch_is_named():
    done = run("import sys; sys.modules['torch'] = None; import jitdnn.torch")
    assert "ModuleNotFoundError: jitdnn.torch needs PyTorch" in done.stderr

"""These checks download packages, so pytest runs them only if it is given their files."""

import shutil
import subprocess
import sys

import pytest

from tests.installs.environments import ROOT, Environment


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    options = "--quiet", "--no-deps", "--wheel-dir", folder
    subprocess.run([sys.executable, "-m", "pip", "wheel", *options, ROOT], check=True)
    [path] = folder.iterdir()
    return path


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path / "venv")  # With PyTorch it takes gigabytes.

"""New virtual environments, which see nothing of the checkout."""

import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
JOBS = Path(__file__).with_name("jobs")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = PROJECT["optional-dependencies"]


def lowest(requirements):
    """Each that has a lower bound, pinned to that."""
    return [
        f"{each.name}=={bound.version}"
        for each in map(Requirement, requirements)
        for bound in each.specifier
        if bound.operator == ">="
    ]


class Environment:
    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        venv.create(folder / "venv", symlinks=True)
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
        self.variables["JITDNN_CACHE_DIR"] = str(folder / "cache")

    def attempt(self, program, *arguments, cwd=None):
        command = [self.bin / program, *arguments]
        return subprocess.run(
            command, cwd=cwd or self.folder, env=self.variables, capture_output=True, text=True
        )

    def run(self, *command, cwd=None):
        done = self.attempt(*command, cwd=cwd)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, *requirements):
        """Compiling all of PyTorch to bytecode would take longer than any job."""
        pip = sys.executable, "-m", "pip", "--python", self.bin / "python"
        self.run(*pip, "install", "--quiet", "--no-compile", *requirements)

    def install_jitdnn(self, url, extra, *pins):
        """PyTorch is held to the version that `.ci/run` tests."""
        if torch := [pin for pin in lowest(EXTRAS.get(extra, ())) if pin.startswith("torch=")]:
            self.install(*torch)
        self.install(f"jitdnn[{extra}] @ {url}" if extra else f"jitdnn @ {url}", *pins)
        place = self.run("python", "-c", "import jitdnn; print(jitdnn.__file__)")
        assert place.startswith(str(self.folder))

    def has(self, package):
        return self.attempt("python", "-c", f"import {package}").returncode == 0

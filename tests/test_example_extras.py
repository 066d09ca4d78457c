"""An example that lacks a package names the extra that has it."""

import ast
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
FILES = {path.stem: path for path in sorted(ROOT.glob("examples/*.py"))}
ALWAYS_THERE = {*sys.stdlib_module_names, *FILES, "jitdnn", "ml_dtypes", "numpy", "rich"}
PACKAGES = {"PIL": "pillow", "sklearn": "scikit-learn"}
# These are imported, and never run.
SHARED = {"comparing", "digits", "extras", "resnet"}


def optional_imports(name):
    modules = set()
    for node in ast.walk(ast.parse(FILES[name].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            modules.add(getattr(node, "module", node.names[0].name).partition(".")[0])
    return modules.union(*map(optional_imports, modules & FILES.keys())) - ALWAYS_THERE


@pytest.mark.parametrize("name", [n for n in FILES if n not in SHARED and optional_imports(n)])
def test_the_command_installs_all_that_the_script_imports(name):
    modules = optional_imports(name)
    program = f"""if True:
        import sys
        sys.modules.update(dict.fromkeys({modules}))
        sys.argv = ["{name}.py"]
        exec(open(sys.argv[0], encoding="utf-8").read())
    """
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=ROOT / "examples", capture_output=True, text=True)
    *words, target = shlex.split(done.stderr.rpartition("run: ")[2])
    clone, _, extra = target.removesuffix("]").rpartition("[")
    assert (done.returncode, words, clone) == (1, ["pip", "install", "-e"], str(ROOT))
    installed = {re.match(r"[\w-]+", each)[0] for each in EXTRAS[extra]}
    assert {PACKAGES.get(each, each) for each in modules} <= installed

"""A cross-section of the tests, with the lowest versions that `pyproject.toml` allows."""

import pytest

from tests.installs.check_extras import JOB_OF
from tests.installs.environments import EXTRAS, PROJECT, ROOT, lowest
from tests.sweeps import slow

CORE = """
    core runtime ops/test_core.py ops/test_narrow_types.py primitives/test_pickling.py
    cli/test_commands.py cli/test_bench.py graph/test_jit.py graph/test_indexing.py
    graph/test_reductions.py
"""
ONNX = """
    onnx/test_session.py onnx/test_operators.py onnx/test_bad_input.py onnx/test_limits.py
    onnx/test_commands.py
"""
PINS = lowest(PROJECT["dependencies"])


def run_tests(environment, names):
    """They import the checkout's jitdnn, as `make test` does."""
    paths = (f"tests/{name}" for name in names.split())
    print(environment.run("pytest", "-q", "-k", "not passes_its_check", *paths, cwd=ROOT))


def test_a_cross_section(environment, wheel):
    pins = *PINS, *lowest(EXTRAS["plot"])
    environment.install_jitdnn(wheel.as_uri(), "plot", *pins, "hypothesis", "pytest")
    run_tests(environment, CORE)
    # The lowest onnx needs a later ml_dtypes, so pip now updates that.
    environment.install(*lowest(EXTRAS["onnx"]), "onnxruntime")
    run_tests(environment, ONNX)


@slow
@pytest.mark.parametrize("extra", ["examples", "pretrained"])
def test_the_main_job(environment, wheel, extra):
    environment.install_jitdnn(wheel.as_uri(), extra, *PINS, *lowest(EXTRAS[extra]))
    JOB_OF[extra](environment)

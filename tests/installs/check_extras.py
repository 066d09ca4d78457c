"""jitdnn from a wheel and from a git URL, bare and with each extra, at that extra's main job."""

import re
import shlex
import shutil

import onnx
import pytest

from tests.installs.environments import EXTRAS, JOBS, ROOT
from tests.onnx.models import mlp
from tests.sweeps import slow

BENCH = "jitdnn", "bench", "ip", "mb4ic8oc8", "--time=0.01"


def script(environment, folder, name, *arguments):
    """Runs a copy of one of the project's scripts."""
    shutil.copytree(ROOT / folder, environment.folder / folder, dirs_exist_ok=True)
    return environment.run("python", f"{folder}/{name}", *arguments)


def with_nothing(environment):
    environment.run("python", JOBS / "bare.py")
    assert "LLVM" in environment.run("jitdnn", "info")
    environment.run(*BENCH, "--check")


def with_torch(environment):
    environment.run("python", JOBS / "compiled_model.py")


def with_onnx(environment):
    assert not environment.has("torch")
    environment.run("python", JOBS / "session.py")
    onnx.save(mlp(), environment.folder / "mlp.onnx")
    environment.run("jitdnn", "bench", "mlp.onnx", "--time=0.01", "--check")


def with_plot(environment):
    environment.run(*BENCH, "--plot=times.png")
    assert (environment.folder / "times.png").read_bytes().startswith(b"\x89PNG")


def with_examples(environment):
    assert "squared error" in script(environment, "examples", "autoencoder.py", "--epochs=1")
    assert (environment.folder / "autoencoder.png").exists()


def with_resnet(environment):
    assert "ImageNet class 442" in script(environment, "examples", "resnet18.py", "--seconds=0")


def with_pretrained(environment):
    assert "% palace" in script(environment, "examples", "resnet50.py")
    script(environment, "examples", "transcription.py", "--help")  # It alone imports SciPy.


def with_bench(environment):
    environment.run("python", JOBS / "peers.py")
    for name in "compiled_models.py", "onnx_models.py":
        script(environment, "bench", name, "--help")


def with_dev(environment):
    environment.run(
        "pytest", "-n2", "tests/core/test_tags.py", "tests/onnx/test_session.py", cwd=ROOT
    )
    environment.run("ruff", "--version")
    environment.run("mypy", "--version")


JOB_OF = {
    "": with_nothing,
    "torch": with_torch,
    "onnx": with_onnx,
    "plot": with_plot,
    "examples": with_examples,
    "resnet": with_resnet,
    "pretrained": with_pretrained,
    "bench": with_bench,
    "dev": with_dev,
}
QUICK = {("wheel", ""), ("git", "onnx"), ("wheel", "torch")}


@pytest.mark.parametrize(
    ("source", "extra"),
    [
        pytest.param(source, extra, marks=() if (source, extra) in QUICK else slow)
        for source in ("wheel", "git")
        for extra in ("", *EXTRAS)
    ],
)
def test_the_main_job(environment, wheel, source, extra):
    """The git URL gives the latest commit, without any changes since."""
    repository = ROOT.as_uri().replace("file://", "git+file://localhost")  # Older pips need a host.
    url = wheel.as_uri() if source == "wheel" else repository
    environment.install_jitdnn(url, extra)
    JOB_OF[extra](environment)


def advice(done):
    """The requirements in the command that a failure names. jitdnn itself is on no index."""
    command = re.search(r"pip install ([^`\n]+)", done.stdout + done.stderr)
    assert command, done.stdout + done.stderr
    assert "jitdnn" not in command[1]
    return shlex.split(command[1])


def test_a_missing_extra_names_the_command_that_installs_it(environment, wheel):
    environment.install_jitdnn(wheel.as_uri(), "")
    onnx.save(mlp(), environment.folder / "mlp.onnx")
    assert advice(environment.attempt("python", "-c", "import jitdnn.torch")) == EXTRAS["torch"]
    assert advice(environment.attempt("python", "-c", "import jitdnn.onnx")) == EXTRAS["onnx"]
    commands = [
        ((*BENCH, "--vs=torch"), "torch"),
        ((*BENCH, "--plot=times.png"), "matplotlib"),
        (("jitdnn", "bench", "mlp.onnx"), "onnx"),
        (("jitdnn", "dump", "mlp.onnx"), "onnx"),
        (("jitdnn", "export", "mlp.onnx", "-o", "mlp.o"), "onnx"),
    ]
    for command, package in commands:
        done = environment.attempt(*command)
        assert advice(done)[0].startswith(package)
        assert "Traceback" not in done.stderr

    environment.install(*advice(done))
    with_onnx(environment)
    done = environment.attempt("jitdnn", "bench", "mlp.onnx", "--time=0.01", "--vs=onnxruntime")
    assert advice(done) == ["onnxruntime"]

import json
import shutil
import subprocess
from string import Template

import numpy as np
import onnx
import pytest

import jitdnn
from jitdnn.cli import main
from jitdnn.onnx import InferenceSession
from tests.onnx import models
from tests.onnx.models import normal

needs_c = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

# It reads the input from stdin. It writes the output twice: from one worker, and from three.
PROGRAM = Template("""
#include <stdio.h>
#include <stdlib.h>
#include "net.h"

static void backwards(void *pool, jitdnn_tasks tasks, void *frame, int64_t count, int64_t workers) {
    for (int64_t task = count - 1; task >= 0; task--) tasks(frame, task, task + 1, task % workers);
}

int main(void) {
    void *x = malloc($input), *y = malloc($output), *weights = malloc(net_WEIGHTS_BYTES);
    jitdnn_threads three = {backwards, NULL, 3};
    if (fread(x, 1, $input, stdin) != $input) return 10;
    if (fread(weights, net_WEIGHTS_BYTES, 1, fopen("net.weights", "rb")) != 1) return 11;
    for (int pass = 0; pass < 2; pass++) {
        char *arena = malloc(net_scratch_bytes(pass ? 3 : 1) + 1);
        int status = net(x, y, weights, arena + 1, pass ? &three : NULL);
        if (status) return status;
        fwrite(y, 1, $output, stdout);
    }
    return 0;
}
""")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = jitdnn.get_num_threads()
    for make in models.mlp, models.encoder, models.cnn, models.decoder:
        onnx.save(make(), f"{make.__name__}.onnx")
    yield
    jitdnn.set_num_threads(threads)


def run_in_c(x, y):
    source = PROGRAM.substitute(input=x.nbytes, output=y.nbytes).encode()
    subprocess.run(["cc", "-Wall", "-Werror", "net.o", "-x", "c", "-"], input=source, check=True)
    return subprocess.run(["./a.out"], input=x.tobytes(), capture_output=True)


@needs_c
@pytest.mark.parametrize(
    ("model", "sizes", "feed"),
    [
        ("cnn.onnx", "height=40,width=36", {"x": normal(1, 3, 40, 36)}),
        ("encoder.onnx", "batch=3, length=20", {"ids": models.ids(3, 20)}),
    ],
)
def test_a_c_program_gets_the_bits_of_the_session(model, sizes, feed):
    assert main(["export", model, "--size", sizes, "-o", "net.o"]) == 0
    [y] = InferenceSession(model).run(None, feed)
    assert run_in_c(*feed.values(), y).stdout == 2 * y.tobytes()


@needs_c
def test_a_jitted_function_is_exported_with_its_prepared_weights():
    w, x = normal(32, 32, 3, 3), normal(1, 32, 20, 20)
    f = jitdnn.jit(lambda x: np.tanh(jitdnn.ops.conv(x, w, algorithm="winograd")).sum(1))
    paths = jitdnn.export(f, "net.o", example=(x,))
    assert [path.name for path in paths] == ["net.o", "net.h", "net.weights"]
    assert run_in_c(x, f(x)).stdout == 2 * f(x).tobytes()


@needs_c
def test_the_function_reports_a_bad_index_and_foreign_weights(tmp_path):
    assert main(["export", "encoder.onnx", "--shape", "ids=1x2", "-o", "net.o"]) == 0
    assert run_in_c(np.int64([1, 50]), normal(2, 16)).returncode == 2
    assert main(["export", "cnn.onnx", "--size=height=30,width=30", "-o", "other.o"]) == 0
    (tmp_path / "net.weights").write_bytes((tmp_path / "other.weights").read_bytes() + bytes(9999))
    assert run_in_c(np.int64([1, 2]), normal(2, 16)).returncode == 1


@needs_c
def test_names_stay_text_in_the_header_and_in_tables(capsys):
    name = '*/ #error "[bold]x[/bold]" /* ??/\n$x$ \\'
    model = models.model_of("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    onnx.save(model, "odd.onnx")
    assert main(["export", "odd.onnx", "-o", "net.o"]) == 0
    assert run_in_c(normal(4), normal(4)).stdout == 2 * (-normal(4)).tobytes()
    assert main(["bench", "odd.onnx", "--time", "0"]) == 0
    assert "[bold]x[/bold]" in capsys.readouterr().out


def test_an_export_replaces_no_file_of_the_users(tmp_path, capsys):
    (tmp_path / "net.weights").write_text("my own")
    assert main(["export", "mlp.onnx", "-o", "net.o"]) == 2
    assert "jitdnn did not write it" in capsys.readouterr().err
    assert not (tmp_path / "net.o").exists()


def test_bench_checks_profiles_and_plots(tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("matplotlib")
    flags = "--size batch=4 --vs onnxruntime --check --time 0.01 --json --plot times.svg"
    assert main(["bench", "mlp.onnx", *flags.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["format_version"], report["inputs"]) == (1, {"x": [4, 8]})
    assert [row["side"] for row in report["results"]] == ["jitdnn", "onnxruntime"]
    assert report["results"][1]["difference"] < 1e-5
    assert len(report["kernels"]) == 2
    assert (tmp_path / "times.svg").stat().st_size


@pytest.mark.parametrize(("tolerance", "status"), [("1e-4", 0), ("0", 1)])
def test_without_a_peer_the_check_is_against_onnx(capsys, tolerance, status):
    flags = f"--size length=9 --check --time 0 --tolerance {tolerance}"
    assert main(["bench", "encoder.onnx", *flags.split()]) == status
    assert "reference" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("emit", "text"), [("graph", "| relu"), ("ir", "define void @run"), ("asm", "run:")]
)
def test_dump(capsys, emit, text):
    assert main(["dump", "mlp.onnx", "--emit", emit]) == 0
    assert text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench absent.onnx", "does not exist"),
        ("bench mlp.onnx --size rows=2", "no 'rows'; it has 'batch'"),
        ("bench mlp.onnx --size batch", "expected NAME=VALUE"),
        ("dump mlp.onnx --shape x=2x9", "must be ['batch', 8]"),
        ("dump mlp.onnx --input x=mlp.onnx", "--input x=mlp.onnx"),
        ("export decoder.onnx -o net.o", "decide a shape or a branch"),
    ],
)
def test_bad_input_is_one_line(capsys, command, message):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err

import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

import jitdnn
from jitdnn.cli import main
from jitdnn.cli.peers.onednn_library import find_library
from tests.cli import onednn_server


class Run(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        assert self.status == 0, self.err
        return self.out.splitlines()

    @property
    def json(self):
        assert self.status == 0, self.out + self.err
        return json.loads(self.out)

    @property
    def complaint(self):
        assert (self.status, self.out) == (2, "")
        [line] = self.err.splitlines()
        return line


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    threads = jitdnn.get_num_threads()
    yield lambda line: Run(main(line.split()), *capsys.readouterr())
    jitdnn.set_num_threads(threads)


@pytest.fixture
def cli_process():
    """Runs a command line in a new process, with more environment variables."""

    def run(line, **variables):
        command = [sys.executable, "-m", "jitdnn", *line.split()]
        done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
        return Run(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture(scope="session")
def onednn_process():
    """One for all tests. It cannot be this one, because oneDNN may need a library preloaded."""
    if not find_library():
        pytest.skip("needs oneDNN")
    command, variables = [sys.executable, onednn_server.__file__], {"ONEDNN_VERBOSE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | variables, text=True, **pipes) as process:
        yield process


@pytest.fixture
def onednn_logged(onednn_process):
    """Runs a command line with `--vs=onednn`, and gives its run and oneDNN's verbose lines."""

    def run(line):
        print(line, "--vs=onednn", file=onednn_process.stdin, flush=True)
        out, log = "", ""
        for text in onednn_process.stdout:
            if text.startswith(onednn_server.END):
                status, err = json.loads(text.removeprefix(onednn_server.END))
                return Run(status, out, err), log
            if text.startswith("onednn_verbose"):
                log += text
            else:
                out += text
        pytest.fail("the process that runs oneDNN has ended")

    return run


@pytest.fixture
def vs_onednn(onednn_logged):
    """Runs a command line with `--vs=onednn`."""
    return lambda line: onednn_logged(line)[0]

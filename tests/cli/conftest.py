import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

import jitdnn
from jitdnn.cli import main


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

"""One process that turns IR into object code, as its parent sees it.

It is a fresh interpreter and no part of `multiprocessing`, so it never imports the user's script,
needs no file or semaphore, and can be started by a daemonic process.
"""

import marshal
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite

from jitdnn.core import system
from jitdnn.runtime import backend

_PYTHON = re.compile(r"python[0-9.]*[a-z]{0,2}(\.exe)?", re.IGNORECASE)
_PROGRAM = Path(__file__).with_name("compile_worker.py")
_LLVMLITE = Path(llvmlite.__file__).absolute()


def _installation() -> list[tuple[int, int]] | None:
    """Changes when an upgrade replaces the files that a new process would load."""
    with system.ignoring_os_errors():
        files = [path.stat() for path in (_PROGRAM, Path(backend.__file__), _LLVMLITE)]
        return [(file.st_mtime_ns, file.st_size) for file in files]
    return None


_INSTALLATION = _installation()


def can_start() -> bool:
    """Whether there is a Python to run, which would give the same code as this process.

    In an embedded or frozen interpreter, `sys.executable` is the application itself.
    """
    if not _PYTHON.fullmatch(Path(sys.executable or "").name):
        return False
    return _INSTALLATION is not None and _installation() == _INSTALLATION


class CompilerProcess:
    """One thread talks to it, and any may kill it. Once it is dead, talking raises a `FAILURE`."""

    FAILURE = (OSError, EOFError, ValueError)

    def __init__(self) -> None:
        # The flags keep out the user's modules and start-up hooks, and write no bytecode.
        command = [sys.executable, "-I", "-S", "-B", str(_PROGRAM), str(_LLVMLITE.parents[1])]
        with system.on_all_cpus():
            self._process: Any = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # A terminal's Ctrl-C is for the parent to handle.
            )

    def wait_until_ready(self) -> None:
        system.ignore_broken_pipes_on_this_thread()
        marshal.load(self._process.stdout)

    def object_code(self, ir: str, machine: backend.Machine) -> bytes:
        self._process.stdin.write(marshal.dumps((ir, tuple(machine))))
        self._process.stdin.flush()
        return bytes(marshal.load(self._process.stdout))

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Ends it, and leaves neither a zombie nor an open pipe."""
        self._process.kill()
        self._process.wait()
        self._process.stdout.close()
        with suppress(OSError):  # A request may be half written.
            self._process.stdin.close()

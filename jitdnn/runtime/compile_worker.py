"""The program of a compiler process, which `compilers.py` runs by its path and never imports.

Its one argument is the folder that holds llvmlite. It writes None when it is ready, and then
answers each `(ir, machine)` on its input with object code, all in `marshal`'s format.
"""

import marshal
import os
import sys
import threading
from importlib import util
from typing import Any


def main() -> None:
    sys.path.append(sys.argv[1])
    backend = _load_backend()
    threading.excepthook = lambda failure: os._exit(1)
    try:
        _answer(None)
        while True:
            request = marshal.load(sys.stdin.buffer)
            # This thread goes on reading, so that it sees at once if the parent is killed.
            threading.Thread(target=_compile, args=(backend, *request)).start()
    finally:
        os._exit(0)


def _load_backend() -> Any:
    """By its path, because importing it would import NumPy and all of jitdnn first."""
    path = os.path.join(os.path.dirname(__file__), "backend.py")
    spec: Any = util.spec_from_file_location("backend", path)
    backend = util.module_from_spec(spec)
    spec.loader.exec_module(backend)
    return backend


def _compile(backend: Any, ir: str, machine: tuple[Any, ...]) -> None:
    _answer(backend.object_code(ir, backend.Machine(*machine)))


def _answer(value: bytes | None) -> None:
    sys.stdout.buffer.write(marshal.dumps(value))
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()

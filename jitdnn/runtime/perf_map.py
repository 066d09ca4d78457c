"""Tells Linux's `perf` the names of generated functions, if `JITDNN_PERF_MAP` is 1."""

import os
import stat
import sys
import warnings

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.runtime import system
from jitdnn.runtime.llvm import LoadedObject

# The format cannot withdraw a name. So listed code is kept, or its addresses would be used again.
_listed: list[tuple[LoadedObject, str]] = []


def is_wanted() -> bool:
    """Whether `JITDNN_PERF_MAP` asks for a map, on a system that has `perf`."""
    text = os.environ.get("JITDNN_PERF_MAP", "").strip()
    if text not in ("", "0", "1"):
        raise InvalidArgumentsError(f"JITDNN_PERF_MAP is {text!r}, but must be 0 or 1")
    return text == "1" and sys.platform == "linux"


def add(loaded: LoadedObject, label: str) -> None:
    """Lists each function as "jitdnn:FUNCTION [LABEL]"."""
    lines = "".join(
        f"{function.address:x} {function.size:x} jitdnn:{function.name} [{label}]\n"
        for function in loaded.functions()
    )
    _listed.append((loaded, lines))
    _append(lines)


def _path() -> str:
    return f"/tmp/perf-{os.getpid()}.map"  # perf looks nowhere else, whatever TMPDIR says.


def _append(lines: str) -> None:
    """Python and other compilers may write here too, and any user could have made the file."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        with open(os.open(_path(), flags, 0o600), "wb") as file:
            status = os.fstat(file.fileno())
            is_plain = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
            if not is_plain or status.st_uid != os.geteuid():
                raise PermissionError(0, "it is not a plain file of this user")
            file.write(lines.encode())
    except OSError as failure:
        message = f"JITDNN_PERF_MAP: cannot write {_path()}: {failure.strerror}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _list_inherited_code() -> None:
    if _listed:
        _append("".join(lines for _, lines in _listed))


system.after_fork(_list_inherited_code)

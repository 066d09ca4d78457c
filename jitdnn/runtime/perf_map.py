"""Tells Linux's `perf` the names of generated functions, if `JITDNN_PERF_MAP` is 1."""

import warnings

from jitdnn.core import system
from jitdnn.runtime.llvm import LoadedObject

# The format cannot withdraw a name. So listed code is kept, or its addresses would be used again.
_listed: list[tuple[LoadedObject, str]] = []


def add(loaded: LoadedObject, label: str) -> None:
    """Lists each function as "jitdnn:FUNCTION [LABEL]"."""
    lines = "".join(
        f"{function.address:x} {function.size:x} jitdnn:{function.name} [{label}]\n"
        for function in loaded.functions()
    )
    _listed.append((loaded, lines))
    _append(lines)


def _append(lines: str) -> None:
    """Python and other compilers may write here too."""
    path = system.perf_map_path()
    try:
        system.append_to_own_file(path, lines.encode())
    except OSError as failure:
        message = f"JITDNN_PERF_MAP: cannot write {path}: {failure.strerror}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _list_inherited_code() -> None:
    if _listed:
        _append("".join(lines for _, lines in _listed))


system.after_fork(_list_inherited_code)

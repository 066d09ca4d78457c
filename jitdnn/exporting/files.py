"""The names that an export may have, and the writing of its files."""

import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.system import is_c_function
from jitdnn.exporting.header import MARK

_KEYWORDS = """
    asm auto bool break case catch char class const constexpr continue default delete do double else
    enum explicit export extern false float for friend goto if inline int long main namespace new
    operator private protected public register restrict return short signed sizeof static struct
    switch template this throw true try typedef typename typeof union unsigned using virtual void
    volatile while and bitand bitor compl not or xor nullptr alignas alignof and_eq co_await
    co_return co_yield concept const_cast consteval constinit contract_assert decltype dynamic_cast
    mutable noexcept not_eq or_eq reinterpret_cast requires static_assert static_cast thread_local
    typeid typeof_unqual xor_eq
"""
# What compilers, <stddef.h>, <stdint.h> and the header itself define.
_DEFINED = re.compile(
    r"linux|unix|std|NULL|offsetof|unreachable|WIN(32|64|NT)|(jitdnn|JITDNN)_.*|.*_t"
    r"|(U?INT(_LEAST|_FAST)?(\d+|MAX|PTR)|R?SIZE|PTRDIFF|SIG_ATOMIC|WCHAR|WINT)_(MIN|MAX|WIDTH|C)"
)


def checked_paths(path: object, name: object) -> tuple[Path, Path, str]:
    """Those of the object and of the header, and the function's name."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidArgumentsError(f"export: expected a path, but got {type(path).__name__}")
    if (code_path := Path(path)).suffix not in (".o", ".obj"):
        raise InvalidArgumentsError(f"export: the path {str(path)!r} must end in .o or .obj")
    own = _checked_name(code_path.stem if name is None else name)
    return code_path, replaceable(code_path.with_suffix(".h"), MARK), own


def replaceable(path: Path, mark: bytes) -> Path:
    """The caller named only the object file, so another file of their own must not be lost."""
    if os.path.isfile(path):
        with suppress(OSError), path.open("rb") as file:
            if file.read(len(mark)) == mark:
                return path
        raise InvalidArgumentsError(f"export: {str(path)!r} exists, and jitdnn did not write it")
    return path


def _checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w{0,199}", name, re.ASCII):
        raise InvalidArgumentsError(
            f"export: {name!r} cannot name a C function; give up to 200 letters, digits and "
            "underscores that begin with a letter"
        )
    if name in _KEYWORDS.split() or _DEFINED.fullmatch(name):
        raise InvalidArgumentsError(
            f"export: {name!r} cannot name a C function, because C, C++ or the header reserves it; "
            "give another name"
        )
    if is_c_function(name):
        raise InvalidArgumentsError(
            f"export: {name!r} would replace the C library's function; give another name"
        )
    return name


def write_all(files: Mapping[Path, bytes | bytearray]) -> None:
    """Replaces no file until every one has been written in full."""
    for path in filter(os.path.isdir, files):
        raise InvalidArgumentsError(f"export: {str(path)!r} is a folder")
    partial = {path: path.with_name(f"{path.name}.{os.getpid()}.partial") for path in files}
    try:
        with ExitStack() as clean_up:
            for path, content in files.items():
                with partial[path].open("xb") as file:
                    clean_up.callback(partial[path].unlink, missing_ok=True)
                    file.write(content)
            for path in files:
                partial[path].replace(path)
    except (OSError, ValueError) as failure:
        cause = getattr(failure, "strerror", failure)
        raise InvalidArgumentsError(f"export: cannot write {str(path)!r}: {cause}") from failure

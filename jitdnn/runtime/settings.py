"""Library controls and the environment variables behind them.

A variable is first read when it is needed, so that a bad value cannot make `import jitdnn` fail.
"""

import operator
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from jitdnn.core.engine import ISA_NAMES
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.system import has_perf, usable_cpus

MAX_THREADS = 1024
_THREAD_COUNTS = range(1, MAX_THREADS + 1)
_VERBOSE_LEVELS = range(3)

# Every execution asks for these two, so they are kept once they are known.
_num_threads: int | None = None
_verbose_level: int | None = None


def get_num_threads() -> int:
    """The most threads that a call may use.

    The default is `JITDNN_NUM_THREADS`, or else `OMP_NUM_THREADS`, or else the number of CPUs that
    this process can use.
    """
    global _num_threads
    if _num_threads is None:
        _num_threads = _threads_variable() or min(_openmp_threads() or usable_cpus(), MAX_THREADS)
    return _num_threads


def set_num_threads(n: int) -> None:
    """Let later calls use up to `n` threads. Results do not depend on the count."""
    global _num_threads
    _num_threads = checked_integer("set_num_threads: n", n, _THREAD_COUNTS)


def compile_jobs() -> int:
    """The most kernels to compile at once: `JITDNN_COMPILE_JOBS`, or else one for each thread."""
    return _jobs_variable() or min(get_num_threads(), usable_cpus())


def verbose_level() -> int:
    """What `set_verbose` chose, or else `JITDNN_VERBOSE`, or else 0."""
    global _verbose_level
    if _verbose_level is None:
        _verbose_level = _verbose_variable() or 0
    return _verbose_level


def set_verbose(level: int) -> None:
    """Print nothing (0), a line for each execution (1), or one for each creation too (2)."""
    global _verbose_level
    _verbose_level = checked_integer("set_verbose: level", level, _VERBOSE_LEVELS)


def max_isa() -> str | None:
    """The widest instruction set that `JITDNN_MAX_ISA` allows, if it is set."""
    return _word_variable("JITDNN_MAX_ISA", ISA_NAMES)


def wants_generic_cpu() -> bool:
    """Whether `JITDNN_CPU` asks for code that depends on the instruction set and not the model."""
    return _word_variable("JITDNN_CPU", ("native", "generic")) == "generic"


def convolution_algorithm() -> str:
    """What a convolution's `auto` means: itself, unless `JITDNN_CONV_ALGORITHM` says "direct"."""
    return _word_variable("JITDNN_CONV_ALGORITHM", ("auto", "direct")) or "auto"


def wants_perf_map() -> bool:
    """Whether `JITDNN_PERF_MAP` asks for a map, on a system that has `perf`."""
    return _word_variable("JITDNN_PERF_MAP", ("0", "1")) == "1" and has_perf()


def cache_directory() -> Path | None:
    """The folder of the disk cache, or None if an empty `JITDNN_CACHE_DIR` turns it off."""
    if "JITDNN_CACHE_DIR" in os.environ:
        return _path_variable("JITDNN_CACHE_DIR")
    try:
        return platformdirs.user_cache_path("jitdnn", appauthor=False)
    except RuntimeError:  # a user with no home folder
        return None


def cache_limit() -> int:
    """The most bytes of code on disk: `JITDNN_CACHE_MEGABYTES`, or else 256 MB."""
    return (_integer_variable("JITDNN_CACHE_MEGABYTES", range(1, 2**31)) or 256) << 20


def dump_directory() -> Path | None:
    """The folder in which `JITDNN_DUMP` wants each kernel's IR and assembly, if it is set."""
    folder = _path_variable("JITDNN_DUMP")
    if folder is not None and os.path.exists(folder) and not os.path.isdir(folder):
        raise InvalidArgumentsError(f"JITDNN_DUMP is {str(folder)!r}, which is not a folder")
    return folder


def check_environment() -> None:
    """Raise now if any variable is malformed."""
    for read in (_threads_variable, _verbose_variable, max_isa, cache_limit, dump_directory):
        read()
    convolution_algorithm()
    wants_generic_cpu()
    _jobs_variable()


def checked_integer(name: str, value: Any, allowed: range) -> int:
    """`value`, if it is an integer in the allowed range."""
    with suppress(TypeError):
        if (number := operator.index(value)) in allowed:
            return number
    raise InvalidArgumentsError(
        f"{name} is {value!r}, but must be an integer from {allowed[0]} to {allowed[-1]}"
    )


def _threads_variable() -> int | None:
    return _integer_variable("JITDNN_NUM_THREADS", _THREAD_COUNTS)


def _jobs_variable() -> int | None:
    return _integer_variable("JITDNN_COMPILE_JOBS", _THREAD_COUNTS)


def _openmp_threads() -> int | None:
    """The count for the outermost level. The variable is not ours, so a bad value is ignored."""
    count = re.fullmatch(r"\s*\+?([0-9]{1,9})\s*(,.*)?", os.environ.get("OMP_NUM_THREADS", ""))
    return int(count[1]) if count else None


def _verbose_variable() -> int | None:
    return _integer_variable("JITDNN_VERBOSE", _VERBOSE_LEVELS)


def _integer_variable(name: str, allowed: range) -> int | None:
    value: str | int = os.environ.get(name, "").strip()
    if not value:
        return None
    with suppress(ValueError):
        value = int(value)
    return checked_integer(name, value, allowed)


def _word_variable(name: str, words: tuple[str, ...]) -> str | None:
    text = os.environ.get(name, "")
    word = text.strip().lower()
    if word and word not in words:
        allowed = " or ".join(words) if len(words) == 2 else f"one of {', '.join(words)}"
        raise InvalidArgumentsError(f"{name} is {text!r}, but must be {allowed}")
    return word or None


def _path_variable(name: str) -> Path | None:
    text = os.environ.get(name)
    return Path(os.path.expanduser(text)) if text else None

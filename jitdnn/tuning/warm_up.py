"""`jitdnn.warm_up`"""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jitdnn.core.errors import InvalidArgumentsError, error, status
from jitdnn.runtime import cache, code, compilers, disk_cache, shortcut, threads, warming

Arguments = tuple[Any, ...]
# For each size class, how many problems of a call were in it.
Classes = Counter[Hashable]


@dataclass(frozen=True)
class WarmUpResult:
    """What `warm_up` did.

    Attributes:
        calls: How often it called the function.
        kernels: How many kernels those calls need. All are now in the folder.
        compiles: How many kernels it compiled. The rest were in a cache already.
        seconds: How long it took.
        folder: The disk cache's folder.
    """

    calls: int
    kernels: int
    compiles: int
    seconds: float
    folder: Path


def warm_up(
    function: Callable[..., object],
    inputs: Iterable[Any],
    progress: Callable[[str], object] | None = None,
) -> WarmUpResult:
    """Call a function on some inputs, and put all the code that it needs in the disk cache.

    A process that starts on that folder then compiles nothing for such inputs. It should begin
    with the same first input, because `jit` traces its first call with exact sizes. The calls are
    ordinary ones with right results, so a training step does train.

    Args:
        function: Anything that uses jitdnn: `ops`, primitives or a converted PyTorch model.
        inputs: A tuple of arguments for each call, or a lone argument. A `range` in place of an
            argument, or of all the inputs, stands for each size in it. Sizes are left out if those
            on both sides of them need the same kernels.
        progress: Gets a line of text after each call. `print` will do.
    """
    _check_arguments(function, inputs, progress)
    folder = disk_cache.writable_folder("warm_up")
    started, compiles_before, calls = time.perf_counter(), cache.cache_info().compiles, 0

    def call(arguments: Arguments) -> Classes:
        nonlocal calls
        recording.begin_call()
        try:
            function(*arguments)
        except Exception as failure:
            failure.add_note(f"warm_up was calling it with {_described(arguments)}")
            raise
        calls += 1
        if progress is not None:
            progress(
                f"call {calls}, with {_described(arguments)}: {len(recording.kernels)} kernels"
            )
        return recording.classes

    try:
        with warming.recording() as recording:
            for item in [inputs] if isinstance(inputs, range) else inputs:
                _cover(call, item if isinstance(item, tuple) else (item,))
        if not calls:
            raise InvalidArgumentsError("warm_up: inputs is empty")
        kernels = _store(recording, folder)
    finally:
        compilers.dismiss_workers()
    compiles = cache.cache_info().compiles - compiles_before
    return WarmUpResult(calls, kernels, compiles, time.perf_counter() - started, folder)


def _check_arguments(function: object, inputs: object, progress: object) -> None:
    if not callable(function):
        raise InvalidArgumentsError(
            f"warm_up: function must be callable, but got {type(function).__name__}"
        )
    # An array can be iterated over too, but its rows are not what the caller means.
    is_one_value = isinstance(inputs, str | Mapping) or hasattr(inputs, "shape")
    if is_one_value or not isinstance(inputs, Iterable):
        raise InvalidArgumentsError(
            "warm_up: inputs must be a range, or a list with the arguments of each call, "
            f"but got {type(inputs).__name__}"
        )
    if progress is not None and not callable(progress):
        raise InvalidArgumentsError(
            f"warm_up: progress must be a function such as print, but got {progress!r}"
        )


def _cover(call: Callable[[Arguments], Classes], arguments: Arguments) -> Classes:
    """Makes enough calls to meet every size class within the ranges, and gives those classes.

    A class is an interval, and a layer's sizes grow or shrink with the input's. So if two sizes
    meet the same classes, all between them do too, and a bisection finds the rest.
    """
    place = next((i for i, each in enumerate(arguments) if isinstance(each, range)), None)
    if place is None:
        return call(arguments)
    sizes: range = arguments[place]
    if not sizes:
        raise InvalidArgumentsError(f"warm_up: {sizes} is empty")
    met: Classes = Counter()

    def classes_at(index: int) -> Classes:
        nonlocal met
        classes = _cover(call, (*arguments[:place], sizes[index], *arguments[place + 1 :]))
        met |= classes
        return classes

    def bisect(low: int, at_low: Classes, high: int, at_high: Classes) -> None:
        if high - low > 1 and at_low != at_high:
            middle = (low + high) // 2
            at_middle = classes_at(middle)
            bisect(low, at_low, middle, at_middle)
            bisect(middle, at_middle, high, at_high)

    at_first, last = classes_at(0), len(sizes) - 1
    if last:
        bisect(0, at_first, last, classes_at(last))
    return met


def _store(recording: warming.Recording, folder: Path) -> int:
    """Puts all that a server needs in the folder, and gives the number of kernels."""
    # These calls may have been too small for threads, or may have found this code in memory.
    shortcut.load_entry_point()
    threads.entry_point("parallel")
    kernels = code.disk_entries([*recording.kernels.values(), *recording.specialised_kernels()])
    entries = kernels | code.runtime_entries | recording.markers()
    for key in _missing(entries):
        disk_cache.store(key, entries[key])
    if lost := list(_missing(entries)):
        raise error(
            status.runtime_error,
            f"warm_up: {len(lost)} of {len(entries)} entries did not stay in {folder}; "
            "free some disk space, or raise JITDNN_CACHE_MEGABYTES",
        )
    return len(kernels)


def _missing(keys: Iterable[str]) -> Iterator[str]:
    return (key for key in keys if disk_cache.load(key) is None)


def _described(arguments: Arguments) -> str:
    return f"({', '.join(map(_summary, arguments))})"


def _summary(argument: object) -> str:
    if isinstance(argument, int):
        return str(argument)
    return f"{type(argument).__name__}{list(getattr(argument, 'shape', ())) or ''}"

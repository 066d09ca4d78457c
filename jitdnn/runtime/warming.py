"""What a warm-up learns while its calls run, and what it leaves for a server to find.

Usually a layer's first sizes get a specialised kernel. A server's first request may have any size,
so a warm-up puts a marker in the disk cache for each layer. A marked layer compiles no specialised
kernel: it uses one that is on disk, or else the general one.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from jitdnn.codegen.kernel import Kernel
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.system import after_fork
from jitdnn.runtime import code, disk_cache, host, plan_revision
from jitdnn.runtime.lowered import Lowered


@dataclass
class _Layer:
    first_sizes: Mapping[str, int]
    has_varied: bool = False
    # One for each layout that it had at its first sizes.
    problems: dict[str, Lowered] = field(default_factory=dict)


class Recording:
    """The kernels and the layers that any thread asks for."""

    def __init__(self) -> None:
        self.kernels: dict[str, Kernel] = {}
        self.layers: dict[Hashable, _Layer] = {}
        # How many problems of each size class were asked for since `begin_call`.
        self.classes: Counter[Hashable] = Counter()

    def begin_call(self) -> None:
        self.classes = Counter()
        plan_revision.advance()  # Every problem is then lowered again, and so is seen.

    def specialised_kernels(self) -> Iterator[Kernel]:
        """Those of the layers whose sizes never changed, which lose no speed that way."""
        for layer in list(self.layers.values()):
            if not layer.has_varied:
                for problem in layer.problems.values():
                    yield from problem.replan({}).kernels

    def markers(self) -> dict[str, bytes]:
        """The disk cache's entries that mark the layers."""
        return {_marker(layer): b"" for layer in self.layers}


# The one key is None. `setdefault` lets only one of two threads begin a recording.
_active: dict[None, Recording] = {}
after_fork(_active.clear)


@contextmanager
def recording() -> Iterator[Recording]:
    """Within it, all layers get general kernels, and what they get is noted."""
    own = Recording()
    try:
        if _active.setdefault(None, own) is not own:
            raise InvalidArgumentsError("warm_up: another warm-up is running in this process")
        yield own
    finally:
        if _active.get(None) is own:
            _active.clear()
            plan_revision.advance()


def is_recording() -> bool:
    return bool(_active)


def may_specialise(layer: Hashable, specialised: Kernel) -> bool:
    return disk_cache.load(_marker(layer)) is None or code.is_on_disk(specialised)


def note_specialised(lowered: Lowered) -> None:
    """For a kernel that no other size is known to share."""
    if is_recording():
        _note(lowered, lowered.cache_key)


def note_general(
    lowered: Lowered, layer: Hashable, sizes: Mapping[str, int], interval: Hashable
) -> None:
    """`interval` names the size class, or the part of it that no other class interrupts."""
    if active := _note(lowered, (layer, interval)):
        known = active.layers.setdefault(layer, _Layer(sizes))
        if sizes == known.first_sizes:
            known.problems[lowered.cache_key] = lowered
        else:
            known.has_varied = True


def _note(lowered: Lowered, interval: Hashable) -> Recording | None:
    active, kernel = _active.get(None), lowered.kernel
    if active is None or kernel.target.isa not in host.runnable_isas():
        return None
    active.kernels |= {each.key: each for each in lowered.kernels}
    active.classes[interval] += 1
    return active


def _marker(layer: Hashable) -> str:
    return f"warmed up: {layer!r}"

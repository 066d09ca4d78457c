"""Machine code behind a checked call. Every front end runs its kernels through this."""

from functools import cached_property, partial
from time import perf_counter

from jitdnn.core.arguments import Signature
from jitdnn.runtime import cache, code, settings, verbose
from jitdnn.runtime.launch import Executable
from jitdnn.runtime.lowered import Lowered
from jitdnn.runtime.shortcut import Shortcut


class Compiled:
    """Several threads may call it at once."""

    def __init__(self, lowered: Lowered, aligned_inputs: bool = True) -> None:
        started = perf_counter()
        self.lowered, self._aligned_inputs = lowered, aligned_inputs
        self.executable = Executable(
            lowered.kernel,
            lowered.sizes,
            lowered.most_workers,
            lowered.tables,
            takes_scratch=bool(lowered.scratchpad_workers),
        )
        self._shortcut = Shortcut(lowered.parameters, lowered.in_place, self.executable)
        self.announce("cache_miss", started)

    @cached_property
    def signature(self) -> Signature:
        """The checks in Python, which most primitives never need."""
        return Signature(self.lowered.label.name, self.lowered.parameters, self.lowered.in_place)

    def __call__(self, values: tuple[object, ...]) -> None:
        """Runs on an array, a memory or a DLPack tensor for each parameter."""
        is_verbose = settings.verbose_level()
        if not is_verbose and self._shortcut.run(values):
            return
        started = perf_counter()
        addresses, _keep_alive = self.signature.bind(values, self._aligned_inputs)
        self.executable(addresses)
        if is_verbose:
            verbose.report("exec", self.lowered, perf_counter() - started)

    def announce(self, outcome: str, started: float) -> None:
        """Gives `JITDNN_VERBOSE` and `JITDNN_DUMP` what they ask for when code is made or found."""
        if settings.verbose_level() > 1:
            verbose.report(f"create:{outcome}", self.lowered, perf_counter() - started)
        code.dump(self.lowered.kernel)


def compiled(lowered: Lowered) -> Compiled:
    """From the cache, if it is there."""
    started = perf_counter()
    found: Compiled | None = cache.primitives.find(lowered.key)
    if found is None:
        return cache.primitives.get_or_create(lowered.key, partial(Compiled, lowered))
    found.announce("cache_hit", started)
    return found

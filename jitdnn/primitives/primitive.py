"""The primitive: compiled code behind a checked call."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from time import perf_counter
from typing import Any, ClassVar, Self

from jitdnn.core.arguments import Signature
from jitdnn.core.engine import stream as Stream
from jitdnn.core.enums import primitive_kind
from jitdnn.core.errors import InvalidArgumentsError, error
from jitdnn.primitives.primitive_desc import PrimitiveDesc
from jitdnn.runtime import cache, code, settings, verbose
from jitdnn.runtime.launch import Executable
from jitdnn.runtime.shortcut import Shortcut


class primitive:
    """Machine code for one primitive descriptor. Several threads may call it at once.

    `primitive.kind` lists the kinds of primitive, and a primitive's `kind` is one of them.
    """

    kind: ClassVar[Any] = primitive_kind
    primitive_desc: ClassVar[type[PrimitiveDesc]] = PrimitiveDesc
    _is_compiled = False
    _shortcut: Shortcut | None = None

    def __init__(self, pd: PrimitiveDesc) -> None:
        """Compile the descriptor's kernel, or find it in a cache."""
        if not isinstance(pd, self.primitive_desc):
            raise InvalidArgumentsError(
                f"{type(self).__name__}: expected {self.primitive_desc.__qualname__}, "
                f"but got {type(pd).__qualname__}"
            )
        if type(self) is primitive:
            raise InvalidArgumentsError(f"primitive: this is the base class; use {pd._name()}(pd)")
        self._pd = pd
        self._compile()

    def _compile(self) -> None:
        pd = self._pd
        started, lowered, outcome = perf_counter(), pd._lowered, "cache_hit"

        def create() -> tuple[Signature, Executable, Shortcut | None]:
            nonlocal outcome
            outcome = "cache_miss"
            signature = Signature(pd._name(), lowered.parameters, pd._in_place)
            executable = Executable(lowered.plan)
            checks_values = pd._value_checked.intersection(pd.inputs)
            return signature, executable, None if checks_values else Shortcut(signature, executable)

        parts = cache.primitives.get_or_create(pd._key, create)
        self._signature, self._executable, self._shortcut = parts
        self._is_compiled = True
        if settings.verbose_level() > 1:
            self._report(f"create:{outcome}", started)
        code.dump(lowered.plan.kernel)

    def __call__(self, args: Mapping[int, Any]) -> None:
        """Run on `args`, a map from keys such as `SRC` to memories, arrays or DLPack tensors."""
        is_verbose = settings.verbose_level()
        if not is_verbose and self._shortcut is not None and self._shortcut.run(args):
            return
        if not self._is_compiled:
            self._compile()
        started = perf_counter()
        addresses, _keep_alive = self._signature.bind(args)
        self._pd._check_values(args)
        self._executable(addresses)
        if is_verbose:
            self._report("exec", started)

    def execute(self, stream: Stream, args: Mapping[int, Any]) -> None:
        """The same as calling the primitive: it returns when the work is done."""
        if not isinstance(stream, Stream):
            raise InvalidArgumentsError(
                f"{self._pd._name()}: execute takes a stream first, but got {type(stream).__name__}"
            )
        self(args)

    def get_primitive_desc(self) -> PrimitiveDesc:
        """The primitive descriptor that it was made from."""
        return self._pd

    def get_kind(self) -> primitive_kind:
        """Its member of `primitive.kind`."""
        return primitive_kind(self.kind)

    def __getstate__(self) -> dict[str, Any]:
        """Only the descriptor, whose pickle has the version."""
        return {"pd": self._pd}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._pd = state["pd"]
        # An error here would end a pool's worker before it could answer, so a call meets it again.
        with suppress(error):
            self._compile()

    def __deepcopy__(self, memo: object) -> Self:
        # It is immutable, and its machine code has a single owner.
        return self

    def __repr__(self) -> str:
        return f"<{self._pd._name()} {self._pd._problem()}>"

    def _report(self, event: str, started: float) -> None:
        elapsed, pd = perf_counter() - started, self._pd
        verbose.report(
            event,
            self.kind.name,
            pd.impl_info_str(),
            getattr(pd._desc, "prop_kind", pd._direction).name,
            " ".join(verbose.describe(p.name, p.desc) for p in pd._lowered.parameters),
            str(pd._attributes),
            pd._desc._settings(),
            pd._problem(),
            seconds=elapsed,
        )

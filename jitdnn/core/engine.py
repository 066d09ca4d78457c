"""The engine that code is generated for, and the stream that it runs on."""

from dataclasses import dataclass
from enum import IntFlag
from typing import Self

from jitdnn.core.enums import NamedEnum
from jitdnn.core.errors import InvalidArgumentsError

ISA_NAMES = (
    *("sse2", "avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16"),
    *("neon", "neon_dot", "neon_bf16"),
)


@dataclass(frozen=True, init=False)
class engine:
    """The CPU: `engine()`, or `engine(engine.kind.cpu, 0)` as in DNNL.

    `isa` names the instruction set to generate code for, such as "avx2", "avx512" or "neon".
    The default, None, is the best that this machine has.
    """

    class kind(NamedEnum):
        """DNNL's kinds of device. jitdnn has one CPU and no GPU."""

        any = 0
        cpu = 1
        gpu = 2

    isa: str | None

    def __init__(self, kind: kind = kind.cpu, index: int = 0, *, isa: str | None = None) -> None:
        if index not in range(self.get_count(kind)):
            raise InvalidArgumentsError(
                f"engine: there is no engine of {kind!r} with index {index!r}; "
                "the only one is engine(engine.kind.cpu, 0)"
            )
        if isa is not None and isa not in ISA_NAMES:
            raise InvalidArgumentsError(
                f"engine: unknown isa {isa!r}; expected one of {', '.join(ISA_NAMES)}"
            )
        object.__setattr__(self, "isa", isa)

    @staticmethod
    def get_count(kind: kind) -> int:
        """How many engines of this kind there are."""
        return int(kind is engine.kind.cpu)

    def get_kind(self) -> kind:
        """Always `engine.kind.cpu`."""
        return engine.kind.cpu


Engine = engine  # for signatures in which a parameter hides the class


def checked_engine(caller: str, value: object) -> engine:
    """`value`, if it is an engine."""
    if not isinstance(value, engine):
        raise InvalidArgumentsError(
            f"{caller}: expected a jitdnn.engine, but got {type(value).__name__}"
        )
    return value


class stream:
    """DNNL's queue of work. Every call returns with its work done, so it never holds any."""

    class flags(IntFlag):
        """DNNL's ordering options, all of which a synchronous stream satisfies."""

        default_order = 1
        in_order = 2
        out_of_order = 4
        default_flags = default_order

    def __init__(self, engine: Engine, flags: flags = flags.default_flags) -> None:
        self._engine = checked_engine("stream", engine)

    def get_engine(self) -> Engine:
        """The engine that the stream was made for."""
        return self._engine

    def wait(self) -> Self:
        """Return the stream, at once."""
        return self

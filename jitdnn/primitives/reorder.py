"""Reorder: a copy between any two layouts and types."""

from dataclasses import dataclass
from typing import Any, cast

from jitdnn.core.attributes import primitive_attr
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.engine import Engine, checked_engine
from jitdnn.core.engine import stream as Stream
from jitdnn.core.enums import primitive_kind
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.keys import DST, SRC
from jitdnn.core.memory import memory
from jitdnn.operators.copies import Reorder
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


class reorder(primitive):
    """Copies FROM to TO, which have the same dims and any layouts and types.

    A value is rounded once, to nearest even. Integers saturate, and NaN becomes 0. A primitive
    descriptor's dims and strides may be `RUNTIME_DIM_VAL`.

        reorder(pd)
        reorder(src_memory, dst_memory, [attr])
    """

    kind = primitive_kind.reorder

    @dataclass(frozen=True)
    class _desc(OperationDesc):
        src_desc: MemoryDesc
        dst_desc: MemoryDesc
        _takes_runtime_dims = True

        def _check(self) -> None:
            self._expect("src", self.dst_desc.dims, "dst has")
            for name in "src", "dst":
                if self._get(name).is_any:
                    self._refuse(
                        f"{name} has the layout any; take a real one from a primitive_desc"
                    )

        def _forward(self) -> Reorder:
            return Reorder()

    class primitive_desc(PrimitiveDesc):
        """A planned reorder.

        primitive_desc(src_engine, src_md, dst_engine, dst_md, [attr])
        primitive_desc(src_memory, dst_memory, [attr])
        """

        _takes_post_ops = True
        _takes_scales = _takes_zero_points = _takes_nibbles = "src", "dst"

        def __init__(self, *args: Any, **options: Any) -> None:
            match args:
                case (PrimitiveDesc() as other,):
                    super().__init__(other, **options)
                    return
                case (memory() as src, memory() as dst, *rest):
                    engine, desc = dst.get_engine(), reorder._desc(src.get_desc(), dst.get_desc())
                case (Engine(), src, engine, dst, *rest):
                    engine, desc = checked_engine("reorder", engine), reorder._desc(src, dst)
                case _:
                    raise self._refusal(
                        "expected (src_engine, src_md, dst_engine, dst_md) or two memories, "
                        f"but got ({', '.join(type(value).__name__ for value in args)})"
                    )
            attrs = [rest.pop(0)] if rest and not isinstance(rest[0], bool) else []
            super().__init__(desc, *attrs, engine, *rest, **options)

        def get_src_engine(self) -> Engine:
            """The engine of the source."""
            return self._engine

        def get_dst_engine(self) -> Engine:
            """The engine of the destination."""
            return self._engine

    def __init__(
        self,
        pd: PrimitiveDesc | memory,
        dst: memory | None = None,
        attr: primitive_attr | None = None,
    ) -> None:
        given: Any = pd
        if isinstance(pd, memory) or dst is not None:
            given = reorder.primitive_desc(given, cast(memory, dst), attr)
        elif attr is not None:
            raise InvalidArgumentsError("reorder: give attr to the primitive_desc, not beside it")
        super().__init__(given)

    def execute(self, stream: Stream, args: Any, dst: Any = None) -> None:
        """`execute(stream, args)`, or the shortcut `execute(stream, src, dst)`."""
        super().execute(stream, args if dst is None else {SRC: args, DST: dst})

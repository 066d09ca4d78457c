"""The primitive: compiled code behind a checked call."""

from collections.abc import Mapping
from contextlib import suppress
from operator import itemgetter
from typing import Any, ClassVar, Self

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.engine import stream as Stream
from jitdnn.core.enums import primitive_kind
from jitdnn.core.errors import InvalidArgumentsError, error
from jitdnn.core.keys import SEQ_LENGTHS, key_name
from jitdnn.core.memory import memory
from jitdnn.primitives.primitive_desc import PrimitiveDesc
from jitdnn.primitives.unsized import Unsized
from jitdnn.runtime import host
from jitdnn.runtime.compiled import Compiled, compiled


class primitive:
    """Machine code for one primitive descriptor. Several threads may call it at once.

    `primitive.kind` lists the kinds of primitive, and a primitive's `kind` is one of them.
    """

    kind: ClassVar[Any] = primitive_kind
    primitive_desc: ClassVar[type[PrimitiveDesc]] = PrimitiveDesc
    _compiled: Compiled | Unsized | None = None
    # A dict of this many arguments needs no look in Python. No dict has the default.
    _usual_count = -1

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

    def _compile(self) -> Compiled | Unsized:
        if unsized := self._pd._unsized:
            host.check_runnable(unsized.target)
        self._compiled = unsized or compiled(self._pd.__lowered__)
        keys = self._pd._keys
        self._in_order = itemgetter(*keys)
        if SEQ_LENGTHS not in keys:
            self._usual_count = len(keys)
        return self._compiled

    def __call__(self, args: Mapping[int, Any]) -> None:
        """Run on `args`, a map from keys such as `SRC` to memories, arrays or DLPack tensors."""
        code = self._compiled or self._compile()
        if type(args) is not dict or len(args) != self._usual_count:
            self._check_keys(args)
            values = self._in_order(args)
            if SEQ_LENGTHS in self._pd._keys and isinstance(code, Compiled):
                code.signature.bind(values)
                self._pd._check_values(args)
            code(values)
            return
        try:
            # The tuple keeps the values alive, whatever another thread does to the dict.
            code(self._in_order(args))
        except (KeyError, InvalidArgumentsError):
            self._check_keys(args)
            raise

    def _check_keys(self, args: object) -> None:
        parameters = self._pd._parameters
        needed = ", ".join(map(key_name, parameters))
        if not isinstance(args, Mapping):
            raise self._pd._refusal(
                f"expected a dict of arguments with the keys {needed}, "
                f"but got {type(args).__name__}"
            )
        for key, parameter in parameters.items():
            if args.get(key) is None:
                message = f"{parameter.name} is missing; a call needs the keys {needed}"
                raise self._pd._refusal(message) from None
        for key in args.keys() - parameters.keys():
            desc = args[key].get_desc() if isinstance(args[key], memory) else args[key]
            if not (desc is None or (isinstance(desc, MemoryDesc) and desc.is_zero())):
                raise self._pd._refusal(
                    f"the argument {key_name(key)} is not used; "
                    f"this primitive was created to take {needed}"
                )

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
        return f"<{self._pd._name()} {self._pd._desc._notation()}>"

"""Post-ops: what a primitive does to each result before it stores it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jitdnn.core.activations import ALGORITHMS, BINARY, check_activation
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm, primitive_kind
from jitdnn.core.errors import InvalidArgumentsError, checked_number
from jitdnn.core.keys import MULTIPLE_SRC, SRC_1
from jitdnn.core.tracing import Formula, Number, trace_users

MOST_POST_OPS = 256
MOST_CHAINED_OPERATIONS = 4000


@dataclass(frozen=True)
class PostOp:
    """A formula of the result so far and of the operands; for a sum, of dst's old value."""

    kind: primitive_kind
    parameters: tuple[Any, ...]
    formula: Formula
    operands: tuple[MemoryDesc, ...] = ()

    def __hash__(self) -> int:
        """A formula's hash would take longer than the rest of a lookup. Equality looks at it."""
        return hash((self.kind, len(self.formula.steps), self.operands))

    def key_of(self, operand: int) -> int:
        """What is combined with `ATTR_MULTIPLE_POST_OP(i)` to make the operand's key."""
        return (SRC_1 if self.kind is primitive_kind.binary else MULTIPLE_SRC) + operand

    def with_operands(self, operands: Sequence[MemoryDesc]) -> "PostOp":
        parameters = self.parameters
        if self.kind is primitive_kind.binary:
            parameters = parameters[0], *operands
        return PostOp(self.kind, parameters, self.formula, tuple(operands))


class post_ops:
    """Operations on each result while it is still in a register, in the order of appending."""

    def __init__(self) -> None:
        self._chain: tuple[PostOp, ...] = ()

    def append_sum(self, scale: float = 1.0) -> None:
        """Add `scale` times what dst held before the call."""
        scale = checked_number("append_sum: scale", scale)
        formula = Formula.of(lambda value, old: value + _scaled(old, scale), 2)
        self._append(PostOp(primitive_kind.sum, (scale,), formula))

    def append_eltwise(
        self, scale: float, algorithm: algorithm, alpha: float = 0.0, beta: float = 0.0
    ) -> None:
        """Apply an eltwise algorithm, and multiply by `scale`."""
        given = {"scale": scale, "alpha": alpha, "beta": beta}
        scale, alpha, beta = (checked_number(f"append_eltwise: {n}", v) for n, v in given.items())
        check_activation("append_eltwise", algorithm, alpha, beta)
        function = ALGORITHMS[algorithm].function
        formula = Formula.of(lambda value: _scaled(function(value, alpha, beta), scale), 1)
        self._append(PostOp(primitive_kind.eltwise, (scale, algorithm, alpha, beta), formula))

    def append_binary(
        self, algorithm: algorithm, src1_desc: MemoryDesc, src2_desc: MemoryDesc | None = None
    ) -> None:
        """Combine with a tensor, which has dst's rank and broadcasts along its dims of 1.

        At position i of the chain, its key is `ATTR_MULTIPLE_POST_OP(i) | SRC_1`. Only
        `binary_select` reads `src2_desc`, under `SRC_2`: where that is 0, src1 replaces the result.
        """
        if not any(algorithm is known for known in BINARY):
            raise InvalidArgumentsError(
                f"append_binary: expected a binary algorithm, but got {algorithm!r}"
            )
        descs = (src1_desc, src2_desc) if algorithm is algorithm.binary_select else (src1_desc,)
        operands = checked_operands("append_binary", descs)
        formula = Formula.of(BINARY[algorithm], 1 + len(operands))
        self._append(PostOp(primitive_kind.binary, (algorithm, *operands), formula, operands))

    def append_function(self, function: Callable[..., Number], *operand_descs: MemoryDesc) -> None:
        """Apply a Python function of the result and of further tensors, which broadcast.

        It is traced now, once, and may use operators and `jitdnn.math`. At position i of the chain,
        the key of tensor j is `ATTR_MULTIPLE_POST_OP(i) | MULTIPLE_SRC + j`.
        """
        operands = checked_operands("append_function", operand_descs)
        formula = trace_users("append_function", function, 1 + len(operands))
        self._append(PostOp(primitive_kind.undef, (), formula, operands))

    def len(self) -> int:
        """The number of post-ops."""
        return len(self._chain)

    __len__ = len

    def kind(self, index: int) -> primitive_kind:
        """`sum`, `eltwise` or `binary` from `primitive.kind`, or `undef` for a function."""
        if not isinstance(index, int) or not 0 <= index < self.len():
            raise InvalidArgumentsError(f"post_ops: there is no entry {index!r} among {self.len()}")
        return self._chain[index].kind

    def get_params_sum(self, index: int) -> float:
        """The scale of a sum."""
        return float(self._parameters(index, primitive_kind.sum)[0])

    def get_params_eltwise(self, index: int) -> tuple[float, algorithm, float, float]:
        """The scale, algorithm, alpha and beta of an eltwise."""
        return self._parameters(index, primitive_kind.eltwise)

    def get_params_binary(self, index: int) -> tuple[algorithm, *tuple[MemoryDesc, ...]]:
        """The algorithm and the tensor of a binary, or the two tensors of a select."""
        return self._parameters(index, primitive_kind.binary)

    def __repr__(self) -> str:
        return f"post_ops({', '.join(map(name_of, self._chain))})"

    def _parameters(self, index: int, kind: primitive_kind) -> tuple[Any, ...]:
        if self.kind(index) is not kind:
            found = name_of(self._chain[index])
            raise InvalidArgumentsError(f"post_ops: entry {index} is {found}, not {kind.name}")
        return self._chain[index].parameters

    def _append(self, entry: PostOp) -> None:
        if self.len() == MOST_POST_OPS:
            raise InvalidArgumentsError(f"post_ops: a chain has at most {MOST_POST_OPS} entries")
        if sum(len(each.formula.steps) for each in (*self._chain, entry)) > MOST_CHAINED_OPERATIONS:
            raise InvalidArgumentsError(
                f"post_ops: a chain has at most {MOST_CHAINED_OPERATIONS} operations in all"
            )
        self._chain += (entry,)


def name_of(entry: PostOp) -> str:
    if entry.kind is primitive_kind.sum:
        return "sum"
    return next((each.name for each in entry.parameters if isinstance(each, algorithm)), "function")


def checked_operands(subject: str, descs: object) -> tuple[MemoryDesc, ...]:
    for desc in descs if isinstance(descs, tuple | list) else [None]:
        if not isinstance(desc, MemoryDesc) or desc.is_zero():
            raise InvalidArgumentsError(
                f"{subject}: each operand needs a memory.desc, but got {descs!r}"
            )
    return tuple(descs)  # type: ignore[arg-type]


def _scaled(value: Number, scale: float) -> Number:
    return value if scale == 1 else value * scale

"""What all operation descriptors share: their constructor forms and the checks on tensors."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from enum import IntFlag
from functools import cache
from numbers import Integral
from typing import Any, ClassVar, NoReturn, Self, TypeVar, cast

from jitdnn.core.choices import Forced
from jitdnn.core.descriptor import SIZE_LIMIT, MemoryDesc
from jitdnn.core.enums import algorithm, prop_kind
from jitdnn.core.errors import InvalidArgumentsError, checked_number, speaking_of
from jitdnn.operators.lowering import shapes_of
from jitdnn.operators.operator import Backward, Operator

ABSENT = MemoryDesc()
_SETTINGS = "algorithm", "activation", "direction", "axis", "group_size", "flags", "alpha", "beta"

F = TypeVar("F", bound=IntFlag)


class OperationDesc:
    """A frozen dataclass whose fields are DNNL's parameters, in DNNL's order.

    Those in `_optional` may be left out, even in the middle. Fields named `*_desc` are tensors.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    _optional: ClassVar[tuple[str, ...]] = ()

    def _bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        names, count = tuple(self.__dataclass_fields__), len(args) + len(kwargs)
        for form in _forms(names, self._optional):
            is_complete = len(form) == count and kwargs.keys() == set(form[len(args) :])
            if is_complete and all(map(_suits, form, args)):
                break
        else:
            listed = ", ".join(f"[{name}]" if name in self._optional else name for name in names)
            got = [type(value).__name__ for value in args] + [f"{name}=..." for name in kwargs]
            self._refuse(f"desc takes ({listed}), but got ({', '.join(got)})")
        values, fields = dict(zip(form, args, strict=False), **kwargs), vars(self)
        for name in names:
            value = values.get(name)
            fields[name] = self._tensor(name, value) if name.endswith("_desc") else value
        self._check_direction()

    def _tensor(self, name: str, value: object) -> MemoryDesc:
        desc = ABSENT if value is None else value
        if not isinstance(desc, MemoryDesc):
            self._refuse(f"{name} must be a memory.desc, but got {type(value).__name__}")
        if desc.is_zero() and name not in self._optional:
            self._refuse(f"{name} is required, but got {value!r}")
        return desc

    def _forward(self) -> Operator:
        """The operator that it describes, or whose gradient it describes."""
        raise NotImplementedError

    def _operator(self) -> Operator:
        """What computes it."""
        forward, name = self._forward(), operation_name(type(self))
        if "_backward" not in name:
            return forward
        return Backward(forward, forward.passes[-1 if name.endswith("_weights") else 0])

    def _settled(self, forced: Forced | None) -> Self:
        """With what the environment decides, before any cache or tuning record is asked."""
        return self

    def _tensors(self) -> dict[str, MemoryDesc]:
        """Those of the operator that are present, inputs first, before any layout is chosen."""
        operator = self._operator()
        found = {
            name: self._get(name) for name in operator.inputs + operator.results + operator.saved
        }
        return {name: tensor for name, tensor in found.items() if not tensor.is_zero()}

    def _check_shapes(self) -> None:
        with speaking_of(operation_name(type(self))):
            self._operator().shapes(shapes_of(self._tensors()))

    def _notation(self) -> str:
        """The problem as benchdnn writes it."""
        return self._operator().notation(shapes_of(self._tensors()))

    def _refuse(self, message: str) -> NoReturn:
        raise InvalidArgumentsError(f"{operation_name(type(self))}: {message}")

    def _settings(self) -> str:
        """The parameters that a problem's text leaves out, as DNNL's verbose lines spell them."""
        labels = {"algorithm": "alg", "group_size": "group"}
        found = {name: getattr(self, name) for name in _SETTINGS if hasattr(self, name)}
        return " ".join(
            f"{labels.get(name, name)}:{_spelled(value)}" for name, value in found.items()
        )

    def _check_tensors(self) -> None:
        """For a descriptor whose `__init__` is a dataclass's own."""
        for name, value in vars(self).items():
            if name.endswith("_desc"):
                vars(self)[name] = self._tensor(name, value)
        self._check_direction()

    def _get(self, name: str) -> MemoryDesc:
        """The tensor that the operator calls so. One field may describe several."""
        fields = vars(self)
        if "data_desc" in fields and name.removeprefix("diff_") in ("src", "dst"):
            name = "diff_data" if name.startswith("diff_") else "data"
        return cast(MemoryDesc, fields.get(f"{name}_desc", ABSENT))

    def _require_algorithm(self, name: str, known: Sequence[algorithm]) -> None:
        if not any(vars(self)[name] is each for each in known):
            listed = ", ".join(each.name for each in known)
            self._refuse(f"{name} is {vars(self)[name]!r}, but must be one of {listed}")

    def _make_floats(self, *names: str) -> None:
        for name in names:
            vars(self)[name] = checked_number(
                f"{operation_name(type(self))}: {name}", vars(self)[name]
            )

    def _axis(self, axis: object, data: MemoryDesc) -> int:
        if not isinstance(axis, Integral) or not 0 <= int(axis) < data.ndims:
            self._refuse(
                f"axis is {axis!r}, but dims {data.dims} have the axes 0 to {data.ndims - 1}"
            )
        return int(axis)

    def _positive(self, name: str, value: object) -> int:
        if not isinstance(value, Integral) or not 0 < int(value) < SIZE_LIMIT:
            self._refuse(f"{name} must be a whole number from 1 up, but got {value!r}")
        return int(value)

    def _flags(self, name: str, kind: type[F]) -> F:
        value = vars(self)[name]
        is_foreign = isinstance(value, IntFlag) and not isinstance(value, kind)
        if not isinstance(value, int) or is_foreign or not 0 <= value <= sum(kind):
            self._refuse(f"{name} must be a combination of {kind.__name__}, but got {value!r}")
        return kind(value)

    def _check_direction(self) -> None:
        """A forward descriptor's `prop_kind`, or the dims of a backward one's `diff_data`."""
        fields = vars(self)
        if "diff_data_desc" in fields:
            diff = fields["diff_data_desc"].dims
            if diff != (dims := fields.get("data_desc", fields["diff_data_desc"]).dims):
                self._refuse(f"diff_data has dims {diff}, but data has {dims}")
        if "_backward" in operation_name(type(self)) or "prop_kind" not in fields:
            return
        kind = fields["prop_kind"]
        if kind is not prop_kind.forward_training and kind is not prop_kind.forward_inference:
            self._refuse(f"prop_kind must be forward_training or forward_inference, not {kind!r}")


def operation_name(nested_class: type) -> str:
    """The name of the primitive that a `desc` or `primitive_desc` class belongs to."""
    return nested_class.__qualname__.partition(".")[0]


def _spelled(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:g}" if isinstance(value, float) else str(int(value))
    return getattr(value, "name", "function")


def _suits(name: str, value: object) -> bool:
    """Whether a positional value can be meant for this parameter, judging by tensor or not."""
    return value is None or name.endswith("_desc") == isinstance(value, MemoryDesc)


@cache
def _forms(names: tuple[str, ...], optional: tuple[str, ...]) -> list[list[str]]:
    """The parameter lists that result from leaving out some optional ones, longest first."""
    return [
        [name for name in names if name not in omitted]
        for count in range(len(optional) + 1)
        for omitted in itertools.combinations(optional, count)
    ]

"""What all operation descriptors share: their constructor, and the checks on parameters."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import MISSING
from enum import Enum, IntFlag
from functools import cached_property, lru_cache
from numbers import Integral
from types import NoneType
from typing import Any, ClassVar, NoReturn, Self, cast

from jitdnn.codegen.target import Target
from jitdnn.core.attributes import Attributes
from jitdnn.core.choices import Forced
from jitdnn.core.descriptor import SIZE_LIMIT, MemoryDesc
from jitdnn.core.enums import prop_kind
from jitdnn.core.errors import (
    InvalidArgumentsError,
    UnimplementedError,
    checked_number,
    speaking_of,
)
from jitdnn.core.layout import Ints
from jitdnn.operators.cache_keys import descriptor_key
from jitdnn.operators.lowering import Problem, shapes_of
from jitdnn.operators.operator import Backward, Descs, Operator
from jitdnn.runtime.lowered import Label

ABSENT = MemoryDesc()
_SETTINGS = "algorithm", "activation", "direction", "axis", "group_size", "flags", "alpha", "beta"
_FORWARD_KINDS = prop_kind.forward_training, prop_kind.forward_inference


class OperationDesc:
    """A frozen dataclass whose fields are DNNL's parameters, in DNNL's order.

    A parameter is checked by its name, in `_checked`, and those named `*_desc` are tensors.
    A subclass names its operator in `_forward`, and checks how its parameters agree in `_check`.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    _optional: ClassVar[tuple[str, ...]] = ()
    _takes_runtime_dims: ClassVar[bool] = False
    # What `prop_kind` may be in a backward pass, and the type of `flags`.
    _backward_kinds: ClassVar[Sequence[Enum]]
    _flag_type: ClassVar[type[IntFlag]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Unlike a dataclass's own, it lets those in `_omissible` be left out in the middle."""
        fields = self.__dataclass_fields__.items()
        values = {name: None if each.default is MISSING else each.default for name, each in fields}
        kind: type = type(self)
        form = _form(kind, tuple(map(type, args)), *kwargs)
        values.update(zip(form, args, strict=False), **kwargs)
        vars(self).update(values)
        self.__post_init__()

    @classmethod
    def _omissible(cls) -> tuple[str, ...]:
        """The parameters that a call may leave out. Where it is unclear which, the first go."""
        return cls._optional

    def __post_init__(self) -> None:
        fields = vars(self)
        for name in self.__dataclass_fields__:
            fields[name] = self._checked(name, fields[name])
        if "diff_data_desc" in fields and "data_desc" in fields:
            self._expect("diff_data", fields["data_desc"].dims, "data has")
        self._check()

    # It writes a field, which is frozen to all but the constructor.
    _set = object.__setattr__

    def _checked(self, name: str, value: Any) -> Any:
        """One parameter, in the form in which it is stored. Those before it have been checked."""
        if name.endswith("_desc"):
            return self._tensor(name, value)
        match name:
            case "prop_kind":
                is_backward = "_backward" in operation_name(type(self))
                self._require(name, self._backward_kinds if is_backward else _FORWARD_KINDS)
            case "algorithm" | "activation":
                self._require(name, self._algorithms)
            case "alpha" | "beta" | "k" | "epsilon":
                return checked_number(f"{operation_name(type(self))}: {name}", value)
            case "local_size" | "group_size":
                if not isinstance(value, Integral) or not 0 < int(value) < SIZE_LIMIT:
                    self._refuse(f"{name} must be a whole number from 1 up, but got {value!r}")
                return int(value)
            case "axis":
                return self._axis(value, self._dims("data"))
            case "flags":
                return self._flags(value)
        return value

    @property
    def _algorithms(self) -> Sequence[Enum]:
        """What `algorithm` or `activation` may be."""
        raise NotImplementedError

    def _check(self) -> None:
        """Refuses parameters that do not go together. By default the operator judges the shapes."""
        with speaking_of(operation_name(type(self))):
            operator = self._operator()
            operator.shapes(shapes_of(self._tensors(operator)))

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

    def _tensors(self, operator: Operator | None = None) -> dict[str, MemoryDesc]:
        """Those of its operator that are present, inputs first, before any layout is chosen."""
        operator, found = operator or self._operator(), {}
        for name in operator.inputs + operator.results + operator.saved:
            if (tensor := self._get(name)).dims:
                found[name] = tensor
        return found

    def _get(self, name: str) -> MemoryDesc:
        """The tensor that the operator calls so. One field may describe several."""
        fields = vars(self)
        if "data_desc" in fields and name.removeprefix("diff_") in ("src", "dst"):
            name = "diff_data" if name.startswith("diff_") else "data"
        return cast(MemoryDesc, fields.get(f"{name}_desc", ABSENT))

    def _role(self, name: str) -> str:
        """The name of a tensor, or that of its gradient if this direction has only the gradient."""
        return name if f"{name}_desc" in self.__dataclass_fields__ else f"diff_{name}"

    def _dims(self, name: str) -> Ints:
        """Those of a tensor or of its gradient. An absent one has none."""
        fields = vars(self)
        tensor: MemoryDesc = fields.get(f"{name}_desc") or fields.get(f"diff_{name}_desc", ABSENT)
        return tensor.dims

    def _notation(self) -> str:
        """The problem as benchdnn writes it."""
        return self._operator().notation(shapes_of(self._tensors()))

    def _settings(self) -> str:
        """The parameters that a problem's text leaves out, as DNNL's verbose lines spell them."""
        labels = {"algorithm": "alg", "group_size": "group"}
        found = {name: getattr(self, name) for name in _SETTINGS if hasattr(self, name)}
        return " ".join(
            f"{labels.get(name, name)}:{_spelled(value)}" for name, value in found.items()
        )

    def _refuse(self, message: str) -> NoReturn:
        raise InvalidArgumentsError(f"{operation_name(type(self))}: {message}")

    def _refuse_dims(self, name: str, reason: str) -> NoReturn:
        self._refuse(f"{self._role(name)} has dims {self._dims(name)}, but {reason}")

    def _expect(self, name: str, dims: Ints, source: str) -> None:
        """Refuses a tensor that is present with other dims. `source` says where they come from."""
        if self._dims(name) not in (dims, ()):
            self._refuse_dims(name, f"{source} {dims}")

    def _check_rank(self, name: str, lowest: int) -> None:
        if not lowest <= len(self._dims(name)) <= 5:
            self._refuse_dims(name, f"its rank must be {lowest} to 5")

    def _require(self, name: str, known: Sequence[Enum]) -> None:
        value = getattr(self, name)
        if not isinstance(value, type(known[0])) or value not in known:
            listed = ", ".join(each.name for each in known)
            self._refuse(f"{name} is {value!r}, but must be one of {listed}")

    def _tensor(self, name: str, value: object) -> MemoryDesc:
        desc = ABSENT if value is None else value
        if not isinstance(desc, MemoryDesc):
            self._refuse(f"{name} must be a memory.desc, but got {type(value).__name__}")
        if desc.is_zero() and name not in self._optional:
            self._refuse(f"{name} is required, but got {value!r}")
        if desc.has_runtime_dims and not self._takes_runtime_dims:
            self._refuse_runtime_dims(name, desc)
        return desc

    def _refuse_runtime_dims(self, name: str, desc: MemoryDesc) -> NoReturn:
        raise UnimplementedError(
            f"{operation_name(type(self))}: {name} is {desc}, but only matmul and reorder take "
            "run-time dims and strides; make a descriptor for each size"
        )

    def _axis(self, axis: object, dims: Ints) -> int:
        if not isinstance(axis, Integral) or not 0 <= int(axis) < len(dims):
            self._refuse(f"axis is {axis!r}, but dims {dims} have the axes 0 to {len(dims) - 1}")
        return int(axis)

    def _flags(self, value: object) -> IntFlag:
        kind = self._flag_type
        is_foreign = isinstance(value, IntFlag) and not isinstance(value, kind)
        if not isinstance(value, int) or is_foreign or not 0 <= value <= sum(kind):
            self._refuse(f"flags must be a combination of {kind.__name__}, but got {value!r}")
        return kind(value)


class DescribedProblem(Problem):
    """People and tuning records know it by its descriptor."""

    def __init__(
        self,
        desc: OperationDesc,
        operator: Operator,
        tensors: Descs,
        attributes: Attributes,
        target: Target,
    ) -> None:
        super().__init__(operator, tensors, attributes, target)
        self._desc = desc

    @property
    def desc(self) -> OperationDesc:
        return self._desc

    @property
    def name(self) -> str:
        return operation_name(type(self._desc))

    @cached_property
    def label(self) -> Label:
        desc, operator = self.desc, self.operator
        direction = desc.prop_kind.name if hasattr(desc, "prop_kind") else operator.direction
        words = str(self.attributes), desc._settings(), desc._notation()
        return Label(self.name, operator.kind, direction, *words)

    @cached_property
    def cache_key(self) -> str:
        return descriptor_key(self.desc, self.attributes)

    def identity(self) -> Hashable:
        return self.desc, self.attributes


def operation_name(nested_class: type) -> str:
    """The name of the primitive that a `desc` or `primitive_desc` class belongs to."""
    return nested_class.__qualname__.partition(".")[0]


def _spelled(value: object) -> str:
    if isinstance(value, int | float):
        return f"{value:g}" if isinstance(value, float) else str(int(value))
    return getattr(value, "name", "function")


@lru_cache(maxsize=256)
def _form(kind: type[OperationDesc], types: tuple[type, ...], *keywords: str) -> list[str]:
    """The parameters that a call names, with positional values of these types."""
    names = list(kind.__dataclass_fields__)
    optional = [name for name in kind._omissible() if name in names]
    for count in range(len(optional) + 1):
        for omitted in itertools.combinations(optional, count):
            form = [name for name in names if name not in omitted]
            is_complete = len(form) >= len(types) and set(keywords) == set(form[len(types) :])
            if is_complete and all(map(_suits, form, types)):
                return form
    listed = ", ".join(f"[{name}]" if name in optional else name for name in names)
    got = [each.__name__ for each in types] + [f"{name}=..." for name in keywords]
    raise InvalidArgumentsError(
        f"{operation_name(kind)}: desc takes ({listed}), but got ({', '.join(got)})"
    )


def _suits(name: str, given: type) -> bool:
    """Whether a positional value can be meant for this parameter, judging by tensor or not."""
    return given is NoneType or name.endswith("_desc") == issubclass(given, MemoryDesc)

"""The decisions in a plan. A planner proposes each, and a person or the tuner may overrule it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

from jitdnn.core.errors import InvalidArgumentsError

Setting = int | str
# A plan, or some of it: the value of each field.
Fields = Mapping[str, Setting]
Forced = tuple[tuple[str, Setting], ...]


@dataclass(frozen=True)
class Choice:
    """One field of a plan."""

    value: Setting
    # Other legal values that a tuner should try, the most promising first.
    alternatives: tuple[Setting, ...]


class Choices:
    """Records a planner's decisions, and puts the forced values in their place."""

    def __init__(self, forced: Fields) -> None:
        self._forced = forced
        self.made: dict[str, Choice] = {}

    def copy(self) -> "Choices":
        other = Choices(self._forced)
        other.made = dict(self.made)
        return other

    def among(self, field: str, options: Sequence[str], constraint: str) -> str:
        """The first of `options`, unless another is forced. `constraint` says what limits them."""
        field = self._numbered(field)
        value = str(self._forced.get(field, options[0]))
        if value not in options:
            raise self._refusal(field, f"one of {', '.join(options)}", constraint)
        self.made[field] = Choice(value, tuple(other for other in options if other != value))
        return value

    def number(self, field: str, proposed: int, legal: range, constraint: str) -> int:
        """`proposed`, unless another legal number is forced."""
        field = self._numbered(field)
        value = self._forced.get(field, proposed)
        if field in self._forced and (isinstance(value, str) or value not in legal):
            step = f" in steps of {legal.step}" if legal.step > 1 else ""
            raise self._refusal(field, f"from {legal[0]} to {legal[-1]}{step}", constraint)
        nearby = (
            round(int(value) * scale / legal.step) * legal.step for scale in (2, 0.5, 1.5, 0.75)
        )
        others = dict.fromkeys(n for n in nearby if n in legal and n != value)
        self.made[field] = Choice(value, tuple(others))
        return int(value)

    def forced(self, field: str) -> Setting | None:
        """What the next decision of this name must be, if anything."""
        return self._forced.get(self._numbered(field))

    def unused(self) -> list[str]:
        """The forced fields that no decision has asked for."""
        return [field for field in self._forced if field not in self.made]

    def check_all_used(self) -> None:
        if unused := self.unused():
            raise InvalidArgumentsError(
                f"the plan has no field {unused[0]!r}; it has {', '.join(self.made) or 'none'}"
            )

    def _numbered(self, field: str) -> str:
        """A kernel with several products has depth, depth2, depth3..."""
        earlier = sum(name.rstrip("0123456789") == field for name in self.made)
        return f"{field}{earlier + 1}" if earlier else field

    def _refusal(self, field: str, allowed: str, constraint: str) -> InvalidArgumentsError:
        return InvalidArgumentsError(
            f"the plan has {field}={self._forced[field]!r}, "
            f"but {field} must be {allowed}: {constraint}"
        )


def spelled(fields: Fields) -> str:
    """As `--plan` takes it."""
    return ",".join(f"{field}={value}" for field, value in fields.items())


def checked_plan(operation: str, plan: object) -> Forced:
    """A caller's `plan=`, in a form that can be hashed."""
    if not isinstance(plan, Mapping):
        raise InvalidArgumentsError(
            f"{operation}: plan must map fields to values, but got {type(plan).__name__}"
        )
    for field, value in plan.items():
        is_setting = isinstance(value, Integral | str) and not isinstance(value, bool)
        if not isinstance(field, str) or not is_setting:
            raise InvalidArgumentsError(
                f"{operation}: plan must map names to integers or strings, "
                f"but has {field!r}: {value!r}"
            )
    return tuple((k, str(v) if isinstance(v, str) else int(v)) for k, v in plan.items())

"""The decisions in a plan. A planner proposes each, and a person or the tuner may overrule it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jitdnn.core.errors import InvalidArgumentsError

Setting = int | str


@dataclass(frozen=True)
class Choice:
    """One field of a plan."""

    value: Setting
    # Other legal values that a tuner should try, the most promising first.
    alternatives: tuple[Setting, ...]


class Choices:
    """Records a planner's decisions, and puts the forced values in their place."""

    def __init__(self, operation: str, forced: Mapping[str, Setting]) -> None:
        self._operation, self._forced = operation, forced
        self.made: dict[str, Choice] = {}

    def copy(self) -> Choices:
        other = Choices(self._operation, self._forced)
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
            step = f" in steps of {legal.step}" * (legal.step > 1)
            raise self._refusal(field, f"from {legal[0]} to {legal[-1]}{step}", constraint)
        nearby = (
            round(int(value) * scale / legal.step) * legal.step for scale in (2, 0.5, 1.5, 0.75)
        )
        others = dict.fromkeys(n for n in nearby if n in legal and n != value)
        self.made[field] = Choice(value, tuple(others))
        return int(value)

    def unused(self) -> list[str]:
        """The forced fields that no decision has asked for."""
        return [field for field in self._forced if field not in self.made]

    def check_all_used(self) -> None:
        if unused := self.unused():
            raise InvalidArgumentsError(
                f"{self._operation}: the plan has no field {unused[0]!r}; "
                f"it has {', '.join(self.made) or 'none'}"
            )

    def _numbered(self, field: str) -> str:
        """A primitive with several products has depth, depth2, depth3..."""
        earlier = sum(name.rstrip("0123456789") == field for name in self.made)
        return f"{field}{earlier + 1}" if earlier else field

    def _refusal(self, field: str, allowed: str, constraint: str) -> InvalidArgumentsError:
        return InvalidArgumentsError(
            f"{self._operation}: the plan has {field}={self._forced[field]!r}, "
            f"but {field} must be {allowed}: {constraint}"
        )

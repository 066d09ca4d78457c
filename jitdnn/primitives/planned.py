"""Which plan a problem gets: the one that is forced, else the tuned one, else the planner's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from jitdnn.codegen.target import Target
from jitdnn.core.choices import Setting
from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.primitives.lowering import Lowered
from jitdnn.runtime import tuning_records

Fields = Mapping[str, Setting]
Forced = tuple[tuple[str, Setting], ...]
Origin = Literal["default", "tuned", "forced"]


@dataclass(frozen=True)
class Planned:
    lowered: Lowered
    origin: Origin
    cache_key: str
    # The problem, target and plan. It is text because a string remembers its hash.
    key: str


def plan_for(
    cache_key: str, target: Target, forced: Forced | None, lower: Callable[[Fields], Lowered]
) -> Planned:
    def planned(fields: Fields, origin: Origin) -> Planned:
        lowered = lower(fields)
        return Planned(lowered, origin, cache_key, f"{cache_key} {target} {fields_of(lowered)}")

    if forced:
        return planned(dict(forced), "forced")
    if forced is not None or (tuned := tuning_records.load(cache_key, target)) is None:
        return planned({}, "default")
    with suppress(InvalidArgumentsError, UnimplementedError):
        return planned(tuned, "tuned")
    # Another release or instruction set made the record. Some of its fields may still apply.
    default = planned({}, "default")
    if shared := {field: tuned[field] for field in tuned if field in default.lowered.choices}:
        with suppress(InvalidArgumentsError, UnimplementedError):
            return planned(shared, "tuned")
    return default


def fields_of(lowered: Lowered) -> dict[str, Setting]:
    return {field: choice.value for field, choice in lowered.choices.items()}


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

"""`--plan` and `--no-tuned`, which `bench`, `dump` and `export` share."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

import jitdnn
from jitdnn.cli.errors import BadInputError, PlanError
from jitdnn.cli.problems.problem import Problem
from jitdnn.core.choices import Fields, spelled
from jitdnn.runtime.lowered import lowered_of


@dataclass(frozen=True)
class PlanRequest:
    fields: Fields | None
    """As `plan=` takes them: None is the tuned plan if there is one."""

    def __str__(self) -> str:
        return "tuned" if self.fields is None else spelled(self.fields) or "default"

    def primitive_desc(self, problem: Problem, engine: jitdnn.engine) -> Any:
        pd = problem.primitive_desc(engine)
        # Planning again for nothing would count as time to create the primitive.
        if self == TUNED_PLAN or (self == DEFAULT_PLAN and origin_of(pd) == "default"):
            return pd
        try:
            return type(pd)(pd, plan=self.fields)
        except jitdnn.error as refusal:
            raise PlanError(str(refusal)) from refusal


TUNED_PLAN = PlanRequest(None)
DEFAULT_PLAN = PlanRequest({})


def origin_of(pd: Any) -> str:
    """`default`, `tuned` or `forced`."""
    return lowered_of("--plan", pd).origin


def parse_plan(text: str) -> PlanRequest:
    if text in ("default", "tuned"):
        return DEFAULT_PLAN if text == "default" else TUNED_PLAN
    fields: dict[str, int | str] = {}
    for part in text.split(","):
        field, _, value = (word.strip() for word in part.partition("="))
        if not field or not value:
            raise BadInputError(f"--plan: got {part!r}, expected FIELD=VALUE, default or tuned")
        if field in fields:
            raise BadInputError(f"--plan: {field} comes twice; give each plan its own --plan")
        fields[field] = int(value) if re.fullmatch(r"-?[0-9]{1,18}", value) else value
    return PlanRequest(fields)


def takes_plans(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options to a command, which receives `plans`: one request or more."""

    @click.option(
        "--plan",
        multiple=True,
        metavar="FIELD=VALUE,...",
        help="Force fields of the plan, or name `default` or `tuned`. Repeat it to compare plans.",
    )
    @click.option("--no-tuned", is_flag=True, help="Ignore what `jitdnn tune` has kept.")
    @functools.wraps(command)
    def with_plans(*args: Any, plan: tuple[str, ...], no_tuned: bool, **others: Any) -> Any:
        plans = list({str(each): each for each in map(parse_plan, plan)}.values())
        if no_tuned and TUNED_PLAN in plans:
            raise BadInputError("--plan tuned contradicts --no-tuned")
        return command(*args, plans=plans or [DEFAULT_PLAN if no_tuned else TUNED_PLAN], **others)

    return with_plans

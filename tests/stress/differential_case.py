"""One problem of the differential run: drawing its plan, and checking it between guard pages."""

import shlex
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from unittest import mock

import click

import jitdnn
from jitdnn.cli.errors import PlanError
from jitdnn.cli.measure import own_side
from jitdnn.cli.measure.check import judge, random_inputs
from jitdnn.cli.problems import tensor
from jitdnn.cli.problems.plans import PlanRequest, takes_plans
from jitdnn.cli.selection.arguments import selects_problems
from jitdnn.runtime import launch
from tests.check import general_kernels, guarded_bytes, threads
from tests.stress.differential_isa import command_for, draw_isa, using
from tests.stress.differential_problems import draw_arguments

THREADS = 3
# A small problem is cut into several blocks only by values far below the planner's.
SMALL_VALUES = {"room": (1, 2, 4, 8), "depth": (16, 32, 64)}


@click.command()
@selects_problems
@takes_plans
def _read(selection, plans):
    return *selection.read(), *plans


@dataclass(frozen=True)
class Case:
    isa: str
    arguments: tuple[str, ...]

    def __str__(self):
        """The shell command that repeats it."""
        options = "--check", "--time=0", f"--threads=1,{THREADS}", "--no-tuned"
        return f"{command_for(self.isa)} bench {shlex.join((*options, *self.arguments))}"

    @contextmanager
    def opened(self):
        """The problem and the plan, as that command reads them."""
        with using(self.isa):
            yield _read.main([*self.arguments, "--no-tuned"], standalone_mode=False)


def draw_case(kind, rng):
    while True:
        case = Case(draw_isa(rng), tuple(draw_arguments(kind, rng)))
        with case.opened() as (problem, _):
            if "nothing to average" not in problem.skip_reason:
                return case


def with_random_plan(case, rng):
    """Forces up to four fields, each to a value that the planner allows given the others."""
    with case.opened() as (problem, plan):
        pd = plan.primitive_desc(problem, jitdnn.engine())
        for _ in range(rng.randint(0, 4)):
            offers = {field: _offers(field, each) for field, each in pd.__lowered__.choices.items()}
            if fields := [field for field in offers if offers[field] and field not in plan.fields]:
                [field] = rng.choices(fields, [len(offers[each]) for each in fields])
                wish = PlanRequest(plan.fields | {field: rng.choice(offers[field])})
                with suppress(PlanError):
                    pd, plan = wish.primitive_desc(problem, jitdnn.engine()), wish
    return replace(case, arguments=(*case.arguments, f"--plan={plan}")) if plan.fields else case


def _offers(field, choice):
    return SMALL_VALUES.get(field.rstrip("0123456789"), ()) * 2 + choice.alternatives


class _GuardedScratch:
    """Never has room, so that each call gets exactly the bytes that it asks for."""

    space = -1, 0, None

    def __init__(self, allocate):
        self._allocate = allocate

    def grow(self, size):
        scratch = self._allocate(size)
        return size, scratch.ctypes.data, scratch


@contextmanager
def _guard_pages(at_end):
    """Puts the benchmark's tensors, workspace and scratch against a page that faults."""
    allocate = partial(guarded_bytes, at_end=at_end)
    with (
        mock.patch.object(tensor, "allocate", allocate),
        mock.patch.object(own_side, "allocate", allocate),
        mock.patch.object(launch, "_scratch", _GuardedScratch(allocate)),
    ):
        yield


def fault_of(case):
    """What is wrong with the results, or nothing. Each kernel runs against each guard.

    Under the default plan, the specialised kernel and the general one must give the same bits.
    """
    with case.opened() as (problem, plan), threads(THREADS):
        primitives = {"specialised": own_side.create(problem, plan)[0]}
        if not plan.fields:
            with general_kernels():
                primitives["general"] = own_side.create(problem, plan)[0]
        originals = random_inputs(problem)
        expected, bits = problem.reference(originals), []
        for kernel, (count, at_end) in product(primitives, [(THREADS, True), (1, False)]):
            jitdnn.set_num_threads(count)
            with _guard_pages(at_end):
                inputs = random_inputs(problem)
                side = own_side.own_side(problem, primitives[kernel], inputs)
                outputs = side.outputs()
            error, limit = judge(problem, side.implementation, outputs, expected)
            run = f"the {kernel} kernel with {count} thread(s)"
            if not error <= limit:
                return f"error {error:.3g} is over {limit:.3g} in {run}"
            if _bits(inputs) != _bits(originals):
                return f"an input was overwritten by {run}"
            bits.append(_bits(outputs))
            if bits[-1] != bits[0]:
                return f"{run} gives other bits than the specialised one with {THREADS}"
    return ""


def _bits(arrays):
    return [array.tobytes() for array in arrays.values()]

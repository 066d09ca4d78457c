"""A problem of the differential run that `jitdnn bench` can state, with its variations."""

import shlex
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import click

import jitdnn
from jitdnn.cli.measure import own_side
from jitdnn.cli.measure.check import judge, random_inputs
from jitdnn.cli.problems.notation import NIBBLES
from jitdnn.cli.problems.plans import PlanRequest
from jitdnn.cli.selection.arguments import selects_problems
from tests.check import general_kernels
from tests.stress import differential_variations as variations
from tests.stress.differential_isa import command_for
from tests.stress.differential_problems import draw_arguments
from tests.stress.differential_runs import THREADS, fault_among


@click.command()
@selects_problems
def _read(selection):
    [problem] = selection.read()
    return problem


@lru_cache(maxsize=1)
def _parsed(arguments):
    problem = _read.main(list(arguments), standalone_mode=False)
    return type(problem), problem.text, problem.settings


@dataclass(frozen=True)
class Case:
    isa: str
    arguments: tuple[str, ...]
    plan: dict = field(default_factory=dict)
    steps: dict = field(default_factory=dict)
    """For each input with negative strides, the steps of the slice that it is."""
    has_lengths: bool = False
    open_dims: str = ""

    @classmethod
    def draw(cls, kind, isa, rng):
        case = cls(isa, tuple(draw_arguments(kind, rng)))
        while "nothing to average" in case.problem().skip_reason:
            case = cls(isa, tuple(draw_arguments(kind, rng)))
        case = replace(case, has_lengths=kind == "rnn" and rng.random() < 0.5)
        problem = case.problem()
        if kind in ("matmul", "reorder") and rng.random() < 0.3:
            case = replace(case, open_dims=variations.draw_open_dims(rng, problem))
        if rng.random() < 0.3:
            inputs = variations.reversible(problem)
            chosen = rng.sample(list(inputs), min(len(inputs), rng.choice((1, 2, 9))))
            steps = {name: variations.draw_steps(rng, inputs[name]) for name in chosen}
            case = replace(case, steps={name: each for name, each in steps.items() if each})
        return case

    def __str__(self):
        """The nearest shell command, with what that leaves out as a comment."""
        options = ["--check", "--time=0", f"--threads=1,{THREADS}", "--no-tuned", *self.arguments]
        options += [f"--plan={PlanRequest(self.plan)}"] * bool(self.plan)
        varied = {name: getattr(self, name) for name in ("steps", "has_lengths", "open_dims")}
        comment = "".join(f" # {name}={value}" for name, value in varied.items() if value)
        return f"{command_for(self.isa)} bench {shlex.join(options)}{comment}"

    @property
    def takes_plan(self):
        return not self.open_dims

    def problem(self):
        driver, text, settings = _parsed(self.arguments)
        problem = (variations.RnnWithLengths if self.has_lengths else driver)(text, settings)
        for name, steps in self.steps.items():
            variations.reverse(problem, name, steps)
        return problem

    def lowered(self):
        return PlanRequest(self.plan).primitive_desc(self.problem(), jitdnn.engine()).__lowered__

    def features(self):
        problem = self.problem()
        settings, weights = problem.settings, problem.inputs.get("weights")
        is_product = problem.driver in ("conv", "deconv", "ip", "matmul")
        weights_type = weights.dtype if is_product and weights else ""
        is_quantized = weights_type in ("s8", "u8", *NIBBLES)
        scales, zero_points = problem.attributes.scales, problem.attributes.zero_points
        groups = scales["weights"].groups if "weights" in scales else ()
        return {
            "binary post-ops": any(op.is_binary for op in problem.post_ops),
            "sequence lengths": self.has_lengths,
            "RUNTIME_DIM_VAL": self.open_dims,
            "weights in 8 bits": is_quantized and weights_type not in NIBBLES,
            "weights in 4 bits": weights_type in NIBBLES,
            "weights in groups": is_quantized and max(groups, default=1) > 1,
            "weights with zero points": "weights" in zero_points,
            "integer activations": is_quantized and problem.inputs["src"].dtype in ("s8", "u8"),
            "RMS norm": "M" in settings.flags,
            "LSTM peepholes": settings.with_peephole,
            "LSTM projection": settings.with_projection,
        }

    def fault(self):
        problem, plan = self.problem(), PlanRequest(self.plan)
        kernels = {"specialised": own_side.create(problem, plan)[0]}
        if self.open_dims:
            sized = kernels["specialised"]
            kernels["open"] = variations.OpenPrimitive.beside(problem, sized, self.open_dims)
        if not self.plan:
            with general_kernels():
                kernels["general"] = own_side.create(problem, plan)[0]
        expected = problem.reference(random_inputs(problem))

        def run(primitive, inputs):
            return own_side.own_side(problem, primitive, inputs).outputs()

        def judged(primitive, outputs):
            return judge(problem, primitive.get_primitive_desc().impl_info_str(), outputs, expected)

        return fault_among(kernels, partial(random_inputs, problem), run, judged)

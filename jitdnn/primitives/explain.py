"""A plan in words."""

import textwrap

from jitdnn.codegen.index import evaluate
from jitdnn.codegen.kernel import Listing
from jitdnn.core.choices import Choice
from jitdnn.primitives.lowering import Lowered
from jitdnn.primitives.planned import Origin


def explain(title: str, lowered: Lowered, origin: Origin, listing: Listing) -> str:
    plan, sizes = lowered.plan, lowered.plan.launch_sizes()
    threads = f"{sizes['workers']} now; the work is worth at most {plan.most_workers}"
    sections = {
        "tensors": [f"{parameter.name}: {parameter.desc}" for parameter in lowered.parameters],
        f"plan ({origin})": [_field(name, choice) for name, choice in lowered.choices.items()],
        "steps": [line for step in plan.kernel.steps for line in step.describe(sizes).splitlines()],
        "threads": [threads],
        "phases": [f"{name}, tasks: {evaluate(tasks, sizes):,}" for name, tasks in listing.phases],
        "scratch": [
            f"{buffer.name}: {evaluate(size, sizes):,} bytes{' per worker' * buffer.per_worker}"
            for buffer, size in listing.scratch.items()
        ],
        "run-time sizes": [f"{name} = {size}" for name, size in plan.sizes.items()],
    }
    lines = [title]
    for heading, items in sections.items():
        lines.append(f"{heading}:")
        for item in items or ["none"]:
            lines += textwrap.wrap(item, 100, initial_indent="  ", subsequent_indent="    ")
    return "\n".join(lines)


def _field(name: str, choice: Choice) -> str:
    others = ", ".join(map(str, choice.alternatives))
    return f"{name}={choice.value}" + f" (or {others})" * bool(others)

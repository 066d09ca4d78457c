"""jitdnn's side of a comparison.

Other checkouts import `own_side` from here, and call it with a problem, a primitive and inputs.
"""

import functools
import time
from typing import Any

import jitdnn
from jitdnn import WORKSPACE, memory, query
from jitdnn.cli.measure.results import Creation
from jitdnn.cli.peers.peer import Side
from jitdnn.cli.problems.plans import TUNED_PLAN, PlanRequest, origin_of
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Array, Arrays, allocate
from jitdnn.core.keys import key_of
from jitdnn.runtime import cache


def create(problem: Problem, plan: PlanRequest = TUNED_PLAN) -> tuple[Any, Creation]:
    """The primitive, and what it cost from the descriptors on."""
    engine = jitdnn.engine()
    # Each problem gets its specialised kernel, whichever problems came before it.
    cache.first_sizes.clear()
    for tensor in problem.tensors.values():
        _ = tensor.numpy_dtype  # The first bf16 imports a package, which is no part of the cost.
    before, start = jitdnn.cache_info(), time.perf_counter()
    primitive = problem.primitive(plan.primitive_desc(problem, engine))
    seconds, after = time.perf_counter() - start, jitdnn.cache_info()
    if after.compiles > before.compiles:
        return primitive, Creation(seconds, "compiled")
    return primitive, Creation(seconds, "disk" if after.disk_hits > before.disk_hits else "memory")


def own_side(
    problem: Problem, primitive: Any, inputs: Arrays, workspace: memory | None = None
) -> Side:
    pd = primitive.get_primitive_desc()
    if workspace is None and WORKSPACE in (*pd.inputs, *pd.outputs):
        workspace = _new_memory(pd.workspace_desc())
    if forward := problem.forward_pass:
        made = own_side(forward, create(forward)[0], inputs, workspace).outputs()
        read = made.keys() & problem.inputs.keys()
        inputs = inputs | {name: problem.inputs[name].array(made[name]) for name in read}
    arrays = inputs | {name: tensor.array() for name, tensor in problem.outputs.items()}
    memories = {}
    for name, tensor in problem.tensors.items():
        desc = pd.query_md(query.exec_arg_md, key_of(name))
        # The other sides read the same inputs, so one that is overwritten must be a copy.
        if desc == tensor.as_array.desc and name not in problem.in_place:
            memories[name] = memory.from_numpy(arrays[name])
        else:
            memories[name] = _new_memory(desc, arrays[name])
    if problem.in_place:
        source, result = problem.in_place
        memories[result] = memories[source]
    arguments = {key_of(name): each for name, each in memories.items()}
    for place, (tensor, values) in problem.attributes.operands.items():
        key = jitdnn.ATTR_MULTIPLE_POST_OP(place) | jitdnn.SRC_1
        arguments[key] = _new_memory(tensor.desc, values)
    for place, (tensor, values) in problem.attributes.conditions.items():
        key = jitdnn.ATTR_MULTIPLE_POST_OP(place) | jitdnn.SRC_2
        arguments[key] = _new_memory(tensor.desc, values)
    for key, (_, values) in problem.attributes.quantities().items():
        if key in pd.inputs:  # Output scales were given at creation.
            desc = pd.query_md(query.exec_arg_md, key)
            arguments[key] = _new_memory(desc, values.reshape(desc.dims))
    if workspace is not None:
        arguments[WORKSPACE] = workspace
    call = functools.partial(primitive, arguments)

    def outputs() -> Arrays:
        for name, tensor in problem.outputs.items():
            if tensor.accumulates:
                memories[name].write(tensor.array())
        if problem.in_place:
            memories[source].write(inputs[source])
        call()
        return {name: memories[name].numpy() for name in problem.outputs}

    return Side(
        "jitdnn", pd.impl_info_str(), call, outputs, plan=dict(pd.plan), plan_origin=origin_of(pd)
    )


def _new_memory(desc: memory.desc, values: Array | None = None) -> memory:
    result = memory(desc, jitdnn.engine(), allocate(desc.get_size()))
    if values is not None:
        result.write(values)
    return result

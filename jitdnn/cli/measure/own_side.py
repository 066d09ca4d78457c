"""jitdnn's side of a comparison."""

import functools
import time
from typing import Any

import jitdnn
from jitdnn import memory, query
from jitdnn.cli.measure.results import Creation
from jitdnn.cli.peers.peer import Side
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Arrays, allocate, argument_key


def create(problem: Problem) -> tuple[Any, Creation]:
    """The primitive, and what it cost from the descriptors on."""
    engine = jitdnn.engine()
    before, start = jitdnn.cache_info(), time.perf_counter()
    primitive = problem.primitive(problem.primitive_desc(engine))
    seconds, after = time.perf_counter() - start, jitdnn.cache_info()
    if after.compiles > before.compiles:
        return primitive, Creation(seconds, "compiled")
    return primitive, Creation(seconds, "disk" if after.disk_hits > before.disk_hits else "memory")


def own_side(problem: Problem, primitive: Any, inputs: Arrays) -> Side:
    engine, pd = jitdnn.engine(), primitive.get_primitive_desc()
    arrays = inputs | {name: tensor.array() for name, tensor in problem.outputs.items()}
    memories = {}
    for name, tensor in problem.tensors.items():
        desc = pd.query_md(query.exec_arg_md, argument_key(name))
        if desc == tensor.as_array.desc:
            memories[name] = memory.from_numpy(arrays[name])
        else:
            memories[name] = memory(desc, engine, allocate(desc.get_size()))
            memories[name].write(arrays[name])
    call = functools.partial(primitive, {argument_key(name): m for name, m in memories.items()})

    def outputs() -> Arrays:
        call()
        return {name: memories[name].numpy() for name in problem.outputs}

    return Side("jitdnn", pd.impl_info_str(), call, outputs)

"""Refuses the results of a traced function that would silently differ from its plain call's."""

import gc
from types import FunctionType, ModuleType
from typing import Any

from jitdnn.core.errors import InvalidArgumentsError, UnimplementedError
from jitdnn.graph.graph import Value
from jitdnn.graph.tracer import Trace, Tracer, active
from jitdnn.operators.views import Viewing
from jitdnn.ops._trees import Static, flatten


def checked_result(result: Any) -> Any:
    """The result of the function that is being traced."""
    leaves: list[Any] = []
    parts = [flatten(result, leaves)]
    for part in parts:
        if type(part) is tuple:
            parts += part[2:]
        elif type(part) is Static and _holds_a_tracer(part.value):
            raise InvalidArgumentsError(
                f"a traced function returned arrays inside a {type(part.value).__name__}; "
                "results may nest only in dicts, lists, tuples and named tuples"
            )
    trace = active.get()
    assert trace is not None
    _check_assignments(trace, {leaf.value for leaf in leaves if type(leaf) is Tracer})
    return result


def _check_assignments(trace: Trace, returned: set[Value]) -> None:
    """An unused `x += y` was meant to change an array in place, if x can be seen elsewhere."""
    if not trace.assignments:
        return
    used = returned.union(*(equation.inputs.values() for equation in trace.equations))
    shared = returned.union(trace.inputs, trace.updates.values())
    for equation in trace.equations:
        if isinstance(equation.operator, Viewing) and equation.inputs["src"] in shared:
            shared.add(equation.result)
    for old, is_view, new, line in trace.assignments:
        if not is_view and old not in shared:
            continue
        shared.add(new.value)  # In NumPy it is still the same array.
        if new.value not in used:
            raise UnimplementedError(
                "on a traced array `x += y` and the like make a new array, and this one is never "
                f"used; return it, or store it in its list or dict\n{line}"
            )


def _holds_a_tracer(thing: object) -> bool:
    held, seen = [thing], {id(thing)}
    for each in held:
        if type(each) is Tracer:
            return True
        if not isinstance(each, type | ModuleType | FunctionType):  # These lead to everything.
            parts = {id(part): part for part in gc.get_referents(each) if id(part) not in seen}
            held += parts.values()
            seen.update(parts)
    return False

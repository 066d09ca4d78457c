"""Rounds the f32 factors of a product to bf16, for a CPU with dot products of that type."""

from collections.abc import Iterable, Sequence

from jitdnn.codegen.target import Target
from jitdnn.codegen.view import View, scratch
from jitdnn.core.data_types import data_type
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.words import terms_per_word

# Rounding an element at run time pays only if so many multiply-adds read it.
_LEAST_USES = 32


def rounding_pays(target: Target, run: int, terms: int, results: int, sizes: Iterable[int]) -> bool:
    """K is `terms` long, and one axis has `run` of it. Each call rounds factors of these sizes."""
    if terms_per_word(target, data_type.bf16, data_type.bf16, run, terms) == 1:
        return False
    return all(results * terms >= _LEAST_USES * size for size in sizes)


def rounded_if_faster(
    schedule: Schedule, a: View, b: View, result: View, along: Sequence[str], taps: int = 1
) -> tuple[View, View]:
    """The factors, or copies in bf16. `along` names each one's axis of K, apart from any taps."""
    if a.dtype is not data_type.f32 or b.dtype is not data_type.f32:
        return a, b
    run, results = schedule.value(b[along[1]].size), schedule.elements(result)
    sizes = [schedule.elements(view) for view in (a, b) if not schedule.packs_once(view)]
    pays = results > 0 and rounding_pays(schedule.target, run, run * taps, results, sizes)
    if not schedule.settle("rounding", pays):
        return a, b
    return _rounded(schedule, a, along[0]), _rounded(schedule, b, along[1])


def _rounded(schedule: Schedule, view: View, finest: str) -> View:
    sizes = dict(sorted(view.sizes.items(), key=lambda item: item[0] == finest))
    space = scratch(f"rounded_{view.buffer.name}", data_type.bf16, sizes)
    schedule.pack(view, space)
    return space

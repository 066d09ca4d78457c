"""Plans a product of floats with quantized weights: what multiplies them, and where they decode."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

from jitdnn.codegen.bit_fields import BitFields
from jitdnn.codegen.dots import Dot
from jitdnn.codegen.elements import Word
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import Index, round_up
from jitdnn.codegen.target import Target
from jitdnn.codegen.tiling import Span
from jitdnn.codegen.view import View, odd_lines, scratch
from jitdnn.core.data_types import data_type
from jitdnn.kernels import costs
from jitdnn.kernels.product.activations import QuantizeRuns
from jitdnn.kernels.product.form import Form
from jitdnn.kernels.product.planner import plan_form
from jitdnn.kernels.product.quantized import PANEL, Scaling, along_k
from jitdnn.kernels.register_tiles import covering_rows, most_rows, panel_vectors
from jitdnn.kernels.schedule import Schedule
from jitdnn.kernels.tasks import TASK_ELEMENTS, in_tasks

# The length of a K block, if weights are decoded in registers and if to a panel of floats.
_DEPTH, _PACKED_DEPTH = 1024, 512
# Weights stream best in whole panels, so few rows have longer K blocks, with this many activations.
_FEW_ROWS_BLOCK, _LONGEST_DEPTH = 32 << 10, 8 << 10
# Activations that are quantized share a scale with this many. Shorter runs than half would lose.
_INTEGER_RUN = 32
# Each row of a register tile may need an address register.
_MOST_ROWS = 8


class QuantizedFactor(NamedTuple):
    """The weights of a product, whose columns lie along n."""

    # Along k, each group fills whole words. Zeros stand for the activations that meet its padding.
    words: View
    # These have the axis "group", if they change along K.
    scales: View
    zero_points: View | None
    # The length of a group, without that padding.
    group: int

    @property
    def word(self) -> Word:
        return cast(Word, self.words.dtype)

    @property
    def padded_group(self) -> int:
        return cast(int, round_up(self.group, self.word.count))

    def scaling(self, run: int, dot: Dot | None = None) -> Scaling:
        own = Scaling(BitFields(self.word, dot), run, self.scales, self.zero_points)
        return own.viewed(lambda view: along_k(view, "group", self.padded_group))

    def longest_run(self, most: int) -> int:
        """The most whole words that divide a group and are at most so many elements."""
        lengths = range(self.word.count, most + 1, self.word.count)
        return max(length for length in lengths if self.padded_group % length == 0)


def plan_quantized_product(
    schedule: Schedule,
    a: View,
    weights: QuantizedFactor,
    result: View,
    then: Epilogue,
    may_quantize_a: bool = False,
) -> None:
    """Adds the steps for result[m, n] = then(a[m, k] * weights[k, n]), where K is a constant."""
    if not schedule.elements(a) or not schedule.elements(result):
        schedule.fill(result, then)
        return
    b = along_k(_in_panels(schedule, weights.words), "k", weights.word.count)
    run = math.gcd(weights.padded_group, _INTEGER_RUN)
    dot = None
    if may_quantize_a and 2 * run >= _INTEGER_RUN:
        dot = _integer_dot(schedule.target, weights.word)
    forms = {form.name: form for form in _forms(schedule, a, b, BitFields(weights.word, dot))}
    constraint = "a tile must fit the registers"
    form = schedule.cheapest("form", forms, constraint, lambda name: forms[name].packs_b)
    if weights.group != weights.padded_group or not (dot or _is_readable(a)):
        a = _as_padded_floats(schedule, a, weights)
    if dot:
        a, scaling = _quantized(schedule, a, weights.scaling(run, dot))
    elif form.packs_b:
        scaling = weights.scaling(weights.longest_run(form.depth))
    else:
        run = weights.longest_run(_DEPTH)
        # Short runs would spend their time on the scales.
        scaling = weights.scaling(run if run >= _INTEGER_RUN else weights.padded_group)
        scaling = scaling if scaling.is_centred else _with_sums(schedule, a, scaling)
    depth = round_up(schedule.depth(schedule.settle("depth", form.depth)), scaling.run)
    # In a network the weights come from memory, so even a small layer gains from more threads.
    vectors = schedule.elements(weights.words) // schedule.target.lanes(weights.word)
    cycles = form.cycles + costs.fetch_cycles(schedule.target, vectors, form.cycles)
    form = replace(form, cycles=cycles, depth=cast(int, depth))
    plan_form(schedule, form, a, b, result, then, scaling)


def _integer_dot(target: Target, word: Word) -> Dot | None:
    """The instruction with the most terms, if any is faster than floats."""
    dots = [dot for dot in target.dots if dot.intrinsic and dot.left.part != "bf16"]
    if target.nibble_dot and word.count == 8:
        dots.append(target.nibble_dot)
    return max(dots, key=lambda dot: dot.left.count, default=None)


def _forms(schedule: Schedule, a: View, b: View, fields: BitFields) -> Iterator[Form]:
    """Each row of tiles decodes the weights again, so many rows do better with a packed panel."""
    target, lanes = schedule.target, schedule.target.lanes(data_type.f32)
    fewest, m = schedule.least(a["m"].size), schedule.value(a["m"].size)
    n, k = schedule.value(b["n"].size), schedule.value(b["k"].size)
    depth = min(max(_FEW_ROWS_BLOCK // m // _DEPTH, 1) * _DEPTH, _LONGEST_DEPTH)
    for vectors in sorted({min(width, math.ceil(n / lanes)) for width in (2, 4)}):
        # Beside the sums are each column's word and operand, a row's element, and two spares.
        most = min(max((target.registers - 2 * vectors - 3) // vectors, 2), _MOST_ROWS)
        rows = covering_rows(fewest, m, most)
        row_tiles, column_tiles = math.ceil(m / rows), math.ceil(n / (vectors * lanes))
        step = costs.decoding_micro_kernel_cycles(target, m / row_tiles, vectors)
        cycles = row_tiles * column_tiles * k / fields.terms * step
        yield Form(cycles, False, "n", rows, vectors * lanes, depth, decodes_b=True)
    if fields.dot is None:
        vectors = min(panel_vectors(target), math.ceil(n / lanes))
        rows = covering_rows(fewest, m, min(most_rows(target, vectors), _MOST_ROWS))
        row_tiles, column_tiles = math.ceil(m / rows), math.ceil(n / (vectors * lanes))
        step = row_tiles * costs.micro_kernel_cycles(target, m / row_tiles, vectors)
        cycles = column_tiles * k * (step + costs.DECODE.cycles(target, vectors))
        yield Form(cycles, False, "n", rows, vectors * lanes, _PACKED_DEPTH, packs_b=True)


def _in_panels(schedule: Schedule, words: View) -> View:
    if words["n"].size == 1 or words["n"].holds_vectors(schedule.target.lanes(words.dtype)):
        return words
    others = {name: size for name, size in words.sizes.items() if name not in ("n", "k")}
    sizes = others | {"n": words["n"].size, "k": words["k"].size}
    panels = scratch(f"packed_{words.buffer.name}", words.dtype, sizes, ("n", PANEL))
    schedule.pack(words, panels)
    return panels


def _is_readable(a: View) -> bool:
    """Whether tiles can broadcast its elements as they are."""
    return a.dtype is data_type.f32 and a["k"].step == 1 and not (a["k"].blocks or a["m"].blocks)


def _as_padded_floats(schedule: Schedule, a: View, weights: QuantizedFactor) -> View:
    group, padded = weights.group, weights.padded_group
    groups = a["k"].size // group
    sizes = _without_k(a) | {"k": odd_lines(groups * padded, data_type.f32)}
    space = scratch(f"packed_{a.buffer.name}", data_type.f32, sizes).resized({"k": groups * padded})
    if group == padded:
        schedule.copy(a, space)
        return space
    by_group = space.split("k", {"group": groups, "k": padded})
    schedule.copy(None, by_group.at(k=Span(group, padded - group)), "the padding of ")
    schedule.copy(a.split("k", {"group": groups, "k": group}), by_group.resized({"k": group}))
    return space


def _with_sums(schedule: Schedule, a: View, scaling: Scaling) -> Scaling:
    sums = _for_each_run("sums", a, scaling.run)
    schedule.sum(a.split("k", {"run": sums["run"].size, "k": scaling.run}), sums)
    return replace(scaling, a_sums=along_k(sums, "run", scaling.run))


def _quantized(schedule: Schedule, a: View, scaling: Scaling) -> tuple[View, Scaling]:
    """The integers that stand for a, and a scaling that has their scales too."""
    fields, run = scaling.fields, scaling.run
    assert fields.dot
    scales = _for_each_run("scales", a, run)
    sums = None if scaling.is_centred else _for_each_run("sums", a, run)
    length = a["k"].size // fields.terms
    sizes = _without_k(a) | {"k": odd_lines(length, fields.dot.right)}
    words = scratch(f"words_{a.buffer.name}", fields.dot.right, sizes).resized({"k": length})
    by_run = words.split("k", {"run": scales["run"].size, "k": run // fields.terms})
    tasks = in_tasks(schedule, scales.sizes, TASK_ELEMENTS // run)
    cycles = costs.formula_cycles(schedule.target, schedule.elements(a), operations=8)
    schedule.add(QuantizeRuns(a, by_run, scales, sums, fields, run, tasks), cycles)
    a_scales, a_sums = (view and along_k(view, "run", run) for view in (scales, sums))
    return along_k(words, "k", fields.terms), replace(scaling, a_scales=a_scales, a_sums=a_sums)


def _for_each_run(name: str, a: View, run: int) -> View:
    sizes = _without_k(a) | {"run": a["k"].size // run}
    return scratch(f"{name}_{a.buffer.name}", data_type.f32, sizes)


def _without_k(view: View) -> dict[str, Index]:
    return {name: size for name, size in view.sizes.items() if name != "k"}

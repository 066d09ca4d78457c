"""The time loop, forward or backward: products with the recurrent weights, then the cell."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jitdnn.codegen.contract import contract, share_of_panel
from jitdnn.codegen.index import Index, evaluate, maximum, minimum, upper_bound
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.tile import INTERLEAVED, Tile, TileShape
from jitdnn.codegen.tiling import Block, Blocks, Span, Tiles, tiles
from jitdnn.codegen.value import Operand, Value
from jitdnn.codegen.view import Axis, View
from jitdnn.kernels.recurrence.cells import Cell, Stage


@dataclass(frozen=True)
class Backward:
    """What the backward pass has beside the forward one's records."""

    gradients: View
    carry: View
    # The gradient of each step's output.
    above: View


@dataclass(frozen=True)
class Product:
    """The weights that a stage multiplies, and how tiles and tasks cut the units that it gives."""

    # Summed over term forward, and over gate and term backward.
    weights: View
    units: Blocks


@dataclass(frozen=True)
class Recurrence:
    """Views have some of the axes direction, time, batch, slot, gate, unit and term.

    The term axis is K: the units of the state that the weights multiply. Each time step needs all
    units of the last. So if tasks have whole samples, one phase runs all the steps, but if they
    share out the units, each stage of each step is a phase.
    """

    cell: Cell
    # With a step before the first and one after the last, which hold the initial states.
    records: View
    # By the name that stages have for their weights. All have the same number of blocks.
    products: Mapping[str, Product]
    second_bias: View | None
    peepholes: View | None
    # Positive where a step lies within its sample's length.
    mask: View | None
    backward: Backward | None
    # Whether the first direction runs right to left. The second always does.
    starts_reversed: bool
    samples: Blocks
    unroll: int
    # A worker's scratch for one register tile, from which the cell then takes a sample at a time.
    # That is far less code, and suits a tile whose rows have several vectors for the cell.
    sums: View | None

    @property
    def units(self) -> Blocks:
        return self.products["iter"].units

    def emit(self, k: KernelBuilder) -> None:
        equations, steps = self.cell.equations, self.records["time"].size
        stages = equations.backward if self.backward else equations.forward
        # The thread count decides this at run time, where it is 0 or 1.
        total, is_shared = steps * len(stages), minimum(self.units.count - 1, 1)
        per_phase = maximum(total * (1 - is_shared), 1)
        blocks = {"batch": self.samples, "unit": self.units.count}
        for phase in k.range("phase", maximum(total * is_shared, 1)):
            for task in k.parallel("recur", direction=self.records["direction"].size, **blocks):
                for turn in k.range("step", per_phase):
                    step, number = (phase + turn) // len(stages), (phase + turn) % len(stages)
                    for index, stage in enumerate(stages):
                        with k.when((number >= index) * (number <= index)):  # They are equal.
                            units = self.products[stage.weights].units[task["unit"]]
                            self._stage(k, stage, task | {"unit": units}, step)

    def _stage(self, k: KernelBuilder, stage: Stage, task: Mapping[str, Any], step: Index) -> None:
        # The direction is a run-time value, and `onward` is +1 or -1 along the time axis.
        is_reversed = maximum(task["direction"], self.starts_reversed)
        onward, steps = 1 - 2 * is_reversed, self.records["time"].size
        forward_step = steps - 1 - step if self.backward else step
        time = k.index("time", k.integer(is_reversed * (steps - 1) + onward * forward_step))
        weights = self.products[stage.weights].weights
        weights = weights.at(**task, gate=Span(stage.gates.start, len(stage.gates)))
        # The first stage multiplies what a neighbouring time step left, and a second its own.
        distance = onward if stage.is_first else 0
        if self.backward:
            first = self.cell.equations.gradient_slots.index(stage.slot)
            # Nothing comes through the weights to the step at which the backward pass starts.
            gates = len(stage.gates) * (minimum(step, 1) if stage.is_first else 1)
            operand = self.backward.gradients.at(time=time + distance, slot=Span(first, gates))
            operand = operand.renamed(slot="gate", unit="term")
            weights, over = weights.resized({"gate": gates}), ["gate", "term"]
        else:
            slot = self.cell.equations.slots.index(stage.slot)
            operand = self.records.at(time=time - distance, slot=slot, unit=0)
            operand, over = operand.with_axes(term=Axis(weights["term"].size, 1)), ["term"]

        def multiply(samples: Span, units: Span, following: Span) -> Tile:
            factors = operand.at(**task).at(batch=samples), weights.at(unit=units)
            panel = weights.at(unit=following)
            corner = {
                "direction": task["direction"],
                "batch": task["batch"].start + samples.start,
                "unit": task["unit"].start + units.start,
                # Backward, this step's records were read as the last step's `before`.
                "time": time - onward if self.backward else time,
            }
            ahead = (
                share_of_panel(panel, "term", samples, task["batch"].tiles, self.unroll),
                _each_slot(self.records.at(**corner), samples, weights["term"].size),
            )
            return contract(k, factors, over, "unit", operand.dtype, self.unroll, ahead)

        for units, following in _back_and_forth(k, task["unit"], step):
            product = partial(multiply, units=units, following=following)
            if self.sums:
                space = self.sums.resized({"unit": units.size})
                cells = _sample_by_sample(k, task["batch"].tiles, product, space)
            else:
                cells = _in_registers(k, task["batch"].tiles, product, len(stage.gates))
            for samples, part, products in cells:
                where = {
                    "direction": task["direction"],
                    "batch": samples.moved(task["batch"].start),
                    "unit": part.moved(task["unit"].start + units.start),
                }
                self._apply(stage, where, time, onward, products)

    def _apply(
        self, stage: Stage, where: dict[str, Any], time: Index, onward: Index, products: list[Tile]
    ) -> None:
        """Runs the cell on one tile. Past a sample's end, states stay and gradients are zero."""
        equations, shape = self.cell.equations, products[0].shape
        values = [tile.joined() for tile in products]

        def load(view: View) -> Value:
            return shape.load(view.at(**where, time=time)).joined()

        def record(view: View, slots: Sequence[str], at: Index, idle: Idle) -> _Record:
            return _Record(shape, view.at(**where, time=at), slots, is_live, idle)

        def old_state(slot: str) -> Value | None:
            return before[slot] if slot in equations.states else None

        is_live = None if self.mask is None else load(self.mask) > 0
        before = record(self.records, equations.slots, time - onward, lambda slot: None)
        now = record(self.records, equations.slots, time, old_state)
        if self.peepholes:
            now.include(self.peepholes.at(**where).renamed(gate="slot"), equations.peepholes)
        if self.backward is None:
            if self.second_bias:
                values[-1] += load(self.second_bias)
            stage.function(now, before, *values)
            return
        d = record(self.backward.gradients, equations.gradient_slots, time, lambda slot: 0)
        carry: _Record = record(self.backward.carry, equations.states, time, lambda s: carry[s])
        [gradient] = values
        if not stage.is_first:
            stage.function(now, before, d, carry, gradient)
            return
        carry.values["h"] = from_later = gradient + carry["h"]
        stage.function(now, before, d, carry, from_later + load(self.backward.above))
        if carry["h"] is from_later:
            carry["h"] = 0

    def describe(self, sizes: Mapping[str, int]) -> str:
        samples, units = (evaluate(cut.count, sizes) for cut in (self.samples, self.units))
        text = (
            f"Run {self.cell.kind.name} {'backward' if self.backward else 'forward'} through time, "
            f"with the cell applied to register tiles of {self.samples.tiles.size} samples x "
            f"{self.units.tiles.size} units. Each direction has {samples} x {units} tasks, by"
        )
        if units == 1:
            return f"{text} samples, and each runs all the steps, so no thread waits for another."
        return f"{text} samples and units, and a phase for each step, so weights stay in L2."


# What a slot gets at a step past its sample's end; None if that does not matter.
Idle = Callable[[str], "Operand | None"]


class _Record:
    """One tile of each slot of a view, loaded when first read and stored when written."""

    def __init__(
        self, shape: TileShape, view: View, slots: Sequence[str], is_live: Value | None, idle: Idle
    ) -> None:
        self.values: dict[str, Value] = {}
        self._shape, self._is_live, self._idle = shape, is_live, idle
        self._views: dict[str, View] = {}
        self.include(view, slots)

    def include(self, view: View, slots: Sequence[str]) -> None:
        self._views |= {name: view.at(slot=number) for number, name in enumerate(slots)}

    def __getitem__(self, slot: str) -> Value:
        if slot not in self.values:
            self.values[slot] = self._shape.load(self._views[slot]).joined()
        return self.values[slot]

    def __setitem__(self, slot: str, value: Operand) -> None:
        if not isinstance(value, Value):
            value = self._shape.zeros().joined().like(value)
        if self._is_live is not None and (idle := self._idle(slot)) is not None:
            value = value.where(self._is_live, idle)
        self.values[slot] = value
        self._shape.split(value).store(self._views[slot])


def _back_and_forth(k: KernelBuilder, units: Block, step: Index) -> Iterator[tuple[Span, Span]]:
    """Each tile of units, and the next. Odd time steps go backwards, to start on cached weights."""
    cut, is_odd = units.tiles, step % 2
    for span in k.tiles("unit", cut):
        if span.size == cut.size:
            span = span.moved(is_odd * ((cut.full_count - 1) * cut.size - 2 * span.start))
        yield span, span.moved((1 - 2 * is_odd) * cut.size)


def _each_slot(records: View, rows: Span, depth: Index) -> View:
    """What the micro-kernel prefetches as it goes along K: each slot of a tile's records."""
    lines = upper_bound(rows.size * records["slot"].size)
    # It stays at each slot for a power of two of steps, so that finding the next needs no division.
    pause = 1 << max(0, (upper_bound(depth) // lines).bit_length() - 1)
    return records.at(slot=0).with_axes(term=Axis(depth, records["slot"].stride, ((pause, 0),)))


# What the cell takes together: samples, units of the register tile, and each gate's product.
Piece = tuple[Span, Span, list[Tile]]


def _in_registers(
    k: KernelBuilder, cut: Tiles, multiply: Callable[[Span], Tile], gates: int
) -> Iterator[Piece]:
    """Gives the cell the products straight from the micro-kernel."""
    for samples in k.tiles("batch", cut):
        sums = multiply(samples)
        products = [sums.at("gate", gate) for gate in range(gates)]
        for group in _row_groups(products[0]):
            span = Span(samples.start + group.start, len(group))
            yield (
                span,
                Span(0, sums.shape.sizes["unit"]),
                [tile.at("batch", group) for tile in products],
            )


def _sample_by_sample(
    k: KernelBuilder, cut: Tiles, multiply: Callable[[Span], Tile], space: View
) -> Iterator[Piece]:
    """Leaves the product in `space`, so that one copy of the cell's code serves every tile."""
    lanes = k.target.lanes(space.dtype)
    parts = tiles(space["unit"].size, INTERLEAVED * lanes)
    for block in k.blocks("tile", cut.in_runs(1)):
        for samples in k.tiles("batch", block.tiles):
            multiply(samples.moved(block.start)).store(space.at(batch=samples))
        for sample in k.range("sample", block.size):
            for part in k.tiles("unit", parts):
                sums = space.at(batch=Span(sample, 1), unit=part)
                tile = TileShape(k, sums.sizes, "unit", lanes, space.dtype).load(sums)
                yield Span(block.start + sample, 1), part, [tile]


def _row_groups(tile: Tile) -> list[range]:
    """The samples that a cell takes together: enough to hide latency, with registers to spare."""
    rows = range(upper_bound(tile.shape.sizes["batch"]))
    together = max(1, tile.shape.k.target.registers // 4 * len(rows) // len(tile.vectors))
    return [rows[start : start + together] for start in range(0, len(rows), together)]

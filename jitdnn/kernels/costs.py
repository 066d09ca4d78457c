"""Turns what planners count into cycles of one core. No other module knows a price.

The Target's `Rates` say how fast the processor is. The numbers here say how much work the generated
code does for each thing counted. They were fitted to profiles, and only serve to compare plans.
"""

from typing import NamedTuple

from jitdnn.codegen.elements import Element, is_word, operand_type
from jitdnn.codegen.target import CACHE_LINE, Target
from jitdnn.core.data_types import data_type


class Work(NamedTuple):
    """How many turns of each of a core's units something takes."""

    instructions: float = 0
    multiply_adds: float = 0
    stores: float = 0
    shuffles: float = 0

    def cycles(self, target: Target, count: float = 1) -> float:
        rates = target.rates
        arithmetic = self.multiply_adds / rates.multiply_adds + self.shuffles / rates.shuffles
        others = self.instructions / rates.instructions + self.stores / rates.stores
        return count * (arithmetic + others)


# Moving one vector, or one lone element, between memory and a register tile or its packed panel.
MOVE = Work(stores=2)
TRANSPOSED_MOVE = Work(stores=2, shuffles=3)
# Copying one vector between a tensor and scratch, which takes a pass of its own.
COPY = Work(stores=2.5)
TRANSPOSED_COPY = Work(stores=2.5, shuffles=2.5)
# Clearing one vector of a patch, for its padding.
CLEAR = Work(stores=0.5)
# Storing one element between those of a strided convolution's other subgrids.
INTERLEAVE = Work(stores=0.5, shuffles=0.25)
# Copying the partial vector at a row's end, if its length is a constant and if it is not.
ROW_END = Work(instructions=24)
RUN_TIME_ROW_END = Work(instructions=80)
# What a load adds if it may straddle two cache lines, and if only one multiply-add uses it.
UNALIGNED_LOAD = Work(instructions=1)
UNSHARED_LOAD = Work(instructions=1)
# Beginning and ending a register tile of pixels, and each of its loops over the inputs.
TILE_START = Work(instructions=96)
LOOP_START = Work(instructions=12)
# Finding a pixel's position along one axis, in a register tile that spans several axes.
PIXEL_ADDRESS = Work(instructions=8)
# Adding up the lanes of a vector, at the end of a dot product.
LANE_SUM = Work(shuffles=4)
# Turning one vector of quantized weights into floats in a panel.
DECODE = Work(instructions=4, stores=1)
# Combining one vector of a pooling's or a resampling's window.
STENCIL_TAP = Work(multiply_adds=2)

# The simple steps are priced for one vector width, as their cost only decides on using threads.
_NOMINAL_LANES = 4


def copy_cycles(target: Target, size: int) -> float:
    """A step that copies `size` bytes."""
    return size / target.rates.l2_bandwidth


def transposing_cycles(target: Target, channels: int, lanes: int) -> float:
    """Copying one element between channels first and channels last."""
    return TRANSPOSED_COPY.cycles(target) / min(channels, lanes)


def formula_cycles(target: Target, elements: int, operations: int) -> float:
    """A step that does so many operations for each element."""
    return elements * operations / _NOMINAL_LANES / target.rates.multiply_adds


def sum_cycles(target: Target, elements: int) -> float:
    """A step that adds up elements. Its pace is that of widening them to f64, which shuffles."""
    return elements / _NOMINAL_LANES / target.rates.shuffles


def micro_kernel_cycles(target: Target, rows: float, vectors: float) -> float:
    """One step along K for a register tile of `rows` by `vectors`."""
    rates, loads = target.rates, rows + vectors
    busiest = max(rows * vectors / rates.multiply_adds, loads / rates.loads)
    # Loads run beside the multiply-adds, but each still delays them by an eighth of an instruction.
    return max(busiest, rates.multiply_add_latency) + loads / 8 / rates.instructions


def striding_cycles(target: Target, step: float, distance: int) -> float:
    """A step that reads `distance` bytes on. Hardware prefetches no further than half a page."""
    if distance <= 2 * CACHE_LINE or step >= target.rates.miss_latency:
        return step
    return target.rates.miss_latency if distance >= 2048 else step + 2 / target.rates.instructions


def decoding_micro_kernel_cycles(target: Target, rows: float, vectors: float) -> float:
    """The same if each vector is first taken from a word. That competes for most of the units."""
    decoding = (rows + 3) * vectors / (1.5 * target.rates.multiply_adds)
    return max(micro_kernel_cycles(target, rows, vectors), decoding)


def product_cycles(target: Target, rows: float, vectors: float) -> float:
    """Multiplying so many vectors of weights by each of `rows` rows, with the loads left out."""
    return max(rows, _fewest_busy_rows(target)) * vectors / target.rates.multiply_adds


def _fewest_busy_rows(target: Target) -> float:
    """In a register tile two vectors wide, fewer rows than this wait for their own results."""
    return target.rates.multiply_add_latency * target.rates.multiply_adds / 2


def widening_cycles(target: Target, factor: Element) -> float:
    """Converting one vector of a factor to the type in which it is multiplied."""
    if operand_type(factor) is factor:
        return 0
    if factor is data_type.f16:
        return (2 if target.converts_f16 else 10) / target.rates.instructions
    return (1 if is_word(factor) else 2) / target.rates.instructions


def repays_widening(target: Target, factor: Element, uses: int, is_broadcast: bool = False) -> bool:
    """Whether widening a factor once, as it is packed, beats widening it at each use."""
    if is_broadcast:
        uses *= 16  # Each element is widened alone, where packing takes a vector at a time.
    return widening_cycles(target, factor) * uses > COPY.cycles(target, 2 if is_word(factor) else 1)


def unprefetched_cycles(target: Target, elements: int) -> float:
    """Waiting for elements that nothing has prefetched, at 16 to a cache line."""
    return elements / 16 * target.rates.miss_latency


def useful_threads(target: Target, cycles: float) -> int:
    """How many threads can share a phase, if each must work four times as long as it waits."""
    return max(1, int(cycles / (4 * target.rates.barrier_latency)))


def sharing_cycles(target: Target, vectors: int, readers: int) -> float:
    """Writing vectors in one phase, for each of `readers` tasks to read in the next."""
    return _writing_cycles(target, vectors) + reading_cycles(target, vectors, readers)


def reading_cycles(target: Target, vectors: int, readers: int) -> float:
    """Reading overlaps with multiplying, so it costs an eighth of what writing does."""
    return _writing_cycles(target, vectors) * readers / 8


def spill_cycles(target: Target, vectors: int) -> float:
    """Vectors of a task's own scratch that go out to L3 and come back. Products hide half."""
    return vectors * target.vector_bytes / target.rates.l3_bandwidth / 2


def _writing_cycles(target: Target, vectors: int) -> float:
    size, rates = vectors * target.vector_bytes, target.rates
    # A core's share of L3 is taken to be 8 times its L2.
    return size / (rates.l3_bandwidth if size <= 8 * target.l2_bytes else rates.memory_bandwidth)


def fetch_cycles(target: Target, vectors: int, product_cycles: float) -> float:
    """What it adds to products if their prepared weights come from memory, as in a whole network.

    Reading takes half as long as writing. The products hide most of it, while they last.
    """
    reading = vectors * target.vector_bytes / (2 * target.rates.memory_bandwidth)
    return reading - 0.8 * min(reading, product_cycles)


def overflow_cycles(cycles: float, fullness: float) -> float:
    """Work whose scratch is `fullness` times what the caches serve, so that it waits for memory."""
    return cycles * max(1, fullness) ** 2


def winograd_product_cycles(
    target: Target, rows: int, vectors: int, depth: int, is_gradient: bool
) -> float:
    """Winograd's products, whose short sums each take 3 steps to start."""
    rows_paid = max(rows, _fewest_busy_rows(target) + 1)
    # The gradient of the weights returns to its sums, in L2, after each few tiles.
    slowness = 1.25 if is_gradient else 1.15
    return product_cycles(target, rows_paid, vectors * (depth + 3)) * slowness


def winograd_transform_cycles(target: Target, vectors: int, points: int) -> float:
    """Transforming vectors to or from so many points. More points take more arithmetic each."""
    return vectors * (1.75 + points / 11) / target.rates.multiply_adds


def rows_cycles(target: Target, elements: int) -> float:
    """A step that passes over rows. Most of its formula runs once for a row, and counts little."""
    return formula_cycles(target, elements, operations=10)


def useful_workers(cycles: float) -> int:
    """Below a few microseconds of work each, a further thread costs more than it saves."""
    return max(1, int(cycles) // 15_000)

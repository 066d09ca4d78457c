"""Plans the time loop: its weights, its register tile, and how threads share it."""

from __future__ import annotations

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.elements import widening_cost
from jitdnn.codegen.index import ceil_div, clamp, minimum
from jitdnn.codegen.kernel import WORKERS
from jitdnn.codegen.tiling import even_size, even_tiles, tiles
from jitdnn.codegen.view import View, scratch
from jitdnn.core.enums import rnn_direction
from jitdnn.kernels.recurrence.network import Network, forward_panel
from jitdnn.kernels.recurrence.step import Backward, Recurrence
from jitdnn.kernels.register_tiles import most_rows, panel_width, unroll_for
from jitdnn.kernels.schedule import Schedule

# A thread's share of one step must outlast the wait for the others by this much.
_CYCLES_PER_SHARE = 4000
# Narrow weights halve what a step reads. Past this many instructions for each of their vectors,
# over all samples, it is quicker to widen them once for all the steps.
_MOST_WIDENING = 8


def plan_recurrence(
    schedule: Schedule,
    network: Network,
    records: View,
    weights: View,
    mask: View | None,
    second_bias: View | None = None,
    backward: Backward | None = None,
) -> None:
    target, dtype = schedule.target, compute_type(records.dtype)
    batch, lanes = schedule.value(records["batch"].size), target.lanes(dtype)
    if not batch or records["time"].size == 0:
        return
    if backward:
        weights = weights.renamed(term="unit", unit="term")
        panel, gates, order = panel_width(target, dtype), 1, ("unit", "gate", "term")
    else:
        panel = forward_panel(network.cell, target, dtype)
        gates = max(len(stage.gates) for stage in network.cell.equations.forward)
        order = (
            ("unit", "term", "gate")
            if len(network.cell.equations.forward) == 1
            else ("gate", "unit", "term")
        )
    is_panels = weights["unit"].step == 1 and weights["unit"].run(0) == panel
    widens = records["time"].size != 1 and batch * widening_cost(weights.dtype) > _MOST_WIDENING
    if widens or not is_panels or weights["term"].blocks:
        stored = dtype if widens else weights.dtype
        sizes = {name: weights[name].size for name in ("direction", *order)}
        schedule.copy(
            weights,
            weights := scratch("packed_weights_iter", stored, sizes, ("unit", panel)),
        )

    vectors = gates * panel // lanes
    rows = even_size(batch, most_rows(target, vectors))
    # With few samples, more panels at once give enough independent sums.
    panels = max(1, 8 // (rows * vectors))
    samples, units = even_tiles(records["batch"].size, rows), tiles(network.units, panel * panels)

    # Weights that overflow L2 are shared out first, and otherwise the samples are.
    elements = schedule.elements(weights) // network.directions
    cycles = max(batch, 4) * elements // (2 * lanes)
    most = schedule.run_time_size("step.workers", max(1, cycles // _CYCLES_PER_SHARE))
    most, threads = minimum(most, units.count), ceil_div(WORKERS, network.directions)
    if elements * weights.dtype.itemsize > target.l2_bytes:
        by_unit = minimum(threads, most)
        by_sample = clamp(threads // by_unit, 1, samples.count)
    else:
        by_sample = minimum(threads, samples.count)
        by_unit = clamp(threads // by_sample, 1, most)
    is_reversed = network.direction is rnn_direction.unidirectional_right2left
    step = Recurrence(
        network.cell,
        records,
        weights,
        second_bias,
        mask,
        backward,
        is_reversed,
        samples.in_blocks(by_sample),
        units.in_blocks(by_unit),
        unroll_for(target, dtype),
    )
    schedule.add(step, cycles * schedule.value(records["time"].size) * network.directions)

"""Plans the time loop: its weights, its register tile, and how threads share it."""

from __future__ import annotations

from jitdnn.codegen.index import ceil_div, clamp, minimum
from jitdnn.codegen.kernel import WORKERS
from jitdnn.codegen.tiling import even_size, even_tiles, tiles
from jitdnn.codegen.view import View, scratch
from jitdnn.core.enums import rnn_direction
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.register_tiles import most_rows, panel_width, unroll_for
from jitdnn.primitives.rnn.network import Network, forward_panel
from jitdnn.primitives.rnn.recurrence import Backward, Recurrence

# A thread's share of one step must outlast the wait for the others by this much.
_CYCLES_PER_SHARE = 4000


def plan_recurrence(
    lowering: Lowering,
    network: Network,
    records: View,
    weights: View,
    mask: View | None,
    second_bias: View | None = None,
    backward: Backward | None = None,
) -> None:
    target, dtype = lowering.target, records.dtype
    batch, lanes = lowering.value(records["batch"].size), target.lanes(dtype)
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
    if not is_panels or weights["term"].blocks:
        sizes = {name: weights[name].size for name in ("direction", *order)}
        lowering.copy(
            weights,
            weights := scratch("packed_weights_iter", dtype, sizes, ("unit", panel)),
        )

    vectors = gates * panel // lanes
    rows = even_size(batch, most_rows(target, vectors))
    # With few samples, more panels at once give enough independent sums.
    panels = max(1, 8 // (rows * vectors))
    samples, units = even_tiles(records["batch"].size, rows), tiles(network.units, panel * panels)

    # Weights that overflow L2 are shared out first, and otherwise the samples are.
    elements = lowering.elements(weights) // network.directions
    cycles = max(batch, 4) * elements // (2 * lanes)
    most = lowering.run_time_size("step.workers", max(1, cycles // _CYCLES_PER_SHARE))
    most, threads = minimum(most, units.count), ceil_div(WORKERS, network.directions)
    if elements * dtype.itemsize > target.l2_bytes:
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
    lowering.add(step, cycles * lowering.value(records["time"].size) * network.directions)

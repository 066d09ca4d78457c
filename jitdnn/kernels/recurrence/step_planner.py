"""Plans the time loop: its weights, its register tile, and how threads share it."""

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.index import ceil_div, clamp, minimum
from jitdnn.codegen.kernel import WORKERS
from jitdnn.codegen.tiling import even_tiles, tiles
from jitdnn.codegen.view import View, scratch
from jitdnn.core.enums import rnn_direction
from jitdnn.kernels import costs
from jitdnn.kernels.recurrence.network import Network, forward_panel
from jitdnn.kernels.recurrence.step import Backward, Recurrence
from jitdnn.kernels.register_tiles import covering_rows, most_rows, panel_width, unroll_for
from jitdnn.kernels.schedule import Schedule

# With few samples, a register tile takes more panels, until it has this many independent sums.
_FEWEST_SUMS = 8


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
        stages = network.cell.equations.forward
        gates = max(len(stage.gates) for stage in stages)
        order = ("unit", "term", "gate") if len(stages) == 1 else ("gate", "unit", "term")
    # Narrow weights halve what a time step reads, so they stay narrow unless widening them for
    # every sample costs more than moving a wide vector does.
    widening = batch * costs.widening_cycles(target, weights.dtype)
    widens = records["time"].size != 1 and widening > costs.MOVE.cycles(target)
    is_panels = weights["unit"].step == 1 and weights["unit"].run(0) == panel
    if widens or not is_panels or weights["term"].blocks:
        stored = dtype if widens else weights.dtype
        sizes = {name: weights[name].size for name in ("direction", *order)}
        packed = scratch("packed_weights_iter", stored, sizes, ("unit", panel))
        schedule.copy(weights, packed)
        weights = packed

    vectors = gates * panel // lanes
    rows = covering_rows(schedule.least(records["batch"].size), batch, most_rows(target, vectors))
    panels = max(1, _FEWEST_SUMS // (rows * vectors))
    samples, units = even_tiles(records["batch"].size, rows), tiles(network.units, panel * panels)

    # Threads that share out the units wait for each other at every time step, so that comes first
    # only if it lets each keep its own weights in L2.
    elements = schedule.elements(weights) // network.directions
    cycles = int(costs.product_cycles(target, batch, elements / lanes))
    most = schedule.run_time_constant("step.workers", costs.useful_threads(target, cycles))
    most, threads = minimum(most, units.count), ceil_div(WORKERS, network.directions)
    if elements * weights.dtype.itemsize > target.l2_bytes:
        by_unit = minimum(threads, most)
        by_sample = clamp(threads // by_unit, 1, samples.count)
    else:
        by_sample = minimum(threads, samples.count)
        by_unit = clamp(threads // by_sample, 1, most)
    is_reversed = network.direction is rnn_direction.unidirectional_right2left
    sums = None
    if backward:
        sums = scratch("step_sums", dtype, {"batch": rows, "unit": units.size}, per_worker=True)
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
        sums,
    )
    schedule.add(step, cycles * schedule.value(records["time"].size) * network.directions)

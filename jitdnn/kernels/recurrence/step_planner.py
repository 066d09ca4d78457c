"""Plans the time loop: its weights, its register tile, and how threads share it."""

from collections.abc import Sequence
from typing import cast

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.index import ceil_div, clamp, minimum
from jitdnn.codegen.kernel import WORKERS
from jitdnn.codegen.tiling import even_tiles, tiles
from jitdnn.codegen.view import View, scratch
from jitdnn.core.enums import rnn_direction
from jitdnn.kernels import costs
from jitdnn.kernels.recurrence.network import Network, forward_panel
from jitdnn.kernels.recurrence.step import Backward, Product, Recurrence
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
    peepholes: View | None = None,
    projection: View | None = None,
) -> None:
    target, dtype = schedule.target, compute_type(records.dtype)
    batch, lanes = schedule.value(records["batch"].size), target.lanes(dtype)
    if not batch or records["time"].size == 0:
        return
    # A stage gives the units of its weights, or backward those that the weights read.
    factors, extents = {"iter": weights}, {"iter": network.outputs if backward else network.units}
    if projection:
        factors["projection"] = projection
        extents["projection"] = network.units if backward else network.outputs
    if backward:
        factors = {name: view.renamed(term="unit", unit="term") for name, view in factors.items()}
        widths = dict.fromkeys(factors, panel_width(target, dtype))
        gates, order = 1, ("unit", "gate", "term")
    else:
        widths = {name: forward_panel(network.cell, target, dtype, name) for name in factors}
        gates, *others = sorted(network.cell.equations.gate_counts, reverse=True)
        order = ("gate", "unit", "term") if others else ("unit", "term", "gate")
    for name, view in factors.items():
        factors[name] = _in_panels(schedule, name, view, records, order, widths[name])

    vectors = gates * widths["iter"] // lanes
    rows = covering_rows(schedule.least(records["batch"].size), batch, most_rows(target, vectors))
    panels = max(1, _FEWEST_SUMS // (rows * vectors))
    samples = even_tiles(records["batch"].size, rows)
    units = {name: tiles(extents[name], width * panels) for name, width in widths.items()}

    # Threads that share out the units wait for each other at every time step, so that comes first
    # only if it lets each keep its own weights in L2.
    counts = {name: schedule.elements(view) // network.directions for name, view in factors.items()}
    elements = sum(counts.values())
    cycles = int(costs.product_cycles(target, batch, elements / lanes))
    most = schedule.run_time_constant("step.workers", costs.useful_threads(target, cycles))
    # A stage with fewer tiles than that leaves some tasks nothing to do.
    most = minimum(most, max(cast(int, cut.count) for cut in units.values()))
    threads = ceil_div(WORKERS, network.directions)
    if sum(counts[name] * view.dtype.itemsize for name, view in factors.items()) > target.l2_bytes:
        by_unit = minimum(threads, most)
        by_sample = clamp(threads // by_unit, 1, samples.count)
    else:
        by_sample = minimum(threads, samples.count)
        by_unit = clamp(threads // by_sample, 1, most)
    is_reversed = network.direction is rnn_direction.unidirectional_right2left
    sums = None
    if backward:
        sums = scratch(
            "step_sums", dtype, {"batch": rows, "unit": units["iter"].size}, per_worker=True
        )
    step = Recurrence(
        network.cell,
        records,
        {name: Product(view, units[name].in_blocks(by_unit)) for name, view in factors.items()},
        second_bias,
        peepholes,
        mask,
        backward,
        is_reversed,
        samples.in_blocks(by_sample),
        unroll_for(target, dtype),
        sums,
    )
    schedule.add(step, cycles * schedule.value(records["time"].size) * network.directions)


def _in_panels(
    schedule: Schedule, name: str, weights: View, records: View, order: Sequence[str], panel: int
) -> View:
    """The weights as the time loop reads them, which may be a packed copy."""
    # Narrow weights halve what a time step reads, so they stay narrow unless widening them for
    # every sample costs more than moving a wide vector does.
    target, batch = schedule.target, schedule.value(records["batch"].size)
    widening = batch * costs.widening_cycles(target, weights.dtype)
    widens = records["time"].size != 1 and widening > costs.MOVE.cycles(target)
    is_panels = weights["unit"].step == 1 and weights["unit"].run(0) == panel
    if is_panels and not widens and not weights["term"].blocks:
        return weights
    stored = compute_type(records.dtype) if widens else weights.dtype
    sizes = {axis: weights[axis].size for axis in ("direction", *order)}
    packed = scratch(f"packed_weights_{name}", stored, sizes, ("unit", panel))
    schedule.copy(weights, packed)
    return packed

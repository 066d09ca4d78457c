"""The loop nest that adds up a tensor along some axes, for a bias or for the parts of a sum."""

from collections.abc import Mapping

from jitdnn.codegen.contract import contract
from jitdnn.codegen.epilogue import Epilogue
from jitdnn.codegen.index import magnitude
from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.tiling import Blocks, tiles
from jitdnn.codegen.view import View
from jitdnn.core.data_types import data_type


def sum_phase(
    k: KernelBuilder,
    out: View,
    terms: View,
    then: Epilogue,
    in_order: bool,
    parts: Mapping[str, Blocks],
) -> None:
    """A phase that sums `terms` over the axes that `out` lacks, in f64. See `contract`.

    Each block of `parts` has a sum of its own, along the axis "part" of `out`.
    """
    lanes = (terms.by_stride() or list(terms.axes))[-1]
    steps = {name: magnitude(terms[name].step) for name in (*terms.axes, *out.axes)}
    over = sorted(terms.axes.keys() - out.axes.keys(), key=lambda n: (n == lanes, -steps[n], n))
    kept = [name for name in out.axes if not (parts and name == "part")]
    tiled = lanes if lanes in kept else min(kept, key=steps.__getitem__)
    # Eight independent sums hide the latency of an addition.
    cut = tiles(out[tiled].size, 8 * (k.target.lanes(data_type.f64) if tiled == lanes else 1))
    grid = out.sizes | {tiled: cut.in_runs(1)}
    # Neighbouring tasks read neighbouring terms.
    gaps = {name: magnitude(terms[name].stride) for name in grid}
    order = sorted(grid, key=lambda name: (name in kept, -gaps[name], name == tiled))
    for where in k.parallel("sum", **{name: grid[name] for name in order}):
        where |= k.point(parts, where.get("part", 0))
        for span in k.tiles(tiled, where[tiled].tiles):
            part, place = terms.at(**where).at(**{tiled: span}), {tiled: span}
            sums = contract(k, [part], over, lanes, data_type.f64, in_order=in_order)
            tile = then.at(**where).at(**place)(sums)
            tile.store(out.at(**where).at(**place))

"""The passes: plain functions from a graph to a graph.

`optimized` runs those that hold for any sizes. `layouts.py` and `arena.py` need the sizes, so each
`Program` runs them for itself.
"""

from jitdnn.graph.graph import Graph
from jitdnn.graph.passes.common_code import share_common_code
from jitdnn.graph.passes.constants import fold_constants
from jitdnn.graph.passes.dead_code import remove_dead_code
from jitdnn.graph.passes.epilogues import fuse_epilogues
from jitdnn.graph.passes.formulas import write_as_formulas
from jitdnn.graph.passes.fusion import fuse_formulas
from jitdnn.graph.passes.products import choose_products
from jitdnn.graph.passes.scales import fold_scales
from jitdnn.graph.passes.views import simplify_views

PASSES = (
    write_as_formulas,
    simplify_views,
    fold_constants,
    share_common_code,
    choose_products,
    simplify_views,
    fold_constants,
    fold_scales,
    fuse_formulas,
    fuse_epilogues,
    simplify_views,
    fold_constants,
)


def optimized(graph: Graph) -> Graph:
    for each in PASSES:
        # Passes count the uses of a value, so none may see a dead one.
        graph = each(remove_dead_code(graph))
    return remove_dead_code(graph)

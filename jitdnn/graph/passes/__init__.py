"""The passes: plain functions from a graph to a graph.

`optimized` runs those that hold for any sizes. `layouts.py` needs the strides of the arguments, so
each `Blueprint` runs it, and `arena.py` needs the sizes, so a `Program` does.
"""

from collections.abc import Callable, Iterable
from functools import partial

from jitdnn.graph.graph import Graph
from jitdnn.graph.passes.activations import recognise_activations
from jitdnn.graph.passes.algebra import simplify_algebra
from jitdnn.graph.passes.attention import recognise_attention
from jitdnn.graph.passes.common_code import share_common_code
from jitdnn.graph.passes.constants import fold_constants
from jitdnn.graph.passes.dead_code import remove_dead_code
from jitdnn.graph.passes.epilogues import fuse_epilogues
from jitdnn.graph.passes.formulas import write_as_formulas
from jitdnn.graph.passes.fusion import fuse_formulas
from jitdnn.graph.passes.narrowing import narrow_to_slices
from jitdnn.graph.passes.norms import recognise_norms
from jitdnn.graph.passes.ordering import hoist_equations
from jitdnn.graph.passes.padding import fold_padding
from jitdnn.graph.passes.products import choose_products
from jitdnn.graph.passes.quantization import convert_sums, use_integers
from jitdnn.graph.passes.rounding import keep_weights_wide, round_factors
from jitdnn.graph.passes.scales import fold_scales
from jitdnn.graph.passes.shared_loops import share_loops
from jitdnn.graph.passes.siblings import merge_siblings
from jitdnn.graph.passes.softmax import recognise_softmax
from jitdnn.graph.passes.views import simplify_views

Pass = Callable[[Graph], Graph]


def _recognition(for_gradient: bool) -> tuple[Pass, ...]:
    """The first five leave fewer spellings for the others to know."""
    views = partial(simplify_views, for_gradient=for_gradient)
    return (
        views,
        fold_constants,
        simplify_algebra,
        views,
        share_common_code,
        recognise_activations,
        recognise_softmax,
        *([recognise_norms] if for_gradient else []),
        partial(recognise_attention, for_gradient=for_gradient),
    )


PASSES: tuple[Pass, ...] = (
    convert_sums,
    use_integers,
    *_recognition(for_gradient=False),
    fold_padding,
    write_as_formulas,
    fold_constants,
    choose_products,
    simplify_views,
    share_common_code,
    narrow_to_slices,
    fold_scales,
    fuse_formulas,
    fuse_epilogues,
    merge_siblings,
    share_loops,
    simplify_views,
    hoist_equations,
)


def optimized(graph: Graph, math_mode: str = "strict") -> Graph:
    """`math_mode` is "strict", "bf16" or "autocast"."""
    passes = list(PASSES)
    if math_mode != "strict":
        # Scales are then folded in f32, and the casts still join the kernels before them.
        rounding = round_factors if math_mode == "bf16" else keep_weights_wide
        passes.insert(passes.index(fuse_formulas), rounding)
    return _after(passes, graph, for_gradient=False)


def recognised(graph: Graph) -> Graph:
    """The same function with the same gradient, in the operators whose gradients cost least."""
    return _after(_recognition(for_gradient=True), graph, for_gradient=True)


def _after(passes: Iterable[Pass], graph: Graph, for_gradient: bool) -> Graph:
    """Passes count the uses of a value, so none may see a dead one."""
    graph = remove_dead_code(graph, for_gradient)
    for each in passes:
        if (changed := each(graph)) is not graph:
            graph = remove_dead_code(changed, for_gradient)
    return graph

"""Plans a matrix product: its form, its cache blocks and its tasks."""

from __future__ import annotations

from jitdnn.codegen.index import Index, ceil_div, clamp, maximum, minimum, product
from jitdnn.codegen.kernel import WORKERS
from jitdnn.codegen.tiling import Blocks, Tiles, even_tiles, tiles
from jitdnn.codegen.view import Axis, View, scratch
from jitdnn.primitives.lowering import Lowering
from jitdnn.primitives.product.form import Form, forms, transposed
from jitdnn.primitives.product.step import E, Product
from jitdnn.primitives.steps import Sum

# Blocks of k are multiples of this, so that vectors along k stay whole.
_DEPTH_GRAIN = 16
_TASKS_PER_WORKER = 4
# A product with fewer tiles than a large server has cores splits its long sums too.
_SERVER_CORES, _SHORTEST_PART = 64, 1024


def plan_product(
    lowering: Lowering,
    a: View,
    b: View,
    result: View,
    bias: View | None = None,
    *,
    rows: str,
    columns: str,
    depth: str,
) -> None:
    """Adds the steps for result[rows, columns] = bias + a[rows, depth] * b[depth, columns]."""
    names = {rows: "m", columns: "n", depth: "k"}
    a, b, result = (view.renamed(**names) for view in (a, b, result))
    bias = bias and bias.renamed(**names)
    if not lowering.elements(a) or not lowering.elements(result):
        lowering.copy(bias, result)
        return
    form = min(
        (
            f
            for f in forms(lowering, a, b, result)
            if E("FORM", "") in f"{int(f.transposed)}{f.lanes}{f.rows}x{f.columns}"
        ),
        key=lambda form: form.cycles,
    )
    if form.transposed:
        a, b, result, bias = *map(transposed, (b, a, result)), bias and transposed(bias)

    cuts = {"m": even_tiles(a["m"].size, form.rows), "n": tiles(b["n"].size, form.columns)}
    batches = product(size for name, size in result.sizes.items() if name not in cuts)
    parts = _parts(lowering, a["k"].size, batches * cuts["m"].count * cuts["n"].count)
    sums = result
    if parts.count != 1:
        sizes = {"part": parts.count, **result.sizes}
        sums = scratch("parts", result.dtype, sizes | {"n": sizes.pop("n")})
    step = _product(lowering, form, a, b, sums, bias if sums is result else None, cuts, parts)
    lowering.add(step, form.cycles * lowering.value(batches))
    if sums is not result:
        lowering.add(Sum(sums, result, (bias,) if bias else ()), lowering.elements(sums) / 4)


def _parts(lowering: Lowering, depth: Index, output_tiles: Index) -> Blocks:
    count = maximum(minimum(depth // _SHORTEST_PART, _SERVER_CORES // output_tiles), 1)
    return tiles(depth, _DEPTH_GRAIN).in_blocks(count if lowering.value(count) > 1 else 1)


def _product(
    lowering: Lowering,
    form: Form,
    a: View,
    b: View,
    result: View,
    bias: View | None,
    cuts: dict[str, Tiles],
    parts: Blocks,
) -> Product:
    target, dtype = lowering.target, result.dtype
    depth = E("KC", 256) if form.lanes == "n" else E("KD", 2048)
    room = int(target.l2_bytes * E("L2", 0.25)) // dtype.itemsize
    outer = E("OUTER", "n")
    inner = "m" if outer == "n" else "n"
    used = minimum(depth, a["k"].size)
    most = {
        inner: maximum(room // used // cuts[inner].size, 1),
        outer: E("NC", 256) // cuts[outer].size,
    }
    batches = product(size for name, size in result.sizes.items() if name not in cuts)
    wanted = ceil_div(minimum(WORKERS - 1, 1) * WORKERS * _TASKS_PER_WORKER, batches)
    needed = {name: ceil_div(cut.count, most[name]) for name, cut in cuts.items()}
    outer_count = clamp(ceil_div(wanted, needed[inner]), needed[outer], cuts[outer].count)
    outer_count = minimum(ceil_div(outer_count, WORKERS) * WORKERS, cuts[outer].count)
    inner_count = clamp(ceil_div(wanted, outer_count), needed[inner], cuts[inner].count)
    blocks = {outer: cuts[outer].in_blocks(outer_count), inner: cuts[inner].in_blocks(inner_count)}

    def packed(view: View, axis: str, whole: bool) -> View:
        sizes = view.sizes if whole else {axis: blocks[axis].longest, "k": depth}
        sizes = {name: size for name, size in sizes.items() if name != "k"} | {"k": sizes["k"]}
        name = f"packed_{view.buffer.name}"
        if axis == "n":
            return scratch(name, dtype, sizes, ("n", form.columns), per_worker=not whole)
        # An odd number of cache lines between rows keeps them out of each other's cache sets.
        pitch = ceil_div(sizes["k"], 32) * 32 + 16
        space = scratch(name, dtype, sizes | {"k": pitch}, per_worker=not whole)
        return space.with_axes(k=Axis(sizes["k"], 1))

    packed_a = packed_b = None
    a_is_smaller = lowering.elements(a) <= lowering.elements(b)
    if form.packs_a and a_is_smaller:
        lowering.copy(a, a := packed(a, "m", True))
    elif form.packs_a:
        packed_a = packed(a, "m", False)
    if form.packs_b and not a_is_smaller:
        lowering.copy(b, b := packed(b, "n", True))
    elif form.packs_b:
        packed_b = packed(b, "n", False)
    partial_sums = None
    if (form.lanes == "n" and result["n"].step != 1) or E("PS", 0):
        sizes = {"n": blocks["n"].longest, "m": blocks["m"].longest}
        partial_sums = scratch("partial_sums", dtype, sizes, ("n", form.columns), per_worker=True)
    return Product(
        a,
        b,
        result,
        bias,
        form.lanes,
        blocks,
        parts,
        depth,
        partial_sums,
        packed_a,
        packed_b,
        str(E("UNROLL", 1)) + str(E("PFB", 0)) + str(E("PFN", 1)),
    )

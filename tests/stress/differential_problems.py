"""Random arguments for `jitdnn bench`: small problems, with tails and odd strides everywhere."""

import math
import string

from jitdnn.cli.problems.options import ALGORITHMS

FLOATS = ("f32", "f32", "f32", "f64", "bf16", "f16")
BYTES = ("s8", "u8")
ALL_TYPES = (*FLOATS, *BYTES, "s32")
# These neither overflow nor magnify an error, so a chain keeps the tolerance of its sums.
POST_OPS = ("sum", "sum:0.5", "relu:0.25", "abs", "linear:0.5:0.25", "elu:1", "clip:-20:30")
FLOAT_POST_OPS = (*POST_OPS, "relu", "tanh", "logistic", "gelu", "gelu_erf", "swish:1")
FLOAT_POST_OPS += ("hardsigmoid:0.25:0.5", "select:f32.per_oc")
BINARY_POST_OPS = ("add", "sub", "mul", "div", "min", "max")
# Only a result with no rounding error is sure to fall on the reference's side of a bound.
COMPARISONS = ("ge", "gt", "le", "lt", "eq", "ne")


def size(rng, most, least=1):
    """Mostly small, and often next to a multiple of a vector."""
    if most > 16 and rng.random() < 0.3:
        return min(most, 8 * rng.randint(1, most // 8) + rng.choice((-1, 0, 0, 1)))
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


def dims(rng, least_rank=1):
    rank = rng.randint(least_rank, 5)
    sizes = [size(rng, 3000 if rank == 1 else 150, 4), size(rng, 40)]
    sizes = (sizes + [size(rng, 5) for _ in range(3)])[:rank]
    return rng.sample(sizes, rank)


def spell(sizes):
    return "x".join(map(str, sizes))


def tag(rng, rank, may_be_any=False):
    """C order, channels last, any other order, or blocks on one axis or two."""
    axes = string.ascii_lowercase[:rank]
    shuffled = "".join(rng.sample(axes, rank))
    style = rng.choice(["plain", "last", "shuffled", "channels", "blocks", *["any"] * may_be_any])
    if style in ("channels", "blocks"):
        blocked = rng.sample(axes, min(rank, rng.randint(1, 2)))
        order, blocked = (shuffled, blocked) if style == "blocks" else (axes, axes[:2][-1])
        outer = "".join(axis.upper() if axis in blocked else axis for axis in order)
        return outer + "".join(f"{rng.choice((2, 3, 4, 8, 8, 16, 16))}{axis}" for axis in blocked)
    last = axes[0] + axes[2:] + axes[1:2]
    return {"plain": axes, "last": last, "shuffled": shuffled, "any": "any"}[style]


def strided_tag(rng, rank):
    axes = string.ascii_lowercase[:rank]
    return rng.choice((axes, "".join(rng.sample(axes, rank))))


def binary_post_op(rng, rank, names=BINARY_POST_OPS):
    """Its operand has any type and layout, and broadcasts along any dims."""
    mask = rng.choice((0, 2 % 2**rank, 2**rank - 1, rng.randrange(2**rank)))
    return f"{rng.choice(names)}:{rng.choice(ALL_TYPES)}:{mask}:{tag(rng, rank, may_be_any=True)}"


def chain(rng, rank, others, lengths=(0, 0, 1, 2, 3)):
    entries = [
        binary_post_op(rng, rank) if rng.random() < 0.45 else rng.choice(others)
        for _ in range(rng.choice(lengths))
    ]
    return {"post-ops": "+".join(entries) or "none"}


def with_chain(rng, rank, options):
    """Gives post-ops to some of the passes for inference of a primitive without weights."""
    if options.get("dir", "FWD_I") != "FWD_I":
        return options
    return options | chain(rng, rank, POST_OPS, (0, 1, 1, 2))


def layouts(rng, **ranks):
    if rng.random() < 0.5:
        return {"layout": rng.choice(("any", "plain", "last"))}
    return {option: tag(rng, rank, may_be_any=True) for option, rank in ranks.items()}


def spatial_axes(rng):
    return rng.choice(("w", "hw", "hw", "hw", "dhw"))


def longest(axes):
    return {1: 70, 2: 18, 3: 7}[len(axes)]


def windows(rng, axes, transposed=False):
    text = ""
    for axis in axes:
        kernel = rng.choice((1, 2, 3, 3, 4, 5)[: 9 - 2 * len(axes)])
        stride, dilate = rng.choice((1, 1, 1, 2, 2, 3)), rng.choice((0, 0, 0, 0, 1, 2))
        extent = (kernel - 1) * (dilate + 1) + 1
        left, right = rng.randrange(extent), rng.randrange(extent)
        image = max(size(rng, longest(axes), 2), extent - left - right)
        positions = (image + left + right - extent) // stride + 1
        i, o = (positions, image) if transposed else (image, positions)
        values = zip("ioksdp", (i, o, kernel, stride, dilate, left), strict=True)
        text += "_" + "".join(f"{key}{axis}{value}" for key, value in values)
    return text


def image(rng, axes):
    sizes = "".join(f"i{axis}{size(rng, longest(axes), 2)}" for axis in axes)
    return f"mb{size(rng, 6)}ic{size(rng, 50, 2)}{sizes}"


def product(rng, rank, directions=("fwd", "FWD_I", "bwd_d", "bwd_d", "bwd_w", "BWD_W", "fwd")):
    direction, dtype = rng.choice(directions), rng.choice(FLOATS)
    if not direction.lower().startswith("fwd"):
        return {"dir": direction, "dtype": dtype}
    if rng.random() < 0.3:
        return {"dir": direction} | integer_product(rng, rank)
    if dtype in ("bf16", "f16") and rng.random() < 0.3:
        dtype = f"{dtype}:{dtype}:f32"
    return {"dir": direction, "dtype": dtype} | chain(rng, rank, FLOAT_POST_OPS)


def integer_product(rng, rank):
    dst = rng.choice((*BYTES, "s32", "f32"))
    options = {"dtype": f"{rng.choice(BYTES)}:s8:{dst}"}
    if dst == "s32":  # It must be exact.
        entries = rng.choices(("sum", "relu", "add:s8:per_oc"), k=rng.choice((0, 0, 1, 2)))
        return options | {"post-ops": "+".join(entries) or "none"}
    if rng.random() < 0.5:
        options["attr-scales"] = some(rng, "src:common:0.5", "wei:per_oc", "dst:common:2")
        options["attr-zero-points"] = some(rng, "src:common:3", "wei:common:-1", "dst:common:2")
    return options | chain(rng, rank, POST_OPS)


def some(rng, *entries):
    return "+".join(rng.sample(entries, rng.randint(1, len(entries))))


def quantized_weights(rng, rank, weights, summed):
    """Integer weights of these dims, whose scales and zero points may vary along any of them."""

    def form(dims, along, *types):
        mask = rng.choice((2 ** len(dims) - 1, rng.randrange(2 ** len(dims))))
        groups = [1, 1]
        for dim in -2, -1:
            if mask >> (len(dims) + dim) & 1 and (dim == along or rng.random() < 0.2):
                divisors = [n for n in range(1, dims[dim] + 1) if dims[dim] % n == 0]
                groups[dim] = rng.choice(divisors + [n for n in divisors if n % 8 == 0] * 3)
        return f"{mask}:{rng.choice(types)}:{spell(groups)}"

    src, stored = (
        rng.choice(("f32", "f32", "bf16", "f16", *BYTES)),
        rng.choice((*BYTES, "s4", "u4")),
    )
    if src in BYTES:
        stored = rng.choice(("s4", "u4"))
    options = {"dir": "FWD_I", "dtype": f"{src}:{stored}:{rng.choice(('f32', 'f32', 'bf16'))}"}
    options["attr-scales"] = f"wei:{form(weights, summed, 'f32', 'f16', 'bf16')}"
    if rng.random() < 0.5:
        options["attr-zero-points"] = f"wei:{form(weights, summed, 's32', *BYTES, 's4', 'u4')}"
    # Sums are large here, and a function that flattens them would magnify the error of small ones.
    return options | chain(rng, rank, ("sum", "relu:0.25", "abs"), (0, 0, 1))


def quantized_depth(rng):
    return size(rng, 100) if rng.random() < 0.25 else 8 * size(rng, 160)


def differentiable(rng, rank, forward_types=(), computes=True):
    direction = rng.choice(("fwd", "FWD_I", "bwd"))
    dtype = rng.choice(FLOATS + (forward_types if direction == "FWD_I" else ()))
    options = {"dir": direction, "dtype": dtype, "tag": tag(rng, rank)}
    return with_chain(rng, rank, options) if computes else options


def conv(rng, transposed=False):
    axes, is_winograd = spatial_axes(rng), rng.random() < 0.2
    axes = rng.choice(("w", "hw", "hw")) if is_winograd else axes
    options = product(rng, 2 + len(axes))
    groups = rng.choice((0, 0, 0, 1, 2, 3, size(rng, 40)))
    ic, oc = (size(rng, 2 if groups > 3 else 70 // (groups or 1)) for _ in range(2))
    options["alg"], geometry = rng.choice(("auto", "direct")), windows(rng, axes, transposed)
    if options["dtype"] in ("f32", "f64") and is_winograd:
        options["alg"], groups = "wino", 0
        taps = rng.choice((3, 5, 7, 8, 11, 16) if axes == "w" else (3, 3, 3, 5, 9))
        geometry = "".join(
            f"_i{a}{taps - 1 + size(rng, longest(axes))}k{a}{taps}p{a}{rng.randint(0, taps // 2)}"
            for a in axes
        )
    rank, times = 2 + len(axes), groups or 1
    options |= layouts(rng, stag=rank, wtag=rank + bool(groups), dtag=rank)
    channels = f"{f'g{groups}' * bool(groups)}ic{ic * times}oc{max(oc * times, 2)}"
    return f"mb{size(rng, 5)}_{channels}{geometry}", options


def deconv(rng):
    return conv(rng, transposed=True)


def ip(rng):
    if rng.random() < 0.25:
        weights = size(rng, 100, 4), quantized_depth(rng)
        options = quantized_weights(rng, 2, weights, -1) | layouts(rng, stag=2, wtag=2, dtag=2)
        return f"mb{size(rng, 60)}ic{weights[1]}oc{weights[0]}", options
    axes = rng.choice(("", "", "", "w", "hw", "dhw"))
    features = f"ic{size(rng, 30 if axes else 300, 2)}"
    features += "".join(f"i{axis}{size(rng, 4)}" for axis in axes)
    options = product(rng, 2) | layouts(rng, stag=2 + len(axes), wtag=2 + len(axes), dtag=2)
    return f"mb{size(rng, 100)}{features}oc{size(rng, 150, 4)}", options


def matmul(rng):
    batch = [size(rng, 4) for _ in range(rng.choice((0, 0, 1, 2)))]
    left, right = ([rng.choice((each, each, 1)) for each in batch] for _ in range(2))
    m, n = rng.sample((size(rng, 100), size(rng, 150, 8)), 2)
    k, rank = size(rng, 300), 2 + len(batch)
    options = product(rng, rank, ("fwd", "FWD_D"))
    if rng.random() < 0.3:
        k = quantized_depth(rng)
        options = quantized_weights(rng, rank, [*right, k, n], -2)
    options |= layouts(rng, stag=rank, wtag=rank, dtag=rank)
    return f"{spell([*left, m, k])}:{spell([*right, k, n])}", options


def rnn(rng):
    layers, units, dtype = rng.choice((1, 1, 2, 3)), size(rng, 40, 3), rng.choice(FLOATS)
    options = {
        "dir": rng.choice(("fwd", "FWD_I", "bwd")),
        "alg": rng.choice((*ALGORITHMS["rnn"], "vanilla_lstm")),
        "direction": rng.choice(("left2right", "right2left", "concat", "sum")),
        # A state that rounds across ReLU's kink has quite another gradient.
        "activation": rng.choice(("tanh", "logistic", *["relu"] * (dtype in ("f32", "f64")))),
        "dtype": dtype,
    }
    inputs = units if layers > 1 else size(rng, 40)
    text = f"l{layers}t{size(rng, 5)}mb{size(rng, 20)}sic{units}slc{inputs}"
    if options["alg"] == "vanilla_lstm":
        options["with-peephole"] = rng.choice(("false", "true"))
        if rng.random() < 0.5:
            text, options["with-projection"] = f"{text}dhc{size(rng, 70)}dic{units}", "true"
    return text, options | layouts(rng, stag=3, wtag=5, dtag=3)


def reorder(rng):
    sizes = dims(rng)
    types = {option: rng.choice(ALL_TYPES) for option in ("sdt", "ddt")}
    if rng.random() < 0.15 and "s32" not in types.values():
        types["post-ops"] = binary_post_op(rng, len(sizes), BINARY_POST_OPS + COMPARISONS)
    return spell(sizes), types | {option: tag(rng, len(sizes)) for option in ("stag", "dtag")}


def eltwise(rng):
    sizes = dims(rng)
    options = {"alg": rng.choice(ALGORITHMS["eltwise"]), "alpha": rng.choice((0.25, 1, 1.5))}
    options["beta"] = rng.choice((-1, 0.5, 1.3, 2)) if options["alg"] == "pow" else 2
    integers = BYTES if options["alg"] in ("relu", "linear", "clip") else ()
    return spell(sizes), options | differentiable(rng, len(sizes), integers)


def softmax(rng):
    sizes = dims(rng)
    options = {"alg": rng.choice(ALGORITHMS["softmax"]), "axis": rng.randrange(len(sizes))}
    return spell(sizes), options | differentiable(rng, len(sizes))


def pool(rng):
    axes = spatial_axes(rng)
    options = {"alg": rng.choice(ALGORITHMS["pool"])} | differentiable(rng, 2 + len(axes), BYTES)
    return f"mb{size(rng, 4)}ic{size(rng, 50, 2)}{windows(rng, axes)}", options


def lrn(rng):
    axes = spatial_axes(rng)
    options = {"alg": rng.choice(ALGORITHMS["lrn"])} | differentiable(rng, 2 + len(axes))
    beta = rng.choice((0.75, 0.75, 0.5, 1, 0.6))
    return f"{image(rng, axes)}ls{rng.randint(1, 6)}alpha2beta{beta}k1.5", options


def normalization(rng, rank, letters):
    options = differentiable(rng, rank)
    if options["dir"] == "bwd":
        options["dir"] = rng.choice(("bwd", "bwd", "bwd_d"))
    flags = "".join(letter for letter in letters if rng.random() < 0.4)
    flags += rng.choice(("", "S", "C", "H", "CH"))
    return options | {"flags": flags or "none"}


def bnorm(rng):
    axes = spatial_axes(rng)
    return image(rng, axes), normalization(rng, 2 + len(axes), "GRA")


def lnorm(rng):
    sizes = dims(rng, least_rank=2)
    return spell(sizes), normalization(rng, len(sizes), "GM")


def gnorm(rng):
    axes, groups = spatial_axes(rng), size(rng, 9)
    sizes = "".join(f"i{axis}{size(rng, 2 * longest(axes), 3)}" for axis in axes)
    options = normalization(rng, 2 + len(axes), "G")
    if rng.random() < 0.3:
        options["tag"] += f":{tag(rng, 2 + len(axes))}"
    if options["dir"] == "FWD_I":
        options |= chain(rng, 2 + len(axes), FLOAT_POST_OPS, (1,))
    return f"g{groups}mb{size(rng, 4)}ic{groups * size(rng, 20)}{sizes}", options


def whole_and_part(rng):
    sizes = dims(rng)
    return len(sizes), f"{spell(sizes)}:{spell([rng.choice((each, 1)) for each in sizes])}"


def prelu(rng):
    rank, text = whole_and_part(rng)
    options = differentiable(rng, rank, BYTES)
    options["stag"] = f"{options.pop('tag')}:{tag(rng, rank, may_be_any=True)}"
    return text, options


def reduction(rng):
    rank, text = whole_and_part(rng)
    options = {"alg": rng.choice(ALGORITHMS["reduction"]), "p": rng.choice((1, 2, 2, 3, 1.3))}
    options |= {"eps": rng.choice((0, 0.5))} | chain(rng, rank, POST_OPS, (0, 1, 1))
    return text, options | combining(rng, rank)


def shuffle(rng):
    sizes, group = dims(rng), size(rng, 6)
    axis = rng.randrange(len(sizes))
    sizes[axis] = -(-sizes[axis] // group) * group
    options = differentiable(rng, len(sizes), (*BYTES, "s32"), computes=False)
    return spell(sizes), options | {"axis": axis, "group": group}


def resampling(rng):
    axes = spatial_axes(rng)
    results = "".join(f"o{axis}{size(rng, longest(axes))}" for axis in axes)
    options = {"alg": rng.choice(ALGORITHMS["resampling"])} | differentiable(rng, 2 + len(axes))
    return image(rng, axes) + results, options


def combining(rng, rank):
    source = tag(rng, rank)
    destination = rng.choice((source, tag(rng, rank)))
    return {"dtype": rng.choice(FLOATS + BYTES), "stag": source, "dtag": destination}


def binary(rng):
    sizes = dims(rng)
    sources = [[1 if rng.random() < share else each for each in sizes] for share in (0.1, 0.3)]
    options = {"alg": rng.choice(ALGORITHMS["binary"])} | combining(rng, len(sizes))
    return ":".join(map(spell, sources)), with_chain(rng, len(sizes), options)


def weighted_sum(rng):
    sizes, scales = dims(rng), rng.choices(("1", "1", "0.5", "-2", "0.3"), k=size(rng, 6))
    return spell(sizes), {"scales": ":".join(scales)} | combining(rng, len(sizes))


def concat(rng):
    sizes = dims(rng)
    axis = rng.randrange(len(sizes))
    sources = [[*sizes[:axis], size(rng, 33), *sizes[axis + 1 :]] for _ in range(size(rng, 4))]
    return ":".join(map(spell, sources)), {"axis": axis} | combining(rng, len(sizes))


# Each driver's maker and its share of a run. Those that compile fastest have the most.
KINDS = {
    "conv": (conv, 9),
    "deconv": (deconv, 3),
    "ip": (ip, 5),
    "matmul": (matmul, 6),
    "rnn": (rnn, 3),
    "reorder": (reorder, 14),
    "eltwise": (eltwise, 12),
    "softmax": (softmax, 5),
    "pool": (pool, 5),
    "lrn": (lrn, 3),
    "bnorm": (bnorm, 3),
    "lnorm": (lnorm, 3),
    "gnorm": (gnorm, 3),
    "prelu": (prelu, 4),
    "reduction": (reduction, 6),
    "shuffle": (shuffle, 7),
    "resampling": (resampling, 4),
    "binary": (binary, 9),
    "sum": (weighted_sum, 6),
    "concat": (concat, 5),
}


def draw_arguments(kind, rng):
    """What follows `jitdnn bench`."""
    text, options = KINDS[kind][0](rng)
    return [kind, text, *(f"--{option}={value}" for option, value in options.items())]

"""oneDNN's verbose lines, translated into benchdnn's options."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jitdnn
from jitdnn.cli.drivers import DRIVERS
from jitdnn.cli.drivers.combining import Combining
from jitdnn.cli.drivers.normalization import PARAMETERS
from jitdnn.cli.drivers.product import Product
from jitdnn.cli.errors import BadInputError, blaming
from jitdnn.cli.problems.notation import ANY_TYPE, INTEGERS
from jitdnn.cli.problems.options import DIRECTIONS, IGNORED, SPELLINGS, Settings, parse_option
from jitdnn.cli.problems.problem import Problem

_MARK = re.compile("(?:one|mkl)dnn_verbose,|dnnl_verbose,")
# Only `exec` and `create` lines are read. The others explain oneDNN's choices or repeat these.
_EVENT = re.compile(
    r"(?:v[0-9]+,)?(?:[0-9.]+,)?(?:primitive,|ukernel,)?(?:exec|create(?::\w*cache\w*)?),(.*)"
)
# The time must follow the sizes, because a line that was cut short might have lost digits.
_FIELDS = re.compile(r"([^,]*),(\w+),[^,]*,(\w*),([^,]*),([^,]*),([^,]*),([^,]+),[0-9]")
# A tensor is NAME:TYPE:MARKS:KIND:TAG:STRIDES:fFLAGS, such as `src:f32:a:blocked:acb::f0`.
_TENSOR = re.compile(
    rf"(\w+?)[_:]({ANY_TYPE}|undef):(\w*):(\w*):([\w*]*):?([0-9x]*):+(?:f([0-9a-f]+))?\S*"
)

_DRIVERS_BY_KIND = {
    "gemm_api": "matmul",
    "pooling_v2": "pool",
    "softmax_v2": "softmax",
    "logsoftmax": "softmax",
} | {getattr(driver, "kind", name): name for name, driver in DRIVERS.items()}
# The --dir for each prop_kind. None of these implies a bias, since the line lists its tensors.
_DIRECTIONS = {DIRECTIONS[d].name: d for d in ("FWD_D", "FWD_I", "BWD_DW", "BWD_D", "BWD_W")}
_ROLES = {
    "data": "src",
    "diff": "src",
    "wei": "weights",
    "wei_layer": "weights_layer",
    "wei_iter": "weights_iter",
    "wei_peephole": "weights_peephole",
    "wei_proj": "weights_projection",
    "bia": "bias",
    "stats": "mean",
}
# These substitutions, in order, give any version's attributes and settings benchdnn's spelling.
_RESPELLINGS = (
    (r"post_ops:'(.*?);?'", lambda match: f"attr-post-ops:{match[1].replace(';', '+')}"),
    (r";|scratchpad_mode:\w+|\bnum:[0-9]+", " "),
    (r"(?<=[0-9]e)\+", ""),
    (r"(?<=[-:])inf\b", "3e38"),
    (r":\*|:host_scalar|(uni|bi)directional_|(?<=activation:)eltwise_", ""),
    ("_use_dst_for_bwd", "_dst"),
    ("group_size", "group"),
    (r"attr-dropout\S*", "attr-dropout:1"),
)
# When the user gives --layout or --dtype, the line's more specific options must give way too.
_OVERRIDDEN = {
    "layout": ("tag", "stag", "wtag", "dtag", "stat_tag", "strides"),
    "dtype": ("sdt", "ddt"),
}


class _Tensor(NamedTuple):
    role: str
    """The name of a problem's tensor. A gradient has that of its data."""
    dtype: str
    tag: str
    strides: str


class Layer(NamedTuple):
    """The fields of a line that say what ran. One that cannot be read has only `sizes`."""

    engine: str = ""
    kind: str = ""
    prop: str = ""
    tensors: str = ""
    attributes: str = ""
    auxiliary: str = ""
    sizes: str = ""

    def __str__(self) -> str:
        return ascii(",".join(filter(None, self)))[1:-1]

    @property
    def driver(self) -> str:
        return _DRIVERS_BY_KIND.get(self.kind, self.kind)

    def problem(self, given: dict[str, Any]) -> Problem:
        """`given` is the user's options, which replace the line's."""
        try:
            if not self.kind:
                raise BadInputError("the line lacks some of the fields of oneDNN's")
            if self.driver not in DRIVERS:
                raise BadInputError(f"jitdnn lacks the primitive {self.kind}")
            driver, tensors = DRIVERS[self.driver], list(self._tensors())
            stated = _parsed(self._options(tensors))
            # Older lines end in dst's dims, or give a matmul's batch as b.
            sizes = re.sub("^b(?=[0-9])", "mb", self.sizes.partition(" ")[0])
            if "*" in sizes + self.tensors:
                raise BadInputError("jitdnn lacks dims given at run time")
            problem = driver(sizes, Settings(**stated))
            if not problem.skip_reason:
                _require_tensors(problem, tensors)
            return driver(sizes, Settings(**_replaced(stated, given))) if given else problem
        except (BadInputError, jitdnn.error) as refusal:
            return _Refused(str(self), str(refusal))

    def _tensors(self) -> Iterator[_Tensor]:
        for word in self.tensors.split():
            if not (match := _TENSOR.fullmatch(word)):
                raise BadInputError(f"got {word!r}, but expected a tensor")
            name, dtype, marks, kind, tag, strides, extras = match.groups("0")
            if dtype == "undef" or name == "ws":
                continue
            name = name.removeprefix("diff_")
            # oneDNN may pack weights, or append sums to them, in a form that no tag describes.
            is_private = kind in ("wino", "rnn_packed", "opaque") or extras != "0"
            if "a" in marks or kind == "any" or (is_private and name.startswith("wei")):
                tag, strides = "any", ""
            elif is_private or kind != "blocked" or (strides and not tag.isalpha()):
                raise BadInputError("jitdnn lacks sparse, packed and compensated layouts")
            yield _Tensor(_ROLES.get(name, name), dtype, tag, strides)

    def _options(self, tensors: list[_Tensor]) -> dict[str, str]:
        words = f"{self.attributes} {self.auxiliary}"
        for pattern, replacement in _RESPELLINGS:
            words = re.sub(pattern, replacement, words)
        options = {}
        for word in words.split():
            name, _, value = word.partition(":")
            options[name] = value
        is_product = issubclass(DRIVERS[self.driver], Product)
        if scales := options.pop("attr-oscale", "") or options.pop("oscale", ""):
            is_per_channel = is_product and not scales.startswith(("0", "common"))
            options["attr-scales"] = "wei:per_oc" if is_per_channel else f"src:{scales}"
        if self.kind == "logsoftmax":
            options["alg"] = self.kind
        if self.engine in ("cpu2gpu", "gpu2cpu"):
            options["cross-engine"] = self.engine
        if self.prop not in ("", "undef"):
            name = "prop" if self.driver == "rnn" else "dir"
            options[name] = _DIRECTIONS.get(self.prop, self.prop)
        if mask := re.search("_mask([0-9]+)", self.tensors):
            options["bia_mask"] = mask[1]
        try:
            options |= _tensor_options(self.driver, tensors)
        except KeyError as role:
            raise BadInputError(f"{self.driver} needs the tensor {role}") from None
        if is_product and tensors[0].dtype in INTEGERS:  # Or the driver would add scales.
            options.setdefault("attr-scales", "src:common:1")
        return options


def is_log(text: str) -> bool:
    return next(_entries(text), None) is not None


def layers(text: str) -> list[Layer]:
    """Each once, in the order of their first lines."""
    found: dict[Layer, None] = {}
    for event in filter(None, map(_EVENT.match, _entries(text))):
        fields = _FIELDS.match(event[1])
        found[Layer(*fields.groups()) if fields else Layer(sizes=event[1])] = None
    return list(found)


def _entries(text: str) -> Iterator[str]:
    """What follows each mark outside a comment. Other output may stand before it on the line."""
    for line in re.finditer(r"[^\r\n]+", text):
        before, *entries = _MARK.split(line[0])
        if not before.lstrip().startswith("#"):
            yield from entries


def _tensor_options(driver: str, tensors: list[_Tensor]) -> dict[str, str]:
    roles = {tensor.role: tensor for tensor in reversed(tensors)}
    if driver == "rnn":
        if missing := sorted({"src_iter", "bias", "dst_iter"} - roles.keys()):
            raise BadInputError(f"the rnn driver cannot leave out {' and '.join(missing)}")
        src, weights, dst = roles["src_layer"], roles["weights_layer"], roles["dst_layer"]
        states = {roles["src_iter"].tag, roles["dst_iter"].tag}
        tags = {"stag": src.tag, "wtag": weights.tag, "dtag": dst.tag}
        further = (name for name in ("peephole", "projection") if f"weights_{name}" in roles)
        tags |= {f"with-{name}": "true" for name in further}
        return tags | {"dtype": src.dtype, "layout": "any" if states == {"any"} else "plain"}

    src, dst = roles["src"], roles.get("dst", roles["src"])
    if issubclass(DRIVERS[driver], Product):
        sources = [src, roles["weights"]]
        options = {"stag": src.tag, "wtag": sources[1].tag, "dtag": dst.tag}
        options["dtype"] = ":".join(each.dtype for each in (*sources, dst))
        options["bia-dt"] = roles["bias"].dtype if "bias" in roles else "undef"
    elif driver == "prelu":
        sources = [src, roles["weights"]]
        options = {"stag": ":".join(each.tag for each in sources)}
        options["sdt"] = ":".join(each.dtype for each in sources)
    elif issubclass(DRIVERS[driver], Combining) or driver in ("reorder", "reduction"):
        sources = [each for each in tensors if each.role == "src"]
        options = {"stag": ":".join(each.tag for each in sources), "dtag": dst.tag}
        options["dtype"] = dst.dtype
        if any(each.dtype != dst.dtype for each in sources):
            options["sdt"] = ":".join(each.dtype for each in sources)
        if driver == "sum":
            options["scales"] = ":".join(["1"] * len(sources))
    else:
        sources = [src]
        options = {
            "tag": ":".join(dict.fromkeys((src.tag, dst.tag))),
            "dtype": ":".join(dict.fromkeys((src.dtype, dst.dtype))),
            "stat_tag": roles["mean"].tag if "mean" in roles else "",
        }
    return options | {"strides": ":".join(each.strides for each in (*sources, dst))}


def _parsed(options: dict[str, str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, value in options.items():
        if name not in (*SPELLINGS, *IGNORED):
            raise BadInputError(f"jitdnn lacks the setting {name!r}")
        with blaming(name):
            settings |= {field: values[0] for field, values in parse_option(name, value).items()}
    return settings


def _replaced(stated: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    overridden = [name for option in given for name in _OVERRIDDEN.get(option, ())]
    kept = {name: value for name, value in stated.items() if name not in overridden}
    if "dtype" in given and kept.get("bia_dt", "undef") != "undef":
        kept["bia_dt"] = "f64" if given["dtype"] == "f64" else "f32"
    return kept | given


def _require_tensors(problem: Problem, tensors: list[_Tensor]) -> None:
    """A line can say more than the options can, such as that a gradient has a layout of its own."""
    if isinstance(problem, Combining):
        return
    roles = {name.removeprefix("diff_"): tensor for name, tensor in problem.tensors.items()}
    if problem.forward_pass:
        roles |= problem.forward_pass.tensors
    for role, dtype, tag, strides in tensors:
        if role == "mean" and "variance" in roles:  # It stands for both, and RMS has no mean.
            role = "variance"
        if not (tensor := roles.get(role)):
            if role != "mean":  # Inference may name statistics that it does not write.
                raise BadInputError(f"jitdnn lacks {problem.driver} with the tensor {role!r}")
        elif tensor.dtype != dtype:
            raise BadInputError(f"no option gives that type to {role} or its gradient")
        elif role not in PARAMETERS.values() and (tag not in ("any", tensor.layout) or strides):
            steps = tuple(map(int, strides.split("x"))) if strides else ()
            if tensor.desc != replace(tensor, layout=tag, strides=steps).desc:
                raise BadInputError(f"no option gives that layout to {role} or its gradient")


class _Refused(Problem):
    """A line that no driver can state. It stays among the problems to be counted as skipped."""

    driver, options = "", frozenset()

    def __init__(self, line: str, reason: str) -> None:
        self.text, self.name, self.settings, self.skip_reason = line, "", Settings(), reason
        self.inputs, self.outputs = {}, {}

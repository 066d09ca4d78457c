"""A problem as oneDNN 3 takes it: memory descriptors, attributes and a primitive descriptor."""

from ctypes import c_float, c_int64, c_void_p
from dataclasses import replace
from typing import Any

import jitdnn
from jitdnn import algorithm
from jitdnn.cli.drivers.memory_bound import MemoryBound
from jitdnn.cli.drivers.spatial import Pooling
from jitdnn.cli.errors import PeerError
from jitdnn.cli.peers.onednn_library import Handle, Library
from jitdnn.cli.problems import signatures
from jitdnn.cli.problems.attributes import Attributes, Operand
from jitdnn.cli.problems.notation import NIBBLES
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Tensor
from jitdnn.core.keys import key_of
from jitdnn.core.tags import parse_tag, spell_tag
from jitdnn.reference import eltwise
from jitdnn.runtime.host import host_target

Descs = dict[str, Handle]

# From dnnl_types.h.
NORMALIZATION_FLAGS = {"G": 1, "C": 2, "H": 4, "S": 2 | 4, "R": 8, "A": 16, "M": 32}
POST_OP = 32768
FASTER_ON_BLOCKS = ("pool", "lrn", "bnorm", "resampling")
"""The drivers for which blocked channels may pay, even with reorders."""


def memory_desc(library: Library, tensor: Tensor) -> Handle:
    if tensor.is_strided:
        return library.memory_desc(tensor.dims, tensor.dtype, tensor.desc.strides)
    tag = spell_tag(*parse_tag(tensor.tag)) if tensor.is_blocked else "any"
    return library.memory_desc(tensor.dims, tensor.dtype, tag)


def preferred_descs(library: Library, problem: Problem) -> Descs:
    """`any`, or for a primitive that takes no `any`, the layout that oneDNN is tuned for."""
    block = 16 if host_target().vector_bytes == 64 else 8
    descs = {}
    for name, tensor in problem.tensors.items():
        if not isinstance(problem, MemoryBound):
            tensor = replace(tensor, layout="any")
        elif problem.driver in FASTER_ON_BLOCKS and 3 <= len(tensor.dims) <= 5:
            tensor = replace(tensor, layout=f"aBx{block}b")
        descs[name] = memory_desc(library, tensor)
    return descs


def primitive_desc(library: Library, problem: Problem, descs: Descs) -> Handle:
    attr = _primitive_attr(library, problem.attributes)
    if problem.driver == "reorder":
        if problem.has_attributes and problem.result_type in NIBBLES:
            raise PeerError("its reorder to 4 bits ignores scales")
        return library.reorder_desc(descs["src"], descs["dst"], attr)
    hint = [forward_desc(library, problem, descs)] if problem.is_backward else []
    name = problem.primitive_name.replace("logsoftmax", "softmax")
    arguments = onednn_arguments(problem, descs)
    if "src_2" in descs:
        name = "binary_v2"
    ordered = [arguments.get(word) for word in signatures.ONEDNN[name].split()]
    return library.primitive_desc(name, *ordered, *hint, attr)


def forward_desc(library: Library, problem: Problem, descs: Descs) -> Handle:
    """The forward pass that goes with a backward pass on `descs`."""
    has_bias = "diff_bias" in problem.outputs
    forward = problem.forward_pass or problem.with_settings(dir="FWD_B" if has_bias else "FWD_D")
    if problem.driver == "rnn":  # Its two passes want the weights in different layouts.
        return primitive_desc(library, forward, preferred_descs(library, forward))
    roles = {name.removeprefix("diff_"): desc for name, desc in descs.items()}
    return primitive_desc(library, forward, roles)


def eltwise_arguments(kind: algorithm, alpha: float, beta: float) -> tuple[str, float, float]:
    """oneDNN's algorithm, alpha and beta for the same function."""
    function = kind.name.removeprefix("eltwise_")
    if function == "bounded_relu":
        return "eltwise_clip", 0.0, float(alpha)
    name = "eltwise_gelu_tanh" if function == "gelu" else kind.name
    alpha, beta = eltwise.parameters(function, alpha, beta)
    return name, float(alpha), float(beta)


def call_operands(attributes: Attributes) -> dict[int, Operand]:
    """The post-ops' operands, the scales and the zero points, which go with each call."""
    operands = {}
    for place in attributes.operands:
        for key, operand in enumerate(attributes.operands_at(place), jitdnn.SRC_1):
            operands[POST_OP * (place + 1) | key] = operand
    return operands | attributes.quantities()


def onednn_arguments(problem: Problem, descs: Descs) -> dict[str, Any]:
    """The problem's arguments, with those replaced that oneDNN spells or chooses otherwise."""
    arguments, settings = problem.arguments(descs), problem.settings
    match problem.driver:
        case "conv":  # oneDNN is given its best, whatever `--alg` asks of jitdnn.
            arguments["algorithm"] = algorithm.convolution_auto
        case "deconv":
            arguments["algorithm"] = algorithm.deconvolution_direct
        case "eltwise":
            kind, alpha, beta = eltwise_arguments(problem.algorithm, **problem.parameters)
            arguments.update(algorithm=kind, alpha=alpha, beta=beta)
        case "bnorm" | "gnorm" | "lnorm":
            arguments["flags"] = sum(NORMALIZATION_FLAGS[letter] for letter in settings.flags)
        case "rnn":
            arguments["flags"] = arguments["flags"].value
        case "sum":
            arguments["scales"] = (c_float * arguments["count"])(*arguments["scales"])
    for name in arguments.keys() & {"local_size", "group_size", "groups"}:
        arguments[name] = c_int64(arguments[name])
    if "sources" in arguments:
        arguments["sources"] = (c_void_p * arguments["count"])(*arguments["sources"])
    for window in problem.windows if isinstance(problem, Pooling) else ():
        if max(window.padding_l, window.padding_r) > (window.kernel - 1) * (window.dilate + 1):
            raise PeerError("it does not pool a window that lies wholly in the padding")
    return arguments


def _primitive_attr(library: Library, attributes: Attributes) -> Handle:
    ops = library.create("post_ops", "post_ops_create")
    for place, op in enumerate(attributes.chain):
        if op.is_sum:
            library.call("post_ops_append_sum", ops, float(op.alpha), 0, 0)  # In dst's type.
        elif op.is_binary:
            operands = [memory_desc(library, each.tensor) for each in attributes.operands_at(place)]
            version = "_v2" if op.condition else ""
            library.call(f"post_ops_append_binary{version}", ops, op.kind, *operands)
        else:
            arguments = eltwise_arguments(op.kind, op.alpha, op.beta)
            library.call("post_ops_append_eltwise", ops, *arguments)
    attr = library.create("primitive_attr", "primitive_attr_create")
    library.call("primitive_attr_set_post_ops", attr, ops)
    mode, applies_to_int = attributes.fpmath
    library.call("primitive_attr_set_fpmath_mode_v2", attr, mode.value, int(applies_to_int))
    for kind, by_tensor in ("scales", attributes.scales), ("zero_points", attributes.zero_points):
        for name, (mask, _, dtype, groups) in by_tensor.items():
            layout = mask, len(groups), groups, dtype
            library.call(f"primitive_attr_set_{kind}", attr, key_of(name), *layout)
    return attr

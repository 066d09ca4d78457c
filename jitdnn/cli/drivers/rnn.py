"""`rnn`: problems such as `l1t25mb32sic512slc512dhc512`."""

import math
from ctypes import c_float
from dataclasses import replace
from typing import Any

import numpy as np

import jitdnn
from jitdnn import algorithm, prop_kind, rnn_direction
from jitdnn.cli.drivers.rnn_torch import torch_call
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.peers.onednn_library import Handle, Library
from jitdnn.cli.problems.notation import parse_pairs
from jitdnn.cli.problems.problem import Call, Problem
from jitdnn.cli.problems.tensor import Array, Arrays, Tensor
from jitdnn.cli.problems.types import wide_type
from jitdnn.reference import rnn

# How the primitives' names begin, in jitdnn and in oneDNN, and the number of gates.
CELLS = {
    "vanilla_rnn": ("vanilla_rnn", 1),
    "vanilla_lstm": ("lstm", 4),
    "vanilla_gru": ("gru", 3),
    "lbr_gru": ("lbr_gru", 3),
}
PASSES = {
    "fwd": prop_kind.forward_training,
    "FWD_I": prop_kind.forward_inference,
    "bwd": prop_kind.backward,
}
DIRECTIONS = {
    "left2right": rnn_direction.unidirectional_left2right,
    "right2left": rnn_direction.unidirectional_right2left,
    "concat": rnn_direction.bidirectional_concat,
    "sum": rnn_direction.bidirectional_sum,
}


def _with_gaps(tensor: Tensor) -> Tensor:
    """With one unused element after each row."""
    wider = replace(tensor.as_array, dims=(*tensor.dims[:-1], tensor.dims[-1] + 1), dtype="f32")
    return replace(tensor.as_array, strides=wider.desc.strides)


class Rnn(Problem):
    driver = "rnn"
    options = frozenset(
        {"dir", "prop", "alg", "direction", "activation", "flags", "layers", "steps"}
        | {"mb", "layout", "stag", "wtag", "dtag", "tag", "trivial_strides", "dtype"}
    )
    type_counts = (1, 2, 4)
    narrow_roundings = 8  # Each step and layer reads the rounded states of the last.

    def parse(self, sizes: str) -> None:
        if prop := self.settings.prop:
            direction = {"FWD_D": "fwd", "FWD_I": "FWD_I", "BWD_DW": "bwd"}[prop]
            self.settings = replace(self.settings, dir=direction, prop="")
        self.require("dir", PASSES)
        self._check_options()
        settings: Any = self.settings
        cell: Any = settings.alg if settings.alg in CELLS else "vanilla_rnn"
        self.setup = rnn.Setup(cell, settings.direction, settings.activation)
        self.prop = PASSES[settings.dir]

        given = parse_pairs(sizes, ("sic",), ("l", "t", "mb", "slc", "dhc", "dic", "dlc"))
        layers, steps = settings.layers or given.get("l", 1), settings.steps or given.get("t", 1)
        mb = settings.mb or given.get("mb", 2)
        sic, slc = given["sic"], given.get("slc", given["sic"])
        dhc = given.get("dhc", given.get("dic", sic))
        dlc = dhc * (1 + (settings.direction == "concat"))
        self.text = f"l{layers}t{steps}mb{mb}sic{sic}slc{slc}dhc{dhc}"
        if given.get("dic", dhc) != dhc:
            self.text += f"dic{given['dic']}"
            self.skip("without a projection, dic must be the number of units, dhc")
        # benchdnn's dlc is one direction's, and that of DNNL's verbose lines is both's.
        if given.get("dlc", dhc) not in (dhc, dlc):
            raise BadInputError(f"dlc is {given['dlc']}, expected {dlc}")
        if layers > 1 and slc != dhc:
            self.skip("stacked layers need as many inputs as units")
        if sic != dhc and (steps > 1 or "gru" in cell):
            self.skip("a GRU, or more than one step, needs as many state channels as units")

        stack, gates = (layers, 1 + (settings.direction in ("concat", "sum"))), CELLS[cell][1]
        self.flops = 2 * math.prod(stack) * steps * mb * (slc + sic) * gates * dhc
        layout = "any" if settings.layout == "any" else "plain"
        dtype = settings.dtype.partition(":")[0]
        wide = wide_type(dtype)
        stag, wtag, dtag = (tag or layout for tag in self.each("tag", 3))
        state = Tensor((*stack, mb, dhc), dtype, layout)
        weights = replace(state, layout=settings.wtag or wtag)
        tensors = {
            "src_layer": Tensor((steps, mb, slc), dtype, settings.stag or stag),
            "src_iter": replace(state, dims=(*stack, mb, sic)),
            "src_iter_c": state,
            "weights_layer": replace(weights, dims=(*stack, slc, gates, dhc)),
            "weights_iter": replace(weights, dims=(*stack, sic, gates, dhc)),
            "bias": Tensor((*stack, gates + (cell == "lbr_gru"), dhc), wide, "plain"),
            "dst_layer": Tensor((steps, mb, dlc), dtype, settings.dtag or dtag),
            "dst_iter": state,
            "dst_iter_c": state,
        }
        if cell != "vanilla_lstm":
            del tensors["src_iter_c"], tensors["dst_iter_c"]
        if settings.trivial_strides == "false":
            tensors |= {
                n: _with_gaps(t) for n, t in tensors.items() if n.startswith(("src", "dst"))
            }
        self.inputs = {name: each for name, each in tensors.items() if name in rnn.ARGUMENTS}
        self.outputs = {name: each for name, each in tensors.items() if name in rnn.RESULTS}
        if self.prop is prop_kind.backward:
            self._turn_backward()

    def _check_options(self) -> None:
        settings = self.settings
        if settings.alg in ("vanilla_augru", "lbr_augru"):
            self.lacks("GRUs with attention")
        else:
            self.require("alg", ["auto", *CELLS])
        if settings.flags not in ("", "O"):
            raise BadInputError(f"--flags: got {settings.flags!r}, but rnn has only O")
        if settings.activation == "undef" and settings.alg in ("auto", "vanilla_rnn"):
            self.skip("vanilla_rnn needs an --activation")
        # benchdnn's bf16f32 names the bias, which is always f32 here.
        if settings.dtype.count(":") and settings.dtype not in ("bf16:f32", "f16:f32"):
            self.lacks("RNNs in int8 or in other mixes of types")

    def _turn_backward(self) -> None:
        self.forward_pass = Rnn(self.text, replace(self.settings, dir="fwd", flags=""))
        start = None if self.settings.flags else 0.0
        self.flops *= 2
        self.inputs, self.outputs = (
            self.tensors | {f"diff_{name}": each for name, each in self.outputs.items()},
            {
                f"diff_{name}": replace(each, start=None if name.startswith("src") else start)
                for name, each in self.inputs.items()
            },
        )

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """Larger weights would amplify rounding errors from step to step."""
        values = super().random_values(name, rng)
        if name.startswith("weights"):
            values *= 2 / math.sqrt(values.shape[2])
        return values

    @property
    def primitive(self) -> Any:
        return getattr(jitdnn, self._primitive_name)

    def describe(self, attr: jitdnn.primitive_attr, engine: jitdnn.engine) -> Any:
        descs = {f"{name}_desc": desc for name, desc in self.descs.items()}
        desc = self.primitive.desc(*self._head, **descs, flags=self._flags)
        return self.primitive.primitive_desc(desc, attr, engine)

    def reference(self, inputs: Arrays) -> Arrays:
        return (rnn.backward if self.forward_pass else rnn.forward)(self.setup, **inputs)

    def onednn(self, library: Library, descs: dict[str, Handle]) -> Handle:
        names = list((self.forward_pass or self).tensors)
        if self.setup.cell == "vanilla_lstm":
            names[5:5] = "weights_peephole", "weights_projection"  # Both absent.
        tail: list[Any] = [1 if self._flags else 0]  # oneDNN has only that flag.
        if self.setup.cell == "vanilla_rnn":
            tail += c_float(0), c_float(0)  # alpha and beta.
        if self.forward_pass:
            names += [f"diff_{name}" for name in names]
            tail.append(self.onednn_forward(library, descs))
        return library.primitive_desc(
            self._primitive_name, *self._head, *map(descs.get, names), *tail
        )

    def torch(self, torch: Any, arrays: Arrays) -> Call:
        return torch_call(torch, self.setup, self.prop, arrays)

    @property
    def _flags(self) -> jitdnn.rnn_flags:
        overwrites = self.forward_pass and self.settings.flags == "O"
        return jitdnn.rnn_flags.diff_weights_overwrite if overwrites else jitdnn.rnn_flags.undef

    @property
    def _primitive_name(self) -> str:
        return f"{CELLS[self.setup.cell][0]}_{'backward' if self.forward_pass else 'forward'}"

    @property
    def _head(self) -> list[Any]:
        """What comes before the tensors in a descriptor."""
        cell, direction, activation, _ = self.setup
        activations = [algorithm[f"eltwise_{activation}"]] if cell == "vanilla_rnn" else []
        return [self.prop, *activations, DIRECTIONS[direction]]

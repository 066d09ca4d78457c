"""`rnn`: problems such as `l1t25mb32sic512slc512dhc512`."""

import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from jitdnn import algorithm, rnn_direction, rnn_flags
from jitdnn.cli.errors import BadInputError
from jitdnn.cli.problems.notation import wide_type
from jitdnn.cli.problems.options import Settings
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Array, Arrays, Tensor
from jitdnn.reference import rnn

GATES = {"vanilla_rnn": 1, "vanilla_lstm": 4, "vanilla_gru": 3, "lbr_gru": 3}
KINDS = {"vanilla_lstm": "lstm", "vanilla_gru": "gru"}
DIRECTIONS_IN_TIME = {
    "left2right": rnn_direction.unidirectional_left2right,
    "right2left": rnn_direction.unidirectional_right2left,
    "concat": rnn_direction.bidirectional_concat,
    "sum": rnn_direction.bidirectional_sum,
}
# The layout of a projection that goes with one of the other weights, which have an axis of gates.
PROJECTION_TAGS = {"any": "any", "ldgoi": "ldoi", "abdec": "ldoi"}


class Rnn(Problem):
    driver = "rnn"
    options = frozenset(
        {"dir", "prop", "alg", "direction", "activation", "flags", "layers", "steps"}
        | {"mb", "layout", "stag", "wtag", "dtag", "tag", "trivial_strides", "dtype"}
        | {"with_peephole", "with_projection"}
    )
    directions = ("fwd", "FWD_I", "bwd")
    algorithms: ClassVar = {cell: cell for cell in GATES}
    lacking_algorithms = ("vanilla_augru", "lbr_augru")
    type_counts = (1, 2, 4)
    narrow_roundings = 8  # Each step and layer reads the rounded states of the last.

    def __init__(self, token: str, settings: Settings) -> None:
        if settings.prop:
            direction = {"FWD_D": "fwd", "FWD_I": "FWD_I", "BWD_DW": "bwd"}[settings.prop]
            settings = replace(settings, dir=direction, prop="")
        super().__init__(token, settings)

    def check_options(self) -> None:
        settings = self.settings
        if settings.alg in self.lacking_algorithms:
            self.lacks("GRUs with attention")
        super().check_options()
        if settings.flags not in ("", "O"):
            raise BadInputError(f"--flags: got {settings.flags!r}, but rnn has only O")
        if settings.activation == "undef" and settings.alg in ("auto", "vanilla_rnn"):
            self.skip("vanilla_rnn needs an --activation")
        if (settings.with_peephole or settings.with_projection) and settings.alg != "vanilla_lstm":
            self.skip("only vanilla_lstm has peepholes and a projection")
        # benchdnn's bf16f32 names the bias, which is always f32 here.
        if ":" in settings.dtype and settings.dtype not in ("bf16:f32", "f16:f32"):
            self.lacks("RNNs in int8 or in other mixes of types")

    def parse(self, sizes: str) -> None:
        settings: Any = self.settings
        cell = self.algorithm
        self.kind = KINDS.get(cell, cell)
        self.setup = rnn.Setup(cell, settings.direction, settings.activation)
        overwrites = self.is_backward and settings.flags == "O"
        self.parameters = {
            "direction": DIRECTIONS_IN_TIME[settings.direction],
            "flags": rnn_flags.diff_weights_overwrite if overwrites else rnn_flags.undef,
        }
        if cell == "vanilla_rnn" and settings.activation != "undef":
            activation = algorithm[f"eltwise_{settings.activation}"]
            self.parameters.update(activation=activation, alpha=0.0, beta=0.0)

        given = self.parse_sizes(sizes, ["sic"], "l", "t", "mb", "slc", "dhc", "dic", "dlc")
        layers, steps = settings.layers or given.get("l", 1), settings.steps or given.get("t", 1)
        mb, sic = given["mb"], given["sic"]
        # DNNL 1.x had no projection, and its dic was the number of units.
        usual_dhc = sic if settings.with_projection else given.get("dic", sic)
        slc, dhc = given.get("slc", sic), given.get("dhc", usual_dhc)
        dic = given.get("dic", dhc)
        dlc = 2 * dic if settings.direction == "concat" else dic
        self.text = f"l{layers}t{steps}mb{mb}sic{sic}slc{slc}dhc{dhc}"
        if dic != dhc:
            self.text += f"dic{dic}"
        if dic != dhc and not settings.with_projection:
            self.skip("without a projection, dic must be the number of units, dhc")
        # benchdnn's dlc counts one direction's channels, and DNNL's verbose lines count both.
        if given.get("dlc", dic) not in (dic, dlc):
            raise BadInputError(f"dlc is {given['dlc']}, expected {dlc}")
        if layers > 1 and slc != dic:
            self.skip("stacked layers need as many inputs as units")
        if sic != dic and (steps > 1 or "gru" in cell):
            self.skip("a GRU, or more than one step, needs as many state channels as units")

        stack = layers, 2 if settings.direction in ("concat", "sum") else 1
        gates = GATES[cell]
        bias_rows = gates + 1 if cell == "lbr_gru" else gates
        terms = (slc + sic) * gates + (dic if settings.with_projection else 0)
        self.flops = 2 * math.prod(stack) * steps * mb * terms * dhc
        layout = "any" if settings.layout == "any" else "plain"
        dtype = settings.dtype.partition(":")[0]
        stag, wtag, dtag = (tag or layout for tag in self.per_tensor("tag", 3))
        self.inputs = {
            "src_layer": self._data((steps, mb, slc), dtype, settings.stag or stag),
            "src_iter": self._data((*stack, mb, sic), dtype, layout),
            "src_iter_c": self._data((*stack, mb, dhc), dtype, layout),
            "weights_layer": Tensor((*stack, slc, gates, dhc), dtype, settings.wtag or wtag),
            "weights_iter": Tensor((*stack, sic, gates, dhc), dtype, settings.wtag or wtag),
        }
        if settings.with_peephole:
            self.inputs["weights_peephole"] = Tensor((*stack, 3, dhc), wide_type(dtype), "plain")
        if settings.with_projection:
            own = PROJECTION_TAGS.get(settings.wtag or wtag, "plain")
            self.inputs["weights_projection"] = Tensor((*stack, dhc, dic), dtype, own)
        self.inputs["bias"] = Tensor((*stack, bias_rows, dhc), wide_type(dtype), "plain")
        self.outputs = {
            "dst_layer": self._data((steps, mb, dlc), dtype, settings.dtag or dtag),
            "dst_iter": self._data((*stack, mb, dic), dtype, layout),
            "dst_iter_c": self.inputs["src_iter_c"],
        }
        if cell != "vanilla_lstm":
            del self.inputs["src_iter_c"], self.outputs["dst_iter_c"]

    def turn_backward(self) -> None:
        self.forward_pass = self.with_settings(dir="fwd")
        self.flops *= 2
        self.differentiate(list(self.inputs), reads=self.tensors)
        if self.settings.flags != "O":
            for name, tensor in self.outputs.items():
                if not name.startswith("diff_src"):
                    self.outputs[name] = replace(tensor, start=0.0)

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """Larger weights would amplify rounding errors from step to step."""
        values = super().random_values(name, rng)
        if name.startswith("weights"):
            values *= 2 / math.sqrt(values.shape[2])
        return values

    def compute(self, inputs: Arrays) -> Any:
        results = getattr(rnn, self.pass_name)(self.setup, **inputs)
        return tuple(results[name] for name in self.outputs)

    def _data(self, dims: tuple[int, ...], dtype: str, layout: str) -> Tensor:
        """A sequence or a state. `--trivial-strides=false` leaves a gap after each row."""
        tensor = Tensor(dims, dtype, layout)
        if self.settings.trivial_strides != "false":
            return tensor
        wider = replace(tensor.as_array, dims=(*dims[:-1], dims[-1] + 1), dtype="f32")
        return replace(tensor.as_array, strides=wider.desc.strides)

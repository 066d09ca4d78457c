"""What the descriptors of all cells check, and what their primitive descriptors share."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from jitdnn.codegen.conversion import compute_type
from jitdnn.core import keys
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.core.enums import query, rnn_direction, rnn_flags
from jitdnn.core.foreign_arrays import as_array
from jitdnn.core.memory import memory
from jitdnn.kernels.recurrence.cells import Cell
from jitdnn.kernels.recurrence.network import Network
from jitdnn.operators.recurrent import ALL_WEIGHTS, RESULTS, SOURCES, RecurrentNetwork, gradients_of
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive_desc import QUERIES, PrimitiveDesc, tensor_query

_OPTIONAL = ("src_iter", "src_iter_c", *ALL_WEIGHTS[2:], "dst_iter", "dst_iter_c")
# For messages. The states have the default.
_AXES = {
    "weights_iter": "layers directions state-units gates units",
    "weights_layer": "layers directions inputs gates units",
    "weights_peephole": "layers directions gates units",
    "weights_projection": "layers directions units outputs",
    "bias": "layers directions gates units",
    "dst_layer": "steps samples units",
}


class RnnDesc(OperationDesc):
    prop_kind: PropKind
    direction: rnn_direction
    flags: rnn_flags

    algorithm: ClassVar[Algorithm]
    _optional = tuple(f"{name}_desc" for name in _OPTIONAL + gradients_of(_OPTIONAL))
    _algorithms = Algorithm.eltwise_relu, Algorithm.eltwise_tanh, Algorithm.eltwise_logistic
    _backward_kinds = (PropKind.backward,)
    _flag_type = rnn_flags

    def _get(self, name: str) -> MemoryDesc:
        if name == "workspace" and self.prop_kind is not PropKind.forward_inference:
            source = self._get("src_layer")
            length = self._network.workspace_length(*source.dims[:2])
            return MemoryDesc((length * compute_type(source.data_type).itemsize,), "u8")
        if name == "seq_lengths" and rnn_flags.use_seq_lengths in self.flags:
            return MemoryDesc(self._get("src_layer").dims[1:2], "s32")
        return super()._get(name)

    @property
    def _network(self) -> Network:
        layers, _, state_units, _, units = self._get("weights_iter").dims
        activation = getattr(self, "activation", Algorithm.undef)
        peepholes, projection = (self._get(name).dims for name in ALL_WEIGHTS[2:4])
        cell = Cell(
            self.algorithm,
            activation,
            getattr(self, "alpha", 0.0),
            has_peepholes=bool(peepholes),
            has_projection=bool(projection),
        )
        return Network(cell, self.direction, layers, units, state_units, *projection[3:])

    def _forward(self) -> RecurrentNetwork:
        return RecurrentNetwork(self._network, rnn_flags.diff_weights_overwrite not in self.flags)

    def _check(self) -> None:
        self._require("direction", list(rnn_direction))
        if len(self._dims("src_layer")) != 3:
            self._refuse_dims("src_layer", "needs rank 3")
        for name in "weights_layer", "weights_iter":
            if len(self._dims(name)) != 5 or 0 in self._dims(name):
                self._refuse_dims(name, "needs rank 5 and no 0")
        if (dims := self._dims("weights_projection")) and (len(dims) != 4 or 0 in dims):
            self._refuse_dims("weights_projection", "needs rank 4 and no 0")
        for name in ALL_WEIGHTS[2:4]:
            if self._get(name).is_zero() and self._dims(name):
                self._refuse(f"diff_{name} and {name} must both be given, or neither")
        for name, dims in self._forward().shapes({"src_layer": self._dims("src_layer")}).items():
            if self._dims(name) not in (dims, ()):
                self._refuse_dims(name, self._needs(name, dims))
        self._check_units()
        self._check_partners()

    def _needs(self, name: str, dims: tuple[int, ...]) -> str:
        setting = f"{self.algorithm.name} running {self.direction.name}"
        message = f"{setting} with the units of weights_iter needs {dims}"
        axes = _AXES.get(name, "layers directions samples units").split()
        for axis, needed, got in zip(axes, dims, self._dims(name), strict=False):
            if needed != got:
                return f"{message}, with {needed} {axis}"
        return message

    def _check_units(self) -> None:
        network, (steps, _, inputs) = self._network, self._dims("src_layer")
        units, last = network.outputs, "projection" if network.cell.has_projection else "weights"
        if network.layers > 1 and inputs != units:
            self._refuse(
                f"{network.layers} stacked layers need as many inputs as units, but src_layer has "
                f"{inputs} and the {last} {units}; run the first layer as a primitive of its own"
            )
        has_lengths = rnn_flags.use_seq_lengths in self.flags
        is_one_product = steps == 1 and "gru" not in self.algorithm.name and not has_lengths
        if network.state_units != units and not is_one_product:
            self._refuse(
                f"weights_iter reads a state of {network.state_units} units, but a step gives "
                f"{units}; they may differ only in one step of an LSTM or a plain RNN, "
                "without lengths"
            )

    def _check_partners(self) -> None:
        partners = []
        if self.algorithm is Algorithm.vanilla_lstm:
            partners += [("src_iter", "src_iter_c"), ("dst_iter", "dst_iter_c")]
        if self.prop_kind is PropKind.backward:
            partners += [(f"diff_{name}", name) for name in SOURCES + ALL_WEIGHTS + RESULTS]
        for one, other in partners:
            if self._get(one).is_zero() != self._get(other).is_zero():
                self._refuse(f"{one} and {other} must both be given, or neither")
            if one.startswith("diff_"):
                self._expect(one, self._dims(other), f"{other} has")


class RnnPrimitiveDesc(PrimitiveDesc):
    _queries: ClassVar = {
        **QUERIES,
        query.src_md: tuple(map(keys.key_of, SOURCES)),
        query.weights_md: tuple(map(keys.key_of, ALL_WEIGHTS)),
        query.dst_md: tuple(map(keys.key_of, RESULTS)),
        query.diff_src_md: tuple(map(keys.key_of, gradients_of(SOURCES))),
        query.diff_weights_md: tuple(map(keys.key_of, gradients_of(ALL_WEIGHTS))),
        query.diff_dst_md: tuple(map(keys.key_of, gradients_of(RESULTS))),
    }

    src_layer_desc = tensor_query(keys.SRC_LAYER, "The input sequence.")
    src_iter_desc = tensor_query(keys.SRC_ITER, "The initial hidden state.")
    src_iter_c_desc = tensor_query(keys.SRC_ITER_C, "The initial cell state.")
    weights_layer_desc = tensor_query(keys.WEIGHTS_LAYER, "The input weights.")
    weights_iter_desc = tensor_query(keys.WEIGHTS_ITER, "The recurrent weights.")
    weights_peephole_desc = tensor_query(keys.WEIGHTS_PEEPHOLE, "An LSTM's peephole weights.")
    weights_projection_desc = tensor_query(keys.WEIGHTS_PROJECTION, "An LSTM's projection.")
    dst_layer_desc = tensor_query(keys.DST_LAYER, "The output sequence.")
    dst_iter_desc = tensor_query(keys.DST_ITER, "The final hidden state.")
    dst_iter_c_desc = tensor_query(keys.DST_ITER_C, "The final cell state.")
    diff_src_layer_desc = tensor_query(keys.DIFF_SRC_LAYER, "The gradient of src_layer.")
    diff_src_iter_desc = tensor_query(keys.DIFF_SRC_ITER, "The gradient of src_iter.")
    diff_src_iter_c_desc = tensor_query(keys.DIFF_SRC_ITER_C, "The gradient of src_iter_c.")
    diff_weights_layer_desc = tensor_query(
        keys.DIFF_WEIGHTS_LAYER, "The gradient of weights_layer."
    )
    diff_weights_iter_desc = tensor_query(keys.DIFF_WEIGHTS_ITER, "The gradient of weights_iter.")
    diff_weights_peephole_desc = tensor_query(
        keys.DIFF_WEIGHTS_PEEPHOLE, "The gradient of weights_peephole."
    )
    diff_weights_projection_desc = tensor_query(
        keys.DIFF_WEIGHTS_PROJECTION, "The gradient of weights_projection."
    )
    diff_dst_layer_desc = tensor_query(keys.DIFF_DST_LAYER, "The gradient of dst_layer.")
    diff_dst_iter_desc = tensor_query(keys.DIFF_DST_ITER, "The gradient of dst_iter.")
    diff_dst_iter_c_desc = tensor_query(keys.DIFF_DST_ITER_C, "The gradient of dst_iter_c.")

    def query_md(self, what: query, idx: int = 0) -> MemoryDesc:
        """A tensor by DNNL's indices, or with `query.exec_arg_md` by its argument key.

        Among the weights, absent peepholes and an absent projection take up no index.
        """
        found = super().query_md(what, idx)
        if what not in (query.weights_md, query.diff_weights_md):
            return found
        present = dict(enumerate(key for key in self._queries[what] if key in self._parameters))
        return super().query_md(query.exec_arg_md, present.get(idx, 0))

    def _check_values(self, args: Mapping[int, Any]) -> None:
        given = args[keys.SEQ_LENGTHS]
        lengths = given.numpy() if isinstance(given, memory) else as_array(given, "seq_lengths")
        steps = self.src_layer_desc().dims[0]
        if (wrong := np.flatnonzero((lengths < 0) | (lengths > steps))).size:
            sample = wrong[0]
            raise self._refusal(
                f"seq_lengths has {lengths[sample]} for sample {sample}, "
                f"but must lie in 0 to {steps}"
            )

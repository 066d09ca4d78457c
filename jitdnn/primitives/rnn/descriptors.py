"""What the descriptors of all cells check, and what their primitive descriptors share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from jitdnn.codegen.conversion import compute_type
from jitdnn.core import keys
from jitdnn.core.buffers import as_array
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.core.enums import query, rnn_direction, rnn_flags
from jitdnn.core.memory import memory
from jitdnn.kernels.recurrence.cells import Cell
from jitdnn.kernels.recurrence.network import Network
from jitdnn.operators.recurrent import RESULTS, SOURCES, WEIGHTS, RecurrentNetwork, gradients_of
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive_desc import QUERIES, PrimitiveDesc, tensor_query

_TENSORS = SOURCES + WEIGHTS + RESULTS
_OPTIONAL = ("src_iter", "src_iter_c", "bias", "dst_iter", "dst_iter_c")
# For messages. The states have the default.
_AXES = {
    "weights_iter": "layers directions state-units gates units",
    "weights_layer": "layers directions inputs gates units",
    "bias": "layers directions gates units",
    "dst_layer": "steps samples units",
}
_ACTIVATIONS = (Algorithm.eltwise_relu, Algorithm.eltwise_tanh, Algorithm.eltwise_logistic)


class RnnDesc(OperationDesc):
    prop_kind: PropKind
    direction: rnn_direction
    flags: rnn_flags

    algorithm: ClassVar[Algorithm]
    _optional = tuple(f"{name}_desc" for name in _OPTIONAL + gradients_of(_OPTIONAL))

    def __post_init__(self) -> None:
        self._check_tensors()
        self._check_options()
        self._check_dims()
        self._check_partners()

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
        options = vars(self)
        cell = Cell(
            self.algorithm, options.get("activation", Algorithm.undef), options.get("alpha", 0.0)
        )
        return Network(cell, self.direction, layers, units, state_units)

    def _forward(self) -> RecurrentNetwork:
        return RecurrentNetwork(self._network, rnn_flags.diff_weights_overwrite not in self.flags)

    def _check_options(self) -> None:
        if "diff_src_layer_desc" in vars(self) and self.prop_kind is not PropKind.backward:
            self._refuse(f"prop_kind must be backward, not {self.prop_kind!r}")
        if not isinstance(self.direction, rnn_direction):
            self._refuse(f"direction must be an rnn_direction, but got {self.direction!r}")
        vars(self)["flags"] = self._flags("flags", rnn_flags)
        if self.algorithm is Algorithm.vanilla_rnn:
            self._require_algorithm("activation", _ACTIVATIONS)
            self._make_floats("alpha", "beta")

    def _check_dims(self) -> None:
        for name, rank in ("src_layer", 3), ("weights_layer", 5), ("weights_iter", 5):
            dims = self._get(name).dims
            if len(dims) != rank or (rank == 5 and 0 in dims):
                nonempty = " and no 0" if rank == 5 else ""
                self._refuse(f"{name} has dims {dims}, but needs rank {rank}{nonempty}")
        network, (steps, _, inputs) = self._network, self._get("src_layer").dims
        units, expected = (
            network.units,
            self._forward().shapes({"src_layer": self._get("src_layer").dims}),
        )
        for name, dims in expected.items():
            if (got := self._get(name).dims) and got != dims:
                pairs = zip(
                    _AXES.get(name, "layers directions samples units").split(),
                    dims,
                    got,
                    strict=False,
                )
                wrong = "".join([f", with {n} {axis}" for axis, n, m in pairs if n != m][:1])
                setting = f"{self.algorithm.name} running {self.direction.name} with the units of "
                setting += "weights_iter"
                self._refuse(f"{name} has dims {got}, but {setting} needs {dims}{wrong}")
        if network.layers > 1 and inputs != units:
            self._refuse(
                f"{network.layers} stacked layers need as many inputs as units, but src_layer has "
                f"{inputs} and the weights {units}; run the first layer as a primitive of its own"
            )
        is_one_product = steps == 1 and "gru" not in self.algorithm.name
        if network.state_units != units and (
            not is_one_product or rnn_flags.use_seq_lengths in self.flags
        ):
            self._refuse(
                f"weights_iter reads a state of {network.state_units} units, but writes {units}; "
                "they may differ only in one step of an LSTM or a plain RNN, without lengths"
            )

    def _check_partners(self) -> None:
        for name in ("src_iter", "dst_iter") if self.algorithm is Algorithm.vanilla_lstm else ():
            if self._get(name).is_zero() != self._get(f"{name}_c").is_zero():
                self._refuse(f"{name} and {name}_c must both be given, or neither")
        for name in _TENSORS if self.prop_kind is PropKind.backward else ():
            own, gradient = (self._get(each).dims for each in (name, f"diff_{name}"))
            if bool(own) != bool(gradient):
                self._refuse(f"diff_{name} and {name} must both be given, or neither")
            if own != gradient:
                self._refuse(f"diff_{name} has dims {gradient}, but {name} has {own}")


class RnnPrimitiveDesc(PrimitiveDesc):
    _queries: ClassVar[Mapping[query, tuple[int, ...]]] = {
        **QUERIES,
        **{
            query[f"{prefix}{role}_md"]: tuple(
                getattr(keys, f"{prefix}{name}".upper()) for name in names
            )
            for role, names in (("src", SOURCES), ("weights", WEIGHTS), ("dst", RESULTS))
            for prefix in ("", "diff_")
        },
    }

    src_layer_desc = tensor_query(keys.SRC_LAYER, "The input sequence.")
    src_iter_desc = tensor_query(keys.SRC_ITER, "The initial hidden state.")
    src_iter_c_desc = tensor_query(keys.SRC_ITER_C, "The initial cell state.")
    weights_layer_desc = tensor_query(keys.WEIGHTS_LAYER, "The input weights.")
    weights_iter_desc = tensor_query(keys.WEIGHTS_ITER, "The recurrent weights.")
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
    diff_dst_layer_desc = tensor_query(keys.DIFF_DST_LAYER, "The gradient of dst_layer.")
    diff_dst_iter_desc = tensor_query(keys.DIFF_DST_ITER, "The gradient of dst_iter.")
    diff_dst_iter_c_desc = tensor_query(keys.DIFF_DST_ITER_C, "The gradient of dst_iter_c.")

    def _check_values(self, args: Mapping[int, Any]) -> None:
        given = args.get(keys.SEQ_LENGTHS)
        if given is None or keys.SEQ_LENGTHS not in self.inputs:
            return
        lengths = given.numpy() if isinstance(given, memory) else as_array(given, "seq_lengths")
        steps = self.src_layer_desc().dims[0]
        for sample in np.flatnonzero((lengths < 0) | (lengths > steps))[:1]:
            raise self._refusal(
                f"seq_lengths has {lengths[sample]} for sample {sample}, "
                f"but must lie in 0 to {steps}"
            )

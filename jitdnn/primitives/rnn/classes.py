"""The eight public classes."""

from dataclasses import dataclass

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm as Algorithm
from jitdnn.core.enums import primitive_kind, rnn_direction, rnn_flags
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.primitives.operation import ABSENT
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.rnn.descriptors import RnnDesc, RnnPrimitiveDesc

# A dataclass lists its bases' fields last base first, which puts these in DNNL's order.


@dataclass(frozen=True)
class _Head:
    prop_kind: PropKind
    direction: rnn_direction


@dataclass(frozen=True)
class _VanillaHead:
    prop_kind: PropKind
    activation: Algorithm
    direction: rnn_direction


@dataclass(frozen=True)
class _Tensors:
    src_layer_desc: MemoryDesc
    src_iter_desc: MemoryDesc | None
    weights_layer_desc: MemoryDesc
    weights_iter_desc: MemoryDesc
    bias_desc: MemoryDesc | None
    dst_layer_desc: MemoryDesc
    dst_iter_desc: MemoryDesc | None


@dataclass(frozen=True)
class _Gradients:
    diff_src_layer_desc: MemoryDesc
    diff_src_iter_desc: MemoryDesc | None
    diff_weights_layer_desc: MemoryDesc
    diff_weights_iter_desc: MemoryDesc
    diff_bias_desc: MemoryDesc | None
    diff_dst_layer_desc: MemoryDesc
    diff_dst_iter_desc: MemoryDesc | None


@dataclass(frozen=True, init=False, kw_only=True)
class _LstmTensors:
    src_layer_desc: MemoryDesc
    src_iter_desc: MemoryDesc | None
    src_iter_c_desc: MemoryDesc | None
    weights_layer_desc: MemoryDesc
    weights_iter_desc: MemoryDesc
    weights_peephole_desc: MemoryDesc | None = ABSENT
    weights_projection_desc: MemoryDesc | None = ABSENT
    bias_desc: MemoryDesc | None
    dst_layer_desc: MemoryDesc
    dst_iter_desc: MemoryDesc | None
    dst_iter_c_desc: MemoryDesc | None


@dataclass(frozen=True, init=False, kw_only=True)
class _LstmGradients:
    diff_src_layer_desc: MemoryDesc
    diff_src_iter_desc: MemoryDesc | None
    diff_src_iter_c_desc: MemoryDesc | None
    diff_weights_layer_desc: MemoryDesc
    diff_weights_iter_desc: MemoryDesc
    diff_weights_peephole_desc: MemoryDesc | None = ABSENT
    diff_weights_projection_desc: MemoryDesc | None = ABSENT
    diff_bias_desc: MemoryDesc | None
    diff_dst_layer_desc: MemoryDesc
    diff_dst_iter_desc: MemoryDesc | None
    diff_dst_iter_c_desc: MemoryDesc | None


@dataclass(frozen=True)
class _Tail:
    flags: rnn_flags = rnn_flags.undef


@dataclass(frozen=True)
class _VanillaTail(_Tail):
    alpha: float = 0.0
    beta: float = 0.0


class _LstmDesc(RnnDesc):
    """Its three forms have neither further weight, the peepholes alone, or both."""

    @classmethod
    def _omissible(cls) -> tuple[str, ...]:
        further = "weights_projection_desc", "weights_peephole_desc"
        return "flags", *(side + name for name in further for side in ("", "diff_"))


class vanilla_rnn_forward(primitive):
    """h' = activation(x W + h U + b): tanh, logistic, or relu with the slope `alpha`."""

    kind = primitive_kind.rnn

    @dataclass(frozen=True)
    class desc(_VanillaTail, _Tensors, _VanillaHead, RnnDesc):
        """Sequences are (T, N, C), states (L, D, N, C) and weights (L, D, C, gates, C)."""

        algorithm = Algorithm.vanilla_rnn

    class primitive_desc(RnnPrimitiveDesc):
        pass


class vanilla_rnn_backward(primitive):
    """The gradients of `vanilla_rnn_forward`. Those of the weights and the bias accumulate."""

    kind = primitive_kind.rnn

    @dataclass(frozen=True)
    class desc(_VanillaTail, _Gradients, _Tensors, _VanillaHead, RnnDesc):
        """Each gradient has the dims of its tensor, and is absent when that is."""

        algorithm = Algorithm.vanilla_rnn

    class primitive_desc(RnnPrimitiveDesc):
        _forward = vanilla_rnn_forward.primitive_desc


class lstm_forward(primitive):
    """An LSTM. Its gates are input, forget, candidate and output, in that order."""

    kind = primitive_kind.rnn

    @dataclass(frozen=True, init=False)
    class desc(_LstmDesc, _Tail, _LstmTensors, _Head):
        """desc(prop_kind, direction, src_layer_desc, src_iter_desc, src_iter_c_desc,
        weights_layer_desc, weights_iter_desc, [weights_peephole_desc, [weights_projection_desc,]]
        bias_desc, dst_layer_desc, dst_iter_desc, dst_iter_c_desc, [flags])

        Sequences are (T, N, C), states (L, D, N, C) and weights (L, D, C, gates, C). The peepholes
        are (L, D, 3, units), for the gates i, f and o, and the projection (L, D, units, outputs).
        """

        algorithm = Algorithm.vanilla_lstm

    class primitive_desc(RnnPrimitiveDesc):
        pass


class lstm_backward(primitive):
    """The gradients of `lstm_forward`. Those of the weights and the bias accumulate."""

    kind = primitive_kind.rnn

    @dataclass(frozen=True, init=False)
    class desc(_LstmDesc, _Tail, _LstmGradients, _LstmTensors, _Head):
        """desc(prop_kind, direction, tensors..., gradients..., [flags])

        The tensors are in any form of `lstm_forward.desc`, and the gradients in the same one. Each
        has the dims of its tensor, and is absent when that is.
        """

        algorithm = Algorithm.vanilla_lstm

    class primitive_desc(RnnPrimitiveDesc):
        _forward = lstm_forward.primitive_desc


class gru_forward(primitive):
    """A GRU that resets h before its product. Its gates are update, reset and candidate."""

    kind = primitive_kind.rnn

    @dataclass(frozen=True)
    class desc(_Tail, _Tensors, _Head, RnnDesc):
        """Sequences are (T, N, C), states (L, D, N, C) and weights (L, D, C, gates, C)."""

        algorithm = Algorithm.vanilla_gru

    class primitive_desc(RnnPrimitiveDesc):
        pass


class gru_backward(primitive):
    """The gradients of `gru_forward`. Those of the weights and the bias accumulate."""

    kind = primitive_kind.rnn

    @dataclass(frozen=True)
    class desc(_Tail, _Gradients, _Tensors, _Head, RnnDesc):
        """Each gradient has the dims of its tensor, and is absent when that is."""

        algorithm = Algorithm.vanilla_gru

    class primitive_desc(RnnPrimitiveDesc):
        _forward = gru_forward.primitive_desc


class lbr_gru_forward(primitive):
    """A GRU that resets after the product, as PyTorch's does, with a fourth bias row for that."""

    kind = primitive_kind.rnn

    @dataclass(frozen=True)
    class desc(_Tail, _Tensors, _Head, RnnDesc):
        """Sequences are (T, N, C), states (L, D, N, C) and weights (L, D, C, gates, C)."""

        algorithm = Algorithm.lbr_gru

    class primitive_desc(RnnPrimitiveDesc):
        pass


class lbr_gru_backward(primitive):
    """The gradients of `lbr_gru_forward`. Those of the weights and the bias accumulate."""

    kind = primitive_kind.rnn

    @dataclass(frozen=True)
    class desc(_Tail, _Gradients, _Tensors, _Head, RnnDesc):
        """Each gradient has the dims of its tensor, and is absent when that is."""

        algorithm = Algorithm.lbr_gru

    class primitive_desc(RnnPrimitiveDesc):
        _forward = lbr_gru_forward.primitive_desc

"""PReLU, with slopes that broadcast along any dims."""

from dataclasses import dataclass

from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import primitive_kind
from jitdnn.core.enums import prop_kind as PropKind
from jitdnn.operators.prelu import Prelu
from jitdnn.primitives.operation import OperationDesc
from jitdnn.primitives.primitive import primitive
from jitdnn.primitives.primitive_desc import PrimitiveDesc


class _Desc(OperationDesc):
    src_desc: MemoryDesc
    weights_desc: MemoryDesc

    def _check(self) -> None:
        for name in "dst", "diff_src":
            self._expect(name, self.src_desc.dims, "src has")
        self._expect("diff_weights", self.weights_desc.dims, "weights has")
        super()._check()

    def _forward(self) -> Prelu:
        return Prelu()


class prelu_forward(primitive):
    """dst = src where that is positive, and weights * src elsewhere. It may work in place."""

    kind = primitive_kind.prelu

    @dataclass(frozen=True)
    class desc(_Desc):
        """The weights have the rank of src, and broadcast along their dims of 1."""

        prop_kind: PropKind
        src_desc: MemoryDesc
        weights_desc: MemoryDesc
        dst_desc: MemoryDesc

    class primitive_desc(PrimitiveDesc):
        _takes_post_ops = True


class prelu_backward(primitive):
    """The gradients of PReLU's source and weights. It may overwrite diff_dst."""

    kind = primitive_kind.prelu

    @dataclass(frozen=True)
    class desc(_Desc):
        """Each gradient has the dims of its tensor, in any layout."""

        src_desc: MemoryDesc
        weights_desc: MemoryDesc
        diff_src_desc: MemoryDesc
        diff_weights_desc: MemoryDesc
        diff_dst_desc: MemoryDesc

    class primitive_desc(PrimitiveDesc):
        _forward = prelu_forward.primitive_desc

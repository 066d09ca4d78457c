"""What the cutting of a training graph notes on nodes, for the steps that come later."""

from enum import StrEnum

from torch import fx


class Mark(StrEnum):
    # Its tensor is only saved, so that the model's caller never sees it.
    UNSEEN = "jitdnn_unseen"
    # It is saved, and only our kernels will read it, so its strides are ours to choose.
    ANY_LAYOUT = "jitdnn_any_layout"
    # It is a view, but a part writes it as a tensor of its own.
    WRITTEN = "jitdnn_written"

    def put_on(self, node: fx.Node) -> None:
        node.meta[self.value] = True

    def is_on(self, node: fx.Node) -> bool:
        return self.value in node.meta

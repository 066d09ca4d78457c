"""LSTM, GRU and RNN, as a chain of one operator for each of their layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from jitdnn.operators.recurrent import CELLS, PARAMETERS, PROJECTIONS, in_layer
from jitdnn.torch import private
from jitdnn.torch.layer import LEAST_WORK, TOO_SMALL, UNSUITED, Layer, product_objection
from jitdnn.torch.recurrent_operators import projected_lstm_layer, recurrent_layer

_GATES = {name.upper(): cell.equations.gates for name, cell in CELLS.items()}


class _Recurrent(Layer, nn.RNNBase):
    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        if self._is_short(input) and self._declines(TOO_SMALL):
            return super().forward(input, hx)  # type: ignore[no-any-return]
        if torch.compiler.is_dynamo_compiling():
            return self._forward(input, hx)
        # Dynamo refuses a recurrent layer, but would still compile each function that it calls.
        callback = private.set_frame_callback(None)
        try:
            return self._forward(input, hx)
        finally:
            private.set_frame_callback(callback)

    def _forward(self, input: Any, hx: Any) -> tuple[Any, Any]:
        is_lstm, is_packed = self.mode == "LSTM", isinstance(input, PackedSequence)
        states = []
        if hx is not None:
            states = list(hx) if is_lstm else [hx]
        layers = [self._layer_parameters(layer) for layer in range(self.num_layers)]
        if self._declines(self._objection(input, states, layers)):
            # PyTorch runs what is not ours, and words the errors.
            return super().forward(input, hx)  # type: ignore[no-any-return]
        if is_packed:
            output, finals = self._run_packed(input, states, layers)
        elif input.dim() == 2:
            output, finals = self._run(input[:, None], [each[:, None] for each in states], layers)
            output, finals = output.squeeze(1), [each.squeeze(1) for each in finals]
        elif self.batch_first:
            output, finals = self._run(input.transpose(0, 1), states, layers)
            output = output.transpose(0, 1)
        else:
            output, finals = self._run(input, states, layers)
        return output, tuple(finals) if is_lstm else finals[0]

    def _is_short(self, input: Any) -> bool:
        """PyTorch pays for each gate in each step, and we pay once for the call and for packing."""
        if type(input) is not Tensor or private.is_jit_tracing():
            return False
        rank = input.dim()
        steps = input.size(1 if rank == 3 and self.batch_first else 0) if rank else 0
        return steps * _GATES[self.mode] < LEAST_WORK["recurrent"]

    def _layer_parameters(self, layer: int) -> list[Any]:
        """Read by name in each call, since pruning and parametrizations replace them."""
        return [
            getattr(self, in_layer(name, layer))
            if (self.bidirectional or "reverse" not in name) and (self.bias or "weight" in name)
            else None
            for name in (PARAMETERS + PROJECTIONS if self.proj_size else PARAMETERS)
        ]

    def _objection(
        self, input: Any, states: Sequence[Any], layers: Sequence[Sequence[Any]]
    ) -> str | None:
        x = input.data if isinstance(input, PackedSequence) else input
        if reason := product_objection(x, *states, *[each for layer in layers for each in layer]):
            return reason
        if torch.is_autocast_enabled("cpu"):  # Its casts depend on which kernel PyTorch picks.
            return "autocast has rules of its own for recurrent layers"
        return None if self._fits(input, states, layers) else UNSUITED

    def _fits(self, input: Any, states: Sequence[Any], layers: Sequence[Sequence[Any]]) -> bool:
        is_packed = isinstance(input, PackedSequence)
        x = input.data if is_packed else input
        if x.dim() not in ((2,) if is_packed else (2, 3)) or x.shape[-1] != self.input_size:
            return False
        if not self._has_own_shapes(layers):
            return False
        if not states:
            return True
        if is_packed:
            batch = [int(input.batch_sizes[0])]
        else:
            batch = [x.shape[0 if self.batch_first else 1]] if x.dim() == 3 else []
        lead = self.num_layers * (2 if self.bidirectional else 1), *batch
        sizes = self.proj_size or self.hidden_size, self.hidden_size
        return len(states) == (2 if self.mode == "LSTM" else 1) and all(
            each is not None and each.shape == (*lead, size)
            for each, size in zip(states, sizes, strict=False)
        )

    def _has_own_shapes(self, layers: Sequence[Sequence[Any]]) -> bool:
        units, inputs = self.hidden_size, self.input_size
        rows, outputs = _GATES[self.mode] * units, self.proj_size or units
        for parameters in layers:
            shapes = [(rows, inputs), (rows, outputs), (rows,), (rows,)] * 2 + [
                (outputs, units)
            ] * 2
            pairs = zip(parameters, shapes, strict=False)
            if any(each is not None and each.shape != shape for each, shape in pairs):
                return False
            inputs = outputs * (2 if self.bidirectional else 1)
        return True

    def _run(
        self,
        x: Tensor,
        states: Sequence[Tensor],
        layers: Sequence[Sequence[Any]],
        lengths: Tensor | None = None,
    ) -> tuple[Any, list[Tensor]]:
        cell, directions = self.mode.lower(), 2 if self.bidirectional else 1
        finals: list[list[Tensor]] = [[], []] if cell == "lstm" else [[]]
        run_layer = recurrent_layer
        if self.proj_size:
            cell, run_layer = "lstm_projected", projected_lstm_layer
        for layer, parameters in enumerate(layers):
            if layer and self.training and self.dropout:
                x = nn.functional.dropout(x, self.dropout)
            initial = [each[layer * directions : (layer + 1) * directions] for each in states]
            absent = [None] * (2 - len(initial))
            tensors = [x, *initial, *absent, *parameters]
            is_training = torch.is_grad_enabled() and any(
                each is not None and each.requires_grad for each in tensors
            )
            if is_training:
                tensors = _with_copies(tensors)
            x, *made = run_layer(cell, is_training, *tensors, lengths)
            for final, state in zip(finals, made, strict=False):
                final.append(state)
        return x, [torch.cat(each) if len(each) > 1 else each[0] for each in finals]

    def _run_packed(
        self, packed: PackedSequence, states: Sequence[Tensor], layers: Sequence[Sequence[Any]]
    ) -> tuple[Any, list[Tensor]]:
        """Pads the samples, which stay in their sorted order, and packs the output alike."""
        data, batch_sizes, order, inverse = packed
        is_live = torch.arange(int(batch_sizes[0])) < batch_sizes[:, None]
        places, lengths = is_live.flatten().nonzero()[:, 0], is_live.sum(0, dtype=torch.int32)
        padded = data.new_zeros(is_live.numel(), data.shape[1]).index_copy_(0, places, data)
        if order is not None:
            states = [each.index_select(1, order) for each in states]
        y, finals = self._run(padded.view(*is_live.shape, -1), states, layers, lengths)
        if inverse is not None:
            finals = [each.index_select(1, inverse) for each in finals]
        output = y.flatten(0, 1).index_select(0, places)
        return PackedSequence(output, batch_sizes, order, inverse), finals


def _with_copies(tensors: Sequence[Any]) -> list[Any]:
    """Copies of what only second derivatives read, so that the caller may change the originals.

    Those are the biases and, in a frozen layer, the input and the initial states.
    """
    is_frozen = not any(each is not None and each.requires_grad for each in tensors[3:])
    copied = [is_frozen] * 3 + [name.startswith("bias") for name in PARAMETERS + PROJECTIONS]
    pairs = zip(tensors, copied, strict=False)
    return [each.clone() if copies and each is not None else each for each, copies in pairs]


class LSTM(_Recurrent, nn.LSTM):
    """`nn.LSTM` on jitdnn."""


class GRU(_Recurrent, nn.GRU):
    """`nn.GRU` on jitdnn."""


class RNN(_Recurrent, nn.RNN):
    """`nn.RNN` on jitdnn."""

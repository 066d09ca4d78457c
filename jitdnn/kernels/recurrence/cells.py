"""The cells: what each keeps for a time step, and its equations forward and backward.

A function here sees a register tile of samples and units. `now` and `before` are the records of
this step and the previous one, in which each gate starts as the input's product plus the bias.
Backward, `d` is this step's record of gate gradients and `carry` what flows to the previous step
other than through the weights. Its h is zero unless the cell sets it. Peephole weights are read
as further slots of `now`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple, Protocol

from jitdnn.codegen.functions import logistic, tanh
from jitdnn.codegen.value import Operand, Value
from jitdnn.core.enums import algorithm


class Record(Protocol):
    """What one time step keeps: a slot for each gate and each state."""

    def __getitem__(self, slot: str) -> Value: ...
    def __setitem__(self, slot: str, value: Operand) -> None: ...


class Stage(NamedTuple):
    """One product with some gates' recurrent weights or with a projection, and what follows it.

    `slot` is the other factor. The first stage takes it from the neighbouring time step, and a
    second stage from this one. Backward, it names the first of as many slots as there are gates.
    """

    slot: str
    gates: range
    function: Callable[..., None]
    # What follows `weights_` in the name of the tensor. A projection counts as one gate.
    weights: str = "iter"

    @property
    def is_first(self) -> bool:
        return self.weights == "iter" and self.gates.start == 0


@dataclass(frozen=True)
class Equations:
    # The gates come first, in the order of the weights, and the hidden state h last.
    slots: tuple[str, ...]
    gates: int
    states: tuple[str, ...]
    forward: tuple[Stage, ...]
    gradient_slots: tuple[str, ...]
    backward: tuple[Stage, ...]
    # The slot whose product has a bias row of its own, if there is one.
    second_bias: str | None = None
    # The rows of the peephole weights. Each has a gradient slot, for its terms in that step.
    peepholes: tuple[str, ...] = ()

    @property
    def gate_counts(self) -> list[int]:
        """How many gates each stage takes from the recurrent weights."""
        return [len(stage.gates) for stage in self.forward if stage.weights == "iter"]


def _lstm(
    output: str, now: Record, before: Record, h_i: Value, h_f: Value, h_g: Value, h_o: Value
) -> None:
    now["i"] = i = logistic(now["i"] + h_i)
    now["f"] = f = logistic(now["f"] + h_f)
    now["g"] = g = tanh(now["g"] + h_g)
    now["o"] = o = logistic(now["o"] + h_o)
    now["c"] = c = f * before["c"] + i * g
    now[output] = o * tanh(c)


def _lstm_gradient(now: Record, before: Record, d: Record, carry: Record, dh: Value) -> None:
    i, f, g, o, squashed = now["i"], now["f"], now["g"], now["o"], tanh(now["c"])
    dc = carry["c"] + dh * o * (1 - squashed * squashed)
    d["i"] = dc * g * i * (1 - i)
    d["f"] = dc * before["c"] * f * (1 - f)
    d["g"] = dc * i * (1 - g * g)
    d["o"] = dh * squashed * o * (1 - o)
    carry["c"] = dc * f


def _peephole_lstm(
    output: str, now: Record, before: Record, h_i: Value, h_f: Value, h_g: Value, h_o: Value
) -> None:
    now["i"] = i = logistic(now["i"] + h_i + now["w_i"] * before["c"])
    now["f"] = f = logistic(now["f"] + h_f + now["w_f"] * before["c"])
    now["g"] = g = tanh(now["g"] + h_g)
    now["c"] = c = f * before["c"] + i * g
    now["o"] = o = logistic(now["o"] + h_o + now["w_o"] * c)
    now[output] = o * tanh(c)


def _peephole_gradient(now: Record, before: Record, d: Record, carry: Record, dh: Value) -> None:
    """The new c also reaches the output gate, and the old one the input and forget gates."""
    carry["c"] += dh * tanh(now["c"]) * now["o"] * (1 - now["o"]) * now["w_o"]
    _lstm_gradient(now, before, d, carry, dh)
    carry["c"] += d["i"] * now["w_i"] + d["f"] * now["w_f"]
    d["w_i"], d["w_f"], d["w_o"] = d["i"] * before["c"], d["f"] * before["c"], d["o"] * now["c"]


def _projection(now: Record, before: Record, h: Value) -> None:
    now["h"] = h


def _projection_gradient(now: Record, before: Record, d: Record, carry: Record, dh: Value) -> None:
    d["h"] = dh


def _gru_gates(now: Record, before: Record, h_u: Value, h_r: Value) -> None:
    now["u"] = logistic(now["u"] + h_u)
    now["r"] = r = logistic(now["r"] + h_r)
    now["rh"] = r * before["h"]


def _gru_state(now: Record, before: Record, h_g: Value) -> None:
    now["g"] = g = tanh(now["g"] + h_g)
    now["h"] = now["u"] * before["h"] + (1 - now["u"]) * g


def _gru_state_gradient(now: Record, before: Record, d: Record, carry: Record, dh: Value) -> None:
    u, g = now["u"], now["g"]
    d["u"] = dh * (before["h"] - g) * u * (1 - u)
    d["g"] = dh * (1 - u) * (1 - g * g)
    carry["h"] = dh * u


def _gru_reset_gradient(now: Record, before: Record, d: Record, carry: Record, drh: Value) -> None:
    r = now["r"]
    d["r"] = drh * before["h"] * r * (1 - r)
    carry["h"] += drh * r


def _lbr_gru(now: Record, before: Record, h_u: Value, h_r: Value, h_g: Value) -> None:
    now["u"] = logistic(now["u"] + h_u)
    now["r"] = r = logistic(now["r"] + h_r)
    now["h_g"] = h_g
    _gru_state(now, before, r * h_g)


def _lbr_gru_reset_first(now: Record, before: Record, h_r: Value, h_u: Value, h_g: Value) -> None:
    _lbr_gru(now, before, h_u, h_r, h_g)


def _lbr_gru_gradient(now: Record, before: Record, d: Record, carry: Record, dh: Value) -> None:
    _gru_state_gradient(now, before, d, carry, dh)
    r = now["r"]
    d["r"] = d["g"] * now["h_g"] * r * (1 - r)
    d["h_u"], d["h_r"], d["h_g"] = d["u"], d["r"], d["g"] * r


def _vanilla(cell: Cell, now: Record, before: Record, h_a: Value) -> None:
    now["a"] = a = now["a"] + h_a
    if cell.activation is algorithm.eltwise_relu:
        # With no slope, 0 is selected and not computed, as -inf * 0 would be NaN.
        now["h"] = a.where(a > 0, a * cell.alpha if cell.alpha else a.like(0).where(a <= 0, a))
    else:
        now["h"] = tanh(a) if cell.activation is algorithm.eltwise_tanh else logistic(a)


def _vanilla_gradient(
    cell: Cell, now: Record, before: Record, d: Record, carry: Record, dh: Value
) -> None:
    h = now["h"]
    if cell.activation is algorithm.eltwise_relu:
        a = now["a"]
        d["a"] = dh.where(a > 0, dh * cell.alpha) if cell.alpha else dh.like(0).where(a <= 0, dh)
    else:
        d["a"] = dh * (1 - h * h if cell.activation is algorithm.eltwise_tanh else h * (1 - h))


@cache
def _lstm_equations(has_peepholes: bool, has_projection: bool) -> Equations:
    cell, gradient = (
        (_peephole_lstm, _peephole_gradient) if has_peepholes else (_lstm, _lstm_gradient)
    )
    peepholes = ("w_i", "w_f", "w_o") if has_peepholes else ()
    lstm = Equations(
        slots=("i", "f", "g", "o", "c", "h"),
        gates=4,
        states=("h", "c"),
        forward=(Stage("h", range(4), partial(cell, "h")),),
        gradient_slots=("i", "f", "g", "o", *peepholes),
        backward=(Stage("i", range(4), gradient),),
        peepholes=peepholes,
    )
    if not has_projection:
        return lstm
    # The cell's output is then m, and h is its product with the projection.
    return replace(
        lstm,
        slots=("i", "f", "g", "o", "c", "m", "h"),
        forward=(
            Stage("h", range(4), partial(cell, "m")),
            Stage("m", range(1), _projection, "projection"),
        ),
        gradient_slots=(*lstm.gradient_slots, "h"),
        backward=(
            Stage("i", range(4), _projection_gradient),
            Stage("h", range(1), gradient, "projection"),
        ),
    )


_EQUATIONS = {
    algorithm.vanilla_gru: Equations(
        slots=("u", "r", "g", "rh", "h"),
        gates=3,
        states=("h",),
        forward=(Stage("h", range(2), _gru_gates), Stage("rh", range(2, 3), _gru_state)),
        gradient_slots=("u", "r", "g"),
        backward=(
            Stage("u", range(2), _gru_state_gradient),
            Stage("g", range(2, 3), _gru_reset_gradient),
        ),
    ),
    algorithm.lbr_gru: Equations(
        slots=("u", "r", "g", "h_g", "h"),
        gates=3,
        states=("h",),
        forward=(Stage("h", range(3), _lbr_gru),),
        gradient_slots=("u", "r", "g", "h_u", "h_r", "h_g"),
        backward=(Stage("h_u", range(3), _lbr_gru_gradient),),
        second_bias="h_g",
    ),
}
_RESET_FIRST = replace(
    _EQUATIONS[algorithm.lbr_gru],
    slots=("r", "u", "g", "h_g", "h"),
    forward=(Stage("h", range(3), _lbr_gru_reset_first),),
    gradient_slots=("r", "u", "g", "h_r", "h_u", "h_g"),
    backward=(Stage("h_r", range(3), _lbr_gru_gradient),),
)


@dataclass(frozen=True)
class Cell:
    """Names a cell's equations, as data that a kernel key can hold."""

    kind: algorithm
    activation: algorithm = algorithm.undef
    alpha: float = 0.0
    # PyTorch's order for the gates of `lbr_gru`.
    is_reset_first: bool = False
    # Only an LSTM has these.
    has_peepholes: bool = False
    has_projection: bool = False

    @property
    def equations(self) -> Equations:
        if self.kind is algorithm.vanilla_lstm:
            return _lstm_equations(self.has_peepholes, self.has_projection)
        if self.is_reset_first:
            return _RESET_FIRST
        return _EQUATIONS.get(self.kind) or Equations(
            slots=("a", "h"),
            gates=1,
            states=("h",),
            forward=(Stage("h", range(1), partial(_vanilla, self)),),
            gradient_slots=("a",),
            backward=(Stage("a", range(1), partial(_vanilla_gradient, self)),),
        )

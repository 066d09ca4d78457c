"""Recurrent layers, on DNNL's tensors and on PyTorch's."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from jitdnn.codegen.conversion import compute_type
from jitdnn.codegen.target import Target
from jitdnn.codegen.view import Axis, View
from jitdnn.core.data_types import data_type
from jitdnn.core.descriptor import MemoryDesc
from jitdnn.core.enums import algorithm, rnn_direction
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import Ints
from jitdnn.kernels.recurrence.cells import Cell
from jitdnn.kernels.recurrence.layer import SUFFIXES, LayerPlanner
from jitdnn.kernels.recurrence.network import Network, forward_panel
from jitdnn.kernels.recurrence.planner import Planner
from jitdnn.kernels.register_tiles import panel_width
from jitdnn.kernels.schedule import Schedule
from jitdnn.operators.layouts import laid_out, row_major
from jitdnn.operators.operator import Apply, Descs, Names, Operator, Pass, Shapes, Values
from jitdnn.operators.size_classes import DimNames, octave
from jitdnn.operators.tensors import Tensors
from jitdnn.operators.types import common_float_type

SOURCES = ("src_layer", "src_iter", "src_iter_c")
WEIGHTS = ("weights_layer", "weights_iter", "bias")
# In DNNL's order. Only an LSTM may have peepholes and a projection.
ALL_WEIGHTS = (*WEIGHTS[:2], "weights_peephole", "weights_projection", "bias")
RESULTS = ("dst_layer", "dst_iter", "dst_iter_c")
# PyTorch's parameters of one layer, for each direction in turn.
PARAMETERS = tuple(
    name + suffix
    for suffix in SUFFIXES
    for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
)
PROJECTIONS = tuple(f"weight_hr{suffix}" for suffix in SUFFIXES)
_SMALL_BATCH = 20
# The planner takes a projection as weights with this axis.
_ONE_GATE = Axis(1, 0)
CELLS = {
    "lstm": Cell(algorithm.vanilla_lstm),
    "lstm_projected": Cell(algorithm.vanilla_lstm, has_projection=True),
    # Only ONNX's models have it, so it has no gradient.
    "lstm_peephole": Cell(algorithm.vanilla_lstm, has_peepholes=True),
    "gru": Cell(algorithm.lbr_gru, is_reset_first=True),
    # ONNX's default, which resets the state before its product.
    "gru_plain": Cell(algorithm.vanilla_gru),
    "rnn_tanh": Cell(algorithm.vanilla_rnn, algorithm.eltwise_tanh),
    "rnn_relu": Cell(algorithm.vanilla_rnn, algorithm.eltwise_relu),
}


def gradients_of(names: Names) -> Names:
    return tuple(f"diff_{name}" for name in names)


@dataclass(frozen=True)
class _Recurrent(Operator):
    """Past its entry in `seq_lengths`, a sample's input affects nothing and its output is zero."""

    kind = "rnn"
    flushes_subnormals = True
    results = RESULTS
    saved = ("workspace",)
    optional = (
        *SOURCES[1:],
        *RESULTS[1:],
        *gradients_of(RESULTS),
        *PARAMETERS[2:],
        PROJECTIONS[1],
        *ALL_WEIGHTS[2:],
        "seq_lengths",
    )

    def size_classes(self, sizes: Mapping[str, int], shapes: Shapes) -> Mapping[str, range]:
        ranges = {name: octave(size) for name, size in sizes.items()}
        # There is no specialised kernel, so a small batch must get a register tile that fits it.
        if 2 < (batch := sizes.get("batch", 0)) <= _SMALL_BATCH:
            even = batch + batch % 2
            ranges["batch"] = range(even - 1, even + 1)
        elif batch > _SMALL_BATCH:
            ranges["batch"] = range(max(ranges["batch"][0], _SMALL_BATCH + 1), ranges["batch"].stop)
        return ranges

    def specialises(self, tensors: Descs) -> bool:
        return False

    def _float_type(self, tensors: Descs) -> data_type:
        others = "workspace", "seq_lengths"
        return common_float_type({name: md for name, md in tensors.items() if name not in others})


@dataclass(frozen=True)
class RecurrentNetwork(_Recurrent):
    """Sequences are (T, N, C), states (L, D, N, C) and weights (L, D, C, gates, C)."""

    network: Network
    # Whether the gradients of the weights and the bias are added to what is there.
    accumulates: bool = False

    inputs = *SOURCES, *ALL_WEIGHTS, "seq_lengths"
    # Each state is copied in before its successor is written, so a stream can keep one buffer.
    in_place = ("src_iter", "dst_iter"), ("src_iter_c", "dst_iter_c")
    passes = (
        Pass(
            (*SOURCES, *ALL_WEIGHTS, *RESULTS, *gradients_of(RESULTS), "workspace", "seq_lengths"),
            gradients_of(SOURCES + ALL_WEIGHTS),
            direction="backward",
        ),
    )

    def shapes(self, given: Shapes) -> Shapes:
        network, (steps, batch, inputs) = self.network, given["src_layer"]
        stack, units = (network.layers, network.directions), network.units
        gates, outputs = network.cell.equations.gates, network.outputs
        is_concat = network.direction is rnn_direction.bidirectional_concat
        return {
            "weights_iter": (*stack, network.state_units, gates, units),
            "weights_layer": (*stack, inputs, gates, units),
            "weights_peephole": (*stack, len(network.cell.equations.peepholes), units),
            "weights_projection": (*stack, units, outputs),
            "bias": (*stack, network.bias_rows, units),
            "src_iter": (*stack, batch, network.state_units),
            "dst_layer": (steps, batch, 2 * outputs if is_concat else outputs),
            "dst_iter": (*stack, batch, outputs),
            **dict.fromkeys(("src_iter_c", "dst_iter_c"), (*stack, batch, units)),
        }

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        """Weights are panels along whichever axis the pass does not sum over."""
        cell, dtype = self.network.cell, self._float_type(tensors)
        chosen = {name: row_major(md) for name, md in tensors.items()}
        panel, by_gate = panel_width(target, dtype), (0, 1, 3, 4, 2)
        for name, md in tensors.items():
            if name.endswith("weights_peephole"):
                continue
            if name.startswith("weights") and "diff_src_layer" in tensors:
                chosen[name] = laid_out(md, range(md.ndims), ((2, panel),))
            elif name.endswith("weights_projection"):
                width = (
                    panel
                    if name.startswith("diff")
                    else forward_panel(cell, target, dtype, "projection")
                )
                chosen[name] = laid_out(md, (0, 1, 3, 2), ((3, width),))
            elif name.endswith("weights_layer"):
                chosen[name] = laid_out(md, by_gate, ((4, panel),))
            elif name.endswith("weights_iter"):
                order = (0, 1, 4, 2, 3) if len(cell.equations.gate_counts) == 1 else by_gate
                chosen[name] = laid_out(md, order, ((4, forward_panel(cell, target, dtype)),))
        return chosen

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        views = self._views(tensors, SOURCES + ALL_WEIGHTS + RESULTS)
        Planner(schedule, self.network, views).forward(is_training="workspace" in tensors)

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        names = "src_layer", *ALL_WEIGHTS[:-1], *gradients_of(SOURCES + ALL_WEIGHTS + RESULTS)
        planner = Planner(schedule, self.network, self._views(tensors, names))
        planner.backward(overwrites=not self.accumulates)

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        return {
            **dict.fromkeys(("src_layer", "dst_layer"), ("time", "batch", None)),
            **dict.fromkeys(SOURCES[1:] + RESULTS[1:], (None, None, "batch", None)),
            "seq_lengths": ["batch"],
            "workspace": [f"workspace.dim{dim}" for dim in range(len(shapes.get("workspace", ())))],
        }

    def _views(self, tensors: Tensors, names: Names) -> dict[str, View]:
        views = tensors.views(["seq_lengths"], ["batch"])
        for name in names:
            if name.endswith("projection"):
                axes = ["layer", "direction", "term", "unit"]
            elif name.endswith(("bias", "peephole")):
                axes = ["layer", "direction", "gate", "unit"]
            elif "weights" in name:
                axes = ["layer", "direction", "term", "gate", "unit"]
            elif name.endswith("_layer"):
                axes = ["time", "batch", "unit"]
            else:
                axes = ["layer", "direction", "batch", "unit"]
            views |= tensors.views([name], axes)
            if name in views and name.endswith("projection"):
                views[name] = views[name].with_axes(gate=_ONE_GATE)
        return views

    def notation(self, shapes: Shapes) -> str:
        return _notation(self.network, *shapes["src_layer"])


@dataclass(frozen=True)
class RecurrentLayer(_Recurrent):
    """One layer on its `parameters`. States are (directions, batch, units).

    The backward pass stacks the directions' gradients. Those of the biases are stacked again, with
    `bias_ih` first.
    """

    # A name in `CELLS`.
    cell: str
    batch_first: bool = False

    @cached_property
    def parameters(self) -> Names:
        return PARAMETERS + PROJECTIONS if self.cell == "lstm_projected" else PARAMETERS

    @cached_property
    def stacks(self) -> Names:
        """The tensors whose gradients hold those of the parameters."""
        return (*WEIGHTS, "weights_projection") if self.cell == "lstm_projected" else WEIGHTS

    @cached_property
    def inputs(self) -> Names:
        peepholes = ("weights_peephole",) if self.cell == "lstm_peephole" else ()
        return *SOURCES, *self.parameters, *peepholes, "seq_lengths"

    @cached_property
    def passes(self) -> tuple[Pass, ...]:
        reads = "src_layer", *self.parameters, "seq_lengths", "workspace", *gradients_of(RESULTS)
        return (Pass(reads, (), gradients_of(SOURCES + self.stacks), "backward"),)

    def shapes(self, given: Shapes) -> Shapes:
        network, (*lead, inputs) = self._network(given), given["src_layer"]
        steps, batch = reversed(lead) if self.batch_first else lead
        directions, units, outputs = network.directions, network.units, network.outputs
        rows = network.cell.equations.gates * units
        own = [(rows, inputs), (rows, outputs), (rows,), (rows,)]
        return {
            **dict(zip(PARAMETERS, own * 2, strict=True)),
            **dict.fromkeys(PROJECTIONS, (outputs, units)),
            **dict.fromkeys(("src_iter", "dst_iter"), (directions, batch, outputs)),
            **dict.fromkeys(("src_iter_c", "dst_iter_c"), (directions, batch, units)),
            "dst_layer": (*lead, directions * outputs),
            "seq_lengths": (batch,),
            "workspace": (directions, steps + 2, batch, network.record_length),
            "weights_layer": (directions, rows, inputs),
            "weights_iter": (directions, rows, outputs),
            "weights_peephole": (directions, 3, units),
            "weights_projection": (directions, outputs, units),
            "bias": (2, directions, rows),
        }

    def result_type(self, name: str, types: Mapping[str, data_type]) -> data_type:
        return compute_type(types["weight_hh"]) if name == "workspace" else types["weight_hh"]

    def result_order(self, name: str, shape: Ints, strides: Ints) -> None:
        return None

    def present(self, is_bidirectional: bool, has_bias: bool) -> Names:
        """The parameters that such a layer has."""
        names = (name for name in self.parameters if has_bias or name.startswith("weight"))
        return tuple(name for name in names if is_bidirectional or not name.endswith(SUFFIXES[1]))

    def layouts(self, tensors: Descs, target: Target) -> Descs:
        """Only a direct call of a `torch.ops` operator can fail these checks."""
        needed = self.present("weight_hh_reverse" in tensors, "bias_ih" in tensors)
        if (given := tuple(name for name in self.parameters if name in tensors)) != needed:
            raise InvalidArgumentsError(f"got {', '.join(given)}, but needs {', '.join(needed)}")
        dtype, workspace = self._float_type(tensors), tensors.get("workspace")
        if workspace is not None and workspace != MemoryDesc(workspace.dims, dtype):
            raise InvalidArgumentsError(f"workspace is {workspace}, but must be dense {dtype.name}")
        return tensors

    def plan(self, schedule: Schedule, tensors: Tensors) -> None:
        self._planner(schedule, tensors).forward(is_training="workspace" in tensors)

    def plan_backward(self, schedule: Schedule, tensors: Tensors) -> None:
        self._planner(schedule, tensors).backward()

    def gradient(self, apply: Apply, tensors: Values, wanted: Collection[str]) -> Values:
        learnt = [name for name in self.parameters if f"diff_{name}" in wanted]
        has_bias, stacked = tensors.get("bias_ih") is not None, gradients_of(self.stacks)
        asked = [name for name in stacked if learnt and (has_bias or name != "diff_bias")]
        found = dict(super().gradient(apply, tensors, [*wanted, *asked]))
        parts = [found.get(name) for name in stacked]
        return found | {f"diff_{name}": unstacked(parts, name) for name in learnt}

    def _network(self, shapes: Shapes) -> Network:
        if self.cell not in CELLS or len(shapes["weight_hh"]) != 2 or 0 in shapes["weight_hh"]:
            raise InvalidArgumentsError(f"no {self.cell!r} has weight_hh {shapes['weight_hh']}")
        direction, units = rnn_direction.unidirectional_left2right, shapes["weight_hh"][1]
        if "weight_hh_reverse" in shapes:
            direction = rnn_direction.bidirectional_concat
        if not CELLS[self.cell].has_projection:
            return Network(CELLS[self.cell], direction, 1, units, units)
        if len(projection := shapes["weight_hr"]) != 2 or 0 in projection:
            raise InvalidArgumentsError(f"no {self.cell!r} has weight_hr {projection}")
        return Network(CELLS[self.cell], direction, 1, projection[1], units, units)

    def run_time_dims(self, shapes: Shapes) -> Mapping[str, DimNames]:
        lead = ("batch", "time") if self.batch_first else ("time", "batch")
        return {
            **dict.fromkeys(("src_layer", "dst_layer"), (*lead, None)),
            **dict.fromkeys(SOURCES[1:] + RESULTS[1:], (None, "batch", None)),
            "seq_lengths": ["batch"],
            "workspace": [None, "workspace.length", "batch", None],
        }

    def _planner(self, schedule: Schedule, tensors: Tensors) -> LayerPlanner:
        shapes = {
            name: cast(Ints, tensors.shape(name)) for name in self.parameters if name in tensors
        }
        network = self._network(shapes)
        gated = tensors.views([n for n in PARAMETERS if "weight" in n], ["unit", "term"])
        gated |= tensors.views([n for n in PARAMETERS if "bias" in n], ["unit"])
        gated |= tensors.views(gradients_of(WEIGHTS[:2]), ["direction", "unit", "term"])
        gated |= tensors.views(["diff_bias"], ["side", "direction", "unit"])
        halves = {"gate": network.cell.equations.gates, "unit": network.units}
        views = {name: view.split("unit", halves) for name, view in gated.items()}
        projections = tensors.views(PROJECTIONS, ["unit", "term"])
        projections |= tensors.views(["diff_weights_projection"], ["direction", "unit", "term"])
        views |= {name: view.with_axes(gate=_ONE_GATE) for name, view in projections.items()}
        views |= tensors.views(["weights_peephole"], ["direction", "gate", "unit"])

        sequences, states = ("src_layer", "dst_layer"), SOURCES[1:] + RESULTS[1:]
        lead = ["batch", "time"] if self.batch_first else ["time", "batch"]
        views |= tensors.views(sequences + gradients_of(sequences), [*lead, "unit"])
        views |= tensors.views(states + gradients_of(states), ["direction", "batch", "unit"])
        return LayerPlanner(schedule, network, views | tensors.views(["seq_lengths"], ["batch"]))

    def notation(self, shapes: Shapes) -> str:
        *lead, inputs = shapes["src_layer"]
        steps, batch = reversed(lead) if self.batch_first else lead
        return _notation(self._network(shapes), steps, batch, inputs)


def in_layer(parameter: str, layer: int) -> str:
    """PyTorch's name for one of `PARAMETERS` in a stack of layers, such as `bias_ih_l1_reverse`."""
    name, suffix, _ = parameter.partition(SUFFIXES[1])
    return f"{name}_l{layer}{suffix}"


def unstacked(stacked: Sequence[Any], parameter: str) -> Any:
    """One parameter's part of the gradients of a layer's `stacks`."""
    if parameter in PROJECTIONS:
        return stacked[3][PROJECTIONS.index(parameter)]
    direction, kind = divmod(PARAMETERS.index(parameter), 4)
    return stacked[kind][direction] if kind < 2 else stacked[2][kind - 2, direction]


def _notation(network: Network, steps: int, batch: int, inputs: int) -> str:
    sizes = f"sic{network.state_units}slc{inputs}dhc{network.units}"
    projection = f"dic{network.outputs}" if network.cell.has_projection else ""
    return f"l{network.layers}t{steps}mb{batch}{sizes}{projection}"

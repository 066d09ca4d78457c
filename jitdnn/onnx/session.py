"""`InferenceSession`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from jitdnn.core.data_types import is_float
from jitdnn.core.errors import InvalidArgumentsError, speaking_of
from jitdnn.core.foreign_arrays import as_values
from jitdnn.graph.graph import Graph
from jitdnn.graph.profile import Profile
from jitdnn.graph.program import NamedProgram
from jitdnn.onnx.model import Model, NodeArg, Port
from jitdnn.onnx.options import PROVIDER, RunOptions, SessionOptions
from jitdnn.onnx.reading import Source
from jitdnn.onnx.segments import Call, Segment
from jitdnn.onnx.translation import Name, identity_node
from jitdnn.operators.eager import Array, DType
from jitdnn.runtime.lowered import Lowered
from jitdnn.runtime.openmp import own_threads


class InferenceSession:
    """A model that is ready to run. Its first run compiles it, and several threads may share it."""

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        """Whatever providers are named, the model runs on the CPU."""
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        subject = os.fsdecode(cast(str, path_or_bytes)) if is_path else "the model"
        self._title = os.path.basename(subject)
        with speaking_of(subject):
            self._model = Model(path_or_bytes)
        self._options = sess_options or SessionOptions()
        if not hasattr(self._options, "intra_op_num_threads"):
            raise InvalidArgumentsError(f"sess_options is {sess_options!r}, not a SessionOptions")
        self._threads = self._options.intra_op_num_threads
        if not isinstance(self._threads, int) or self._threads < 0:
            raise InvalidArgumentsError(
                f"intra_op_num_threads is {self._threads!r}, but must be a number from 0 up"
            )
        self._inputs = {port.name: (port, port.dtype) for port in self._model.inputs}
        self._segments: dict[tuple[str, ...], Segment] = {}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """The outputs of these names, or with None all of them, as new arrays."""
        segment = self._segment(() if output_names is None else _as_names(output_names))
        if not self._threads:
            return self._run(segment, input_feed)
        with own_threads(self._threads):
            return self._run(segment, input_feed)

    def _run(self, segment: Segment, feed: Mapping[str, Any]) -> list[Array]:
        """The latest feed was checked, so generated code need only find that this one is alike."""
        outputs = segment.again(feed) if type(feed) is dict else None
        return outputs or segment.run(self._checked(feed))

    def graphs(self, input_feed: Mapping[str, Any]) -> list[Graph]:
        """What a run on these inputs does, after fusion. Most models are one graph."""
        return [function.graph(*arguments) for function, arguments in self._calls(input_feed)]

    def kernels(self, input_feed: Mapping[str, Any]) -> list[Lowered]:
        """Each kernel in turn, with its `plan`, `explain()`, `llvm_ir()` and `assembly()`."""
        calls = self._calls(input_feed)
        return [kernel for function, arguments in calls for kernel in function.kernels(*arguments)]

    def profile(self, input_feed: Mapping[str, Any]) -> Profile:
        """Runs it a few times, with a timer round each kernel. The result prints as a table."""
        with own_threads(self._threads):
            parts = [
                function.profile(*arguments) for function, arguments in self._calls(input_feed)
            ]
        seconds = sum(part.seconds for part in parts) or 1
        kernels = (k._replace(share=k.seconds / seconds) for part in parts for k in part.kernels)
        return Profile(tuple(kernels), max((part.arena_bytes for part in parts), default=0))

    def __exported__(self, example: Any) -> NamedProgram:
        segment = self._segment(())
        feed = self._checked(example)
        named = segment.exported({name: np.asarray(x, order="C") for name, x in feed.items()})
        return named._replace(title=self._title, outputs=[p.name for p in self._model.outputs])

    def get_inputs(self) -> list[NodeArg]:
        """The name, type and shape of each input."""
        return [port.node_arg for port in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        """The name, type and shape of each output."""
        return [port.node_arg for port in self._model.outputs]

    def get_providers(self) -> list[str]:
        """There is only the CPU."""
        return [PROVIDER]

    def get_session_options(self) -> SessionOptions:
        """Those that it was made with."""
        return self._options

    def get_modelmeta(self) -> SimpleNamespace:
        """What the file says of itself, with its `custom_metadata_map`."""
        names = "producer_name", "graph_name", "domain", "description"
        facts = dict(zip(names, self._model.facts, strict=True))
        metadata = dict(self._model.metadata)
        return SimpleNamespace(**facts, version=self._model.version, custom_metadata_map=metadata)

    def _calls(self, feed: Mapping[str, Any]) -> list[Call]:
        segment, calls = self._segment(()), list[Call]()
        segment.run(self._checked(feed), calls)
        return calls

    def _segment(self, names: tuple[str, ...]) -> Segment:
        if (segment := self._segments.get(names)) is None:
            outputs = [port.name for port in self._model.outputs]
            types = {port.name: port.dtype for port in self._model.outputs}
            for name in names:
                if name not in outputs:
                    raise InvalidArgumentsError(f"there is no output {name!r}, but only {outputs}")
            # Each gets a new array, even if it is an input or is asked for twice.
            copies = {(-1 - place, name): name for place, name in enumerate(names or outputs)}
            nodes = [*self._model.nodes]
            nodes += [identity_node(name, copy, types[name]) for copy, name in copies.items()]
            segment = self._segments.setdefault(
                names, Segment(nodes, list(copies), order=[*self._inputs])
            )
        return segment

    def _checked(self, feed: Mapping[str, Any]) -> dict[Name, Array]:
        if not isinstance(feed, Mapping):
            raise InvalidArgumentsError(f"input_feed must be a dict, not {type(feed).__name__}")
        values: dict[Name, Array] = {}
        for name, given in feed.items():
            if name not in self._inputs:
                raise InvalidArgumentsError(
                    f"there is no input {name!r}, but only {[*self._inputs]}"
                )
            port, dtype = self._inputs[name]
            array = as_values(given, f"the input {name!r}")
            if isinstance(given, list | tuple):
                array = _in_type(array, dtype)
            if array.dtype != dtype and array.dtype.newbyteorder() != dtype:
                raise InvalidArgumentsError(
                    f"the input {name!r} has type {array.dtype}, but must be {dtype}; use astype"
                )
            if array.shape != port.shape:
                _check_shape(port, array.shape)
            values[name] = array
        if len(values) < len(self._inputs):
            missing = [name for name in self._inputs if name not in values]
            raise InvalidArgumentsError(f"input_feed lacks {', '.join(map(repr, missing))}")
        return values


def _as_names(given: Any) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (None,)
    for name in names:
        if not isinstance(name, str):
            raise InvalidArgumentsError(f"output_names is {given!r}, but must be a list of names")
    return cast(tuple[str, ...], names)


def _in_type(numbers: Array, dtype: DType) -> Array:
    """Python's numbers have no type of their own, so they take any that can hold them."""
    if numbers.dtype.kind not in "biuf":
        return numbers
    with np.errstate(all="ignore"):
        converted = numbers.astype(dtype)
    return converted if is_float(dtype) or np.array_equal(converted, numbers) else numbers


def _check_shape(port: Port, shape: tuple[int, ...]) -> None:
    if port.shape is None:
        return
    pairs = zip(port.shape, shape, strict=False)
    if len(shape) != len(port.shape) or any(type(own) is int and own != n for own, n in pairs):
        rank = f", of rank {len(port.shape)}" if len(shape) != len(port.shape) else ""
        raise InvalidArgumentsError(
            f"the input {port.name!r} has shape {list(shape)}, but must be {list(port.shape)}{rank}"
        )

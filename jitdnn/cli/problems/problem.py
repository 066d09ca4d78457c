"""What a driver must state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

import jitdnn
from jitdnn.cli.errors import BadInputError, PeerError, blaming
from jitdnn.cli.peers.onednn_library import Handle, Library
from jitdnn.cli.problems.notation import split_name
from jitdnn.cli.problems.options import Settings, flag_of, one_of
from jitdnn.cli.problems.post_ops import PREVIOUS_DST, PREVIOUS_INTEGER_DST, parse_chain
from jitdnn.cli.problems.tensor import Array, Arrays, Tensor
from jitdnn.cli.problems.types import INTEGERS
from jitdnn.reference.compare import STEPS, TOLERANCE

Call = Callable[[], object]
"""The work that is timed. It fills the output arrays, or returns new outputs in a dict by name.

If they need converting, it returns a function that gives that dict, and which is not timed.
"""

LIMITS = TOLERANCE | STEPS


class Problem(ABC):
    """One primitive with its sizes, direction, types and layouts. A subclass is a driver."""

    driver: ClassVar[str]
    options: ClassVar[frozenset[str]]
    """The fields of `Settings` that apply."""
    mixes_types: ClassVar[bool] = False
    """Whether `--dtype` may name three types."""

    # `parse` sets these.
    text: str
    """The sizes, in the driver's notation."""
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    """By the argument key's name in lower case, such as `diff_dst`."""
    flops: int = 0
    """Zero for a primitive that memory bounds, whose speed is given in bytes."""
    forward_pass: "Problem | None" = None
    """Each side runs this first, untimed, for its outputs and its workspace."""

    def __init__(self, token: str, settings: Settings) -> None:
        if unused := sorted(settings.changed().keys() - self.options):
            raise BadInputError(f"{flag_of(unused[0])} does not apply to {self.driver}")
        if ":" in settings.dtype and not self.mixes_types:
            raise BadInputError(f"--dtype: {self.driver} takes one type, not {settings.dtype}")
        self.settings = settings
        sizes, self.name = split_name(token)
        self.post_ops = parse_chain(settings.post_ops)
        self.parse(sizes)
        if self.post_ops and "dst" not in self.outputs:
            raise BadInputError(f"--post-ops needs a forward pass, not --dir={settings.dir}")
        if any(each.activation is None for each in self.post_ops):
            start = PREVIOUS_INTEGER_DST if self.result_type in INTEGERS else PREVIOUS_DST
            self.outputs["dst"] = replace(self.outputs["dst"], start=start)

    def __str__(self) -> str:
        """Arguments that state this problem again."""
        flags = [f"{flag_of(name)}={value}" for name, value in self.flags.items()]
        return " ".join([*flags, self.text + (f'_n"{self.name}"' if self.name else "")])

    @property
    def flags(self) -> dict[str, Any]:
        """The settings that `text` does not already hold."""
        return {name: value for name, value in self.settings.changed().items() if name != "mb"}

    @property
    def tensors(self) -> dict[str, Tensor]:
        return self.inputs | self.outputs

    @property
    def descs(self) -> dict[str, jitdnn.memory.desc]:
        return {name: tensor.desc for name, tensor in self.tensors.items()}

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def result_type(self) -> str:
        """The coarsest type among the outputs."""
        return max((tensor.dtype for tensor in self.outputs.values()), key=LIMITS.__getitem__)

    @property
    def narrow_roundings(self) -> int:
        """How many roundings to bf16 or f16 a result may show. The reference makes none."""
        return 4 if self.forward_pass else 1

    @property
    def tolerance(self) -> float:
        """In steps for integers, and otherwise as a share of the largest value."""
        is_narrow = self.result_type in ("bf16", "f16")
        return LIMITS[self.result_type] * (self.narrow_roundings if is_narrow else 1)

    def require(self, option: str, choices: Iterable[str]) -> None:
        """Refuse a value that only other drivers take."""
        with blaming(f"--{option}"):
            one_of(*choices)(getattr(self.settings, option))

    def free_descs(self, library: Library) -> dict[str, Handle]:
        """oneDNN's descriptors that leave every layout to it."""
        return {
            name: library.memory_desc(t.dims, t.dtype, "any") for name, t in self.tensors.items()
        }

    def onednn_forward(self, library: Library, descs: dict[str, Handle]) -> Handle:
        """oneDNN's forward pass for a backward pass that works on `descs`."""
        assert self.forward_pass
        return self.forward_pass.onednn(library, self.forward_pass.free_descs(library))

    def onednn_inputs(self, inputs: Arrays) -> Arrays:
        """The values with which oneDNN computes the same."""
        return inputs

    def random_values(self, name: str, rng: np.random.Generator) -> Array:
        """What the input called `name` holds."""
        tensor = self.inputs[name]
        if tensor.dtype in INTEGERS:
            low = 0 if tensor.dtype == "u8" else -128
            return rng.integers(low, low + 256, tensor.dims, tensor.numpy_dtype)
        values = rng.random(tensor.dims, np.float64 if tensor.dtype == "f64" else np.float32)
        values -= 0.5
        return values

    def undefined(self) -> str:
        """Why these sizes have no meaning under these options, so that a batch can go on."""
        return ""

    @abstractmethod
    def parse(self, sizes: str) -> None: ...

    @property
    @abstractmethod
    def primitive(self) -> Any:
        """jitdnn's primitive class."""

    @abstractmethod
    def primitive_desc(self, engine: jitdnn.engine) -> Any: ...

    @abstractmethod
    def reference(self, inputs: Arrays) -> Arrays:
        """The right outputs."""

    @abstractmethod
    def onednn(self, library: Library, descs: dict[str, Handle]) -> Handle:
        """oneDNN's primitive descriptor, given its memory descriptor for each tensor."""

    @abstractmethod
    def torch(self, torch: Any, arrays: Arrays) -> Call: ...

    def numpy(self, arrays: Arrays) -> Call:
        raise PeerError("it has no such operation")

"""What `jitdnn bench` has no notation for: negative strides, sequence lengths and run-time dims."""

import copy
import string
from dataclasses import dataclass, replace

import numpy as np

import jitdnn
from jitdnn import RUNTIME_DIM_VAL, rnn_flags
from jitdnn.cli.drivers.rnn import Rnn
from jitdnn.cli.problems import tensor as tensors
from jitdnn.cli.problems.notation import NIBBLES
from jitdnn.cli.problems.tensor import Tensor
from jitdnn.core.keys import key_of
from jitdnn.core.layout import reach
from tests.check import desc_of

# In these, src shares a descriptor with an output, which may have no negative stride.
SHARED_LAYOUT = ("eltwise", "shuffle", "lrn", "bnorm")


class Reversed(Tensor):
    """An input with negative strides, whose first element is not at the lowest address."""

    def array(self, values):
        (first, end), size = reach(self.desc), self.numpy_dtype.itemsize
        storage = tensors.allocate((end - first) * size)
        strides = [stride * size for stride in self.strides]
        array = np.ndarray(self.dims, self.numpy_dtype, storage, -first * size, strides)
        array[...] = values
        return array


def draw_steps(rng, tensor):
    """The step of a slice along each axis. It is empty if no axis can run backwards."""
    long_axes = [axis for axis, size in enumerate(tensor.dims) if size > 1]
    if tensor.is_blocked or tensor.dtype in NIBBLES or not long_axes:
        return ()
    steps = rng.choices((1, 1, 1, -1, -1, -1, -2, 2), k=len(tensor.dims))
    steps[rng.choice(long_axes)] = -1
    return tuple(steps)


def sliced(tensor, steps):
    """As `larger[::step, ...]` lies."""
    tensor = tensor.as_array
    dims = tuple(size * abs(step) for size, step in zip(tensor.dims, steps, strict=True))
    strides = np.multiply(replace(tensor, dims=dims).desc.strides, steps)
    return Reversed(tensor.dims, tensor.dtype, "plain", strides=tuple(strides.tolist()))


def reversible(problem):
    """The inputs by name, and the operands of post-ops by place, that may have negative strides."""
    if problem.driver in SHARED_LAYOUT:
        names = problem.inputs.keys() - {"src", "src_1"}
    else:
        names = set(problem.inputs)
    if problem.is_backward and problem.driver in (*SHARED_LAYOUT, "softmax"):
        names = set()
    inputs = {name: tensor for name, tensor in problem.inputs.items() if name in names}
    return inputs | {place: each.tensor for place, each in problem.attributes.operands.items()}


def reverse(problem, name, steps):
    if name in (operands := problem.attributes.operands):
        operands[name] = operands[name]._replace(tensor=sliced(operands[name].tensor, steps))
        return
    tensor = sliced(problem.inputs[name], steps)
    for each in problem, problem.forward_pass:
        if each and name in each.inputs:
            each.inputs[name] = tensor
            if name == "src":  # A driver describes dst on its own only if it differs from this.
                each.src = tensor


class RnnWithLengths(Rnn):
    """Each sample has from no steps to all of them. What lies past its end is NaN."""

    def parse(self, sizes):
        super().parse(sizes)
        steps, batch, _ = self.inputs["src_layer"].dims
        self.lengths = np.random.default_rng([steps, batch]).integers(0, steps + 1, batch)
        self.lengths[batch // 2] = max(1, self.lengths[batch // 2])  # Or all might be zero.
        self.inputs["seq_lengths"] = Tensor((batch,), "s32", "plain")
        self.parameters["flags"] |= rnn_flags.use_seq_lengths

    def turn_backward(self):
        super().turn_backward()
        del self.outputs["diff_seq_lengths"]

    def random_values(self, name, rng):
        if name == "seq_lengths":
            return self.lengths
        values = super().random_values(name, rng)
        if name in ("src_layer", "diff_dst_layer"):
            values[np.arange(len(values))[:, None] >= self.lengths] = np.nan
        return values


def draw_open_dims(rng, problem):
    """The dims to leave for the call. Letters name those of dst, and k is a matmul's summed one."""
    letters = string.ascii_lowercase[: len(problem.outputs["dst"].dims)]
    if problem.output_scale_mask:  # Scales that are given at creation fix their dim.
        letters = letters[:-1]
    letters += "k" * (problem.driver == "matmul")
    return "".join(sorted(rng.sample(letters, rng.randint(1, len(letters)))))


@dataclass
class OpenPrimitive:
    """Runs a primitive with `RUNTIME_DIM_VAL`, and gives the sized one's layouts for a call."""

    sized: object
    unsized: object

    @classmethod
    def beside(cls, problem, primitive, open_dims):
        pd, whole = primitive.get_primitive_desc(), problem.outputs["dst"].dims
        sizes = dict(zip(string.ascii_lowercase, whole, strict=False))

        def opened(name, tensor, desc):
            letters = list(sizes)
            if problem.driver == "matmul" and name in ("src", "weights"):
                letters[-1 if name == "src" else -2] = "k"
            dims = tuple(
                RUNTIME_DIM_VAL if letter in open_dims and size == sizes.get(letter, size) else size
                for letter, size in zip(letters, tensor.dims, strict=True)
            )
            if desc.inner_blocks or (dims != tensor.dims and not tensor.strides):
                return replace(tensor, dims=dims, layout=desc.tag)
            strides = desc.strides if dims == tensor.dims else (RUNTIME_DIM_VAL,) * len(dims)
            return replace(tensor, dims=dims, strides=strides)

        twin = copy.copy(problem)
        twin.inputs, twin.outputs = (
            {name: opened(name, each, desc_of(pd, key_of(name))) for name, each in given.items()}
            for given in (problem.inputs, problem.outputs)
        )
        operands, conditions = (
            {
                place: each._replace(tensor=opened(place, each.tensor, each.tensor.desc))
                for place, each in given.items()
            }
            for given in (problem.attributes.operands, problem.attributes.conditions)
        )
        twin.attributes = replace(problem.attributes, operands=operands, conditions=conditions)
        return cls(primitive, twin.primitive(twin.primitive_desc(jitdnn.engine())))

    def get_primitive_desc(self):
        return self.sized.get_primitive_desc()

    def __call__(self, arguments):
        self.unsized(arguments)

"""oneDNN as a peer, given its best."""

import contextlib
import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jitdnn import DST, SRC, WORKSPACE, engine
from jitdnn import memory as Memory
from jitdnn.cli.errors import PeerError
from jitdnn.cli.peers.onednn_library import Handle, Library
from jitdnn.cli.peers.onednn_problems import (
    call_operands,
    forward_desc,
    memory_desc,
    preferred_descs,
    primitive_desc,
)
from jitdnn.cli.peers.peer import Call, Side
from jitdnn.cli.problems.notation import NIBBLES
from jitdnn.cli.problems.problem import Problem
from jitdnn.cli.problems.tensor import Array, Arrays, Tensor, allocate
from jitdnn.core.keys import key_of

# oneDNN takes the two rows of these tensors as two arguments, with these keys.
ROW_KEYS = {"scale_shift": (51, 52), "diff_scale_shift": (255, 256)}


class Buffer(NamedTuple):
    desc: Handle
    memory: Handle
    # What holds the elements, if they are 4 bits and so no array can.
    packed: "Memory | None" = None


class OneDNN:
    name = "onednn"

    def __init__(self) -> None:
        self._library = Library()
        self.version = self._library.version

    def sides(self, problem: Problem, inputs: Arrays, threads: int) -> list[Side]:
        self._library.set_threads(threads)
        pds = self._primitive_descs(problem)
        if problem.output_scale_mask and (bias := problem.inputs.get("bias")):
            scaled = problem.attributes.with_scaled_bias(inputs)["bias"]
            inputs = inputs | {"bias": bias.array(scaled)}
        return [self._side(problem, inputs, pd, self._workspace(pd)) for pd in pds]

    def _primitive_descs(self, problem: Problem) -> list[Handle]:
        """It can reorder to and from the layouts that it prefers, or work on those asked for."""
        library, preferred = self._library, None
        descs = {name: memory_desc(library, tensor) for name, tensor in problem.tensors.items()}
        if not problem.in_place:  # Reorders would take it out of place.
            with contextlib.suppress(PeerError):
                preferred = primitive_desc(library, problem, preferred_descs(library, problem))
        try:
            asked = primitive_desc(library, problem, descs)
        except PeerError as refusal:  # An RNN does not take every layout.
            if preferred:
                return [preferred]
            types = ", ".join(dict.fromkeys(tensor.dtype for tensor in problem.tensors.values()))
            raise PeerError(f"{refusal} (for {types} on this CPU)") from None
        if not preferred or self._is_scalar(preferred):
            return [asked]
        ours, theirs = self._descs_of(asked, problem), self._descs_of(preferred, problem)
        if self._is_scalar(asked) or all(library.equal(ours[name], theirs[name]) for name in ours):
            return [preferred]
        return [preferred, asked]

    def _is_scalar(self, pd: Handle) -> bool:
        """Its scalar loops can take minutes. An RNN that is called just "ref" is not one."""
        return "ref:" in self._library.implementation(pd)

    def _descs_of(self, pd: Handle, problem: Problem) -> dict[str, Handle]:
        query = self._library.argument_desc
        return {name: query(pd, key_of(name)) for name in problem.tensors}

    def _workspace(self, pd: Handle) -> dict[int, Handle]:
        desc = self._library.argument_desc(pd, WORKSPACE)
        return {WORKSPACE: self._allocate(desc).memory} if self._library.size(desc) else {}

    def _side(
        self, problem: Problem, inputs: Arrays, pd: Handle, workspace: dict[int, Handle]
    ) -> Side:
        library, descs = self._library, self._descs_of(pd, problem)
        if forward := problem.forward_pass:
            forward_pd = forward_desc(library, problem, descs)
            # An LRN may write a workspace that its backward pass does not read.
            written = workspace or self._workspace(forward_pd)
            inputs = inputs | self._side(forward, inputs, forward_pd, written).outputs()
        arrays = inputs | {name: tensor.array() for name, tensor in problem.outputs.items()}
        memories = dict(workspace)
        for key, (tensor, values) in call_operands(problem.attributes).items():
            operand = given = self._wrap(tensor, tensor.array(values))
            if tensor.is_blocked:
                operand = self._allocate(memory_desc(library, tensor))
                self._reorder(given, operand)
            memories[key] = operand.memory

        # `before` and `after` are timed with the primitive. The check adds `reset` and `read`.
        reset: list[Call] = []
        before: list[Call] = []
        after: list[Call] = []
        read: list[Call] = []
        packed: dict[str, Memory] = {}
        if problem.in_place:
            source, result = problem.in_place
            if problem.inputs[source].is_blocked:
                raise PeerError("it is not run in place on blocked layouts")
            arrays[source] = arrays[result] = problem.inputs[source].array(inputs[source])
            reset.append(functools.partial(np.copyto, arrays[source], inputs[source]))
        for name, tensor in problem.tensors.items():
            if name in ROW_KEYS:
                for key, row in zip(ROW_KEYS[name], arrays[name], strict=True):
                    memories[key] = self._wrap(replace(tensor, dims=row.shape), row).memory
                continue
            buffer = self._wrap(tensor, arrays[name])
            if buffer.packed and name in problem.outputs:
                packed[name] = buffer.packed
            if tensor.accumulates:
                reset.append(functools.partial(np.copyto, arrays[name], tensor.array()))
            # Between the array and the layout asked for, reorders are free. From there to the
            # primitive's own layout, they are timed.
            asked = descs[name] if tensor.layout == "any" else memory_desc(library, tensor)
            for desc, is_timed in (asked, False), (descs[name], True):
                if library.equal(buffer.desc, desc):
                    continue
                outer, buffer = buffer, self._allocate(desc)
                fill = self._reorder(outer, buffer)
                if tensor.accumulates:
                    reset.append(fill)
                if name in problem.outputs:
                    steps = after if is_timed else read
                    steps.append(self._reorder(buffer, outer))
                elif is_timed:
                    before.append(fill)
            memories[key_of(name)] = buffer.memory
        timed = [*before, library.bind(pd, memories), *after]

        def outputs() -> Arrays:
            _run(reset + timed + read)
            unpacked = {name: each.numpy() for name, each in packed.items()}
            return {name: arrays[name] for name in problem.outputs} | unpacked

        implementation = library.implementation(pd)
        if len(timed) == 1:
            return Side(self.name, implementation, timed[0], outputs)
        call = functools.partial(_run, timed)
        return Side(self.name, f"{implementation} with reorders", call, outputs)

    def _wrap(self, tensor: Tensor, array: Array) -> Buffer:
        """4-bit elements are packed in a copy, since oneDNN's reorder from bytes garbles them."""
        if tensor.dtype in NIBBLES:
            strided = tensor if tensor.is_strided else replace(tensor, layout="plain")
            desc, packed = memory_desc(self._library, strided), Memory(strided.desc, engine())
            packed.write(array)
            return Buffer(desc, self._library.memory(desc, packed.get_data_handle()), packed)
        desc = memory_desc(self._library, tensor.as_array)
        return Buffer(desc, self._library.memory(desc, array))

    def _allocate(self, desc: Handle) -> Buffer:
        return Buffer(desc, self._library.memory(desc, allocate(self._library.size(desc))))

    def _reorder(self, src: Buffer, dst: Buffer) -> Call:
        """Copy now, and return a call that copies again."""
        pd = self._library.reorder_desc(src.desc, dst.desc)
        return self._library.bind(pd, {SRC: src.memory, DST: dst.memory})


def _run(steps: list[Call]) -> None:
    for step in steps:
        step()

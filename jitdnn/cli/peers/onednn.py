"""oneDNN, given its best."""

import contextlib
import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jitdnn import DST, SRC, WORKSPACE
from jitdnn.cli.errors import PeerError
from jitdnn.cli.peers.onednn_library import Handle, Library
from jitdnn.cli.peers.peer import Peer, Side
from jitdnn.cli.problems.problem import Call, Problem
from jitdnn.cli.problems.tensor import Array, Arrays, Tensor, allocate, argument_key

# Version 3 takes the two rows of these tensors as two arguments.
ROW_KEYS = {"scale_shift": (51, 52), "diff_scale_shift": (255, 256)}


class Buffer(NamedTuple):
    desc: Handle
    memory: Handle


class OneDNN(Peer):
    name = "onednn"

    def __init__(self) -> None:
        self._library = Library()
        self.version = self._library.version

    def set_threads(self, count: int) -> None:
        self._library.set_threads(count)

    def sides(self, problem: Problem, inputs: Arrays) -> list[Side]:
        """It can work on the layouts asked for, or reorder them to and from its own."""
        library, tensors = self._library, problem.tensors
        asked = {name: self._desc(tensor) for name, tensor in tensors.items()}
        pds = []
        with contextlib.suppress(PeerError):  # Not every primitive takes `any`.
            pds.append(problem.onednn(library, problem.free_descs(library)))
        if problem.in_place:
            pds.clear()  # Reorders would take it out of place.
        try:
            direct = problem.onednn(library, asked)
        except PeerError as refusal:  # Nor does an RNN take every layout.
            if not pds:
                types = ", ".join(dict.fromkeys(tensor.dtype for tensor in tensors.values()))
                raise PeerError(f"{refusal} (for {types} on this CPU)") from None
        else:
            if pds and self._is_scalar(pds[0]):
                pds = [direct]  # Reorders would buy nothing.
            elif not pds or not (
                self._is_scalar(direct) or self._same_layouts(problem, direct, pds[0])
            ):
                pds.append(direct)
        inputs = problem.onednn_inputs(inputs)
        return [self._side(problem, inputs, pd, self._workspace(pd)) for pd in pds]

    def _is_scalar(self, pd: Handle) -> bool:
        """Its scalar loops can take minutes. An RNN that is called just "ref" is not one."""
        return "ref:" in self._library.implementation(pd)

    def _workspace(self, pd: Handle) -> dict[int, Handle]:
        desc = self._library.argument_desc(pd, WORKSPACE)
        return {WORKSPACE: self._allocate(desc).memory} if self._library.size(desc) else {}

    def _side(
        self, problem: Problem, inputs: Arrays, pd: Handle, workspace: dict[int, Handle]
    ) -> Side:
        library = self._library
        if forward := problem.forward_pass:
            descs = {
                name: library.argument_desc(pd, argument_key(name)) for name in problem.tensors
            }
            forward_pd = problem.onednn_forward(library, descs)
            # An LRN may write a workspace that its backward pass does not read.
            written = workspace or self._workspace(forward_pd)
            made = self._side(forward, inputs, forward_pd, written).outputs()
            inputs = inputs | made
        arrays = inputs | {name: tensor.array() for name, tensor in problem.outputs.items()}
        memories = dict(workspace)
        for key, (tensor, values) in problem.attributes.onednn_arguments().items():
            operand = self._allocate(self._desc(tensor))
            self._reorder(self._wrap(tensor, tensor.array(values)), operand)
            memories[key] = operand.memory
        clear: list[Call] = []
        before: list[Call] = []
        after: list[Call] = []
        read: list[Call] = []
        if problem.in_place:
            source, result = problem.in_place
            if problem.inputs[source].is_blocked:
                raise PeerError("it is not run in place on blocked layouts")
            arrays[source] = arrays[result] = problem.inputs[source].array(inputs[source])
            clear.append(functools.partial(np.copyto, arrays[source], inputs[source]))
        for name, tensor in problem.tensors.items():
            if name in ROW_KEYS:
                for key, row in zip(ROW_KEYS[name], arrays[name], strict=True):
                    memories[key] = self._wrap(replace(tensor, dims=row.shape), row).memory
                continue
            # Between the array and the layout asked for, reorders are free. From there to the
            # primitive's own layout, they are timed.
            own = library.argument_desc(pd, argument_key(name))
            asked = own if tensor.layout == "any" else self._desc(tensor)
            buffer = self._wrap(tensor, arrays[name])
            if tensor.accumulates:
                clear.append(functools.partial(np.copyto, arrays[name], tensor.array()))
            for desc, timed in (asked, False), (own, True):
                if library.equal(buffer.desc, desc):
                    continue
                outer, buffer = buffer, self._allocate(desc)
                fill = self._reorder(outer, buffer)
                if tensor.accumulates:
                    clear.append(fill)
                if name in problem.outputs:
                    (after if timed else read).append(self._reorder(buffer, outer))
                elif timed:
                    before.append(fill)
            memories[argument_key(name)] = buffer.memory
        steps = [*before, library.bind(pd, memories), *after]

        def run_steps() -> None:
            for step in steps:
                step()

        def outputs() -> Arrays:
            for step in clear + steps + read:
                step()
            return {name: arrays[name] for name in problem.outputs}

        implementation = library.implementation(pd)
        if len(steps) == 1:
            return Side(self.name, implementation, steps[0], outputs)
        return Side(self.name, f"{implementation} with reorders", run_steps, outputs)

    def _same_layouts(self, problem: Problem, *pds: Handle) -> bool:
        library = self._library
        keys = map(argument_key, problem.tensors)
        return all(library.equal(*(library.argument_desc(pd, key) for pd in pds)) for key in keys)

    def _desc(self, tensor: Tensor) -> Handle:
        return tensor.onednn_desc(self._library)

    def _wrap(self, tensor: Tensor, array: Array) -> Buffer:
        desc = self._desc(tensor.as_array)
        return Buffer(desc, self._library.memory(desc, array))

    def _allocate(self, desc: Handle) -> Buffer:
        return Buffer(desc, self._library.memory(desc, allocate(self._library.size(desc))))

    def _reorder(self, src: Buffer, dst: Buffer) -> Call:
        """Copy now, and return a call that copies again."""
        pd = self._library.reorder_desc(src.desc, dst.desc)
        return self._library.bind(pd, {SRC: src.memory, DST: dst.memory})

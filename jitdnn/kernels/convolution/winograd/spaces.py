"""The scratch that each of Winograd's three tensors needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

from jitdnn.codegen.index import Index
from jitdnn.codegen.view import View, odd_lines, scratch
from jitdnn.core.data_types import data_type
from jitdnn.kernels.convolution.patch import Patch
from jitdnn.kernels.convolution.winograd.sampling import Sampling


def patch_for(
    view: View,
    axes: Sequence[Sampling],
    rows: Mapping[str, int],
    channels: tuple[str, Index],
    run: int,
    dtype: data_type,
) -> Patch:
    """In place if there is no padding, and the channels come in whole, contiguous runs."""
    windows, (lanes, count) = tuple(s.window for s in axes), channels
    has_runs = view[lanes].holds_vectors(run) and view[lanes].size % run == 0
    if has_runs and not any(w.overhangs for w in windows):
        return Patch(windows, None)
    sizes = {**rows, **{w.name: w.reach(rows.get(w.name, 1)) for w in windows}, lanes: count}
    return Patch(windows, scratch(f"patch_{view.buffer.name}", dtype, sizes, per_worker=True))


def points_for(
    view: View,
    axes: Sequence[Sampling],
    rows: Mapping[str, int],
    channels: tuple[str, Index],
    panel: int | None,
    dtype: data_type,
    shared_blocks: Mapping[str, Index],
) -> View:
    """A matrix for each point: of one block for each worker, or of all the `shared_blocks`."""
    lanes, count = channels
    phases = {s.way: s.ways for s in axes if s.has_phases}
    residues = {s.way: s.ways for s in axes if s.ways > 1 and not s.has_phases}
    if panel:
        matrix = scratch("", dtype, {lanes: count, **phases, **rows, **residues}, (lanes, panel))
    else:
        matrix = scratch("", dtype, {**phases, **rows, **residues, lanes: count})
    # A transform takes a line of each matrix, so those must fall in different cache sets.
    length = odd_lines(cast(Index, matrix.buffer.length), dtype)
    sizes = {**shared_blocks, **{s.point: len(s.matrix) for s in axes}, "element": length}
    space = scratch(f"points_{view.buffer.name}", dtype, sizes, per_worker=not shared_blocks)
    return space.at(element=0).with_axes(**matrix.axes)

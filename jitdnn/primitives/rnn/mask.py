"""Turns sequence lengths into a tensor that other steps can broadcast."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from jitdnn.codegen.kernel import KernelBuilder
from jitdnn.codegen.tile import TileShape
from jitdnn.codegen.view import View
from jitdnn.core.data_types import data_type


@dataclass(frozen=True)
class Mask:
    """Writes each sample's length minus each time, which is positive within the sample."""

    lengths: View
    mask: View

    def emit(self, k: KernelBuilder) -> None:
        shape = TileShape(k, {"batch": 1}, "batch", 1, data_type.f64)
        for task in k.parallel("mask", time=self.mask["time"].size):
            time = k.integer(task["time"]).cast("sitofp", "double").broadcast(1)
            for sample in k.range("batch", self.mask["batch"].size):
                length = shape.load(self.lengths.at(batch=sample))
                length.map(time.__rsub__).store(self.mask.at(**task, batch=sample))

    def describe(self, sizes: Mapping[str, int]) -> str:
        return "Mark the steps that lie within each sample's length."

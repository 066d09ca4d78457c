"""Turns what planners count into cycles of one core. No other module knows a price.

The Target's `Rates` say how fast the processor is. The numbers here say how much work the generated
code does for each thing counted. They were fitted to profiles, and only serve to compare plans.
"""

from jitdnn.codegen.target import Target

# The simple steps are priced for one vector width, as their cost only decides on using threads.
_NOMINAL_LANES = 4


def copy_cycles(target: Target, size: int) -> float:
    """A step that copies `size` bytes."""
    return size / target.rates.l2_bandwidth


def formula_cycles(target: Target, elements: int, operations: int) -> float:
    """A step that does so many operations for each element."""
    return elements * operations / _NOMINAL_LANES / target.rates.multiply_adds


def sum_cycles(target: Target, elements: int) -> float:
    """A step that adds up elements. Its pace is that of widening them to f64, which shuffles."""
    return elements / _NOMINAL_LANES / target.rates.shuffles

"""Values that nest in dicts, lists and tuples, as a structure and a list of leaves."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray  # Finding it in NumPy for each leaf would slow every call.

from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.graph.limits import DEEPEST_TREE, MOST_LEAVES
from jitdnn.graph.sizes import is_size
from jitdnn.graph.tracer import Tracer

# It is hashable. A leaf is `ARRAY` or a Python number's type, and a container is a tuple of its
# type, any keys, and its parts' structures.
Structure = Any
ARRAY = None
NUMBERS = bool, int, float


class Static(NamedTuple):
    """What is no leaf, such as None or a string."""

    # It tells apart values that Python finds equal: 1, 1.0 and True, or 0.0 and -0.0.
    kind: object
    value: object

    @staticmethod
    def of(value: object) -> "Static":
        return Static(_exact_kind(value), value)


def _exact_kind(value: object, depth: int = 1) -> object:
    if isinstance(value, tuple):
        if depth > DEEPEST_TREE:
            raise _too_deep()
        return type(value), *[_exact_kind(part, depth + 1) for part in value]
    return (type(value), value.hex()) if isinstance(value, float) else type(value)


def _too_deep() -> InvalidArgumentsError:
    return InvalidArgumentsError(
        f"arguments and results may nest at most {DEEPEST_TREE} deep; does a list or a dict "
        "contain itself?"
    )


def flatten(tree: Any, leaves: list[Any], depth: int = 1) -> Structure:
    """Appends the arrays and numbers to `leaves`. Every call of a jitted function comes here."""
    kind = type(tree)
    if kind is tuple or kind is list:
        keys, parts = None, tree
    elif kind is dict or isinstance(tree, Mapping):
        keys, parts = tuple(tree), tree.values()
    elif isinstance(tree, tuple | list) and kind is not Static:
        keys, parts = None, tree
    else:
        return _leaf(tree, leaves)
    if depth > DEEPEST_TREE:
        raise _too_deep()
    structure = [kind, keys]
    for part in parts:
        if type(part) is ndarray:
            leaves.append(part)
            structure.append(ARRAY)
        else:
            structure.append(flatten(part, leaves, depth + 1))
    if len(leaves) > MOST_LEAVES:
        raise InvalidArgumentsError(
            f"arguments and results may each hold at most {MOST_LEAVES:,} arrays and numbers; "
            "pass a long list of numbers as one array"
        )
    return tuple(structure)


def _leaf(leaf: Any, leaves: list[Any]) -> Structure:
    if type(leaf) is Static:
        return leaf
    if type(leaf) is Tracer and leaf.is_weak:
        leaves.append(leaf)
        return type(leaf.dtype.type(0).item())
    if isinstance(leaf, np.ndarray | np.generic | Tracer) or hasattr(leaf, "__dlpack__"):
        leaves.append(leaf)
        return ARRAY
    if type(leaf) in NUMBERS or is_size(leaf):
        leaves.append(leaf)
        return leaf.__class__
    return Static.of(leaf)


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if type(structure) is Static:
        return structure.value
    if type(structure) is not tuple:
        leaf = next(leaves)
        # As an array, a step count would widen the float32 arrays beside it in the next call.
        return leaf.item() if structure is not ARRAY and type(leaf) is np.ndarray else leaf
    kind, keys, *parts = structure
    values = [next(leaves) if part is ARRAY else unflatten(part, leaves) for part in parts]
    if keys is not None:
        items = dict(zip(keys, values, strict=True))
        return items if kind is dict else _as_mapping(kind, items)
    return kind(*values) if hasattr(kind, "_fields") else kind(values)


def _as_mapping(kind: type, items: dict[Any, Any]) -> Any:
    """Other mappings than dicts, such as the file that `np.load` opens, cannot be made anew."""
    if not issubclass(kind, dict):
        return items
    mapping = dict.__new__(kind)
    mapping.update(items)
    return mapping


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves: list[Any] = []
    return unflatten(flatten(tree, leaves), map(function, leaves))


def paths(structure: Structure, root: str) -> Iterator[str]:
    """How Python would spell each leaf, such as `params['in'][0]`."""
    if type(structure) is tuple:
        _, keys, *parts = structure
        for key, part in zip(keys or range(len(parts)), parts, strict=True):
            yield from paths(part, f"{root}[{key!r}]")
    elif type(structure) is not Static:
        yield root

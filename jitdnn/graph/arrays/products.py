"""Matrix products and other contractions. Each becomes a `MatMul` between views."""

from collections import Counter
from collections.abc import Hashable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jitdnn.core.data_types import is_float
from jitdnn.core.errors import InvalidArgumentsError
from jitdnn.core.layout import broadcast_dims
from jitdnn.graph.arrays.arithmetic import astype, elementwise, where
from jitdnn.graph.arrays.computing import refuse
from jitdnn.graph.arrays.reductions import sum_
from jitdnn.graph.arrays.shaping import reshape, transpose, with_rank
from jitdnn.graph.refusals import unsupported
from jitdnn.graph.tracer import Tracer, all_lifted, implements
from jitdnn.operators.matmul import MatMul


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Any, b: Any, dtype: Any = None, **more: Any) -> Tracer:
    refuse("numpy.matmul", more)
    a, b = all_lifted(a, b)
    if a.ndim == 0 or b.ndim == 0:
        raise InvalidArgumentsError("matmul takes no single numbers; use * for those")
    rank = max(a.ndim, b.ndim, 2)
    left, right = with_rank(a, rank), with_rank(b if b.ndim > 1 else reshape(b, (b.size, 1)), rank)
    if (
        left.shape[-1] != right.shape[-2]
        or broadcast_dims(left.shape[:-2], right.shape[:-2]) is None
    ):
        raise InvalidArgumentsError(f"matmul: cannot multiply the shapes {a.shape} and {b.shape}")
    if dtype is None:
        dtype = np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[-1]
    result = _product(left, right, np.dtype(dtype))
    if a.ndim > 1 and b.ndim > 1:
        return result
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    return reshape(result, (*result.shape[:-2], *rows, *columns))


def _product(a: Tracer, b: Tracer, dtype: np.dtype[Any]) -> Tracer:
    if not is_float(dtype):  # It fuses into one kernel, in which sums wrap around as they should.
        left = reshape(astype(a, dtype), (*a.shape, 1))
        right = reshape(astype(b, dtype), (*b.shape[:-2], 1, *b.shape[-2:]))
        return sum_(left * right, -2, dtype)  # type: ignore[no-any-return]
    # The kernel widens factors of a narrow type by itself.
    if not (a.dtype == b.dtype and is_float(a.dtype) and a.dtype.itemsize == 2 and dtype == "f4"):
        a, b = astype(a, dtype), astype(b, dtype)
    return a.trace.apply(MatMul(), {"src": a, "weights": b}, dtype=dtype)["dst"]


class _Labelled(NamedTuple):
    """An array with a different label for each axis."""

    array: Tracer
    labels: Sequence[Hashable]

    @property
    def sizes(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.array.shape, strict=True))

    def ordered(self, labels: Sequence[Hashable]) -> Tracer:
        return transpose(self.array, [self.labels.index(label) for label in labels])

    def grouped(self, *groups: Sequence[Hashable]) -> Tracer:
        """With one axis for each group of labels."""
        shape = [prod(map(self.sizes.__getitem__, group)) for group in groups]
        return reshape(self.ordered([label for group in groups for label in group]), shape)

    def summed_but_for(self, kept: Sequence[Hashable]) -> "_Labelled":
        dims = tuple(dim for dim, label in enumerate(self.labels) if label not in kept)
        if not dims:
            return self
        labels = [label for label in self.labels if label in kept]
        return _Labelled(sum_(self.array, dims, self.array.dtype), labels)


def _contracted(a: _Labelled, b: _Labelled, kept: Sequence[Hashable], dtype: Any) -> _Labelled:
    """The product of the two, summed over the labels that are not kept."""
    a, b = a.summed_but_for([*kept, *b.labels]), b.summed_but_for([*kept, *a.labels])
    shared = [label for label in a.labels if label in b.labels]
    summed = [label for label in shared if label not in kept]
    batches = [[label] for label in shared if label in kept]
    rows, columns = ([label for label in x.labels if label not in shared] for x in (a, b))
    left, right = a.grouped(*batches, rows, summed), b.grouped(*batches, summed, columns)
    # With nothing to sum, a product of elements does it, and that fuses.
    result = (
        matmul(left, right, dtype) if summed else elementwise(np.multiply, left, right, dtype=dtype)
    )
    labels = [*(label for [label] in batches), *rows, *columns]
    return _Labelled(reshape(result, [(a.sizes | b.sizes)[label] for label in labels]), labels)


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tracer:
    a, b = all_lifted(a, b)
    pair = axes if isinstance(axes, Sequence | np.ndarray) else (range(-axes, 0), range(axes))
    first, second = (normalize_axis_tuple(own, x.ndim) for own, x in zip(pair, (a, b), strict=True))
    if [a.shape[dim] for dim in first] != [b.shape[dim] for dim in second]:
        raise InvalidArgumentsError(
            f"cannot sum over the axes {first} of the shape {a.shape} and {second} of {b.shape}"
        )
    labels = [first[second.index(dim)] if dim in second else a.ndim + dim for dim in range(b.ndim)]
    kept = [label for label in (*range(a.ndim), *labels) if label not in first]
    dtype = np.result_type(a.dtype, b.dtype)
    return _contracted(_Labelled(a, range(a.ndim)), _Labelled(b, labels), kept, dtype).array


@implements(np.dot, "dot")
def dot(a: Any, b: Any, out: Any = None) -> Tracer:
    refuse("numpy.dot", {"out": out})
    a, b = all_lifted(a, b)
    return tensordot(a, b, (-1, max(b.ndim - 2, 0)) if a.ndim and b.ndim else 0)


@implements(np.inner)
def inner(a: Any, b: Any) -> Tracer:
    a, b = all_lifted(a, b)
    return tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0)


@implements(np.outer)
def outer(a: Any, b: Any) -> Tracer:
    a, b = (reshape(x, x.size) for x in all_lifted(a, b))
    return tensordot(a, b, 0)


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Tracer:
    a, b = (reshape(x, x.size) for x in all_lifted(a, b))
    return tensordot(a, b, 1)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(a: Any, b: Any, axis: int = -1, **more: Any) -> Any:
    """A product and a sum, which fuse. As matrices, the vectors would be single rows."""
    refuse("numpy.vecdot", {**more, "axis": None if axis == -1 else axis})
    a, b = all_lifted(a, b)
    if not a.ndim or a.shape[-1:] != b.shape[-1:]:
        raise InvalidArgumentsError(f"vecdot: cannot multiply the shapes {a.shape} and {b.shape}")
    terms = a * b
    return sum_(terms, -1, terms.dtype)


@implements(np.einsum)
def einsum(
    subscripts: Any, *operands: Any, dtype: Any = None, optimize: Any = False, **more: Any
) -> Tracer:
    """Whatever `optimize` says, it goes from the left, and sums over each label when it can."""
    refuse("numpy.einsum", more)
    if not isinstance(subscripts, str):
        raise unsupported("numpy.einsum with lists of axes", "give the subscripts as a string")
    arrays = all_lifted(*operands)
    dtype = np.result_type(*(x.dtype for x in arrays)) if dtype is None else dtype
    inputs, wanted = _parsed(subscripts, [x.ndim for x in arrays])
    sizes: dict[Hashable, int] = {}
    for x, labels in zip(arrays, inputs, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            if size != 1 and sizes.setdefault(label, size) != size:
                shapes = ", ".join(str(x.shape) for x in arrays)
                raise InvalidArgumentsError(
                    f"einsum: the shapes {shapes} do not suit {subscripts!r}"
                )
    result, *rest = (_factor(astype(x, dtype), own) for x, own in zip(arrays, inputs, strict=True))
    while rest:
        factor, *rest = rest
        kept = [*wanted, *(label for each in rest for label in each.labels)]
        result = _contracted(result, factor, kept, dtype)
    ordered = result.summed_but_for(wanted).ordered([label for label in wanted if label in sizes])
    whole = reshape(ordered, [sizes.get(label, 1) for label in wanted])
    is_view = len(arrays) == 1 and set(inputs[0]) == set(wanted)
    return whole.as_view_of(arrays[0]) if is_view else whole


def _parsed(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[Hashable]], list[Hashable]]:
    """The labels of the operands and of the result. An ellipsis has -1 last, -2 before it, etc."""
    # NumPy checks the subscripts, and words the errors.
    rank = np.einsum(subscripts, *(np.ones((1,) * own) for own in ranks)).ndim
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        counts = Counter(filter(str.isalpha, inputs))
        output = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))

    def labels(term: str, rank: int) -> list[Hashable]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before + after) - rank, 0), *after]

    return [*map(labels, inputs.split(","), ranks)], labels(output, rank)


def _factor(x: Tracer, labels: Sequence[Hashable]) -> _Labelled:
    """Without its dims of 1, which may broadcast. A repeated label takes the diagonal."""
    labels = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    x = reshape(x, [size for size in x.shape if size != 1])
    for last in reversed(range(len(labels))):
        if (first := labels.index(labels[last])) != last:
            shape = [n if dim in (first, last) else 1 for dim, n in enumerate(x.shape)]
            diagonal = np.eye(x.shape[last], dtype=bool).reshape(shape)
            x = sum_(where(diagonal, x, np.zeros((), x.dtype)), last, x.dtype)
            del labels[last]
    return _Labelled(x, labels)

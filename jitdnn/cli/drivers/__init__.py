"""A driver reads one kind of problem, and states its tensors, its parameters and its reference."""

from jitdnn.cli.drivers.combining import Binary, Concat, Reorder, Sum
from jitdnn.cli.drivers.elementwise import Eltwise, Shuffle, Softmax
from jitdnn.cli.drivers.matmul import Matmul
from jitdnn.cli.drivers.normalization import (
    BatchNormalization,
    GroupNormalization,
    LayerNormalization,
)
from jitdnn.cli.drivers.prelu import Prelu
from jitdnn.cli.drivers.reduction import Reduction
from jitdnn.cli.drivers.rnn import Rnn
from jitdnn.cli.drivers.spatial import Lrn, Pooling, Resampling
from jitdnn.cli.drivers.weighted import Convolution, Deconvolution, InnerProduct
from jitdnn.cli.problems.problem import Problem

DRIVERS: dict[str, type[Problem]] = {
    each.driver: each
    for each in (
        *(Convolution, Deconvolution, InnerProduct, Matmul, Reorder, Rnn),
        *(Eltwise, Softmax, Pooling, Lrn, BatchNormalization, LayerNormalization),
        *(GroupNormalization, Prelu, Reduction, Shuffle, Resampling, Binary, Sum, Concat),
    )
}

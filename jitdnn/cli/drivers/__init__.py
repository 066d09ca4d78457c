"""One file for each kind of problem."""

from jitdnn.cli.drivers.combining import Binary, Concat, Sum
from jitdnn.cli.drivers.convolution import Convolution, Deconvolution
from jitdnn.cli.drivers.eltwise import Eltwise
from jitdnn.cli.drivers.inner_product import InnerProduct
from jitdnn.cli.drivers.lrn import Lrn
from jitdnn.cli.drivers.matmul import Matmul
from jitdnn.cli.drivers.normalization import BatchNormalization, LayerNormalization
from jitdnn.cli.drivers.pooling import Pooling
from jitdnn.cli.drivers.reorder import Reorder
from jitdnn.cli.drivers.resampling import Resampling
from jitdnn.cli.drivers.rnn import Rnn
from jitdnn.cli.drivers.shuffle import Shuffle
from jitdnn.cli.drivers.softmax import Softmax
from jitdnn.cli.problems.problem import Problem

DRIVERS: dict[str, type[Problem]] = {
    each.driver: each
    for each in (
        *(Convolution, Deconvolution, InnerProduct, Matmul, Reorder, Rnn),
        *(Eltwise, Softmax, Pooling, Lrn, BatchNormalization, LayerNormalization),
        *(Shuffle, Resampling, Binary, Sum, Concat),
    )
}

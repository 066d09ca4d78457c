"""One file for each kind of problem."""

from jitdnn.cli.drivers.convolution import Convolution, Deconvolution
from jitdnn.cli.drivers.inner_product import InnerProduct
from jitdnn.cli.drivers.matmul import Matmul
from jitdnn.cli.drivers.reorder import Reorder
from jitdnn.cli.drivers.rnn import Rnn
from jitdnn.cli.problems.problem import Problem

DRIVERS: dict[str, type[Problem]] = {
    each.driver: each for each in (Convolution, Deconvolution, InnerProduct, Matmul, Reorder, Rnn)
}

"""The softmax's arithmetic on vectors."""

import math

from jitdnn.codegen.conversion import FORMATS
from jitdnn.codegen.functions import maximum, polynomial
from jitdnn.codegen.value import Value

# (2**x - 1) / x from -1/2 to 1/2. For f32 it is a minimax fit, which gives 2**x within 9e-8.
_EXP2 = {
    32: (0.6931469776, 0.2402224208, 0.05550733744, 0.009671512688, 0.001326472725),
    64: tuple(math.log(2) ** power / math.factorial(power) for power in range(1, 13)),
}


def quick_exp(x: Value) -> Value:
    """For x <= 0, in weights that are summed, so that a small one counts for little.

    Its relative error grows with -x, to 20 units in the last place, and subnormals become 0.
    """
    form, log2_e = FORMATS[x.type.element], 1 / math.log(2)
    x = maximum(x, -form.bias * math.log(2))
    # Adding this leaves the biased exponent in the lowest bits. That of the floor above is 0.
    anchor = x.like(1.5 * 2.0**form.fraction_bits + form.bias)
    anchored = anchor.add_product(x, log2_e)
    fraction = (anchor - anchored).add_product(x, log2_e)
    bits = anchored.cast("bitcast", f"i{x.type.bits}") << form.fraction_bits
    power = bits.cast("bitcast", x.type.element)
    return power.add_product(power * fraction, polynomial(fraction, _EXP2[x.type.bits]))


def reciprocal(total: Value, if_zero: float) -> Value:
    return total.like(if_zero).where(total.equals(0), 1 / total)

import numpy as np


def finite_differences(loss, values, step=1e-4):
    gradient = np.empty_like(values)
    for index in np.ndindex(values.shape):
        nudge = np.zeros_like(values)
        nudge[index] = step
        gradient[index] = (loss(values + nudge) - loss(values - nudge)) / (2 * step)
    return gradient

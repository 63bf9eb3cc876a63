import numpy as np


class Result:
    """An output that is built from weighted reads of `x`, which are kept for the gradient."""

    def __init__(self, x, shape):
        self.x = np.asarray(x, np.float64)
        self.y = np.zeros(shape)
        self.indices = np.full(shape, -1)
        self.reads = []

    def add(self, target, source, weight=1.0):
        if weight != 0:
            with np.errstate(invalid="ignore"):
                self.y[target] += weight * self.x[source]
            self.reads.append((target, source, weight))

    def gradient(self, cotangent):
        gradient = np.zeros(self.x.shape)
        for target, source, weight in self.reads:
            gradient[source] += weight * cotangent[target]
        return gradient


def per_axis(value, rank):
    return tuple(value) if isinstance(value, tuple | list) else (value,) * rank


def round_half_away(value):
    return np.sign(value) * np.floor(np.abs(value) + 0.5)

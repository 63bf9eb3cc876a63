import numpy as np

from tests.oracle.result import Result


def _copies(x, sources):
    result = Result(x, sources.shape)
    for target in np.ndindex(sources.shape):
        result.add(target, np.unravel_index(sources[target], x.shape))
    return result


def repeat(x, repeats=None, axis=None, times=None, total_repeat_length=None):
    sources = np.arange(x.size).reshape(x.shape)
    for each, count in enumerate(times or ()):
        sources = np.repeat(sources, count, each)
    if total_repeat_length is not None:
        counts = np.maximum(repeats, 0)
        counts[-1] += total_repeat_length
        sources = np.take(np.repeat(sources, counts, axis), range(total_repeat_length), axis)
    elif repeats is not None:
        sources = np.repeat(sources, repeats, axis)
    return _copies(x, sources)


def tile(x, reps):
    return _copies(x, np.tile(np.arange(x.size).reshape(x.shape), reps))

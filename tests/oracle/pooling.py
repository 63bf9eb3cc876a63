import itertools
import math

import numpy as np

from tests.oracle.result import Result, per_axis


def sliding_windows(size, kernel, stride, padding, dilation, ceil_mode):
    """For each output, its real cells and the number of its cells that are real or padding."""
    extent = dilation * (kernel - 1) + 1
    if isinstance(padding, str):
        needed = max((math.ceil(size / stride) - 1) * stride + extent - size, 0)
        small, large = needed // 2, needed - needed // 2
        padding = {"VALID": 0, "SAME": (small, large), "SAME_LOWER": (large, small)}[padding]
    before, after = per_axis(padding, 2)
    count = (math.ceil if ceil_mode else math.floor)((size + before + after - extent) / stride) + 1
    if ceil_mode and (count - 1) * stride - before >= size:
        count -= 1
    windows = []
    for output in range(count):
        cells = [output * stride - before + tap * dilation for tap in range(kernel)]
        windows.append(([c for c in cells if 0 <= c < size], sum(c < size + after for c in cells)))
    if not windows or not all(cells for cells, _ in windows):
        raise ValueError("a window holds no cell")
    return windows


def _sliding(x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False):
    options = (kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
    return list(map(sliding_windows, x.shape[2:], *(per_axis(o, x.ndim - 2) for o in options)))


def _adaptive(x, output_size):
    return [
        [(list(range(i * n // m, math.ceil((i + 1) * n / m))), None) for i in range(m)]
        for n, m in zip(x.shape[2:], per_axis(output_size, x.ndim - 2), strict=True)
    ]


def _each_window(axes):
    for position in np.ndindex(*map(len, axes)):
        cells, padded = zip(*(axis[i] for axis, i in zip(axes, position, strict=True)), strict=True)
        yield position, list(itertools.product(*cells)), padded


def _maximum(x, axes):
    result = Result(x, (*x.shape[:2], *map(len, axes)))
    for position, cells, _ in _each_window(axes):
        for plane in np.ndindex(x.shape[:2]):
            # argmax takes the first maximum, and takes NaN as one.
            winner = cells[np.argmax([result.x[plane + cell] for cell in cells])]
            result.add(plane + position, plane + winner)
            result.indices[plane + position] = np.ravel_multi_index(winner, x.shape[2:])
    return result


def _average(x, axes, count_include_pad=False):
    result = Result(x, (*x.shape[:2], *map(len, axes)))
    for position, cells, padded in _each_window(axes):
        divisor = math.prod(padded) if count_include_pad else len(cells)
        for cell in cells:
            result.add((..., *position), (..., *cell), 1 / divisor)
    return result


def max_pool(x, return_indices=False, **options):
    return _maximum(x, _sliding(x, **options))


def avg_pool(x, count_include_pad=False, **options):
    return _average(x, _sliding(x, **options), count_include_pad)


def adaptive_max_pool(x, output_size, return_indices=False):
    return _maximum(x, _adaptive(x, output_size))


def adaptive_avg_pool(x, output_size):
    return _average(x, _adaptive(x, output_size))


def max_unpool(x, indices, kernel_size, output_size):
    result = Result(x, (*x.shape[:2], *output_size))
    last = {}
    for source in np.ndindex(x.shape):
        if 0 <= indices[source] < math.prod(output_size):
            last[source[:2] + np.unravel_index(indices[source], output_size)] = source
    for target, source in last.items():
        result.add(target, source)
    return result

import itertools
import math

import numpy as np

from tests.oracle.result import Result, per_axis, round_half_away


def _valid_boxes(x, rois):
    for number, box in enumerate(rois):
        if np.isfinite(box).all() and 0 <= box[0] < len(x):
            yield number, int(box[0]), box[1:]


def _pool_bin(result, target, image, samples, mode):
    """Each sample is a list of (row, column, weight)."""
    number, i, j = target
    for channel in range(result.x.shape[1]) if samples else ():
        chosen, share = samples, 1 / len(samples)
        if mode == "max":
            with np.errstate(invalid="ignore"):
                values = [
                    sum(w * result.x[image, channel, r, c] for r, c, w in s if w) for s in samples
                ]
            chosen, share = [samples[np.argmax(values)]], 1
        for row, column, weight in itertools.chain(*chosen):
            result.add((number, channel, i, j), (image, channel, row, column), weight * share)
            result.indices[number, channel, i, j] = row * result.x.shape[3] + column


def roi_pool(x, rois, output_size, mode="max", spatial_scale=1.0, return_indices=False):
    def cells(low, high, index, bins, size):
        length = max(high - low + 1, 1)
        start, stop = low + index * length // bins, low - (-(index + 1) * length // bins)
        return range(max(start, 0), min(stop, size))

    rows, columns = per_axis(output_size, 2)
    result = Result(x, (len(rois), x.shape[1], rows, columns))
    for number, image, box in _valid_boxes(x, rois):
        scaled = (box * box.dtype.type(spatial_scale)).astype(float)
        x1, y1, x2, y2 = (int(corner) for corner in round_half_away(scaled))
        for i, j in np.ndindex(rows, columns):
            area = itertools.product(
                cells(y1, y2, i, rows, x.shape[2]), cells(x1, x2, j, columns, x.shape[3])
            )
            _pool_bin(result, (number, i, j), image, [[(r, c, 1.0)] for r, c in area], mode)
    return result


def _axis_samples(low, high, index, bins, size, ratio, aligned):
    length = high - low if aligned else max(high - low, 1)
    count = ratio if ratio > 0 else math.ceil(length / bins)
    for sample in range(count):
        position = low - 0.5 * aligned + (index + (sample + 0.5) / count) * length / bins
        if position < -1 or position > size:
            yield []
        else:
            position = min(max(position, 0), size - 1)
            first = math.floor(position)
            yield [(first, 1 - (position - first)), (min(first + 1, size - 1), position - first)]


def roi_align(
    x, rois, output_size, mode="average", spatial_scale=1.0, sampling_ratio=2, aligned=True
):
    (rows, columns), ratios = per_axis(output_size, 2), per_axis(sampling_ratio, 2)
    result = Result(x, (len(rois), x.shape[1], rows, columns))
    for number, image, box in _valid_boxes(x, rois):
        x1, y1, x2, y2 = box.astype(float) * spatial_scale
        for i, j in np.ndindex(rows, columns):
            down = _axis_samples(y1, y2, i, rows, x.shape[2], ratios[0], aligned)
            across = _axis_samples(x1, x2, j, columns, x.shape[3], ratios[1], aligned)
            samples = [
                [(r, c, wr * wc) for r, wr in row for c, wc in column]
                for row, column in itertools.product(down, across)
            ]
            _pool_bin(result, (number, i, j), image, samples, mode)
    return result


class _Pyramid:
    def __init__(self, levels):
        self.levels, self.y = levels, sum(level.y for level in levels)

    def gradient(self, cotangent):
        return [level.gradient(cotangent) for level in self.levels]


def multiscale_roi_align(
    features, rois, spatial_scales, canonical_size=224, canonical_level=4, **options
):
    levels = [-math.log2(scale) for scale in spatial_scales]
    with np.errstate(all="ignore"):
        side = np.sqrt((rois[:, 3] - rois[:, 1]).astype(float) * (rois[:, 4] - rois[:, 2]))
        level = np.floor(canonical_level + np.log2(side / canonical_size))
    level = np.clip(np.nan_to_num(level, nan=-99), min(levels), max(levels))
    return _Pyramid(
        [
            roi_align(x, np.where(level[:, None] == own, rois, -1), spatial_scale=scale, **options)
            for x, own, scale in zip(features, levels, spatial_scales, strict=True)
        ]
    )

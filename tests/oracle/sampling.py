import itertools
import math

import numpy as np

from tests.oracle.result import Result, round_half_away


def _cubic(distance):
    t, a = abs(distance), -0.75
    return (a + 2) * t**3 - (a + 3) * t**2 + 1 if t <= 1 else a * (t**3 - 5 * t**2 + 8 * t - 4)


def _taps(position, interpolation):
    if math.isinf(position):
        return [(int(math.copysign(10**12, position)), 1.0)]
    first = math.floor(position)
    if interpolation == "nearest":
        return [(round(position), 1.0)]
    if interpolation == "linear":
        return [(first, 1 - (position - first)), (first + 1, position - first)]
    return [(first + k, _cubic(position - first - k)) for k in (-1, 0, 1, 2)]


def _cell(tap, size, border):
    if border == "constant":
        return tap if 0 <= tap < size else None
    if border == "replicate" or size == 1:
        return min(max(tap, 0), size - 1)
    if border == "wrap":
        return tap % size
    if border == "reflect":
        return min(tap % (2 * size), 2 * size - 1 - tap % (2 * size))
    return min(tap % (2 * size - 2), 2 * size - 2 - tap % (2 * size - 2))


def remap(
    x,
    map_xy,
    image_index=None,
    interpolation="linear",
    border="replicate",
    fill_value=0.0,
    filled=False,
):
    if x.dtype.kind in "iu":
        fill_value = np.clip(
            round_half_away(fill_value), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
        )
    images = range(len(x)) if image_index is None else image_index
    map_xy = np.broadcast_to(map_xy, (len(images), *map_xy.shape[1:]))
    filled = np.broadcast_to(filled, map_xy.shape[:-1])
    result = Result(x, (len(images), x.shape[1], *map_xy.shape[1:-1]))
    for item, *pixel in np.ndindex(map_xy.shape[:-1]):
        target, position = (item, slice(None), *pixel), map_xy[item, *pixel][::-1].astype(float)
        if not 0 <= images[item] < len(x):
            continue
        if filled[item, *pixel]:
            result.y[target] = fill_value
        elif np.isnan(position).any() or (
            np.isinf(position).any() and border not in ("constant", "replicate")
        ):
            result.y[target] = np.nan
        else:
            for corner in itertools.product(*(_taps(float(p), interpolation) for p in position)):
                cells = [
                    _cell(tap, n, border) for (tap, _), n in zip(corner, x.shape[2:], strict=True)
                ]
                weight = math.prod(weight for _, weight in corner)
                if None not in cells:
                    result.add(target, (images[item], slice(None), *cells), weight)
                elif weight != 0:
                    result.y[target] += weight * fill_value
    return result


def _transformed(matrix, output_size):
    pixels = np.stack([*np.indices(output_size)[::-1], np.ones(output_size)], -1)
    return np.einsum("nij,...j->n...i", matrix.astype(float), pixels)


def warp_affine(x, matrix, image_index=None, *, output_size, **options):
    return remap(x, _transformed(matrix, output_size), image_index, **options)


def warp_perspective(x, matrix, image_index=None, *, output_size, **options):
    uvw = _transformed(matrix, output_size)
    with np.errstate(all="ignore"):
        return remap(
            x, uvw[..., :2] / uvw[..., 2:], image_index, filled=uvw[..., 2] == 0, **options
        )


def grid_sample(x, grid, mode="bilinear", padding_mode="zeros", align_corners=False):
    n, grid = np.array(x.shape[:1:-1]), grid.astype(float)
    with np.errstate(all="ignore"):
        position = (grid + 1) * (n - 1) / 2 if align_corners else ((grid + 1) * n - 1) / 2
        position = np.where(np.isinf(grid), grid, position)
        border = {
            "zeros": "constant",
            "border": "replicate",
            "reflection": "reflect_101" if align_corners else "reflect",
        }[padding_mode]
        if mode != "bicubic" and padding_mode == "reflection":
            low, span = (0, np.maximum(n - 1, 1)) if align_corners else (-0.5, n)
            position = low + span - np.abs((position - low) % (2 * span) - span)
            border = "replicate"
    return remap(x, position, interpolation=mode.removeprefix("bi"), border=border)

"""One sampler behind `remap`, `grid_sample` and the warps."""

"""Pooling inside boxes: `roi_pool`, `roi_align` and its pyramid version."""

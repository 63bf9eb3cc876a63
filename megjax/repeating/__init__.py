"""Repeating elements, and tiling."""

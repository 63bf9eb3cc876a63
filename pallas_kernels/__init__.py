"""megjax's GPU kernels, on Pallas's Mosaic GPU back end.

A kernel decides which thread owns what, and how memory is read and written. What to compute is
handed in by the caller, so this package imports nothing from `megjax`.
"""

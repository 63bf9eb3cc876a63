"""The release number, which also keys the profiling cache."""

__version__ = "0.15.0"

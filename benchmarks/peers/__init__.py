"""The libraries to compare with.

Each module's `runners(workload, arrays, cotangent)` yields the (name, runner) pairs that it has
for a workload. The cotangent is None for the forward pass alone.
"""

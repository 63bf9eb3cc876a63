"""Times megjax beside its peers. Run `python -m benchmarks --help`."""

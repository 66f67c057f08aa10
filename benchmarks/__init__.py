"""Measurements. Run the modules from the root of the repository, as `python -m benchmarks.compare`."""

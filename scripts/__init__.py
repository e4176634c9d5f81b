"""Benchmarks, experiments and checks. Run a benchmark from the repository: `python -m scripts.benchmarks`."""

"""Times fedcouple beside its baselines. Run `python -m benchmarks --help` from the repository."""

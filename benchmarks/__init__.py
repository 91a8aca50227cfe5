"""Run with `python -m benchmarks` in the checkout."""

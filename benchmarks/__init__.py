"""Benchmarks, run from a checkout as `python -m benchmarks.NAME`. docs/performance.md has the method."""

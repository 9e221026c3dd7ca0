"""Benchmarks and experiments. docs/performance.md and docs/results.md hold their figures."""

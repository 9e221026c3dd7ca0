"""Benchmarks and experiments. docs/performance.md, results.md and papers.md hold their figures."""

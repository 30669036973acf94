"""Benchmarks. docs/reference/benchmarks.md has the method and the figures."""

"""Models that were written for Triton's Python backend: a file with a `TritonPythonModel`."""

"""Triton's `config.pbtxt`, read as a layer of settings, and its metrics."""

"""Carpool beside Triton, MLServer, mosec and the bare model."""

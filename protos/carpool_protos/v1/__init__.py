"""Version 1 of the `carpool.v1` protocol, and the code generated from it."""

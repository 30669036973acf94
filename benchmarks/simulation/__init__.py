"""A seeded simulation, on a virtual clock, of the real backlog and policy under made-up traffic.

Run `python -m benchmarks.simulation` to hold the learned policy to the best fixed setting.
"""

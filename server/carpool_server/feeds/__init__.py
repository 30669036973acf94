"""Feeds from the files that people write: .npy, .npz, JSON and JSON Lines."""

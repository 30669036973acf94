"""Files of rows: .npy, .npz, JSON and JSON Lines, read as requests and written from answers."""

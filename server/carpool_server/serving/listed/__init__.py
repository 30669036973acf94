"""The server's side of a model that takes its batch as a list, as Triton's Python models do."""

"""Protocol definitions and the tensor codec."""

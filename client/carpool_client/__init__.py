"""The Python client of Carpool."""

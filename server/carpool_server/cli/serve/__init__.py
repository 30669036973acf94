"""`carpool serve` and `carpool tf-serving`."""

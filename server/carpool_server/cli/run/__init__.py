"""`carpool run`: a file of rows in, a file of answers out."""

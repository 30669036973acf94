"""`carpool inspect`: load as the server would, try the models out, and say so."""

"""`carpool bench`: generate load, count what comes back, and say what it means."""

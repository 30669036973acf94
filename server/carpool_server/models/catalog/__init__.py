"""Watches the sources and the settings files, and says what could be served."""

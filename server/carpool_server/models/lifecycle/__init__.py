"""Which versions to load and unload as files and settings change, and when."""

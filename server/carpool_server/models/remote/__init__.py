"""Models at a URL, kept as a local copy that is scanned like any other source."""

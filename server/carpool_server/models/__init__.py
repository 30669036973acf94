"""Finding, loading and holding models."""

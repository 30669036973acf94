"""Python models."""

"""Metrics, logs and the status page. It reads what is served, and nothing below imports it."""

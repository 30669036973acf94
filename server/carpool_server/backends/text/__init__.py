"""Text encoders: a tokeniser, a transformer and a head, as one session."""

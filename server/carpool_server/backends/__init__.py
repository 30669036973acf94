"""Each model format as a session. A framework is imported only when a model needs it."""

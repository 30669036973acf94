"""`tensorflow_model_server`'s flags, files, warm-up and metrics, as a part of a server."""

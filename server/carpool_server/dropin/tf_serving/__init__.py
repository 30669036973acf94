"""What `tensorflow_model_server` is told, by flags and by files, as a Carpool server."""

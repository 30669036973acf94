"""The routes of MLflow's scoring server, for models of every backend. MLflow is never imported."""

from carpool_server.protocols.mlflow.rest import endpoints

__all__ = ["endpoints"]

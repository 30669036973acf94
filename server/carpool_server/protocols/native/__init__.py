"""Carpool's own protocol, `carpool.v1.Inference`. Its error codes are the gateway's, unchanged."""

from carpool_server.protocols.native.service import endpoints

__all__ = ["endpoints"]

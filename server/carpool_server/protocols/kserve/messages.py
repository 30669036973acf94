"""The protocol's message classes, from a descriptor pool that tritonclient's do not share."""

from typing import Any

from carpool_protos import foreign

SERVICE = foreign.service("kserve", "inference.GRPCInferenceService")


def message(name: str) -> Any:
    return foreign.message_class("kserve", f"inference.{name}")


InferRequest = message("ModelInferRequest")
InferResponse = message("ModelInferResponse")
StreamResponse = message("ModelStreamInferResponse")

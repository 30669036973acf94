"""Settings: one typed definition, the files that hold it, and how their layers combine."""

from carpool_server.settings.errors import SettingsError
from carpool_server.settings.graph import GraphSettings, NodeSettings
from carpool_server.settings.layers import Layer
from carpool_server.settings.model import (
    BatchingSettings,
    ExecutionSettings,
    ModelSettings,
    VersionSettings,
)
from carpool_server.settings.reading import read_model_settings, read_server_settings
from carpool_server.settings.server import ConfiguredModel, PoolSettings, ServerSettings
from carpool_server.settings.tensors import InputSettings, OutputSettings
from carpool_server.settings.text import TextSettings
from carpool_server.settings.warmup import WarmupInput, WarmupRequest, WarmupSettings

__all__ = [
    "BatchingSettings",
    "ConfiguredModel",
    "ExecutionSettings",
    "GraphSettings",
    "InputSettings",
    "Layer",
    "ModelSettings",
    "NodeSettings",
    "OutputSettings",
    "PoolSettings",
    "ServerSettings",
    "SettingsError",
    "TextSettings",
    "VersionSettings",
    "WarmupInput",
    "WarmupRequest",
    "WarmupSettings",
    "read_model_settings",
    "read_server_settings",
]

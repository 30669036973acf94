"""Each model format as a session. A framework is imported only when a model needs it."""

from carpool_server.backends.backend import (
    BOOSTER_SUFFIXES,
    FORMATS,
    MLMODEL,
    MODEL_SUFFIXES,
    PICKLE_SUFFIXES,
    SAVED_MODEL_FILES,
    Backend,
    backend_for,
)
from carpool_server.backends.options import DEFAULT_SIGNATURE, LoadError, LoadOptions

__all__ = [
    "BOOSTER_SUFFIXES",
    "DEFAULT_SIGNATURE",
    "FORMATS",
    "MLMODEL",
    "MODEL_SUFFIXES",
    "PICKLE_SUFFIXES",
    "SAVED_MODEL_FILES",
    "Backend",
    "LoadError",
    "LoadOptions",
    "backend_for",
]

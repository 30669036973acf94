"""Each protocol is a thin translation between its messages and the gateway."""

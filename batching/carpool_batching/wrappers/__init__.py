"""Sessions that put another behind a queue, or make several into one."""

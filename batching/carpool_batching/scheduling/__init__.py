"""Queues, thread pools and runs: how a task becomes part of a batch, and gets its outcome."""

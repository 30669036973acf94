"""Finds out whether a row gets the same answer in a batch as it does alone.

A free leading dimension does not promise that. Dynamic quantisation takes its scale from the whole
batch, a layer left in training mode takes its mean, and a wrong padding value is read as data.
"""

from carpool_batching.safety.check import check_batch_safety
from carpool_batching.safety.checked_session import CheckedSession
from carpool_batching.safety.extremes import Extremes
from carpool_batching.safety.verdict import Finding, Verdict

__all__ = ["CheckedSession", "Extremes", "Finding", "Verdict", "check_batch_safety"]

"""Policies decide which waiting requests run, and when. `base` has the contract."""

from carpool_batching.policy.base import (
    Batch,
    Decision,
    Instances,
    Load,
    Policy,
    Run,
    Shed,
    Unbundle,
    Wait,
    Waiting,
    first_rows,
)
from carpool_batching.policy.cost import CostPoint
from carpool_batching.policy.fixed import FixedPolicy
from carpool_batching.policy.learned import LearnedPolicy

__all__ = [
    "Batch",
    "CostPoint",
    "Decision",
    "FixedPolicy",
    "Instances",
    "LearnedPolicy",
    "Load",
    "Policy",
    "Run",
    "Shed",
    "Unbundle",
    "Wait",
    "Waiting",
    "first_rows",
]

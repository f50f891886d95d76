"""Training across ranks: the communicator, the strategies, launching and faults. It sees only flat arrays."""

from devplace.distributed.communicator import Communicator
from devplace.distributed.launch import RankLost, launch, spawn
from devplace.distributed.launchers import connect
from devplace.distributed.profiling import profiled
from devplace.distributed.signals import StopSignals
from devplace.distributed.strategies import STRATEGIES, create_strategy
from devplace.distributed.strategies.replicas import ReplicaStrategy
from devplace.distributed.strategy import Message, Outcome, Part, Plan, Strategy, UpdateRule

Optimizer = UpdateRule
"""The name that `UpdateRule` was released under."""

__all__ = [
    "STRATEGIES",
    "Communicator",
    "Message",
    "Optimizer",
    "Outcome",
    "Part",
    "Plan",
    "RankLost",
    "ReplicaStrategy",
    "StopSignals",
    "Strategy",
    "UpdateRule",
    "connect",
    "create_strategy",
    "launch",
    "profiled",
    "spawn",
]

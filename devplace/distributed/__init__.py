"""Training across ranks: the communicator, the strategies, launching and faults. It sees only flat arrays."""

from devplace.distributed.communicator import Communicator
from devplace.distributed.launch import launch, spawn
from devplace.distributed.launchers import connect
from devplace.distributed.signals import StopSignals
from devplace.distributed.strategies import STRATEGIES, create_strategy
from devplace.distributed.strategies.replicas import ReplicaStrategy
from devplace.distributed.strategy import Message, Optimizer, Outcome, Part, Plan, Strategy

__all__ = [
    "STRATEGIES",
    "Communicator",
    "Message",
    "Optimizer",
    "Outcome",
    "Part",
    "Plan",
    "ReplicaStrategy",
    "StopSignals",
    "Strategy",
    "connect",
    "create_strategy",
    "launch",
    "spawn",
]
